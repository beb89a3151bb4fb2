"""The operators that index a table, in common terms."""

from dataclasses import dataclass

import onnx_ir as ir

from tensoracle.convert.onnx.graph.matching import is_op, made_by, operand, operands, rank, required_operand
from tensoracle.convert.onnx.graph.origins import ATEN_OPERATOR
from tensoracle.convert.onnx.graph.padding_masks import counts

SCATTERS = ("Scatter", "ScatterElements", "ScatterND", "TensorScatter")
# For each operator, the operands that are its table and its indices.
_OPERANDS = {
    **dict.fromkeys(
        ("Gather", "GatherElements", "GatherND", "Scatter", "ScatterElements", "ScatterND"), (0, 1)
    ),
    "TensorScatter": (0, 2),
    "RotaryEmbedding": (1, 3),
}
# PyTorch raises for a negative index in these, where ONNX and `x[i]` count from the end.
_ATEN_WITHOUT_NEGATIVES = ("embedding", "index_select", "gather", "scatter", "nll_loss", "cross_entropy")


@dataclass(frozen=True)
class Lookup:
    """It reads its operands from the node each time, since guarding an earlier node may replace them."""

    node: ir.Node
    axis: int
    """The axis of the table that is indexed. With tuples, the first of them."""
    has_tuples: bool
    """Whether the last axis of the indices holds one index for each of several axes."""
    counts_from_end: bool
    """Whether a negative index is valid."""
    row_axis: int | None
    """The axis of the result whose slice `i` depends on slice `i` of the indices alone. None if there is none."""

    @property
    def table(self) -> ir.Value:
        return required_operand(self.node, _OPERANDS[self.node.op_type][0])

    @property
    def position(self) -> int:
        """That of the indices among the node's operands."""
        return _OPERANDS[self.node.op_type][1]

    @property
    def indices(self) -> ir.Value:
        return required_operand(self.node, self.position)

    @property
    def writes(self) -> bool:
        return self.node.op_type in SCATTERS


def starts_with_own_row(tuples: ir.Value) -> bool:
    """Whether each tuple's first index is the number of the row that the tuple is in, as in `x[arange(n), i]`."""
    joined, leading = made_by(tuples, "Concat"), rank(tuples)
    if not joined or leading is None or joined.attributes.get_int("axis", 0) not in (-1, leading - 1):
        return False
    first = operands(joined)[0]
    while (node := made_by(first, "Unsqueeze", "Expand")) and not _is_column(first):
        first = operands(node)[0]
    # With fewer axes, it would be broadcast along the rows.
    return _is_column(first) and (rank(first) or 0) >= leading - 1


def _is_column(value: ir.Value) -> bool:
    """Whether it holds 0, 1, 2 and so on along its first axis."""
    return bool(value.shape and all(one == 1 for one in value.shape[1:])) and counts(value)


def _row_axis(node: ir.Node, indices: ir.Value, axis: int, *, has_tuples: bool) -> int | None:
    if (rank(indices) or 0) <= has_tuples:
        return None
    if is_op(node, "Gather"):
        return axis if axis >= 0 else None
    if is_op(node, "ScatterND"):
        return 0 if starts_with_own_row(indices) else None
    if is_op(node, "Scatter", "ScatterElements"):
        return 0 if axis % (rank(indices) or 1) else None
    return 0


def lookup_of(node: ir.Node) -> Lookup | None:
    if not is_op(node, *_OPERANDS) or node.attributes.get_string("mode") == "circular":
        return None
    table, indices = (operand(node, position) for position in _OPERANDS[node.op_type])
    if table is None or indices is None:
        return None
    has_tuples = node.op_type.endswith("ND")
    axis = node.attributes.get_int(
        "batch_dims" if has_tuples else "axis", -2 if is_op(node, "TensorScatter") else 0
    )
    axis += (rank(table) or 0) if axis < 0 else 0
    counts_from_end = not (
        is_op(node, "TensorScatter", "RotaryEmbedding")
        or node.meta.get(ATEN_OPERATOR, "").startswith(_ATEN_WITHOUT_NEGATIVES)
    )
    row_axis = _row_axis(node, indices, axis, has_tuples=has_tuples)
    return Lookup(node, axis, has_tuples, counts_from_end, row_axis)

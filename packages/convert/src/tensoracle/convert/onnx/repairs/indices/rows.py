"""Where one node puts an axis of its operand, so that a caller's row can be followed to the outputs."""

import enum
from collections.abc import Sequence

import onnx_ir as ir

from tensoracle.convert.onnx.graph.dependence import subgraphs
from tensoracle.convert.onnx.graph.folding import Folder
from tensoracle.convert.onnx.graph.matching import is_op, operand, operands, permutation, rank, size
from tensoracle.convert.onnx.repairs.batch_first import RECURRENT
from tensoracle.convert.onnx.repairs.indices.lookups import starts_with_own_row


class Gone(enum.Enum):
    LOST = enum.auto()
    """It is not known where the rows are."""
    MIXED = enum.auto()
    """One row of the operand may affect another row of the result."""


Place = int | Gone
# They work along the axis that an attribute names, which has this default.
_ALONG_AN_AXIS = {
    **dict.fromkeys(("Concat", "Split", "GatherElements", "Scatter", "ScatterElements"), 0),
    **dict.fromkeys(("Softmax", "LogSoftmax", "Hardmax", "TopK", "LpNormalization"), -1),
    **dict.fromkeys(("LayerNormalization", "RMSNormalization"), -1),
}
# They treat the first axis as the batch, and may mix along any other.
_BY_BATCH = (
    "Conv",
    "Pool",
    "Normalization",
    "Attention",
    "Resize",
    "GridSample",
    "Pad",
    "Tile",
    "Trilu",
    "Depth",
)


def _counted(axes: Sequence[int], count: int | None) -> list[int]:
    """From the front. With an unknown count, a negative axis is taken to be behind the rows."""
    return [axis + count if axis < 0 and count else axis for axis in axes if axis >= 0 or count]


def _listed_axes(node: ir.Node, position: int, folder: Folder) -> Sequence[int] | None:
    """From the attribute or the operand. Empty if there is neither, and None if they are not constant."""
    if "axes" in node.attributes:
        return node.attributes.get_ints("axes", ())
    value = operand(node, position)
    array = folder.value_of(value) if value else None
    return () if value is None else None if array is None else array.ravel().tolist()


def _without(removed: Sequence[int], axis: int, *, keeps_them: bool) -> Place:
    return (
        Gone.MIXED if axis in removed else axis if keeps_them else axis - sum(one < axis for one in removed)
    )


def _reshaped(source: ir.Value, result: ir.Value, axis: int) -> Place:
    """Rows that come first stay in their order, even where their axis is merged with the next or split from it."""
    if axis == 0:
        return 0
    if (
        source.shape is None
        or result.shape is None
        or axis >= len(source.shape)
        or source.shape.is_unknown_dim(axis)
    ):
        return Gone.LOST
    if source.shape[: axis + 1] == result.shape[: axis + 1]:
        return axis
    same = [own for own, length in enumerate(result.shape) if length == source.shape[axis]]
    return same[0] if len(same) == 1 else Gone.LOST


def _through_listed_axes(node: ir.Node, result: ir.Value, axis: int, folder: Folder) -> Place:
    op, source = node.op_type, operands(node)[0]
    listed = _listed_axes(node, 3 if op == "Slice" else 1, folder)
    if listed is None:
        return Gone.LOST
    if op == "Unsqueeze":
        for added in sorted(_counted(listed, rank(result))):
            axis += added <= axis
        return axis
    if not listed:
        return _reshaped(source, result, axis) if op == "Squeeze" else Gone.MIXED
    keeps_them = op != "Squeeze" and bool(node.attributes.get_int("keepdims", 1))
    return _without(_counted(listed, rank(source)), axis, keeps_them=keeps_them)


def _through_gather(node: ir.Node, index: int, axis: int) -> Place:
    table, indices = operands(node)
    along = _counted([node.attributes.get_int("axis", 0)], rank(table))
    if index == 1:
        return axis + along[0] if along else Gone.LOST
    if not along or axis < along[0]:
        return axis
    count = rank(indices)
    return Gone.MIXED if axis == along[0] else Gone.LOST if count is None else axis + count - 1


def _through_tuples(node: ir.Node, index: int, axis: int) -> Place:
    """A GatherND or a ScatterND. The axes of the table behind those that a tuple indexes are carried along."""
    indices, shared = operands(node)[1], node.attributes.get_int("batch_dims", 0)
    count, width, writes = rank(indices), size(indices, -1), is_op(node, "ScatterND")
    if (
        (index, writes) in ((0, True), (1, False))
        or axis < shared
        or (axis == 0 and starts_with_own_row(indices))
    ):
        return axis
    # The result of a GatherND has the axes of the indices but their last, and then the table's that are left.
    if count and width and index == 0 and axis >= shared + width:
        return axis - shared - width + count - 1
    # A ScatterND's updates have those same axes, and its result has the table's.
    if count and width and index == 2 and axis >= count - 1:
        return axis - (count - 1) + width
    return Gone.MIXED


def _through_einsum(node: ir.Node, index: int, axis: int) -> Place:
    given, _, wanted = node.attributes.get_string("equation", "").replace(" ", "").partition("->")
    letters = given.split(",")[index]
    if "." in letters[: axis + 1] + wanted or not wanted:
        return 0 if axis == 0 and letters[0] == wanted[:1] else Gone.LOST
    return wanted.index(letters[axis]) if axis < len(letters) and letters[axis] in wanted else Gone.MIXED


def follow_rows(node: ir.Node, index: int, result: ir.Value, axis: int, folder: Folder) -> Place:
    """The axis of `result` that holds what is along `axis` of the node's operand `index`."""
    op, source = node.op_type, node.inputs[index]
    assert source is not None
    count = rank(source)
    if node.domain or subgraphs(node):
        return Gone.MIXED
    if op == "Transpose":
        order = permutation(node) or list(range(count or 0))[::-1]
        return order.index(axis) if axis in order else Gone.LOST
    if op in ("GatherND", "ScatterND"):
        return _through_tuples(node, index, axis)
    if op == "Gather":
        return _through_gather(node, index, axis)
    if op == "Einsum":
        return _through_einsum(node, index, axis)
    if op in RECURRENT:
        # The batch is the second axis of the sequence and of the states, and the third of the first result.
        return (2 if result.index() == 0 else 1) if axis == (0 if index == 4 else 1) else Gone.MIXED
    if op in ("Reshape", "Flatten"):
        return Gone.MIXED if index else _reshaped(source, result, axis)
    if op in ("Squeeze", "Unsqueeze", "Slice", "CumSum") or op.startswith("Reduce"):
        return Gone.MIXED if index else _through_listed_axes(node, result, axis, folder)
    if op in ("ArgMax", "ArgMin"):
        removed = _counted([node.attributes.get_int("axis", 0)], count)
        return _without(removed, axis, keeps_them=bool(node.attributes.get_int("keepdims", 1)))
    if op in _ALONG_AN_AXIS:
        return _without(
            _counted([node.attributes.get_int("axis", _ALONG_AN_AXIS[op])], count), axis, keeps_them=True
        )
    if op == "Gemm" and index < 2:
        # A is summed along axis 1 and B along axis 0, unless it is transposed. The other axis is the result's `index`.
        summed = 1 - index if not node.attributes.get_int(f"trans{'AB'[index]}", 0) else index
        return Gone.MIXED if axis == summed else index
    if (op == "MatMul" and count and axis == max(count - 1 - index, 0)) or (
        axis and any(map(op.__contains__, _BY_BATCH))
    ):
        return Gone.MIXED
    # Broadcasting adds axes in front.
    return axis + max((rank(result) or 0) - count, 0) if count and op != "OneHot" else axis

"""What a model does with each input, as far as that limits the values that can be made up for it."""

from collections.abc import Iterator
from dataclasses import dataclass

import onnx_ir as ir

from tensoracle.convert.onnx.graph.dependence import MOVING
from tensoracle.convert.onnx.graph.matching import is_op, size
from tensoracle.convert.onnx.repairs.indices.lookups import lookup_of

# By operator, the operand that must be positive: a divisor, a variance, a scale, or the lengths of sequences.
_POSITIVE = {
    **dict.fromkeys(("Log", "Sqrt", "Reciprocal", "Pow"), 0),
    **dict.fromkeys(("Div", "Mod", "ReverseSequence", "QuantizeLinear", "DequantizeLinear"), 1),
    **dict.fromkeys(("RNN", "GRU", "LSTM", "BatchNormalization"), 4),
    "Attention": 6,
}


@dataclass(frozen=True)
class Role:
    is_positive: bool
    table_size: int | None
    """The least size of the tables that it indexes, if it indexes any and all have a fixed size."""
    is_written_to: bool
    """Whether it gives the places that a scatter writes to. Of two writes to one place, either may win."""


def _uses(value: ir.Value) -> Iterator[tuple[ir.Node, int]]:
    """Those of its elements, wherever they are moved or cast first."""
    seen, waiting = {value}, [value]
    while waiting:
        for node, index in waiting.pop().uses():
            if is_op(node, "Cast", *MOVING) and (index == 0 or is_op(node, "Concat")):
                waiting += set(node.outputs) - seen
                seen.update(node.outputs)
            else:
                yield node, index


def _role(value: ir.Value) -> Role:
    uses = list(_uses(value))
    lookups = [lookup for node, index in uses if (lookup := lookup_of(node)) and lookup.position == index]
    sizes = [
        size(lookup.table, lookup.axis + offset) or 0
        for lookup in lookups
        for offset in range(size(lookup.indices, -1) or 1 if lookup.has_tuples else 1)
    ]
    return Role(
        is_positive=any(not node.domain and _POSITIVE.get(node.op_type) == index for node, index in uses),
        table_size=min(sizes, default=0) or None,
        is_written_to=any(lookup.writes for lookup in lookups),
    )


def input_roles(model: ir.Model) -> dict[str, Role]:
    return {str(value.name): _role(value) for value in model.graph.inputs}

"""How far the effect of each lookup's bad index spreads through the main graph.

A set of lookups is an integer with one bit for each, so that one walk over the graph serves all of them.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import onnx_ir as ir

from tensoracle.convert.onnx.graph.dependence import reads_values, subgraphs
from tensoracle.convert.onnx.graph.element_types import FLOATS
from tensoracle.convert.onnx.graph.folding import Folder
from tensoracle.convert.onnx.graph.matching import is_op, operands, scalar
from tensoracle.convert.onnx.repairs.indices.lookups import SCATTERS
from tensoracle.convert.onnx.repairs.indices.rows import Gone, follow_rows

# A NaN in any operand is sure to give one in the result, however TensorRT fuses them. Relu, Max, Clip, Where and
# Attention are among those that may swallow it, and Slice and Gather may leave it out.
_KEEPING_NAN = {
    *(
        "Add",
        "Sub",
        "Mul",
        "Div",
        "Sum",
        "Neg",
        "Abs",
        "Sqrt",
        "Reciprocal",
        "Gelu",
        "MatMul",
        "Gemm",
        "Cast",
    ),
    *(
        "Identity",
        "Dropout",
        "Reshape",
        "Flatten",
        "Squeeze",
        "Unsqueeze",
        "Transpose",
        "Concat",
        "Expand",
        "Tile",
    ),
    *("LayerNormalization", "RMSNormalization", "ReduceSum", "ReduceMean", "ReduceL2", "Softmax", "Tanh"),
}


@dataclass
class Effect:
    """On one value."""

    reached: int = 0
    """The lookups that it depends on."""
    sure: int = 0
    """Those from whose result a NaN is sure to arrive."""
    mixed: int = 0
    """Those for which one row of the indices may affect several rows."""
    rows: dict[int, int] = field(default_factory=lambda: defaultdict(int))
    """For an axis, those whose rows lie along it."""
    lost: dict[str, int] = field(default_factory=lambda: defaultdict(int))
    """For the name of a size, those whose rows were last seen along an axis of that size."""

    def settle(self) -> None:
        """Rows that arrive along two axes have been mixed, as in `x @ x.T`."""
        seen = 0
        for lookups in self.rows.values():
            self.mixed |= seen & lookups
            seen |= lookups

    @property
    def by_row(self) -> int:
        """The lookups for which each row of this value depends on that row of the indices alone."""
        return self.rows.get(0, 0) & ~self.mixed


def _keeps_nan(node: ir.Node) -> bool:
    if is_op(node, "Mul") and any(scalar(value) == 0 for value in operands(node)):
        return False
    return is_op(node, *_KEEPING_NAN) and node.outputs[0].dtype in FLOATS.values()


def _captured(node: ir.Node) -> Iterator[ir.Value]:
    """The values whose elements its subgraphs read."""
    for graph in subgraphs(node):
        yield from graph.outputs
        for inner in graph.all_nodes():
            yield from (
                value for index, value in enumerate(inner.inputs) if value and reads_values(inner, index)
            )


def _size_names(value: ir.Value | None) -> list[str | None]:
    sizes = value.shape if value is not None and value.shape is not None else ()
    return [None if isinstance(size, int) else size.value for size in sizes]


def _pass_on(
    node: ir.Node, index: int, given: Effect, effects: dict[ir.Value, Effect], folder: Folder
) -> None:
    for result in node.outputs:
        effect = effects[result]
        effect.reached |= given.reached
        effect.mixed |= given.mixed
        if result is node.outputs[0] and _keeps_nan(node):
            effect.sure |= given.sure
        lost = list(given.lost.items())
        for axis, lookups in given.rows.items():
            place = follow_rows(node, index, result, axis, folder)
            if isinstance(place, int):
                effect.rows[place] |= lookups
            elif place == Gone.MIXED:
                effect.mixed |= lookups
            else:
                lost += [(name, lookups) for name in _size_names(node.inputs[index])[axis : axis + 1] if name]
        names = _size_names(result)
        for name, lookups in lost:
            if names.count(name) == 1:
                effect.rows[names.index(name)] |= lookups
            else:
                effect.lost[name] |= lookups


def spread(
    graph: ir.Graph, seeds: Mapping[ir.Value, Effect], folder: Folder
) -> tuple[dict[ir.Value, Effect], int]:
    """The effect on each value, and the lookups whose NaN could do harm: steer a scatter, or keep a loop turning."""
    effects, harmful = defaultdict(Effect, seeds), 0
    for node in graph:
        for index, value in enumerate(node.inputs):
            if value is not None and value in effects and reads_values(node, index):
                _pass_on(node, index, effects[value], effects, folder)
                if subgraphs(node) or (is_op(node, *SCATTERS) and value.dtype not in FLOATS.values()):
                    harmful |= effects[value].reached
        for given in [effects[value] for value in _captured(node) if value in effects]:
            harmful |= given.reached
            for result in node.outputs:
                effects[result].reached |= given.reached
                # The branches of an If are taken to leave the rows first, as the model's other operators do.
                kept = given.by_row if is_op(node, "If") else 0
                effects[result].rows[0] |= kept
                effects[result].mixed |= given.reached & ~kept
        for result in filter(effects.__contains__, node.outputs):
            effects[result].settle()
    return effects, harmful

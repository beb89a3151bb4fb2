"""The values that a model computes from constants and fixed sizes alone, by onnx's reference evaluator."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from tensoracle.convert.onnx.graph.dependence import Dataflow, subgraphs
from tensoracle.convert.onnx.graph.matching import constant, is_op, made_by

RANDOM = (
    "RandomUniform",
    "RandomUniformLike",
    "RandomNormal",
    "RandomNormalLike",
    "Multinomial",
    "Bernoulli",
)
_VARYING = -1


def _sizes(node: ir.Node) -> NDArray[np.int64] | None:
    """The result of a Shape, with _VARYING for each size that is not fixed."""
    shape = node.inputs[0].shape if node.inputs[0] else None
    if shape is None:
        return None
    sizes = shape[node.attributes.get_int("start", 0) : node.attributes.get_int("end")]
    return np.array([size if isinstance(size, int) else _VARYING for size in sizes], np.int64)


class Folder:
    def __init__(self, model: ir.Model, flow: Dataflow) -> None:
        self._opsets, self._flow = dict(model.opset_imports), flow
        self._results: dict[ir.Node, Sequence[NDArray[Any]] | None] = {}

    def value_of(self, value: ir.Value) -> NDArray[Any] | None:
        """None if it depends on the inputs, or the evaluator cannot compute it."""
        node, index = value.producer(), value.index()
        if (known := constant(value)) is not None or node is None or index is None:
            return known
        if value in self._flow.from_values:
            return None
        if node not in self._results:
            self._results[node] = self._compute(node)
        results = self._results[node]
        return None if results is None else results[index]

    def _compute(self, node: ir.Node) -> Sequence[NDArray[Any]] | None:
        if node.domain or subgraphs(node) or is_op(node, *RANDOM):
            return None
        if is_op(node, "Shape"):
            sizes = _sizes(node)
            return None if sizes is None or _VARYING in sizes else [sizes]
        given = {value: self.value_of(value) for value in node.inputs if value is not None}
        first, like = (*node.inputs, None, None)[:2]
        if is_op(node, "CastLike") and like is not None and like.dtype is not None:
            given[like] = np.zeros(0, like.dtype.numpy()) if given[like] is None else given[like]
        # A fixed size may be picked from a shape that has varying ones too.
        shape = first and is_op(node, "Gather", "Slice") and made_by(first, "Shape")
        if first and shape:
            given[first] = _sizes(shape)
        if any(array is None for array in given.values()):
            return None
        results = self._evaluate(node, {str(value.name): array for value, array in given.items()})
        return None if results is None or (shape and _VARYING in results[0]) else results

    def _evaluate(self, node: ir.Node, operands: dict[str, Any]) -> list[NDArray[Any]] | None:
        from onnx.reference import ReferenceEvaluator

        if is_op(node, "Erf"):
            # The evaluator's has the digits of float32 only.
            return [np.vectorize(math.erf, [one.dtype])(one) for one in operands.values()]
        inputs, outputs = (
            [onnx.ValueInfoProto(name=name) for name in names]
            for names in (operands, [value.name for value in node.outputs])
        )
        graph = onnx.helper.make_graph([ir.serde.serialize_node(node)], "folded", inputs, outputs)
        try:
            with np.errstate(all="ignore"):
                return list(map(np.asarray, ReferenceEvaluator(graph, self._opsets).run(None, operands)))
        # It raises whatever NumPy does.
        except Exception:
            return None

"""The shapes of a model's values as numbers, also where they vary."""

from collections.abc import Mapping

import onnx_ir as ir

from tensoracle.convert.onnx.graph.inferring import infer_node
from tensoracle.convert.onnx.graph.target import Target
from tensoracle.convert.onnx.graph.usual_sizes import UsualSizes

Shape = tuple[int, ...]
# No fixed size is likely to be a multiple of one of them.
_PRIMES = (10007, 10009, 10037, 10039, 10061, 10067, 10069, 10079, 10091, 10093, 10099, 10103)
_MOST_INFERRED = 16


def _evaluate(shape: ir.Shape | None, sizes: Mapping[str, int]) -> Shape | None:
    try:
        return None if shape is None else tuple(shape.evaluate(sizes).numpy())
    # An axis may have any name, and not all are formulas.
    except (ValueError, SyntaxError, TypeError):
        return None


class Sizes:
    def __init__(self, model: ir.Model, target: Target) -> None:
        self._model, self._inferred = model, UsualSizes(model, target)
        self._usual = {
            str(axis.value): size
            for value in model.graph.inputs
            for axis, size in zip(value.shape or (), target.usual.get(str(value.name), ()), strict=False)
            if not isinstance(axis, int) and axis.value
        }
        self._unlike = dict(zip(self._usual, _PRIMES, strict=False))

    def declared(self, value: ir.Value, depth: int = _MOST_INFERRED) -> ir.Shape | None:
        """Earlier passes leave the shapes of some of their results out."""
        if value.shape is None and depth and (node := value.producer()):
            for operand in filter(None, node.inputs):
                self.declared(operand, depth - 1)
            infer_node(node, self._model.opset_imports[""])
        return value.shape

    def generic(self, value: ir.Value) -> Shape | None:
        """With a large prime for each axis of the inputs that varies. Sizes that are equal here always are."""
        return _evaluate(self.declared(value), self._unlike)

    def usual(self, value: ir.Value) -> Shape | None:
        """At the inputs' usual shapes."""
        return _evaluate(self.declared(value), self._usual) or self._inferred.shape(value)

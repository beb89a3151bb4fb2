"""The shapes of a model's values as numbers, also where they vary."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

import onnx_ir as ir

from tensoracle.convert.onnx.graph.inferring import computed_values, infer_node
from tensoracle.convert.onnx.graph.target import Target
from tensoracle.convert.onnx.graph.usual_sizes import UsualSizes

Shape = tuple[int, ...]
# No fixed size is likely to be a multiple of a prime so large.
_FIRST_PRIME = 10007
_MOST_INFERRED = 16


def _evaluate(shape: ir.Shape | None, sizes: Mapping[str, int]) -> Shape | None:
    if shape is None or shape.has_unknown_dim():
        return None
    try:
        if not shape.is_static():
            shape = shape.evaluate({name: sizes[name] for name in sorted(shape.free_symbols())})
        return tuple(shape.numpy())
    # An axis may have any name, and not all are formulas.
    except (ValueError, SyntaxError, TypeError, KeyError):
        return None


def smallest_sizes(model: ir.Model, target: Target) -> "Sizes | None":
    """Those of the smallest profile, if there are several. All share one graph, so a kernel must pay there too."""
    is_other = target.least and target.least != target.usual
    return Sizes(model, replace(target, usual=target.least)) if is_other else None


class Sizes:
    """Make it before a pass changes the model."""

    def __init__(self, model: ir.Model, target: Target) -> None:
        self._model, self._inferred = model, UsualSizes(model, target)
        self._values = [*model.graph.inputs, *computed_values(model)]
        primes = (own for own in itertools.count(_FIRST_PRIME) if all(own % one for one in range(2, 1000)))
        self._unlike: dict[str, int] = defaultdict(lambda: next(primes))

    def declared(self, value: ir.Value, depth: int = _MOST_INFERRED) -> ir.Shape | None:
        """Earlier passes leave the shapes of some of their results out."""
        if value.shape is None and depth and (node := value.producer()):
            for operand in filter(None, node.inputs):
                self.declared(operand, depth - 1)
            infer_node(node, self._model.opset_imports[""])
        return value.shape

    def generic(self, value: ir.Value) -> Shape | None:
        """With a large prime for each name of an axis that varies. Sizes that are equal here always are."""
        return _evaluate(self.declared(value), self._unlike)

    def usual(self, value: ir.Value) -> Shape | None:
        """At the inputs' usual shapes."""
        shape = self.declared(value)
        return _evaluate(shape, {}) or self._inferred.shape(value) or _evaluate(shape, self._usual_of_names)

    @functools.cached_property
    def _usual_of_names(self) -> dict[str, int]:
        """Shape inference does not get far in some models, whose exporter has named the axes throughout."""
        return {
            str(axis.value): size
            for value in self._values
            for axis, size in zip(value.shape or (), self._inferred.shape(value) or (), strict=False)
            if not isinstance(axis, int)
        }

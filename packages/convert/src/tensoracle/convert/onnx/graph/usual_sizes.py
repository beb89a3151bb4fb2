"""The sizes that a model's tensors have in its usual call. They may decide a graph's speed, and never its answer."""

import functools
import math

import onnx_ir as ir

from tensoracle.convert.onnx.graph.inferring import computed_values, infer_shapes_anew
from tensoracle.convert.onnx.graph.target import Target


class UsualSizes:
    """Make it before a pass changes the model, and ask only about the values that were there then."""

    def __init__(self, model: ir.Model, target: Target) -> None:
        self._probe, self._values = model.clone(), [*model.graph.inputs, *computed_values(model)]
        self._usual = target.usual

    @functools.cached_property
    def _inferred(self) -> dict[ir.Value, ir.Shape | None]:
        probe = self._probe
        for value in probe.graph.inputs:
            if value.name in self._usual:
                value.shape = ir.Shape(self._usual[str(value.name)])
        infer_shapes_anew(probe)
        shapes = [value.shape for value in (*probe.graph.inputs, *computed_values(probe))]
        return dict(zip(self._values, shapes, strict=True))

    def shape(self, value: ir.Value) -> tuple[int, ...] | None:
        """None if it is not known."""
        shape = value.shape if value.shape is not None and value.shape.is_static() else None
        shape = self._inferred.get(value) if shape is None else shape
        return tuple(shape.numpy()) if shape is not None and shape.is_static() else None

    def elements(self, value: ir.Value) -> int | None:
        return None if (shape := self.shape(value)) is None else math.prod(shape)

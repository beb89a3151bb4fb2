"""The sizes that a model's tensors have in its usual call. They may decide a graph's speed, and never its answer."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace

import onnx_ir as ir

from tensoracle.convert.onnx.graph.inferring import computed_values, infer_shapes_anew
from tensoracle.convert.onnx.graph.matching import all_nodes_of
from tensoracle.convert.onnx.graph.target import Target

_AXES = "tensoracle.usual_axes"


def _as_key(usual: Mapping[str, Sequence[int]]) -> str:
    return f"{_AXES} {sorted((name, tuple(shape)) for name, shape in usual.items())}"


class UsualSizes:
    """Make it before a pass changes the model. Of a later value, it knows only the axes that have old names."""

    def __init__(self, model: ir.Model, target: Target) -> None:
        self._probe, self._values = model.clone(), [*model.graph.inputs, *computed_values(model)]
        self._usual, self._axes = target.usual, model.meta.get(_as_key(target.usual), {})

    def _by_names(self, shape: ir.Shape | None) -> tuple[int, ...] | None:
        sizes = [own if isinstance(own, int) else self._axes.get(own.value) for own in shape or ()]
        return None if shape is None or None in sizes else tuple(sizes)

    @functools.cached_property
    def inferred(self) -> dict[ir.Value, ir.Shape | None]:
        probe = self._probe
        for value in probe.graph.inputs:
            if value.name in self._usual:
                value.shape = ir.Shape(self._usual[str(value.name)])
        for value in (value for node in probe.graph if node.domain for value in node.outputs):
            value.shape = value.shape if (known := self._by_names(value.shape)) is None else ir.Shape(known)
        # Before release 1.24, onnx infers no shape for it.
        for node in all_nodes_of(probe, "GroupNormalization"):
            node.op_type = "Identity"
            node.resize_inputs(1)
            node.attributes.clear()
        infer_shapes_anew(probe)
        shapes = [value.shape for value in (*probe.graph.inputs, *computed_values(probe))]
        return dict(zip(self._values, shapes, strict=True))

    def shape(self, value: ir.Value) -> tuple[int, ...] | None:
        """None if it is not known."""
        known = self._by_names(value.shape)
        return self._by_names(self.inferred.get(value)) if known is None else known


def note_usual_axes(model: ir.Model, target: Target) -> None:
    """Call it before the passes, since no shape can be inferred through a call of a kernel."""
    for usual in (own for own in (target.usual, target.least) if own and _as_key(own) not in model.meta):
        inferred = UsualSizes(model, replace(target, usual=usual)).inferred
        model.meta[_as_key(usual)] = {
            axis.value: size
            for value, shape in inferred.items()
            for axis, size in zip(value.shape or (), shape or (), strict=False)
            if not isinstance(axis, int) and axis.value and isinstance(size, int)
        }

"""Resizes that TensorRT lacks become lookups along each axis.

    before:  Resize<antialias=1>(x [N, C, H, W])                           [N, C, h, w]
    after:   for each axis, ReduceSum(Gather(x, places [h, taps]) * weights [h, taps])

    before:  Resize<mode="nearest", coordinate_transformation_mode="tf_half_pixel_for_nn">(x)
    after:   for each axis, Gather(x, the nearest place to (i + 0.5) / scale)

The places and weights are computed from the shapes, so the sizes may vary.
"""

from collections.abc import Iterator

import onnx_ir as ir

from tensoracle.convert.onnx.graph.element_types import FLOAT
from tensoracle.convert.onnx.graph.layout import Size, clamp, count_to, integers, length, take
from tensoracle.convert.onnx.graph.matching import all_nodes_of, constant, rank, size
from tensoracle.convert.onnx.graph.replacing import Replacement, replace_each
from tensoracle.convert.onnx.graph.resampling import antialiased, back_from_float, real
from tensoracle.convert.onnx.graph.terms import INT64, Term, where
from tensoracle.convert.onnx.precision.rules import PART_OF_A_FORMULA

_TRANSFORM = "coordinate_transformation_mode"
_LACKING_TRANSFORMS = ("tf_half_pixel_for_nn", "half_pixel_symmetric")


def _axes(new: Replacement, count: int) -> Iterator[tuple[int, Size, Term]]:
    """Each axis that may change, with its new size and its scale."""
    x, scales, sizes = new[0], new.optional(2), new.optional(3)
    axes = [axis % count for axis in new.attribute("axes", range(count))]
    if sizes is None or size(sizes.value, 0) == 0:
        assert scales is not None
        known = constant(scales.value)
        factors = {
            axis: take(scales, integers(x, place), 0) if known is None else real(x, float(known[place]))
            for place, axis in enumerate(axes)
            if known is None or known[place] != 1
        }
        rounding = 0.0
    else:
        known, result = constant(sizes.value), new.old.outputs[0]
        wanted: dict[int, Size] = {
            axis: sizes.apply("Gather", place) if known is None else int(known[place])
            for place, axis in enumerate(axes)
        }
        factors = {axis: real(x, own) / real(x, length(x, axis)) for axis, own in wanted.items()}
        if (policy := new.attribute("keep_aspect_ratio_policy", "stretch")) == "stretch":
            for axis, own in wanted.items():
                shapes = x.value.shape, result.shape
                if not (shapes[0] and shapes[1] and shapes[0][axis] == shapes[1][axis]) or shapes[
                    0
                ].is_unknown_dim(axis):
                    yield axis, size(result, axis) or own, factors[axis]
            return
        first, *others = factors.values()
        factors, rounding = (
            dict.fromkeys(axes, first.apply("Min" if policy == "not_larger" else "Max", *others)),
            0.5,
        )
    for axis, factor in factors.items():
        computed = (real(x, length(x, axis)) * factor + rounding).apply("Floor").cast(INT64)
        yield axis, size(new.old.outputs[0], axis) or computed, factor


def _centres(transform: str, places: Term, old: Term, new: Term, scale: Term) -> Term:
    """The coordinates in the operand of the result's `places`."""
    if transform == "align_corners":
        return places * (old - 1) / (new - 1).apply("Max", 1)
    if transform == "asymmetric":
        return places / scale
    middles = (places + 0.5) / scale
    if transform == "pytorch_half_pixel":
        return where(new > 1, middles - 0.5, 0)
    if transform == "half_pixel_symmetric":
        return old / 2 * (1 - new / (scale * old)) + middles - 0.5
    return middles if transform == "tf_half_pixel_for_nn" else middles - 0.5


def _nearest(centres: Term, mode: str) -> Term:
    if mode in ("floor", "ceil"):
        return centres.apply(mode.title())
    return (centres + 0.5).apply("Floor") if mode == "round_prefer_ceil" else (centres - 0.5).apply("Ceil")


def _resize(new: Replacement) -> Term | None:
    x, mode, transform = new[0], new.attribute("mode", "nearest"), new.attribute(_TRANSFORM, "half_pixel")
    if (count := rank(x.value)) is None or transform == "tf_crop_and_resize":
        return None
    result = x if mode == "nearest" else x.cast(FLOAT)
    for axis, results, scale in _axes(new, count):
        sizes = (real(x, own) for own in (count_to(x, results), length(x, axis), results))
        centres = _centres(transform, next(sizes), next(sizes), next(sizes), scale)
        if mode == "nearest":
            places = _nearest(centres, new.attribute("nearest_mode", "round_prefer_floor")).cast(INT64)
            result = take(result, clamp(places, 0, length(x, axis) - 1), axis)
            continue
        cubic = new.attribute("cubic_coeff_a", -0.75) if mode == "cubic" else None
        step = 1 / scale if new.attribute("antialias") else real(x, 1)
        inside = bool(new.attribute("exclude_outside"))
        result = antialiased(result, axis, count, centres, step, results, cubic=cubic, inside=inside)
    return result if mode == "nearest" else back_from_float(result, x.dtype)


def write_out_resizes(model: ir.Model) -> bool:
    nodes = [
        node
        for node in all_nodes_of(model, "Resize")
        if node.attributes.get_int("antialias", 0)
        or node.attributes.get_string(_TRANSFORM) in _LACKING_TRANSFORMS
    ]
    return replace_each(model, nodes, _resize, [PART_OF_A_FORMULA])

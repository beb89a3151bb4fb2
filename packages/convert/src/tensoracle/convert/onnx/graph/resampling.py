"""Formulas in which each result along an axis is a weighted sum of a few elements, its taps."""

import numpy as np
import onnx_ir as ir

from tensoracle.convert.onnx.graph.element_types import FLOAT
from tensoracle.convert.onnx.graph.layout import (
    Size,
    clamp,
    count_to,
    integers,
    length,
    squeeze,
    take,
    unsqueeze,
)
from tensoracle.convert.onnx.graph.terms import INT64, Term, where


def sum_taps(x: Term, axis: int, rank: int, places: Term, weights: Term) -> Term:
    """`places` and `weights` are [results, taps]. A tap of no weight may be anywhere, and hides an infinity there."""
    taps = take(x, clamp(places, 0, length(x, axis) - 1), axis)
    weights = unsqueeze(weights.cast(x.dtype), *range(2, rank - axis + 1))
    return squeeze(where(weights.equals(0), 0, taps * weights).reduce("ReduceSum", [axis + 1]), axis + 1)


def _kernel(distance: Term, cubic: float | None) -> Term:
    """The triangle, or Keys's cubic with that coefficient."""
    if cubic is None:
        return (1 - distance).apply("Max", 0)
    near = ((cubic + 2) * distance - (cubic + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * cubic
    return where(distance < 1, near, where(distance < 2, far, 0))


def antialiased(
    x: Term,
    axis: int,
    rank: int,
    centres: Term,
    step: Term,
    count: Size,
    *,
    cubic: float | None,
    inside: bool,
) -> Term:
    """A resize whose filter widens with the `step` between the `count` results, as in Pillow.

    `centres` are the results' coordinates in `x`. With `inside`, taps beyond the edge have no weight; otherwise they
    repeat the edge.
    """
    size, reach = length(x, axis), 1 if cubic is None else 2
    # The step is at most size / (count - 1). The number of taps is a shape, so it is computed in integers.
    if isinstance(size, int) and isinstance(count, int):
        half: Size = reach * size // max(count - 1, 1) + reach
    else:
        half = integers(x, size) * reach / (integers(x, count) - 1).apply("Max", 1) + reach
    centres = unsqueeze(centres, 1)
    places = centres.apply("Floor").cast(INT64) + (count_to(x, half * 2 + 2) - half)
    weights = _kernel(abs(places.cast(FLOAT) - centres) / step.apply("Max", 1), cubic)
    if inside:
        weights = where(places.equals(clamp(places, 0, size - 1)), weights, 0)
    return sum_taps(x, axis, rank, places, weights / weights.reduce("ReduceSum", [1]))


def real(beside: Term, number: Size | float) -> Term:
    """As float32."""
    return number.cast(FLOAT) if isinstance(number, Term) else beside.like(np.array(number, np.float32))


def back_from_float(x: Term, dtype: ir.DataType) -> Term:
    """Integers are rounded, and held within their type's range."""
    if dtype.is_floating_point():
        return x.cast(dtype)
    return clamp(x + 0.5, dtype.min, dtype.max).apply("Floor").cast(dtype)

"""Terms that measure, reshape, cut and join tensors. A size is a number if it is fixed, or an int64 scalar."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir

from tensoracle.convert.onnx.graph.matching import size
from tensoracle.convert.onnx.graph.terms import INT64, Term

Size: TypeAlias = int | Term
# The key in a lookup's `meta` that says its indices are sure to be valid, so that it needs no guard.
IN_RANGE = "tensoracle.in_range"
# The operator set from which the axes of a Squeeze and an Unsqueeze are an operand.
_AXES_AS_OPERAND = 13


def integers(beside: Term, numbers: Any) -> Term:
    """An int64 constant, or `numbers` itself if it is a term. `beside` says where it goes."""
    return numbers if isinstance(numbers, Term) else beside.like(np.array(numbers, np.int64))


def length(x: Term, axis: int) -> Size:
    fixed = size(x.value, axis)
    return x.shape().apply("Gather", axis) if fixed is None else fixed


def _along(op: str, x: Term, axes: Sequence[int]) -> Term:
    if not axes:
        return x
    return (
        x.apply(op, axes=list(axes)) if x.writer.opset < _AXES_AS_OPERAND else x.apply(op, integers(x, axes))
    )


def unsqueeze(x: Term, *axes: int) -> Term:
    return _along("Unsqueeze", x, axes)


def squeeze(x: Term, *axes: int) -> Term:
    return _along("Squeeze", x, axes)


def concat(parts: Sequence[Term], axis: int) -> Term:
    return parts[0].apply("Concat", *parts[1:], axis=axis)


def vector(beside: Term, sizes: Sequence[Size]) -> Term:
    if all(isinstance(one, int) for one in sizes):
        return integers(beside, sizes)
    return concat(
        [unsqueeze(one, 0) if isinstance(one, Term) else integers(beside, [one]) for one in sizes], 0
    )


def reshape(x: Term, *sizes: Size) -> Term:
    """As in ONNX, a 0 keeps the size at its place."""
    return x.apply("Reshape", vector(x, sizes))


def transpose(x: Term, *order: int) -> Term:
    return x if list(order) == sorted(order) else x.apply("Transpose", perm=list(order))


def cut(x: Term, axis: int, start: Size, end: Size, step: int = 1) -> Term:
    return x.apply("Slice", *(vector(x, [one]) for one in (start, end, axis, step)))


def count_to(beside: Term, limit: Size) -> Term:
    """0, 1 and so on, below `limit`."""
    if isinstance(limit, int):
        return integers(beside, np.arange(limit))
    return integers(beside, 0).apply("Range", limit, 1)


def clamp(x: Term, low: Any, high: Any) -> Term:
    """Clip takes no integers before operator set 12."""
    return x.apply("Min", high).apply("Max", low)


def take(x: Term, indices: Term, axis: int, op: str = "Gather") -> Term:
    """A lookup with indices that are sure to be valid."""
    result = x.apply(op, indices.cast(INT64), axis=axis)
    node = result.value.producer()
    assert node is not None
    node.meta[IN_RANGE] = True
    return result


def zeros(beside: Term, shape: Term, dtype: ir.DataType) -> Term:
    return beside.like(np.zeros((), dtype.numpy())).apply("Expand", shape)

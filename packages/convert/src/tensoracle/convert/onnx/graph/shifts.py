"""Formulas for shifts of int32 or int64. A count that is negative, or beyond the type's width, shifts every bit out."""

import numpy as np

from tensoracle.convert.onnx.graph.layout import take
from tensoracle.convert.onnx.graph.terms import Term, where


def _power_of_two(count: Term) -> Term:
    """In the count's type, in which the highest bit and all above it wrap around."""
    table = np.array([*(1 << np.arange(64, dtype=np.uint64)).view(np.int64), 0]).astype(count.dtype.numpy())
    return take(count.like(table), where(count < 0, 64, count.apply("Min", 64)), 0)


def shift_left(x: Term, count: Term) -> Term:
    return x * _power_of_two(count)


def shift_right(x: Term, count: Term) -> Term:
    """A negative number is shifted as its complement is, so that the quotient is rounded down."""
    factor, size = _power_of_two(count), where(x < 0, -1 - x, x)
    shifted = where(factor > 0, size / factor.apply("Max", 1), 0)
    return where(x < 0, -1 - shifted, shifted)

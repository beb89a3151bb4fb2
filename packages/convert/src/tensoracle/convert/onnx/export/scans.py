"""Translations of running products, maxima and their like, each as a scan in log2(length) steps."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from tensoracle.convert.onnx.export.standing_in import stands_in, varies
from tensoracle.convert.onnx.export.translating import Translation, elementwise, term, translates
from tensoracle.convert.onnx.graph import formulas
from tensoracle.convert.onnx.graph.layout import count_to, length, take, unsqueeze
from tensoracle.convert.onnx.graph.terms import INT64, Term, where

# TensorRT takes no axis of 2^31 elements.
_MOST_LENGTH_BITS = 31
Join = Callable[[Sequence[Term], Sequence[Term]], Sequence[Term]]
"""From the states at an earlier place and at a later one, to that of both."""


def _scan(states: Sequence[Term], shape: ir.Shape | None, dim: int, join: Join) -> list[Term]:
    if shape:
        x, axis, count = states[0], dim % len(shape), shape[dim]
        places = count_to(x, length(x, axis))
        for step in range((count - 1).bit_length() if isinstance(count, int) else _MOST_LENGTH_BITS):
            earlier = places - 2**step
            joined = join([take(own, earlier.apply("Max", 0), axis) for own in states], states)
            is_first = unsqueeze(earlier < 0, *range(1, len(shape) - axis))
            states = [where(is_first, own, new) for own, new in zip(states, joined, strict=True)]
    return [own.apply("Identity") for own in states]


@elementwise("logcumsumexp")
def _logcumsumexp(x: Term, dim: int) -> Term:
    """No one shift suits every prefix, whose terms may all vanish beside a later one."""
    return _scan([x], x.value.shape, dim, lambda earlier, later: [formulas.logaddexp(later[0], earlier[0])])[
        0
    ]


@stands_in("logcumsumexp")
def _logcumsumexp_of_any_length(input: Any, dim: int) -> Any:
    """Every prefix is summed apart. TensorRT-RTX would take many minutes to build the 31 steps of a scan."""
    if not input.ndim or not varies(input.shape[dim]):
        return NotImplemented
    places = torch.arange(input.shape[dim], device=input.device)
    prefixes = torch.where(places <= places[:, None], input.movedim(dim, -1)[..., None, :], -torch.inf)
    return prefixes.logsumexp(-1).movedim(-1, dim)


@translates("cumprod")
def _cumprod(value: ir.Value, dim: int, dtype: Any = None) -> Term:
    x = term(value, in_fp32=True)
    x = x.cast(
        ir.DataType(dtype) if dtype not in (None, -1) else x.dtype if x.dtype.is_floating_point() else INT64
    )
    return _scan([x], value.shape, dim, lambda earlier, later: [earlier[0] * later[0]])[0]


def _running_extreme(beats: Callable[[Term, Term], Term]) -> Translation:
    """With its place. The later of two equal values wins, and a NaN wins over every number."""

    def join(earlier: Sequence[Term], later: Sequence[Term]) -> list[Term]:
        stays = beats(earlier[0], later[0])
        if earlier[0].dtype.is_floating_point():
            stays = formulas.both(formulas.either(stays, earlier[0].is_nan()), ~later[0].is_nan())
        return [where(stays, one, other) for one, other in zip(earlier, later, strict=True)]

    def translate(value: ir.Value, dim: int) -> tuple[ir.Value, ...]:
        x, count = term(value), len(value.shape or ())
        places = x.like(np.array(0))
        if count:
            places = unsqueeze(count_to(x, length(x, dim % count)), *range(1, count - dim % count))
        return tuple(
            own.value for own in _scan([x, places.apply("Expand", x.shape())], value.shape, dim, join)
        )

    return translate


translates("cummax")(_running_extreme(Term.__gt__))
translates("cummin")(_running_extreme(Term.__lt__))

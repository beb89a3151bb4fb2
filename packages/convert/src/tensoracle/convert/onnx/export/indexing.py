"""Translations and stand-ins of operators that only pick or place elements."""

from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch.fx.experimental.symbolic_shapes import guard_or_false

from tensoracle.convert.onnx.export.standing_in import StandIn, stands_in, varies
from tensoracle.convert.onnx.export.translating import term, translates
from tensoracle.convert.onnx.graph.terms import Term


@translates("diagonal", "diagonal_copy")
def _diagonal(value: ir.Value, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Term:
    """torch.onnx multiplies by an identity matrix, so an infinity beside the diagonal would make NaN on it."""
    x, count = term(value), len(value.shape or ())
    axes = [dim1 % count, dim2 % count]
    rows, columns = (x.shape().apply("Gather", np.array(axis)) for axis in axes)
    row, column = max(-offset, 0), max(offset, 0)
    length = (rows - row).apply("Min", columns - column).apply("Max", 0)
    # In the flattened matrix, the diagonal starts at (row, column) and goes on in steps of columns + 1.
    places = rows.like(0).apply("Range", length, 1) * (columns + 1) + (columns * row + column)
    matrices = x.apply("Transpose", perm=[axis for axis in range(count) if axis not in axes] + axes)
    return matrices.apply("Reshape", np.array([0] * (count - 2) + [-1])).apply("Gather", places, axis=-1)


@stands_in("squeeze")
def _squeeze(input: Any, dim: Any = None) -> Any:
    """PyTorch leaves an axis alone unless its size is 1. torch.onnx would remove it."""
    if dim is None or not input.ndim:
        return NotImplemented
    axes = list(dim) if isinstance(dim, list | tuple) else [dim]
    if all(guard_or_false(input.shape[axis] == 1) for axis in axes):
        return NotImplemented
    ones = [axis for axis in axes if guard_or_false(input.shape[axis] == 1)]
    return input.squeeze(ones) if ones else input


def _rolled(x: Any, axis: int, shift: Any) -> Any:
    size = x.shape[axis]
    places = (torch.arange(size, device=x.device) - shift) % size
    if x.is_complex():
        return torch.view_as_complex(torch.view_as_real(x).index_select(axis % x.ndim, places))
    return x.index_select(axis, places)


@stands_in("roll")
def _roll(input: Any, shifts: Any, dims: Any = ()) -> Any:
    """torch.onnx takes only fixed shifts."""
    shifts, dims = (own if isinstance(own, list | tuple) else [own] for own in (shifts, dims))
    if not varies(*shifts):
        return NotImplemented
    if not dims or dims[0] is None:
        return _rolled(input.flatten(), 0, shifts[0]).reshape(input.shape)
    for axis, shift in zip(dims, shifts, strict=True):
        input = _rolled(input, axis, shift)
    return input


def _shift_spectrum(sign: int) -> StandIn:
    def shift(input: Any, dim: Any = None) -> Any:
        axes = [dim] if isinstance(dim, int) else list(range(input.ndim) if dim is None else dim)
        return _roll(input, [sign * (input.shape[axis] // 2) for axis in axes], axes)

    return shift


stands_in("fft_fftshift")(_shift_spectrum(1))
stands_in("fft_ifftshift")(_shift_spectrum(-1))


@stands_in("take_along_dim")
def _take_along(input: Any, indices: Any, dim: int | None = None) -> Any:
    """torch's own broadcasts the two at the example's sizes."""
    if dim is None or not varies(*input.shape, *indices.shape):
        return NotImplemented
    axis = dim % input.ndim
    both = torch.broadcast_shapes(
        *((*own.shape[:axis], 1, *own.shape[axis + 1 :]) for own in (input, indices))
    )
    values, places = (own.expand(*both[:axis], -1, *both[axis + 1 :]) for own in (input, indices))
    return values.gather(axis, places)


def _reduce_by_index(name: str) -> StandIn:
    def combine(
        input: Any, dim: int, index: Any, source: Any, reduce: str, *, include_self: bool = True
    ) -> Any:
        if not input.ndim:
            return NotImplemented
        places = index[(..., *[None] * (input.ndim - 1 - dim % input.ndim))].expand_as(source)
        return getattr(input, name)(dim, places.long(), source, reduce, include_self=include_self)

    return combine


stands_in("index_reduce")(_reduce_by_index("scatter_reduce"))
stands_in("index_reduce_")(_reduce_by_index("scatter_reduce_"))

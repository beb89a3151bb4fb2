"""What happens to elements between a storage and the output. No I/O."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensoracle.convert.checkpoints.tree import PACKED_FLOAT4, Tensor, element_size
from tensoracle.core.dtypes import numpy_dtype

_HALF_RANGE = {"float16": 2.0**15, "bfloat16": 2.0**127, "float32": 2.0**127}
CAST_TARGETS = tuple(_HALF_RANGE)
_GATHER_BYTES = 4 << 20


def output_dtype(dtype: str, cast_to: str | None) -> str:
    return cast_to if cast_to and "float" in dtype and dtype != PACKED_FLOAT4 else dtype


def gather(tensor: Tensor, span: memoryview) -> Iterator[memoryview]:
    """A strided tensor's bytes in row-major order, a few MiB at a time. `span` starts at its first element."""
    width = element_size(tensor.dtype)
    axes = [
        (length, stride * width)
        for length, stride in zip(tensor.shape, tensor.strides, strict=True)
        if length > 1
    ]
    shape, strides = zip(*axes, strict=True)
    view: NDArray[Any] = np.ndarray(shape, f"u{width}", span, strides=strides)
    split = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) * width <= _GATHER_BYTES)
    step = _GATHER_BYTES // (math.prod(shape[split + 1 :]) * width)
    for outer in np.ndindex(*shape[:split]):
        for start in range(0, shape[split], step):
            # Copied first in the order of its memory, so that the reordering happens within the cache.
            block = view[outer][start : start + step].copy(order="K")
            yield np.ascontiguousarray(block).reshape(-1).view(np.uint8).data


def _to_float32_rounding_to_odd(values: NDArray[np.float64]) -> NDArray[np.float32]:
    """Keeps in the last bit that a value was inexact, so that rounding it once more is still correct."""
    nearest = values.astype(np.float32)
    inexact = (nearest != values) & np.isfinite(nearest)
    bits = nearest.view(np.uint32)
    bits -= inexact & (np.abs(nearest) > np.abs(values))
    bits |= inexact
    return nearest


def _cast(values: NDArray[Any], target: str) -> tuple[NDArray[Any], int]:
    with np.errstate(all="ignore"):
        if values.itemsize < 4:
            values = values.astype(np.float32)
        # ml_dtypes goes from float64 through float32, and would round twice.
        narrowed = (
            _to_float32_rounding_to_odd(values) if (values.itemsize, target) == (8, "bfloat16") else values
        )
        result = narrowed.astype(numpy_dtype(target), copy=False)
        # A value that overflows is beyond half of the target's range. These two passes allocate nothing.
        safe = _HALF_RANGE[target]
        if -safe < values.min() and values.max() < safe:
            return result, 0
        return result, int(np.count_nonzero(np.isinf(result) & np.isfinite(values)))


def transform(tensor: Tensor, data: memoryview, cast_to: str | None) -> tuple[memoryview, int]:
    """The output's bytes for some of a tensor's elements, and how many of them overflowed to infinity."""
    target = output_dtype(tensor.dtype, cast_to)
    if not (tensor.storage.big_endian or tensor.negated or tensor.conjugated or target != tensor.dtype):
        return data, 0
    is_complex = tensor.dtype == "complex64"
    width = 4 if is_complex else element_size(tensor.dtype)
    words = np.frombuffer(data, f"u{width}")
    if tensor.storage.big_endian:
        words = words.byteswap()
    sign = words.dtype.type(1 << 8 * width - 1)
    if tensor.negated:
        words = -words if "int" in tensor.dtype else words ^ sign
    if tensor.conjugated and is_complex:
        words = words.view(np.uint64) ^ np.uint64(1 << 63)
    if target == tensor.dtype:
        return words.view(np.uint8).data, 0
    values, overflowed = _cast(words.view(numpy_dtype(tensor.dtype)), target)
    return values.view(np.uint8).data, overflowed

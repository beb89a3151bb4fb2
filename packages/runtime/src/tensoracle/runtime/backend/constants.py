"""Arrays handed to TensorRT, which reads them only when it builds and never copies them before that."""

import functools
import weakref
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from tensoracle.core import ArgumentError
from tensoracle.core.dtypes import numpy_dtype
from tensoracle.runtime.backend.library import trt
from tensoracle.runtime.arrays.lossless import convert

# NumPy's or ml_dtypes' name for each member of trt.DataType.
_NAMES = {
    "FLOAT": "float32",
    "HALF": "float16",
    "BF16": "bfloat16",
    "FP8": "float8_e4m3fn",
    "E8M0": "float8_e8m0fnu",
    "FP4": "float4_e2m1fn",
    "INT4": "int4",
    "INT8": "int8",
    "UINT8": "uint8",
    "INT32": "int32",
    "INT64": "int64",
    "BOOL": "bool",
}
_MEMBERS = {name: member for member, name in _NAMES.items()}

# For each network: its arrays, each with the number of layers that the network had when it was handed over.
_held: weakref.WeakKeyDictionary[Any, list[tuple[int, NDArray[Any]]]] = weakref.WeakKeyDictionary()


def held_arrays(network: Any) -> list[tuple[int, NDArray[Any]]]:
    return _held.setdefault(network, [])


@functools.cache
def _numpy_name(dtype: np.dtype[Any]) -> str:
    """NumPy works the name out in Python each time, and a graph with no version asks on every open."""
    return dtype.name


def dtype_name(dtype: Any) -> str:
    """The NumPy name of a trt.DataType, or of anything that names a NumPy or ml_dtypes type."""
    if type(dtype).__name__ == "DataType":
        return _NAMES.get(dtype.name, str(dtype.name))
    try:
        return _numpy_name(numpy_dtype(dtype) if isinstance(dtype, str) else np.dtype(dtype))
    except TypeError:
        raise ArgumentError(
            f"{dtype!r} is not a tensor type; use a name such as 'float16' or 'int32'"
        ) from None


def tensorrt_dtype(dtype: DTypeLike) -> Any:
    """The trt.DataType for a NumPy or ml_dtypes type or its name. Raises ArgumentError if TensorRT has none."""
    name = dtype_name(dtype)
    if name not in _MEMBERS:
        raise ArgumentError(f"TensorRT has no {name}; pass dtype= with one of {', '.join(_MEMBERS)}")
    return getattr(trt.DataType, _MEMBERS[name])


def as_weights(network: Any, values: ArrayLike, dtype: DTypeLike | None = None) -> Any:
    """A trt.Weights, for layers such as a convolution, whose memory lives as long as `network`.

    `values` may have any strides, and any type that TensorRT has, bf16 and fp8 included. With `dtype` they are
    converted first. Raises ArgumentError for a type that TensorRT lacks, or a value that `dtype` cannot hold.
    """
    source = np.asarray(values)
    name = dtype_name(source.dtype if dtype is None else dtype)
    kind = tensorrt_dtype(name)
    # An array that can be written to is copied, so that reusing it cannot change the network.
    copy = source.flags.writeable or not source.flags.aligned
    array = convert(source, numpy_dtype(name), "the constant", copy=copy)
    if name in ("int4", "float4_e2m1fn"):
        nibbles = np.append(array.reshape(-1).view(np.uint8) & 15, np.zeros(source.size % 2, np.uint8))
        array = nibbles[0::2] | nibbles[1::2] << 4
    held_arrays(network).append((network.num_layers, array))
    return trt.Weights(kind, array.ctypes.data, source.size) if source.size else trt.Weights(kind)


def constant(network: Any, values: ArrayLike, dtype: DTypeLike | None = None) -> Any:
    """Adds a constant of the shape of `values` to `network`, and returns its tensor. See `as_weights`."""
    source = np.asarray(values)
    return network.add_constant(source.shape, as_weights(network, source, dtype)).get_output(0)

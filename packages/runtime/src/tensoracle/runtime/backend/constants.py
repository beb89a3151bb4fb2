"""Arrays handed to TensorRT, which reads them only when it builds and never copies them before that."""

import weakref
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from tensoracle.core import ArgumentError
from tensoracle.core.dtypes import numpy_dtype
from tensoracle.runtime.arrays.dtypes import MEMBERS, dtype_name
from tensoracle.runtime.arrays.lossless import convert
from tensoracle.runtime.backend.library import trt

# For each network: its arrays, each with the number of layers that the network had when it was handed over.
_held: weakref.WeakKeyDictionary[Any, list[tuple[int, NDArray[Any]]]] = weakref.WeakKeyDictionary()


def held_arrays(network: Any) -> list[tuple[int, NDArray[Any]]]:
    return _held.setdefault(network, [])


def tensorrt_dtype(dtype: DTypeLike) -> Any:
    """The trt.DataType for a NumPy or ml_dtypes type or its name. Raises ArgumentError if TensorRT has none."""
    name = dtype_name(dtype)
    if name not in MEMBERS:
        raise ArgumentError(f"TensorRT has no {name}; pass dtype= with one of {', '.join(MEMBERS)}")
    return getattr(trt.DataType, MEMBERS[name])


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

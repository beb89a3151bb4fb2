"""Copies of NumPy arrays in GPU memory, with no array library: the driver allocates, and DLPack describes them."""

import ctypes
import functools
from contextlib import ExitStack
from ctypes import c_int32, c_int64, c_size_t, c_uint8, c_uint16, c_uint64, c_void_p
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensoracle.core import CudaError

# DLPack's numbers: for CUDA memory, and for a type by its name or else by its kind.
_CUDA = 2
_TYPE_CODES = {"i": 0, "u": 1, "f": 2, "b": 6, "bfloat16": 4, "float8_e4m3fn": 10, "float8_e8m0fnu": 14}
# A capsule keeps the pointer to its name.
_CAPSULE_NAME = b"dltensor"
_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, ctypes.c_char_p, c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)


class _ManagedTensor(ctypes.Structure):
    _fields_ = (
        *(("data", c_void_p), ("device_type", c_int32), ("device_id", c_int32), ("ndim", c_int32)),
        *(("code", c_uint8), ("bits", c_uint8), ("lanes", c_uint16)),
        *(("shape", ctypes.POINTER(c_int64)), ("strides", c_void_p), ("byte_offset", c_uint64)),
        *(("manager", c_void_p), ("deleter", c_void_p)),
    )


class BorrowedArray:
    """Memory that someone else owns, with the type and shape of `like`. It must outlive what it is exported to."""

    def __init__(self, address: int, like: NDArray[Any], device: tuple[int, int]) -> None:
        code = _TYPE_CODES[like.dtype.name if like.dtype.name in _TYPE_CODES else like.dtype.kind]
        self._device = device
        self._shape = (c_int64 * like.ndim)(*like.shape)
        self._tensor = _ManagedTensor(address, *device, like.ndim, code, 8 * like.itemsize, 1, self._shape)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._device

    def __dlpack__(self, **options: object) -> object:
        return _new_capsule(ctypes.addressof(self._tensor), _CAPSULE_NAME, None)


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(function: str, *arguments: object) -> None:
    if status := getattr(_driver(), function)(*arguments):
        name = ctypes.c_char_p()
        _driver().cuGetErrorName(status, ctypes.byref(name))
        raise CudaError(f"{function} failed: {(name.value or b'unknown error').decode()} ({status})")


def stall(stream: int, seconds: float) -> None:
    """Has the stream's later work wait so long. The host does not wait."""
    _call("cuLaunchHostFunc", c_void_p(stream), ctypes.CDLL(None).usleep, c_void_p(round(1e6 * seconds)))


def to_host(array: Any) -> Any:
    """A torch, CuPy or JAX array as NumPy's. Anything else stays as it is."""
    if hasattr(array, "detach"):
        # It imports torch, as the caller has.
        from tensoracle.runtime.arrays.torch_tensors import to_array

        return to_array(array)
    if hasattr(array, "__cuda_array_interface__") and hasattr(array, "get"):
        return array.get()
    return np.asarray(array) if hasattr(array, "__array__") else array


def to_device(array: NDArray[Any], device: int, stack: ExitStack) -> BorrowedArray:
    """A finished copy, which `stack` frees. The device must be current now and then."""
    address, source = c_uint64(), np.ascontiguousarray(array)
    _call("cuMemAlloc_v2", ctypes.byref(address), c_size_t(max(array.nbytes, 1)))
    stack.callback(_driver().cuMemFree_v2, address)
    if array.nbytes:
        _call("cuMemcpyAsync", address, c_void_p(source.ctypes.data), c_size_t(array.nbytes), c_void_p())
        _call("cuStreamSynchronize", c_void_p())
    return BorrowedArray(address.value, array, (_CUDA, device))

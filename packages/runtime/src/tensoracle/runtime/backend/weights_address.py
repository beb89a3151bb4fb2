"""Where a trt.Weights points. The bindings tell that only for the types that NumPy has."""

import ctypes
from typing import Any


class _Weights(ctypes.Structure):
    """nvinfer1::Weights, which is part of TensorRT's ABI."""

    _fields_ = (("type", ctypes.c_int32), ("values", ctypes.c_void_p), ("count", ctypes.c_int64))


def weights_address(weights: Any) -> int | None:
    """None with bindings that are not laid out as expected."""
    if type(weights).__base__.__name__ != "pybind11_object":  # type: ignore[union-attr]
        return None
    # An instance of a pybind11 class with one C++ base has the pointer to its value right after Python's header.
    value = ctypes.c_void_p.from_address(id(weights) + object.__basicsize__).value
    found = _Weights.from_address(value) if value else None
    if found is None or (found.type, found.count) != (int(weights.dtype), weights.size):
        return None
    return int(found.values or 0)

"""The names of the types that TensorRT has. This file does not import it."""

import functools
from typing import Any

import numpy as np

from tensoracle.core import ArgumentError
from tensoracle.core.dtypes import numpy_dtype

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
MEMBERS = {name: member for member, name in _NAMES.items()}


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

"""The core's element types as NumPy dtypes."""

import functools
from typing import Any

import numpy as np

from tensoracle.core import _native
from tensoracle.core.errors import ArgumentError


@functools.cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    """The dtype for a name such as "bfloat16" or "BF16". Raises ArgumentError for an unknown one."""
    canonical = _native.dtype_name(_native.dtype_from_name(name))
    if canonical is None:
        raise ArgumentError(f"{name!r} is not a tensor type; use a name such as 'float16' or 'int32'")
    if hasattr(np, canonical) or canonical == "bool":
        return np.dtype(canonical)
    # Imported late: most engines never need it, and start-up counts.
    import ml_dtypes

    dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, canonical))
    return dtype


def dtype_code(dtype: np.dtype[Any]) -> int:
    """The C ABI's number for a dtype of either byte order, or 0 if it has none."""
    return _native.dtype_from_name(dtype.name)

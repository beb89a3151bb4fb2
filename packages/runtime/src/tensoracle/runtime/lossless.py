"""Converting an array's type without changing its values."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensoracle.core import ArgumentError


def convert(source: NDArray[Any], dtype: np.dtype[Any], label: str, *, copy: bool = True) -> NDArray[Any]:
    """A contiguous array of `dtype`. It may round to a floating type; any other change raises ArgumentError."""
    if source.dtype == dtype:
        return source.astype(dtype, order="C", copy=copy)
    with np.errstate(over="ignore", invalid="ignore"):
        array = source.astype(dtype, order="C", copy=copy)
        lost = np.isfinite(source) & ~np.isfinite(array) if "float" in dtype.name else array != source
    if lost.any():
        raise ArgumentError(f"{label} holds {source[lost].flat[0]}, which {dtype.name} cannot represent")
    return array

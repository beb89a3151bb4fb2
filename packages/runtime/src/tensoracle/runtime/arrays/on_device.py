"""Copies of arrays between the host and a GPU. They need no array library but the caller's own."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensoracle.core import _native
from tensoracle.core.dtypes import dtype_code


def with_room(output: Any) -> Any:
    """For a NumPy result of `run`, an array that `out=` takes. One of true length is a view of its upper bound's."""
    return output if output.base is None else output.base


def to_host(array: Any) -> Any:
    """A torch, CuPy or JAX array as NumPy's. Anything else stays as it is."""
    if hasattr(array, "detach"):
        # It imports torch, as the caller has.
        from tensoracle.runtime.arrays.torch_tensors import to_array

        return to_array(array)
    if hasattr(array, "__cuda_array_interface__") and hasattr(array, "get"):
        return array.get()
    return np.asarray(array) if hasattr(array, "__array__") else array


def to_device(array: NDArray[Any], device: int) -> object:
    """A finished copy, as a DLPack array that owns its memory."""
    content = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    return _native.copy_to_gpu(("", dtype_code(array.dtype), array.shape, content), device)

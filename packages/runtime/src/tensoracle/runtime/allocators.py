"""New arrays of the caller's own kind, made by a library that the caller has already imported."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from tensoracle.core import ArgumentError
from tensoracle.core.dtypes import numpy_dtype

Allocator = Callable[[tuple[int, ...]], Any]


def make_allocator(example: Any, dtype: str) -> Allocator:
    """A function from a shape to an uninitialised array of `dtype`, like `example` and on its device."""
    if example is None or isinstance(example, np.ndarray):
        return functools.partial(np.empty, dtype=numpy_dtype(dtype))
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch is not None and isinstance(example, torch.Tensor):
        return functools.partial(torch.empty, dtype=getattr(torch, dtype), device=example.device)
    if cupy is not None and isinstance(example, cupy.ndarray):
        device = example.device.id

        def allocate(shape: tuple[int, ...]) -> Any:
            if cupy.cuda.runtime.getDevice() == device:
                return cupy.empty(shape, numpy_dtype(dtype))
            with cupy.cuda.Device(device):
                return cupy.empty(shape, numpy_dtype(dtype))

        return allocate
    if hasattr(example, "__array_namespace__"):
        namespace = example.__array_namespace__()
        return functools.partial(namespace.empty, dtype=getattr(namespace, dtype), device=example.device)
    raise ArgumentError(
        f"tensoracle cannot create an array like {type(example).__name__}; pass every output in out="
    )

"""What the native side of `run` leaves to Python. It uses only array libraries that the caller has imported."""

import _thread
import contextlib
import functools
import math
import sys
import time
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from tensoracle.core import ArgumentError, _native
from tensoracle.core.dtypes import numpy_dtype
from tensoracle.runtime.arrays import lossless

Allocator = Callable[[tuple[int, ...]], Any]

JAX_ADVICE = "Call jax.config.update('jax_enable_x64', True) before making any array"


def jax_lacks(array: Any, dtype: str) -> bool:
    """Whether `array` is JAX's, and JAX would quietly narrow `dtype`."""
    jax = sys.modules.get("jax")
    wanted = numpy_dtype(dtype)
    return (
        jax is not None and isinstance(array, jax.Array) and jax.dtypes.canonicalize_dtype(wanted) != wanted
    )


def make_allocator(example: Any, dtype: str) -> Allocator:
    """A function from a shape to an uninitialised array of `dtype`, like `example` and on its device."""
    if example is None or isinstance(example, np.ndarray):
        return functools.partial(np.empty, dtype=numpy_dtype(dtype))
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch is not None and isinstance(example, torch.Tensor):
        empty, kind, place = torch.empty, getattr(torch, dtype), example.device
        # With the shape as a positional tuple, torch takes half as long again.
        return lambda shape: empty(size=shape, dtype=kind, device=place)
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
        if jax_lacks(example, dtype):
            raise ArgumentError(
                f"this engine gives {dtype}, which JAX does not have by default. {JAX_ADVICE}, or pass a NumPy array "
                "for that output in out=."
            )
        return functools.partial(namespace.empty, dtype=getattr(namespace, dtype), device=example.device)
    raise ArgumentError(
        f"tensoracle cannot create an array like {type(example).__name__}; pass every output in out="
    )


def as_array(value: Any, dtype: str, label: str, lists: bool) -> Any:
    """An input that is no array. NumPy's scalars keep their type; Python's take the engine's, if they fit it."""
    if isinstance(value, np.generic):
        return np.asarray(value)
    if isinstance(value, int | float) or (lists and isinstance(value, list | tuple)):
        try:
            array = np.asarray(value)
        except ValueError as error:
            raise ArgumentError(f"{label} is no array: {error}") from None
        return lossless.convert(array, numpy_dtype(dtype), label)
    raise ArgumentError(
        f"{label} is a {type(value).__name__}; pass a NumPy, torch, CuPy or JAX array, or a scalar"
    )


def cast(array: Any, dtype: str, label: str) -> Any:
    """`array` as `dtype`, converted by its own library where that has every type."""
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch is not None and isinstance(array, torch.Tensor):
        return lossless.convert_tensor(torch, array, dtype, label)
    wanted = numpy_dtype(dtype)
    if getattr(array, "dtype", None) == wanted:
        return array
    on_gpu = cupy is not None and isinstance(array, cupy.ndarray)
    return lossless.convert(array if on_gpu else np.asarray(array), wanted, label)


def trim(array: Any, shape: tuple[int, ...]) -> Any:
    """An output of true length, whose elements are packed at the start of `array`. It is a view where it can be."""
    if not hasattr(array, "reshape"):
        return array, shape
    if shape[1:] == tuple(array.shape[1:]):
        return array[: shape[0]]
    return array.reshape(-1)[: math.prod(shape)].reshape(shape)


def _save(execution: "weakref.ref[_native.Execution]", seconds: float) -> None:
    time.sleep(seconds)
    if (alive := execution()) is not None:
        alive.save_kernels()


def save_later(execution: _native.Execution, seconds: float) -> None:
    """Saves new kernels off the caller's thread. Closing saves them too, so a thread that cannot start is no loss."""
    # Not threading's: its start waits on a lock, which Ctrl-C can leave in a wrong state.
    with contextlib.suppress(RuntimeError):
        _thread.start_new_thread(_save, (weakref.ref(execution), seconds))

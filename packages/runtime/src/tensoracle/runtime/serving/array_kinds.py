"""A request's arrays on their way to NumPy, in which batches are made, and its results on their way back."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensoracle.core import ArgumentError
from tensoracle.runtime import call_hooks

Restore = Callable[[NDArray[Any]], Any]


def _to_torch(device: Any, array: NDArray[Any]) -> Any:
    torch = sys.modules["torch"]
    dtype = getattr(torch, array.dtype.name)
    if not array.size:
        return torch.empty(array.shape, dtype=dtype, device=device)
    # By way of bytes, since neither library knows the other's bfloat16 and float8.
    return torch.from_numpy(array.reshape(-1).view(np.uint8)).view(dtype).reshape(array.shape).to(device)


def _to_cupy(device: Any, array: NDArray[Any]) -> Any:
    cupy = sys.modules["cupy"]
    with device:
        result = cupy.asarray(array)
        # The caller will use it on a stream of its own.
        cupy.cuda.get_current_stream().synchronize()
    return result


def _to_namespace(example: Any, array: NDArray[Any]) -> Any:
    if call_hooks.jax_lacks(example, array.dtype.name):
        raise ArgumentError(
            f"this engine gives {array.dtype.name}, which JAX does not have by default. {call_hooks.JAX_ADVICE}."
        )
    return example.__array_namespace__().asarray(array, device=example.device)


def _from_torch(torch: Any, tensor: Any, dtype: np.dtype[Any], label: str) -> NDArray[Any]:
    if tensor.is_meta or tensor.layout != torch.strided:
        raise ArgumentError(f"{label} is a meta or sparse tensor; pass an ordinary one")
    if not tensor.numel():
        return np.empty(tuple(tensor.shape), dtype)
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu")
    flat.view(tensor.shape).copy_(tensor.detach())
    array: NDArray[Any] = flat.view(torch.uint8).numpy().view(dtype).reshape(tuple(tensor.shape))
    return array


def to_numpy(value: Any, dtype: np.dtype[Any], name: str, cast: bool) -> tuple[NDArray[Any], Restore | None]:
    """A copy on the host, and how to make an array of the value's kind. Raises ArgumentError."""
    label = f"input {name!r}"
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    is_torch = torch is not None and isinstance(value, torch.Tensor)
    if not is_torch and not hasattr(value, "__dlpack__"):
        value = call_hooks.as_array(value, dtype.name, label, False)
    if cast:
        value = call_hooks.cast(value, dtype.name, label)
    if (found := str(getattr(value, "dtype", "of no known type")).removeprefix("torch.")) != dtype.name:
        raise ArgumentError(
            f"{label} is {found}; this engine has {dtype.name}. Convert it, or give the Batcher cast=True.",
            kind="input_dtype",
        )
    if is_torch:
        return _from_torch(torch, value, dtype, label), functools.partial(_to_torch, value.device)
    if cupy is not None and isinstance(value, cupy.ndarray):
        return value.get(), functools.partial(_to_cupy, value.device)
    foreign = not isinstance(value, np.ndarray) and hasattr(value, "__array_namespace__")
    return np.array(value, order="C"), functools.partial(_to_namespace, value) if foreign else None

"""A request's arrays on their way to NumPy, in which batches are made, and its results on their way back."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensoracle.core import ArgumentError
from tensoracle.runtime.running import call_hooks

Restore = Callable[[NDArray[Any]], Any]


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


def _from_torch(tensor: Any, label: str) -> tuple[NDArray[Any], Restore]:
    # It imports torch, as the caller has.
    from tensoracle.runtime.arrays.torch_tensors import to_array, to_tensor

    if tensor.is_meta or tensor.layout != sys.modules["torch"].strided:
        raise ArgumentError(f"{label} is a meta or sparse tensor; pass an ordinary one")
    return to_array(tensor).copy(), functools.partial(to_tensor, device=tensor.device)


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
        return _from_torch(value, label)
    if cupy is not None and isinstance(value, cupy.ndarray):
        return value.get(), functools.partial(_to_cupy, value.device)
    foreign = not isinstance(value, np.ndarray) and hasattr(value, "__array_namespace__")
    return np.array(value, order="C"), functools.partial(_to_namespace, value) if foreign else None

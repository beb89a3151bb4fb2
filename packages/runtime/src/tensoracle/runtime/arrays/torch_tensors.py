"""torch tensors as NumPy arrays and back, by way of bytes: neither library knows the other's bfloat16 and float8."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tensoracle.core.dtypes import numpy_dtype


def dtype_of(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def to_bytes(tensor: torch.Tensor) -> NDArray[np.uint8]:
    """Its elements in order, on the host. They may be the tensor's own memory."""
    dense = tensor.detach().resolve_conj().resolve_neg().reshape(-1).contiguous()
    raw = dense.as_strided(dense.shape, (1,)).view(torch.uint8)
    if raw.is_cpu:
        return np.asarray(raw.numpy())
    # NumPy asks for huge pages, and page faults are most of a large copy's time.
    host = np.empty(len(raw), np.uint8)
    torch.from_numpy(host).copy_(raw)
    return host


def to_array(tensor: torch.Tensor) -> NDArray[Any]:
    """On the host, and of the same type even if NumPy lacks it. It may share the tensor's memory."""
    return to_bytes(tensor).view(numpy_dtype(dtype_of(tensor))).reshape(tensor.shape)


def as_tensor(array: NDArray[Any]) -> torch.Tensor:
    """It shares the memory of `array`, which must be contiguous and writable."""
    dtype = getattr(torch, array.dtype.name)
    if not array.size:
        return torch.empty(array.shape, dtype=dtype)
    return torch.from_numpy(array.reshape(-1).view(np.uint8)).view(dtype).reshape(array.shape)


def to_tensor(array: NDArray[Any], device: torch.device | str) -> torch.Tensor:
    """A copy."""
    # The move to a GPU is a copy already.
    return as_tensor(array if str(device) != "cpu" and array.flags.carray else np.array(array, order="C")).to(
        device
    )


def is_dense(tensor: torch.Tensor) -> bool:
    return bool(tensor.layout == torch.strided and not tensor.is_nested)

"""Converting an array's type without changing its values."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensoracle.core import ArgumentError


def _check(library: Any, source: Any, converted: Any, dtype: str, label: str) -> None:
    lost = (
        library.isfinite(source) & ~library.isfinite(converted) if "float" in dtype else converted != source
    )
    if lost.any():
        raise ArgumentError(f"{label} holds {source[lost].reshape(-1)[0]}, which {dtype} cannot represent")


def convert(source: NDArray[Any], dtype: np.dtype[Any], label: str, *, copy: bool = True) -> NDArray[Any]:
    """A contiguous array of `dtype`. It may round to a floating type; any other change raises ArgumentError.

    A CuPy array works too, since NumPy's functions hand it to CuPy.
    """
    if source.dtype == dtype:
        return source.astype(dtype, order="C", copy=copy)
    if source.dtype.kind in "OSUMmc":
        raise ArgumentError(f"{label} holds {source.dtype} values, which {dtype.name} cannot represent")
    with np.errstate(over="ignore", invalid="ignore"):
        array = source.astype(dtype, order="C", copy=copy)
        _check(np, source, array, dtype.name, label)
    return array


def convert_tensor(torch: Any, source: Any, dtype: str, label: str) -> Any:
    """The same for a torch tensor, on its own device. The check waits for the GPU."""
    wanted = getattr(torch, dtype)
    if source.dtype == wanted:
        return source
    if source.is_complex() or source.is_meta or source.layout != torch.strided:
        raise ArgumentError(f"{label} is no dense tensor of real numbers, so it cannot be cast to {dtype}")
    source = source.detach()
    tensor = source.to(wanted, memory_format=torch.contiguous_format)
    if source.is_floating_point() or wanted.is_floating_point:
        # torch compares mixed types in the floating one, however narrow, and has few operations for fp8.
        exact = torch.float32 if wanted.is_floating_point and source.dtype != torch.float64 else torch.float64
        _check(torch, source.to(exact), tensor.to(exact), dtype, label)
    else:
        _check(torch, source.long(), tensor.long(), dtype, label)
    return tensor

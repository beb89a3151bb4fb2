"""Any library's array, as the core borrows it."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensoracle.core import ArgumentError, TensoracleError, _native
from tensoracle.core.dtypes import dtype_code


@dataclass(frozen=True)
class Operand:
    array: _native.ComparedArray
    shape: tuple[int, ...]
    dtype: str


def borrow(value: Any, side: str) -> Operand:
    """Holds an array without copying it. `side` names it in an ArgumentError."""
    if isinstance(value, np.ndarray) or not hasattr(value, "__dlpack__"):
        return _from_numpy(value, side)
    if hasattr(value, "resolve_neg"):
        # DLPack refuses a torch tensor that has a gradient, and would drop a pending negation.
        value = value.detach().resolve_neg()
    try:
        array = _native.ComparedArray(value, f"the {side}")
    except TensoracleError:
        raise
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise ArgumentError(
            f"the {side} cannot be read through DLPack ({cause}); pass a dense array"
        ) from error
    return Operand(array, tuple(array.shape), _native.dtype_name(array.dtype) or str(value.dtype))


@functools.lru_cache(maxsize=128)
def _describe(dtype: np.dtype[Any]) -> tuple[str, int, type[np.generic] | None]:
    """A dtype's name and code, and the type to copy it to first if the core cannot read it."""
    name, code = dtype.name, dtype_code(dtype)
    if _native.dtype_bits(code) == 8 * dtype.itemsize > 0:
        return name, code, None
    if name.startswith("float"):
        return name, 0, np.float32 if dtype.itemsize == 1 else np.float64
    return name, 0, np.int8 if name.startswith(("int", "uint")) else None


def _from_numpy(value: Any, side: str) -> Operand:
    if type(value) is not np.ndarray and hasattr(value, "mask") and np.ma.is_masked(value):
        raise ArgumentError(f"the {side} has masked elements; fill them first with `.filled(0)`")
    try:
        array = np.asarray(value)
    except (TypeError, ValueError) as error:
        raise ArgumentError(f"the {side} is not an array: {error}") from error
    name, code, wider = _describe(array.dtype)
    if wider:
        try:
            with np.errstate(over="raise", under="raise"):
                array = array.astype(wider)
        except FloatingPointError:
            raise ArgumentError(f"the {side} is {name}, with values that float64 cannot hold") from None
        code = dtype_code(array.dtype)
    if not code:
        found = name if isinstance(value, np.ndarray) else f"a {type(value).__name__}"
        raise ArgumentError(f"the {side} is {found}; pass a floating, integer or boolean array")
    words = array.view(f"u{array.itemsize}")
    return Operand(_native.ComparedArray(words, code, not array.dtype.isnative), array.shape, name)

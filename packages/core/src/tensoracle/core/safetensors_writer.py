"""Writing safetensors: where each tensor goes, and arrays in memory as a whole file."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from tensoracle.core import _native
from tensoracle.core.dtypes import dtype_code
from tensoracle.core.errors import ArgumentError


@dataclass(frozen=True)
class Planned:
    """A tensor to be written. `dtype` is safetensors' name, such as "F16", and the sizes are in bytes."""

    dtype: str
    shape: tuple[int, ...]
    size: int
    alignment: int


def place_tensors(
    tensors: Mapping[str, Planned], metadata: Mapping[str, str] | None = None
) -> tuple[bytes, dict[str, int]]:
    """The file's start, and in the file's order each tensor's offset after it. Raises ArgumentError."""
    if "__metadata__" in tensors:
        raise ArgumentError("safetensors cannot hold a tensor named '__metadata__'; write an .npz file")
    header: dict[str, object] = {"__metadata__": dict(metadata)} if metadata else {}
    offsets, end = {}, 0
    # The format allows no gaps, so the widest types go first to keep every tensor aligned.
    for name in sorted(tensors, key=lambda name: (-tensors[name].alignment, name)):
        tensor, offsets[name] = tensors[name], end
        end += tensor.size
        header[name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": [offsets[name], end]}
    text = json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text, offsets


def _plan(name: str, array: NDArray[Any]) -> Planned:
    code = dtype_code(array.dtype)
    dtype = _native.dtype_safetensors_name(code)
    if dtype is None or _native.dtype_bits(code) != 8 * array.itemsize:
        raise ArgumentError(f"{name!r} is {array.dtype.name}, which cannot be written as safetensors")
    return Planned(dtype, array.shape, array.nbytes, array.itemsize)


def write_safetensors(file: BinaryIO, arrays: Mapping[str, NDArray[Any]]) -> None:
    """Raises ArgumentError, before it writes anything, for a type or a name that the format lacks."""
    header, offsets = place_tensors({name: _plan(name, array) for name, array in arrays.items()})
    file.write(header)
    for name in offsets:
        array = arrays[name]
        dense = np.ascontiguousarray(array, array.dtype.newbyteorder("="))
        file.write(dense.reshape(-1).view(np.uint8).data)

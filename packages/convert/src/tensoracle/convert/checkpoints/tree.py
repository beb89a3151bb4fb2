"""A checkpoint's content as inert data. Lists, tuples, strings and numbers stand for themselves."""

import functools
import math
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from tensoracle.core import _native

PACKED_FLOAT4 = "float4_e2m1fn_x2"
# Bytes in an element of the types that torch has and safetensors lacks, or counts differently.
_OTHER_SIZES = {
    "complex128": 16,
    "qint32": 4,
    **dict.fromkeys([PACKED_FLOAT4, "qint8", "quint8", "quint4x2", "quint2x4"], 1),
}


@functools.lru_cache(maxsize=64)
def element_size(dtype: str) -> int:
    """For torch's name of a type. 0 if it is unknown."""
    return _OTHER_SIZES.get(dtype) or _native.dtype_bits(_native.dtype_from_name(dtype)) // 8


def safetensors_name(dtype: str) -> str | None:
    """For torch's name of a type. None if safetensors cannot hold it."""
    if dtype == PACKED_FLOAT4:
        return "F4"
    if not (dtype.isascii() and dtype.isidentifier() and dtype.islower() and element_size(dtype)):
        return None
    return _native.dtype_safetensors_name(_native.dtype_from_name(dtype))


def extent(dtype: str, shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    """The bytes from a view's first element to the end of its last."""
    last = sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
    return (last + 1) * element_size(dtype) if all(shape) else 0


class StorageReader(Protocol):
    def chunks(self) -> Iterator[memoryview]:
        """All the bytes in order, checked. Each chunk but the last is whole elements, and lasts until the next."""

    def span(self, offset: int, size: int) -> memoryview:
        """Some bytes again, after `chunks` has ended."""


class Storage(Protocol):
    """The bytes that tensors are views of."""

    size: int
    big_endian: bool

    def open(self, spool_folder: Path | None) -> AbstractContextManager[StorageReader]:
        """`span` may be used only if there is a folder to keep unpacked bytes in."""


@dataclass(frozen=True, slots=True)
class Name:
    """A class or function that a pickle names. It is never looked up."""

    dotted: str


@dataclass(eq=False, slots=True)
class Object:
    """What a pickle would have built. Nothing in it is hashed, so a mapping is a list of pairs."""

    type_name: str
    arguments: object = None
    state: object = None
    pairs: list[tuple[object, object]] | None = None
    items: list[object] = field(default_factory=list)


@dataclass(frozen=True, eq=False, slots=True)
class TypedStorage:
    """Part of a storage, as a pickle refers to it. `offset` and `size` are bytes."""

    storage: Storage
    dtype: str
    offset: int
    size: int


@dataclass(frozen=True, eq=False, slots=True)
class Tensor:
    """A view that lies within its storage. `offset` is in bytes, `strides` in elements."""

    storage: Storage
    dtype: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    negated: bool = False
    conjugated: bool = False

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def extent(self) -> int:
        return extent(self.dtype, self.shape, self.strides)

    @property
    def dense(self) -> bool:
        expected = 1
        for length, stride in zip(reversed(self.shape), reversed(self.strides), strict=True):
            if length != 1 and stride != expected:
                return False
            expected *= length
        return True


@dataclass(frozen=True, slots=True)
class Unconvertible:
    """A tensor that cannot be written. `reason` follows its name in a message, and gives the way out."""

    kind: str
    reason: str


@dataclass(frozen=True)
class Checkpoint:
    """`files` are all that it is read from. `checksummed` is false if any of them has no checksums."""

    root: object
    files: tuple[Path, ...] = ()
    checksummed: bool = False

"""Raw dumps: elements in row-major order, little-endian, with no header."""

import math
import operator
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tensoracle.core import ArgumentError
from tensoracle.core.dtypes import numpy_dtype

_Value = TypeVar("_Value")
Shape = tuple[int, ...]
RawDtype = DTypeLike | Mapping[str, DTypeLike] | None
RawShape = Sequence[int] | Mapping[str, Sequence[int]] | None

SUFFIXES = (".bin", ".raw")
_SHORT_NAMES = {
    "fp64": "float64",
    "fp32": "float32",
    "fp16": "float16",
    "bf16": "bfloat16",
    "fp8": "float8_e4m3fn",
}
# What trtexec's --dumpRawBindingsToFile writes, such as logits.output.2.5.fp32.raw.
_TRTEXEC = re.compile(r"(.+)\.(?:in|out)put\.([0-9.]*)\.(fp32|fp16|bf16|fp8|int8|uint8|int32|int64|bool)")


@dataclass(frozen=True)
class RawDump:
    """`dtype` and `shape` are None where neither an option nor the file's name gives them."""

    path: Path
    name: str
    dtype: np.dtype[Any] | None = None
    shape: Shape | None = None

    def read(self, other: NDArray[Any] | None) -> NDArray[Any]:
        """What is not known is as in `other`. Raises ArgumentError if the file has another size."""
        dtype = self.dtype if self.dtype is not None or other is None else other.dtype.newbyteorder("=")
        shape = self.shape if self.shape is not None or other is None else other.shape
        assert dtype is not None
        size = self.path.stat().st_size
        wanted = (-1,) if shape is None else shape
        known = abs(math.prod(wanted)) * dtype.itemsize
        if not (size % known == 0 if -1 in wanted and known else size == known):
            found = (
                f"{dtype.name} elements" if shape is None else f"{dtype.name} {shape}, which takes {known:,}"
            )
            raise ArgumentError(
                f"{str(self.path)!r} has {size:,} bytes, so it is not {found}; "
                "give its type with --raw-dtype, or its shape with --raw-shape"
            )
        content = np.memmap(self.path, np.uint8, "r") if size else np.empty(0, np.uint8)
        return np.asarray(content).view(dtype).reshape(wanted)


def _dtype(given: Any) -> np.dtype[Any]:
    try:
        name = given if isinstance(given, str) else np.dtype(given).name
    except TypeError:
        raise ArgumentError(f"{given!r} is not a tensor type; use a name such as 'float16'") from None
    return numpy_dtype(_SHORT_NAMES.get(name, name))


def _shape(given: Any) -> Shape:
    try:
        shape = tuple(map(operator.index, given))
        if min(shape, default=0) >= -1 and shape.count(-1) <= 1 and not (-1 in shape and 0 in shape):
            return shape
    except TypeError:
        pass
    raise ArgumentError(f"{given!r} is not a shape; give sizes, of which one may be -1")


def describe(path: Path, stem: str) -> RawDump:
    """What a dump's name says of it. `stem` is its path within the side, without the suffix."""
    if parts := _TRTEXEC.fullmatch(stem):
        shape = tuple(int(size) for size in parts[2].split(".") if size)
        return RawDump(path, parts[1], _dtype(parts[3]), shape)
    return RawDump(path, stem)


def _matches(pattern: str, names: Collection[str]) -> bool:
    return pattern in names or any(fnmatchcase(name, pattern) for name in names)


def _lookup(rules: Mapping[str, _Value], names: Collection[str]) -> _Value | None:
    """The entry of one of the names, else the first pattern that matches one, with "*" last."""
    patterns = sorted(rules, key=lambda pattern: (pattern not in names, pattern == "*"))
    return next((rules[pattern] for pattern in patterns if _matches(pattern, names)), None)


class RawRules:
    """The types and shapes that a caller gives dumps: one for all, or by name or pattern. Raises ArgumentError."""

    def __init__(self, dtype: RawDtype = None, shape: RawShape = None) -> None:
        def by_pattern(given: Any) -> Mapping[str, Any]:
            return given if isinstance(given, Mapping) else {} if given is None else {"*": given}

        self._dtypes = {pattern: _dtype(given) for pattern, given in by_pattern(dtype).items()}
        self._shapes = {pattern: _shape(given) for pattern, given in by_pattern(shape).items()}

    def apply(self, dump: RawDump, name: str) -> RawDump:
        """A rule may use the dump's own name, or the `name` under which it meets the other side."""
        if dump.dtype is not None:
            return dump
        names = dump.name, name
        return replace(dump, dtype=_lookup(self._dtypes, names), shape=_lookup(self._shapes, names))

    def require_use(self, names: Collection[str]) -> None:
        """A misspelt rule would leave a dump to be read as the other side's type. `names` are all the dumps'."""
        for what, rules in (("type", self._dtypes), ("shape", self._shapes)):
            for pattern in rules:
                if pattern != "*" and not _matches(pattern, names):
                    known = ", ".join(map(repr, sorted(names)[:8])) + (", ..." if len(names) > 8 else "")
                    found = f"no such raw dump among {known}" if names else "no raw dump"
                    raise ArgumentError(f"there is a {what} for {pattern!r}, but {found}")

"""Comparing saved tensors: files, and folders of them. Nothing is ever unpickled."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensoracle.compare.listing import Side, Source, list_side, pair_up
from tensoracle.compare.named import NamedComparison, compare_named_outputs
from tensoracle.compare.raw import RawDtype, RawDump, RawRules, RawShape
from tensoracle.compare.unread import UnreadFile, account_for
from tensoracle.core import ArgumentError
from tensoracle.core.dtypes import numpy_dtype
from tensoracle.core.paths import PathLike, user_path
from tensoracle.core.tensor_files import OpenArchives, SavedTensor


def _in_the_kind_of(array: NDArray[Any], other: NDArray[Any]) -> NDArray[Any]:
    """For numbers that were printed with no type: whole ones may have been floats or booleans."""
    if array.dtype.kind != "i" or other.dtype.kind in "iu":
        return array
    if other.dtype.kind != "b":
        return array.astype(np.float32)
    return array.astype(bool) if np.isin(array, (0, 1)).all() else array


class _Tensors(Mapping[str, NDArray[Any]]):
    """Reads each array when it is asked for, so that one pair is in memory at a time."""

    def __init__(self, side: Side, other: Side, void_dtype: str | None) -> None:
        self._sources, self._others = side.tensors, other.tensors
        self._void_dtype = None if void_dtype is None else numpy_dtype(void_dtype)

    def __iter__(self) -> Iterator[str]:
        return iter(self._sources)

    def __len__(self) -> int:
        return len(self._sources)

    def __getitem__(self, name: str) -> NDArray[Any]:
        return self._read(self._sources[name], self._others.get(name))

    def _read(self, source: Source, other: Source | None) -> NDArray[Any]:
        if isinstance(source, SavedTensor):
            array = self._read_saved(source)
            return (
                array if source.typed or other is None else _in_the_kind_of(array, self._model(other, array))
            )
        if isinstance(other, RawDump):
            shape = other.shape if source.shape is None else source.shape
            dtype = other.dtype if source.dtype is None else source.dtype
            return replace(source, dtype=dtype, shape=shape).read(None)
        if other is not None and not other.typed and source.dtype is None:
            raise ArgumentError(
                f"neither {str(source.path)!r} nor {other.label} has a type; give --raw-dtype"
            )
        return source.read(None if other is None else self._read_saved(other))

    def _model(self, other: Source, otherwise: NDArray[Any]) -> NDArray[Any]:
        """An array of the other side's type."""
        if isinstance(other, SavedTensor):
            return self._read_saved(other)
        return otherwise if other.dtype is None else np.empty(0, other.dtype)

    def _read_saved(self, saved: SavedTensor) -> NDArray[Any]:
        array = saved.read()
        if array.dtype.type is not np.void or array.dtype.names:
            return array
        if self._void_dtype is None or self._void_dtype.itemsize != array.itemsize:
            likely = "bfloat16" if array.itemsize == 2 else "float8_e4m3fn"
            raise ArgumentError(
                f"{saved.label} has {array.itemsize}-byte elements of no stated type, as NumPy saves bfloat16 and "
                f"float8; name the type, as in --void-dtype {likely}, or save it as safetensors"
            )
        return array.view(self._void_dtype)


@dataclass(frozen=True)
class SavedPair:
    """Both sides' tensors, named so that counterparts meet."""

    candidate: Mapping[str, NDArray[Any]]
    reference: Mapping[str, NDArray[Any]]
    unread: tuple[UnreadFile, ...]

    def compare(self, *, allow_unread: bool = False, **options: Any) -> NamedComparison:
        result = compare_named_outputs(self.candidate, self.reference, **options)
        return replace(result, unread=self.unread, allow_unread=allow_unread)


@contextmanager
def open_pair(
    candidate: PathLike, reference: PathLike, void_dtype: str | None, rules: RawRules
) -> Iterator[SavedPair]:
    roots = user_path(candidate, "the candidate"), user_path(reference, "the reference")
    with ExitStack() as stack:
        archives = OpenArchives(stack)
        left, right = (list_side(root, all(map(Path.is_dir, roots)), archives) for root in roots)
        pair_up(left, right, rules)
        unread = account_for(roots, right.unread | left.unread)
        yield SavedPair(_Tensors(left, right, void_dtype), _Tensors(right, left, void_dtype), unread)


def compare_files(
    candidate: PathLike,
    reference: PathLike,
    *,
    void_dtype: str | None = None,
    raw_dtype: RawDtype = None,
    raw_shape: RawShape = None,
    allow_unread: bool = False,
    **options: Any,
) -> NamedComparison:
    """`compare_named_outputs`, with its options, on two files or folders.

    `void_dtype` is the type of arrays that NumPy saved without one, such as "bfloat16". `raw_dtype` and `raw_shape`
    describe all raw dumps, or map names and patterns to a type or shape; by default those are the other side's.
    A file that is not read and differs prevents a pass, unless `allow_unread`. Raises a TensoracleError that is
    also a ValueError for a file that is missing, damaged or pickled, and for a name that matches no dump.
    """
    with open_pair(candidate, reference, void_dtype, RawRules(raw_dtype, raw_shape)) as pair:
        return pair.compare(allow_unread=allow_unread, **options)

"""Saved tensors: .npy, .npz and .safetensors files, and folders of them. Nothing is ever unpickled."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensoracle.compare.named import NamedComparison, compare_named_outputs
from tensoracle.core import ArgumentError
from tensoracle.core.dtypes import numpy_dtype
from tensoracle.core.paths import user_path
from tensoracle.core.tensor_files import SavedTensor, list_tensors

_SUFFIXES = (".npy", ".npz", ".safetensors")


class _Tensors(Mapping[str, NDArray[Any]]):
    """Reads each array when it is asked for, so that one pair is in memory at a time."""

    def __init__(self, saved: dict[str, SavedTensor], void_dtype: str | None) -> None:
        self._saved = saved
        self._void_dtype = None if void_dtype is None else numpy_dtype(void_dtype)

    def __iter__(self) -> Iterator[str]:
        return iter(self._saved)

    def __len__(self) -> int:
        return len(self._saved)

    def __getitem__(self, name: str) -> NDArray[Any]:
        saved = self._saved[name]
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


def _raise(error: OSError) -> None:
    raise error


def _files_under(folder: Path) -> Iterator[Path]:
    for parent, folders, files in os.walk(folder, onerror=_raise, followlinks=True):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for name in sorted(files):
            if name.lower().endswith(_SUFFIXES) and not name.startswith("."):
                yield Path(parent, name)


def _list(root: Path, qualify: bool, stack: ExitStack) -> dict[str, SavedTensor]:
    """The tensors by name. With `qualify`, a key gets its file's name in front."""
    listed: dict[str, SavedTensor] = {}
    folder = root.is_dir()
    for path in _files_under(root) if folder else [root]:
        stem = path.relative_to(root).with_suffix("").as_posix() if folder else path.stem
        for saved in list_tensors(path, stack):
            name = stem if saved.key is None else f"{stem}/{saved.key}" if qualify else saved.key
            if name in listed:
                raise ArgumentError(
                    f"{str(listed[name].path)!r} and {str(path)!r} both give a tensor named {name!r}; "
                    "compare one of those files instead"
                )
            listed[name] = saved
    if not listed:
        raise ArgumentError(f"{str(root)!r} holds no tensors in .npy, .npz or .safetensors form")
    return listed


@contextmanager
def open_pair(
    candidate: str | os.PathLike[str], reference: str | os.PathLike[str], void_dtype: str | None = None
) -> Iterator[tuple[Mapping[str, NDArray[Any]], Mapping[str, NDArray[Any]]]]:
    """Both sides' tensors, named so that counterparts meet."""
    roots = user_path(candidate, "the candidate"), user_path(reference, "the reference")
    with ExitStack() as stack:
        left, right = (_list(root, all(map(Path.is_dir, roots)), stack) for root in roots)
        if len(left) == len(right) == 1:
            # A lone .npy file's name says nothing about its array.
            ((left_name, first),), ((right_name, second),) = left.items(), right.items()
            if first.key is None and first.path == roots[0]:
                left = {right_name: first}
            elif second.key is None and second.path == roots[1]:
                right = {left_name: second}
        yield _Tensors(left, void_dtype), _Tensors(right, void_dtype)


def compare_files(
    candidate: str | os.PathLike[str],
    reference: str | os.PathLike[str],
    *,
    void_dtype: str | None = None,
    **options: Any,
) -> NamedComparison:
    """`compare_named_outputs`, with its options, on two files or folders.

    `void_dtype` is the type of arrays that NumPy saved without one, such as "bfloat16". Raises a
    TensoracleError that is also a ValueError for a file that is missing, damaged or pickled.
    """
    with open_pair(candidate, reference, void_dtype) as (left, right):
        return compare_named_outputs(left, right, **options)

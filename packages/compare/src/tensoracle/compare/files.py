"""Saved tensors: .npy, .npz and .safetensors files, and folders of them. Nothing is ever unpickled."""

import functools
import os
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensoracle.compare.named import NamedComparison, compare_named_outputs
from tensoracle.core import ArgumentError, MissingFileError, Weights
from tensoracle.core.dtypes import numpy_dtype

_SUFFIXES = (".npy", ".npz", ".safetensors")
# What NumPy and zipfile raise for a damaged file. A header can claim any size, hence MemoryError.
_DAMAGE = (
    *(ValueError, TypeError, EOFError, OverflowError, MemoryError, SyntaxError, TokenError),
    *(OSError, RuntimeError, zipfile.BadZipFile, zlib.error),
)


@dataclass(frozen=True)
class _Saved:
    path: Path
    key: str | None  # None in a .npy file, whose array has no name
    read: Callable[[], NDArray[Any]]


class _Tensors(Mapping[str, NDArray[Any]]):
    """Reads each array when it is asked for, so that one pair is in memory at a time."""

    def __init__(self, saved: dict[str, _Saved], void_dtype: str | None) -> None:
        self._saved = saved
        self._void_dtype = None if void_dtype is None else numpy_dtype(void_dtype)

    def __iter__(self) -> Iterator[str]:
        return iter(self._saved)

    def __len__(self) -> int:
        return len(self._saved)

    def __getitem__(self, name: str) -> NDArray[Any]:
        saved = self._saved[name]
        label = f"{str(saved.path)!r}" if saved.key is None else f"{saved.key!r} in {str(saved.path)!r}"
        try:
            array = saved.read()
        except _DAMAGE as error:
            if "allow_pickle" in str(error) or "Python objects" in str(error):
                raise ArgumentError(
                    f"{label} holds pickled Python objects, which are never loaded; "
                    "save plain arrays with numpy.savez(path, **outputs)"
                ) from None
            raise ArgumentError(f"{label} is truncated, damaged or of an unknown type: {error}") from error
        if array.dtype.type is not np.void or array.dtype.names:
            return array
        if self._void_dtype is None or self._void_dtype.itemsize != array.itemsize:
            likely = "bfloat16" if array.itemsize == 2 else "float8_e4m3fn"
            raise ArgumentError(
                f"{label} has {array.itemsize}-byte elements of no stated type, as NumPy saves bfloat16 and "
                f"float8; name the type, as in --void-dtype {likely}, or save it as safetensors"
            )
        return array.view(self._void_dtype)


def _read_member(archive: zipfile.ZipFile, member: str) -> NDArray[Any]:
    with archive.open(member) as stream:
        array: NDArray[Any] = np.lib.format.read_array(stream, allow_pickle=False)
        # zipfile checks the CRC only at the member's end.
        if stream.read(1):
            raise ValueError("there are bytes after the array")
    return array


def _list_archive(path: Path, stack: ExitStack) -> list[_Saved]:
    try:
        archive = stack.enter_context(zipfile.ZipFile(path))
    except _DAMAGE as error:
        raise ArgumentError(f"{str(path)!r} is a truncated or damaged archive: {error}") from error
    members = [name for name in archive.namelist() if name.endswith(".npy") and "__MACOSX/" not in name]
    if any(name.endswith("data.pkl") for name in archive.namelist()):
        raise _pickle_refusal(path)
    return [_Saved(path, name[:-4], functools.partial(_read_member, archive, name)) for name in members]


def _pickle_refusal(path: Path) -> ArgumentError:
    return ArgumentError(
        f"{str(path)!r} is a pickle, which is never loaded; "
        "if torch.save wrote it, turn it into safetensors with tensoracle-convert"
    )


def _list_file(path: Path, stack: ExitStack) -> list[_Saved]:
    """Goes by the content, since names mislead."""
    if not path.is_file():
        if path.exists():
            raise ArgumentError(f"{str(path)!r} is neither a regular file nor a folder")
        raise MissingFileError(f"{str(path)!r} does not exist")
    with path.open("rb") as file:
        head = file.read(32)
    if head.startswith(b"\x93NUMPY"):
        return [_Saved(path, None, lambda: np.load(path, mmap_mode="r", allow_pickle=False))]
    if head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return _list_archive(path, stack)
    if head[8:9] == b"{" or path.name.lower().endswith((".safetensors", ".safetensors.index.json")):
        weights = Weights([path])
        return [_Saved(path, name, functools.partial(weights.__getitem__, name)) for name in weights]
    if head.startswith(b"\x80"):
        raise _pickle_refusal(path)
    if head.startswith(b"version https://git-lfs"):
        raise ArgumentError(f"{str(path)!r} is a Git LFS pointer; fetch the file with `git lfs pull`")
    raise ArgumentError(f"{str(path)!r} is {'not a .npy, .npz or .safetensors file' if head else 'empty'}")


def _raise(error: OSError) -> None:
    raise error


def _files_under(folder: Path) -> Iterator[Path]:
    for parent, folders, files in os.walk(folder, onerror=_raise, followlinks=True):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for name in sorted(files):
            if name.lower().endswith(_SUFFIXES) and not name.startswith("."):
                yield Path(parent, name)


def _list(root: Path, qualify: bool, stack: ExitStack) -> dict[str, _Saved]:
    """The tensors by name. With `qualify`, a key gets its file's name in front."""
    listed: dict[str, _Saved] = {}
    folder = root.is_dir()
    for path in _files_under(root) if folder else [root]:
        stem = path.relative_to(root).with_suffix("").as_posix() if folder else path.stem
        for saved in _list_file(path, stack):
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
    roots = Path(candidate), Path(reference)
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

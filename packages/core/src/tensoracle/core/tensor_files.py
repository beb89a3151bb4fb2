"""The tensors in one .npy, .npz or .safetensors file. Nothing is ever unpickled."""

import functools
import zipfile
import zlib
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensoracle.core.errors import ArgumentError, MissingFileError
from tensoracle.core.weights import Weights

# What NumPy and zipfile raise for a damaged file. A header can claim any size, hence MemoryError.
_DAMAGE = (
    *(ValueError, TypeError, EOFError, OverflowError, MemoryError, SyntaxError, TokenError),
    *(OSError, RuntimeError, zipfile.BadZipFile, zlib.error),
)


@dataclass(frozen=True)
class SavedTensor:
    path: Path
    key: str | None  # None in a .npy file, whose array has no name
    _load: Callable[[], NDArray[Any]]

    @property
    def label(self) -> str:
        return f"{str(self.path)!r}" if self.key is None else f"{self.key!r} in {str(self.path)!r}"

    def read(self) -> NDArray[Any]:
        """Raises ArgumentError if it is damaged or pickled. NumPy saves bfloat16 and float8 as a void type."""
        try:
            return self._load()
        except _DAMAGE as error:
            if "allow_pickle" in str(error) or "Python objects" in str(error):
                raise ArgumentError(
                    f"{self.label} holds pickled Python objects, which are never loaded; "
                    "save plain arrays with numpy.savez(path, **outputs)"
                ) from None
            raise ArgumentError(
                f"{self.label} is truncated, damaged or of an unknown type: {error}"
            ) from error


def _read_member(archive: zipfile.ZipFile, member: str) -> NDArray[Any]:
    with archive.open(member) as stream:
        array: NDArray[Any] = np.lib.format.read_array(stream, allow_pickle=False)
        # zipfile checks the CRC only at the member's end.
        if stream.read(1):
            raise ValueError("there are bytes after the array")
    return array


def _list_archive(path: Path, stack: ExitStack) -> list[SavedTensor]:
    try:
        archive = stack.enter_context(zipfile.ZipFile(path))
    except _DAMAGE as error:
        raise ArgumentError(f"{str(path)!r} is a truncated or damaged archive: {error}") from error
    members = [name for name in archive.namelist() if name.endswith(".npy") and "__MACOSX/" not in name]
    if any(name.endswith("data.pkl") for name in archive.namelist()):
        raise _pickle_refusal(path)
    return [SavedTensor(path, name[:-4], functools.partial(_read_member, archive, name)) for name in members]


def _pickle_refusal(path: Path) -> ArgumentError:
    return ArgumentError(
        f"{str(path)!r} is a pickle, which is never loaded; "
        "if torch.save wrote it, turn it into safetensors with tensoracle-convert"
    )


def list_tensors(path: Path, stack: ExitStack) -> list[SavedTensor]:
    """Goes by the content, since names mislead. The tensors can be read until `stack` closes."""
    if not path.is_file():
        if path.exists():
            raise ArgumentError(f"{str(path)!r} is neither a regular file nor a folder")
        raise MissingFileError(f"{str(path)!r} does not exist")
    with path.open("rb") as file:
        head = file.read(32)
    if head.startswith(b"\x93NUMPY"):
        return [SavedTensor(path, None, lambda: np.load(path, mmap_mode="r", allow_pickle=False))]
    if head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return _list_archive(path, stack)
    if head[8:9] == b"{" or path.name.lower().endswith((".safetensors", ".safetensors.index.json")):
        weights = Weights([path])
        return [SavedTensor(path, name, functools.partial(weights.__getitem__, name)) for name in weights]
    if head.startswith(b"\x80"):
        raise _pickle_refusal(path)
    if head.startswith(b"version https://git-lfs"):
        raise ArgumentError(f"{str(path)!r} is a Git LFS pointer; fetch the file with `git lfs pull`")
    raise ArgumentError(f"{str(path)!r} is {'not a .npy, .npz or .safetensors file' if head else 'empty'}")

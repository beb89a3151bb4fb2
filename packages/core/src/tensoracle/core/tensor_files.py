"""The tensors in one .npy, .npz, .safetensors or JSON file. Nothing is ever unpickled."""

import functools
import os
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
    *(KeyError, OSError, RuntimeError, zipfile.BadZipFile, zlib.error),
)
_NUMPY, _ZIP, _LFS = b"\x93NUMPY", (b"PK\x03\x04", b"PK\x05\x06"), b"version https://git-lfs"
_TORCH_LEGACY = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_HEAD = 512


@dataclass(frozen=True)
class SavedTensor:
    path: Path
    key: str | None  # None in a .npy file, whose array has no name
    _load: Callable[[], NDArray[Any]]
    runner: str = ""  # of several in a file of Polygraphy's; the key then starts with it
    typed: bool = True  # False where the numbers were printed with no type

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


class OpenArchives:
    """The archives last read, open until `stack` closes. A folder can have more than a process may open."""

    def __init__(self, stack: ExitStack) -> None:
        self._open: dict[Path, zipfile.ZipFile] = {}
        self._most = max(os.sysconf("SC_OPEN_MAX") // 4, 2)
        stack.callback(self._close_all_but, 0)

    def __getitem__(self, path: Path) -> zipfile.ZipFile:
        archive = self._open.pop(path) if path in self._open else zipfile.ZipFile(path)
        self._open[path] = archive
        self._close_all_but(self._most)
        return archive

    def _close_all_but(self, count: int) -> None:
        while len(self._open) > count:
            self._open.pop(next(iter(self._open))).close()


def _read_member(archives: OpenArchives, path: Path, member: str) -> NDArray[Any]:
    with archives[path].open(member) as stream:
        array: NDArray[Any] = np.lib.format.read_array(stream, allow_pickle=False)
        # zipfile checks the CRC only at the member's end.
        if stream.read(1):
            raise ValueError("there are bytes after the array")
    return array


def _list_archive(path: Path, archives: OpenArchives) -> list[SavedTensor]:
    try:
        archive = archives[path]
    except _DAMAGE as error:
        raise ArgumentError(f"{str(path)!r} is a truncated or damaged archive: {error}") from error
    members = [name for name in archive.namelist() if name.endswith(".npy") and "__MACOSX/" not in name]
    if any(name.endswith("data.pkl") for name in archive.namelist()):
        raise _pickle_refusal(path)
    return [
        SavedTensor(path, name[:-4], functools.partial(_read_member, archives, path, name))
        for name in members
    ]


def _pickle_refusal(path: Path) -> ArgumentError:
    return ArgumentError(
        f"{str(path)!r} is a pickle, which is never loaded; "
        "if torch.save wrote it, turn it into safetensors with tensoracle-convert"
    )


def _list_json(path: Path) -> list[SavedTensor]:
    # Few runs need it, and every command would wait for it.
    from tensoracle.core.json_tensors import list_json_tensors

    try:
        found = list_json_tensors(path.read_bytes())
    except ValueError as error:
        raise ArgumentError(f"{str(path)!r} is truncated or damaged JSON: {error}") from None
    if not found:
        raise ArgumentError(
            f"{str(path)!r} is JSON, but holds no tensors as Polygraphy or trtexec saves them"
        )
    return [
        SavedTensor(
            path, f"{one.runner}/{one.name}" if one.runner else one.name, one.load, one.runner, one.typed
        )
        for one in found
    ]


def starts_safetensors(head: bytes) -> bool:
    """Whether a file's first bytes are a header's size, and the start of a JSON object."""
    return head[4:8] == bytes(4) and head[8:].lstrip(b" \t\r\n").startswith(b"{")


def has_known_header(path: Path) -> bool:
    """Whether the file starts in a way that raw numbers would not by chance."""
    with path.open("rb") as file:
        head = file.read(_HEAD)
    safetensors = (
        starts_safetensors(head) and head[8:].lstrip()[1:].lstrip().startswith(b'"') and b'":' in head
    )
    return safetensors or head.startswith((_NUMPY, *_ZIP, _LFS)) or _TORCH_LEGACY in head[:24]


def list_tensors(path: Path, stack: ExitStack | OpenArchives) -> list[SavedTensor]:
    """Goes by the content, since names mislead. The tensors can be read until `stack` closes."""
    if not path.is_file():
        if path.exists():
            raise ArgumentError(f"{str(path)!r} is neither a regular file nor a folder")
        raise MissingFileError(f"{str(path)!r} does not exist")
    with path.open("rb") as file:
        head = file.read(_HEAD)
    if head.startswith(_NUMPY):
        return [SavedTensor(path, None, lambda: np.load(path, mmap_mode="r", allow_pickle=False))]
    if head.startswith(_ZIP):
        return _list_archive(path, stack if isinstance(stack, OpenArchives) else OpenArchives(stack))
    if starts_safetensors(head) or path.name.lower().endswith((".safetensors", ".safetensors.index.json")):
        weights = Weights([path])
        return [SavedTensor(path, name, functools.partial(weights.__getitem__, name)) for name in weights]
    if head.startswith(b"\x80"):
        raise _pickle_refusal(path)
    if head.startswith(_LFS):
        raise ArgumentError(f"{str(path)!r} is a Git LFS pointer; fetch the file with `git lfs pull`")
    if head.lstrip().startswith((b"{", b"[")) or (head and path.suffix.lower() == ".json"):
        return _list_json(path)
    raise ArgumentError(
        f"{str(path)!r} is {'not a .npy, .npz or .safetensors file, nor JSON' if head else 'empty'}"
    )

"""The files of an ONNX model, checked as far as is possible without reading the weights."""

import contextlib
import mmap
import os
import stat
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import TypeVar

from tensoracle.core import FileError, MissingFileError, TensoracleError
from tensoracle.runtime.graphs.onnx.encoding import EncodingError, ExternalTensor, external_tensors

_LFS_POINTER = b"version https://git-lfs"
_MAX_POINTER_SIZE = 1024
# A writer emits the fields in order, so a model starts with the tag of ir_version.
_MODEL_START = b"\x08"
_Found = TypeVar("_Found")


class OnnxError(TensoracleError, ValueError):
    """An ONNX model or its external data is not what it should be. `kind` names the cause."""


def _size_of(path: Path, what: str, advice: str = "") -> int:
    """`what` names the file in errors."""
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            found = "a folder" if stat.S_ISDIR(status.st_mode) else "not a regular file"
            raise OnnxError(f"{what} is {found}", kind="not_a_file")
        pointer = status.st_size <= _MAX_POINTER_SIZE and path.read_bytes().startswith(_LFS_POINTER)
    except (FileNotFoundError, NotADirectoryError):
        raise MissingFileError(f"{what} does not exist{advice}") from None
    except OSError as error:
        raise FileError(f"cannot read {what}: {error.strerror}") from None
    if pointer:
        raise OnnxError(
            f"{what} is a Git LFS pointer; fetch the file with `git lfs pull`", kind="lfs_pointer"
        )
    return status.st_size


@contextlib.contextmanager
def map_model(path: Path) -> Iterator[mmap.mmap]:
    what = f"the ONNX model {str(path)!r}"
    if not _size_of(path, what):
        raise OnnxError(f"{what} is empty; export or download it again", kind="empty")
    try:
        with path.open("rb") as file:
            data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        raise FileError(f"cannot read {what}: {error.strerror}") from None
    with data:
        yield data


def _other_format(head: bytes) -> str | None:
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if head[8:10] == b'{"':
        return "a safetensors file, which holds weights and no graph"
    if head.startswith((b"PK\x03\x04", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")):
        return "a zip archive or a PyTorch checkpoint; unpack it, or export the model with torch.onnx.export"
    if head.startswith(b"\x1f\x8b"):
        return "compressed with gzip; unpack it first"
    if head[4:8] == b"ORTM":
        return "in ONNX Runtime's own format; use the .onnx file that it was made from"
    if text.startswith((b"<!doctype", b"<html", b"<?xml")):
        return "a web page; download the file itself"
    if text.startswith((b"{", b"<", b"ir_version")):
        return "text; save the model in ONNX's binary form"
    return None


def _refusal(path: Path, head: bytes, error: EncodingError) -> OnnxError:
    name = repr(str(path))
    if other := _other_format(head):
        return OnnxError(f"{name} is not an ONNX model: it is {other}", kind="not_onnx")
    if not head.startswith(_MODEL_START):
        return OnnxError(f"{name} is not an ONNX model: it starts with {head[:12]!r}", kind="not_onnx")
    kind = "truncated" if error.truncated else "damaged"
    return OnnxError(f"the ONNX model {name} is {kind}: {error}. Export or download it again.", kind=kind)


def _stays_with(model: Path, path: Path) -> bool:
    """Whether `path` leads, through any links, to where the model is or to where the model's own link leads."""
    target, real_model = Path(os.path.realpath(path)), model.resolve()
    # The Hugging Face cache links each file of a snapshot into a `blobs` folder.
    stores = [folder for folder in real_model.parents[:2] if folder.name == "blobs"]
    return any(map(target.is_relative_to, [model.parent.resolve(), real_model.parent, *stores]))


def _locate(model: Path, tensor: ExternalTensor, location: str) -> tuple[Path, int]:
    """The file and its size. A model from elsewhere must not copy one of this machine's files into an engine."""
    claim = f"{str(model)!r} keeps the tensor {tensor.name!r} in {location!r}"
    relative = PurePosixPath(location.replace("\\", "/"))
    if not relative.parts or "\0" in location:
        raise OnnxError(f"{claim}, which is no file name", kind="damaged")
    if relative.is_absolute() or ".." in relative.parts:
        raise OnnxError(
            f"{claim}, which is outside the model's folder; save it with its external data beside it",
            kind="outside_folder",
        )
    path = model.parent / location
    size = _size_of(
        path,
        f"the external data {str(path)!r}",
        f"; {model.name!r} keeps the tensor {tensor.name!r} there. Fetch it too, and keep its name.",
    )
    if not _stays_with(model, path):
        raise OnnxError(
            f"{claim}, a link to {os.path.realpath(path)!r}, which is outside the model's folder; copy the file there",
            kind="outside_folder",
        )
    return path, size


def _check_extent(model: Path, tensor: ExternalTensor, path: Path, size: int) -> None:
    offset, length = (tensor.entries.get(key, b"0") for key in (b"offset", b"length"))
    if not all(number.isdigit() and len(number) <= 20 for number in (offset, length)):
        raise OnnxError(
            f"{str(model)!r} gives the tensor {tensor.name!r} an offset or a length that is no number of bytes",
            kind="damaged",
        )
    if (end := int(offset) + int(length)) > size:
        raise OnnxError(
            f"the external data {str(path)!r} is truncated, or belongs to another export: it has {size} bytes, "
            f"and the tensor {tensor.name!r} ends at byte {end}",
            kind="truncated",
        )


def read_model(model: Path, walk: Callable[[mmap.mmap], _Found]) -> _Found:
    """What `walk` finds in the model's encoding. Raises OnnxError or FileError."""
    with map_model(model) as data:
        # Reading ahead would fetch the very weights that the walk steps over.
        data.madvise(mmap.MADV_RANDOM)
        try:
            return walk(data)
        except EncodingError as error:
            raise _refusal(model, data[:64], error) from None


def model_files(model: Path) -> tuple[Path, ...]:
    """The model, then its external data in the order of first use. Raises OnnxError or FileError."""
    located: dict[str, tuple[Path, int]] = {}
    for tensor in read_model(model, external_tensors):
        location = os.fsdecode(tensor.entries.get(b"location", b""))
        if location not in located:
            located[location] = _locate(model, tensor, location)
        _check_extent(model, tensor, *located[location])
    return (model, *(path for path, _ in located.values()))

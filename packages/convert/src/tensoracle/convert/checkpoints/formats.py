"""Tells what a file is from its first bytes, since names mislead, and reads it if it is a checkpoint."""

import re
import stat
from pathlib import Path
from typing import Literal

from tensoracle.convert.checkpoints.errors import CheckpointError, quote, truncated
from tensoracle.convert.checkpoints.legacy_format import has_magic, load_legacy
from tensoracle.convert.checkpoints.partitions import refuse_distributed
from tensoracle.convert.checkpoints.records import SourceFile
from tensoracle.convert.checkpoints.tree import Checkpoint
from tensoracle.convert.checkpoints.zip_format import Archive
from tensoracle.core.errors import file_errors
from tensoracle.core.tensor_files import starts_safetensors

Format = Literal["zip", "legacy", "index"]

_OTHERS: list[tuple[tuple[bytes, ...], str, str]] = [
    ((b"version https://git-lfs",), "lfs_pointer", "a Git LFS pointer, not the weights; run `git lfs pull`"),
    ((b"<",), "format", "a web page or XML, probably from a failed download; fetch the file itself"),
    (
        (b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"7z\xbc"),
        "format",
        "compressed; unpack it first",
    ),
    ((b"GGUF",), "format", "a GGUF file, not a PyTorch checkpoint; start from the model's original weights"),
    (
        (b"\x89HDF",),
        "format",
        "an HDF5 file, not a PyTorch checkpoint; export it with the library that wrote it",
    ),
    (
        (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"),
        "format",
        "a plain pickle that torch.save did not write; if you trust it, load it and save it with torch.save",
    ),
]
# A trainer saves its own state beside the weights.
_NOT_TO_CONVERT = re.compile(r"^(optimizer|scheduler|scaler|rng_state|training_args)|\.safetensors")
_TEXT_PADDING = b"\xef\xbb\xbf\xff\xfe\0 \t\r\n"


def _refuse_folder(path: Path) -> CheckpointError:
    patterns = ("*.bin.index*.json", "*model*.bin", "*.index.json", "*.pt", "*.pth", "*.ckpt", "*.bin")
    files = (file for pattern in patterns for file in sorted(path.glob(pattern)))
    found = next((file for file in files if not _NOT_TO_CONVERT.search(file.name)), None)
    if not found and any(path.glob("*.safetensors")):
        return CheckpointError(f"{quote(path)} already holds safetensors; use it as it is", kind="format")
    hint = f"name a file in it, such as {quote(found)}" if found else "name a checkpoint file"
    return CheckpointError(f"{quote(path)} is a folder; {hint}", kind="format")


def identify(path: Path) -> Format:
    """Raises CheckpointError, with the way out, for anything else."""
    with file_errors("read", path):
        mode = path.stat().st_mode
        refuse_distributed(path)
        if stat.S_ISDIR(mode):
            raise _refuse_folder(path)
        if not stat.S_ISREG(mode):
            raise CheckpointError(
                f"{quote(path)} is a pipe or a device; save it to a file first", kind="format"
            )
        with path.open("rb") as file:
            head = file.read(512)
    if not head:
        raise CheckpointError(f"{quote(path)} is empty (0 bytes); fetch or save it again", kind="empty")
    if starts_safetensors(head):
        raise CheckpointError(f"{quote(path)} is already safetensors; use it as it is", kind="safetensors")
    if head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return "zip"
    if has_magic(head):
        return "legacy"
    text = head.lstrip(_TEXT_PADDING)
    if text.startswith(b"{"):
        return "index"
    if len(head) < 32 and head.startswith((b"P", b"\x80", b"L")):
        raise truncated(path, f"it has only {len(head)} bytes")
    for starts, kind, description in _OTHERS:
        if head.startswith(starts) or text.startswith(starts):
            raise CheckpointError(f"{quote(path)} is {description}", kind=kind)
    if path.suffix.lower() == ".json":
        return "index"
    if head[257:262] == b"ustar":
        found = "a tar archive; unpack it or, if torch 0.1 wrote it, load and save it with torch"
    else:
        found = f"not a PyTorch checkpoint: it starts with {head[:12]!r}. Name a file that torch.save wrote."
    raise CheckpointError(f"{quote(path)} is {found}", kind="format")


def load_file(path: Path, form: Format) -> Checkpoint:
    """Reads the structure of a zip or legacy checkpoint, and none of its tensors' data."""
    source = SourceFile(path)
    with source.open() as file:
        return Archive(source, file).load() if form == "zip" else load_legacy(source, file)

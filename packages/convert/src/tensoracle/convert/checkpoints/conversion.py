"""The public functions: list a checkpoint, or convert it."""

import os
import shutil
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tensoracle.convert.checkpoints import limits
from tensoracle.convert.checkpoints.copier import Copier, Progress
from tensoracle.convert.checkpoints.destination import check_destination
from tensoracle.convert.checkpoints.elements import CAST_TARGETS, output_dtype
from tensoracle.convert.checkpoints.errors import CheckpointError, quote
from tensoracle.convert.checkpoints.flatten import Flattened, LeftOut, flatten
from tensoracle.convert.checkpoints.formats import identify, load_file
from tensoracle.convert.checkpoints.layout import Layout, lay_out
from tensoracle.convert.checkpoints.shards import load_shards
from tensoracle.convert.checkpoints.tree import Checkpoint, element_size
from tensoracle.convert.checkpoints.with_torch import from_memory, load_with_torch
from tensoracle.core import ArgumentError, FileError
from tensoracle.core.atomic_file import AtomicFile
from tensoracle.core.errors import file_errors
from tensoracle.core.paths import user_path
from tensoracle.core.terminal import format_size, printable

Source = str | os.PathLike[str] | Mapping[str, Any]
_MOST_LINES = 20


@dataclass(frozen=True)
class TensorInfo:
    """A tensor as it is written. `dtype` is torch's name, and `size` is in bytes."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    size: int


@dataclass(frozen=True)
class Contents:
    """What a conversion would write and leave out, and the `problems` for which it would be refused."""

    tensors: tuple[TensorInfo, ...]
    left_out: tuple[LeftOut, ...]
    problems: tuple[str, ...]


@dataclass(frozen=True)
class Conversion:
    destination: Path
    size: int
    tensors: tuple[TensorInfo, ...]
    left_out: tuple[LeftOut, ...]
    overflows: Mapping[str, int]
    """For each tensor where `dtype` turned finite values into infinities, how many."""
    checksums_verified: bool
    """False where the source has none: the legacy format, an archive saved without them, and memory."""


def _read(
    source: Source, select: str | None, strip_prefix: str | Sequence[str], dtype: str | None, use_torch: bool
) -> tuple[Checkpoint, Flattened]:
    prefixes = [strip_prefix] if isinstance(strip_prefix, str) else list(strip_prefix or ())
    if dtype is not None and (not isinstance(dtype, str) or dtype not in CAST_TARGETS):
        raise ArgumentError(f"dtype is {dtype!r}; use one of the strings {', '.join(CAST_TARGETS)}")
    if not isinstance(select, str | None) or not all(isinstance(prefix, str) for prefix in prefixes):
        raise ArgumentError("select and strip_prefix take text, as in select='state_dict'")
    if isinstance(source, Mapping):
        label, checkpoint = "the state dict", from_memory(source)
    elif isinstance(source, str | os.PathLike):
        path, load = user_path(source), load_with_torch if use_torch else load_file
        label, form = quote(path), identify(path)
        with file_errors("read", path):
            checkpoint = load_shards(path, load) if form == "index" else load(path, form)
    else:
        raise ArgumentError(f"the source is a {type(source).__name__}; pass a path, or `model.state_dict()`")
    return checkpoint, flatten(checkpoint.root, label, (select or "").removesuffix(".") or None, prefixes)


def _describe(flat: Flattened, cast_to: str | None) -> tuple[TensorInfo, ...]:
    typed = ((name, tensor, output_dtype(tensor.dtype, cast_to)) for name, tensor in flat.tensors.items())
    return tuple(TensorInfo(name, dtype, t.shape, t.count * element_size(dtype)) for name, t, dtype in typed)


def _abridged(lines: Sequence[object]) -> list[str]:
    shown = [printable(str(line)[:500]) for line in lines[:_MOST_LINES]]
    return shown + ([f"and {len(lines) - _MOST_LINES:,} more"] if len(lines) > _MOST_LINES else [])


def _listing(heading: str, lines: Sequence[object]) -> str:
    return "\n  ".join([heading, *_abridged(lines)])


def _check_size(checkpoint: Checkpoint, layout: Layout, destination: Path, max_expansion: float) -> None:
    with file_errors("write", destination):
        source_size = sum(path.stat().st_size for path in checkpoint.files)
        disk = shutil.disk_usage(destination.parent)
    unpacked = sum(storage.size for storage in {slot.tensor.storage for slot in layout.slots if slot.size})
    needed = max(layout.data_size, unpacked)
    if checkpoint.files and needed > max(limits.ALWAYS_ALLOWED_BYTES, max_expansion * source_size):
        raise limits.exceeded(
            f"{format_size(source_size)} of checkpoint would expand to {format_size(needed)}",
            f"raise --max-expansion from {max_expansion:g}",
        )
    # Some network file systems report no sizes at all.
    if disk.total and layout.data_size > disk.total - disk.used:
        raise FileError(
            f"cannot write {quote(destination)}: it needs {format_size(layout.data_size)}, "
            f"and the disk has {format_size(disk.free)} free"
        )


def inspect_checkpoint(
    source: Source,
    *,
    select: str | None = None,
    strip_prefix: str | Sequence[str] = (),
    dtype: str | None = None,
    use_torch: bool = False,
) -> Contents:
    """Lists a checkpoint without reading its tensors' data. Arguments and errors are `pth_to_safetensors`'s."""
    _, flat = _read(source, select, strip_prefix, dtype, use_torch)
    return Contents(_describe(flat, dtype), tuple(flat.left_out), tuple(map(str, flat.problems)))


def pth_to_safetensors(
    source: Source,
    destination: str | os.PathLike[str],
    *,
    strict: bool = False,
    select: str | None = None,
    strip_prefix: str | Sequence[str] = (),
    dtype: str | None = None,
    use_torch: bool = False,
    max_expansion: float = limits.EXPANSION,
    progress: Progress | None = None,
    quiet: bool = False,
) -> Conversion:
    """Writes every tensor that mappings with text keys lead to, with nested keys joined by ".".

    If there is none, it writes the state dicts of pickled modules, or else what lists and integer keys lead to.
    `source` is a file that torch.save wrote, a sharded checkpoint's index, or a state dict in memory.
    What is left out, and what overflows `dtype`, is in the result and, unless `quiet`, on stderr; `strict`
    refuses instead. `select` keeps one part, such as "state_dict", and drops that path from the names. Each
    `strip_prefix` is then removed in turn. `progress(written, total)` is called from worker threads.

    Raises CheckpointError for a source that cannot be converted, ArgumentError for a bad argument and FileError
    if reading or writing fails. After any failure, the destination is as it was.
    """
    if not isinstance(max_expansion, int | float) or not max_expansion > 0:
        raise ArgumentError(f"max_expansion is {max_expansion!r}; it must be a positive number")
    path = user_path(destination, "the destination")
    checkpoint, flat = _read(source, select, strip_prefix, dtype, use_torch)
    if flat.problems:
        raise CheckpointError("\n".join(_abridged(flat.problems)), kind=flat.problems[0].kind)
    if strict and flat.left_out:
        heading = "strict mode refuses to leave these out; --select the weights, or drop --strict:"
        raise CheckpointError(_listing(heading, flat.left_out), kind="strict")
    layout = lay_out(flat.tensors, dtype)
    check_destination(path, checkpoint.files)
    _check_size(checkpoint, layout, path, max_expansion)
    with AtomicFile(path) as output:
        overflows = Copier(layout, output, dtype, progress).run()
        overflow_lines = [f"{name}: {count:,}" for name, count in overflows.items()]
        if strict and overflows:
            heading = f"strict mode refuses values that overflow {dtype}; choose a wider --dtype:"
            raise CheckpointError(_listing(heading, overflow_lines), kind="overflow")
        output.commit()
    notes = [
        f"no name starts with {quote(prefix)}, so it was not stripped" for prefix in flat.unused_prefixes
    ]
    if flat.left_out:
        # What holds tensors is what a reader would miss.
        notes.append(_listing("left out:", sorted(flat.left_out, key=lambda entry: not entry.tensor_count)))
    if any(entry.tensor_count for entry in flat.left_out):
        notes.append("--select PATH reaches into a list, integer keys or a pickled model")
    if overflows:
        notes.append(_listing(f"values that overflowed {dtype} and are now infinite:", overflow_lines))
    if notes and not quiet:
        print(*(f"tensoracle-convert: {note}" for note in notes), sep="\n", file=sys.stderr)
    size = len(layout.header) + layout.data_size
    return Conversion(
        path, size, _describe(flat, dtype), tuple(flat.left_out), overflows, checkpoint.checksummed
    )

"""What the destination must not be."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from tensoracle.convert.checkpoints.errors import CheckpointError, quote
from tensoracle.convert.checkpoints.formats import identify
from tensoracle.core import ArgumentError
from tensoracle.core.errors import file_errors


def check_destination(path: Path, sources: Sequence[Path]) -> None:
    """Raises ArgumentError where writing would destroy something that cannot have been meant."""
    with file_errors("write", path):
        if not path.exists():
            return
        if not path.is_file():
            raise ArgumentError(
                f"the destination {quote(path)} is a folder or a device; name a .safetensors file"
            )
        if any(map(path.samefile, sources)):
            raise ArgumentError(f"the destination {quote(path)} is the source; name another file")
    # `tensoracle-convert *.bin`, with two shards, would otherwise replace the second.
    with contextlib.suppress(CheckpointError, OSError):
        if path.suffix != ".safetensors" and identify(path):
            raise ArgumentError(
                f"the destination {quote(path)} is itself a checkpoint or an index; name a .safetensors file"
            )

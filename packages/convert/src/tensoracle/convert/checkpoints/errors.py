"""The converter's error, and the refusals that several of its parts share."""

from pathlib import Path

from tensoracle.core import TensoracleError


class CheckpointError(TensoracleError, ValueError):
    """A checkpoint cannot be converted. `kind` names the cause, such as "checksum" or "sparse"."""


def quote(name: str | Path) -> str:
    """A name for a message: escaped, and shortened if it is huge."""
    text = str(name)
    return repr(text if len(text) <= 300 else f"{text[:200]}...{text[-80:]}")


def damaged(path: Path, detail: str) -> CheckpointError:
    return CheckpointError(f"{quote(path)} is damaged: {detail}. Fetch or save it again.", kind="damaged")


def truncated(path: Path, detail: str) -> CheckpointError:
    return CheckpointError(
        f"{quote(path)} is incomplete (truncated): {detail}. Fetch or save it again.", kind="truncated"
    )

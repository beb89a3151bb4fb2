"""The files in compared folders that were not read, and whether they stand in the way of a pass."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Literal

from tensoracle.core import digest_file

# For people: two runs are expected to differ in these.
_NOTES = (".log", ".md", ".rst")
TENSOR_FORMATS = (
    ".bin",
    ".raw",
    ".dat",
    ".pt",
    ".pth",
    ".pkl",
    ".pickle",
    ".h5",
    ".hdf5",
    ".pb",
    ".mat",
    ".csv",
)


@dataclass(frozen=True)
class UnreadFile:
    """`name` is its path within the folders, and `state` compares the two sides' bytes."""

    name: str
    state: Literal["identical", "different", "only in the candidate", "only in the reference"]
    reason: str

    def prevents_pass(self, allow_missing: bool) -> bool:
        """Whether it may hold outputs that differ, or that one side lacks."""
        suffix = PurePath(self.name).suffix.lower()
        if self.state == "different":
            return suffix not in _NOTES
        return self.state != "identical" and suffix in TENSOR_FORMATS and not allow_missing


def _same(first: Path, second: Path) -> bool:
    """What cannot be read is not known to be the same."""
    try:
        return first.stat().st_size == second.stat().st_size and digest_file(first) == digest_file(second)
    except OSError:
        return False


def account_for(roots: tuple[Path, Path], reasons: Mapping[str, str]) -> tuple[UnreadFile, ...]:
    """`reasons` says, for each name within either root, why the file was not read."""
    unread = []
    for name, reason in sorted(reasons.items()):
        candidate, reference = (root / name for root in roots)
        if not os.path.lexists(reference):
            unread.append(UnreadFile(name, "only in the candidate", reason))
        elif not os.path.lexists(candidate):
            unread.append(UnreadFile(name, "only in the reference", reason))
        else:
            unread.append(
                UnreadFile(name, "identical" if _same(candidate, reference) else "different", reason)
            )
    return tuple(unread)

"""Paths as callers give them. `~` expands, since a shell leaves it alone in `--flag=~/x` and in a service file."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from tensoracle.core.errors import ArgumentError

PathLike = str | os.PathLike[str]


def path_list(paths: PathLike | Iterable[PathLike], what: str) -> list[str]:
    """One path or several as a list of strings. `what` names the argument in the ArgumentError."""
    try:
        several = [paths] if isinstance(paths, str | bytes | os.PathLike) else paths
        if isinstance(several, Mapping):
            raise TypeError
        return [os.path.expanduser(os.fsdecode(path)) for path in several]
    except TypeError:
        raise ArgumentError(f"{what} must be a path or a list of paths, not {type(paths).__name__}") from None


def user_path(path: PathLike, what: str = "the path") -> Path:
    """Exactly one path, also as argparse's `type`. Raises ArgumentError."""
    if not isinstance(path, str | bytes | os.PathLike):
        raise ArgumentError(f"{what} is a {type(path).__name__}; pass a path")
    return Path(*path_list(path, what))

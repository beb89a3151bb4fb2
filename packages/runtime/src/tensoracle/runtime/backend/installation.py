"""Which of NVIDIA's wheels a backend came from, found without importing it."""

import importlib.util
import os
import re
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Installation:
    """Both fields are empty for a TensorRT that left no record, and `cuda` also for one from NVIDIA's archives."""

    version: tuple[int, ...] = ()
    cuda: tuple[int, ...] = ()
    """The major CUDA version of each build. Two builds overwrite each other's files."""


def installation_of(name: str) -> Installation:
    """Reads the names of the records beside the package, since importing importlib.metadata would slow each open."""
    spec = importlib.util.find_spec(name)
    if spec is None or spec.origin is None or not spec.submodule_search_locations:
        return Installation()
    record = re.compile(rf"{name}(?:_cu(\d+))?(?:_libs|_bindings)?-(\d+(?:\.\d+)*).*\.dist-info")
    try:
        found = list(filter(None, map(record.fullmatch, os.listdir(Path(spec.origin).parents[1]))))
    except OSError:
        return Installation()
    return Installation(
        max((tuple(map(int, match[2].split("."))) for match in found), default=()),
        tuple(sorted({int(match[1]) for match in found if match[1]})),
    )

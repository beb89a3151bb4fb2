"""Facts about one cached engine."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tensoracle.core import _native


@dataclass(frozen=True)
class Timings:
    """Seconds spent getting an engine. `loading` is verifying the file, plus TensorRT's load if there was one."""

    hashing: float
    waiting: float
    building: float
    loading: float


@dataclass(frozen=True)
class Entry:
    """An engine file, and how this call came by it."""

    name: str
    key: str
    path: Path | None
    """None only if the engine was built but could not be saved."""
    built: bool
    reason: str
    """Why it was built; otherwise "hit", "fetched" or "loaded"."""
    size: int
    timings: Timings
    identity: Mapping[str, Any] = field(repr=False, hash=False)
    plugins: tuple[Path, ...] = field(repr=False)


def describe_entry(native: _native.Entry) -> Entry:
    facts = json.loads(native.describe())
    seconds = facts["seconds"]
    return Entry(
        name=facts["identity"]["name"],
        key=facts["key"],
        path=None if facts["path"] is None else Path(facts["path"]),
        built=facts["built"],
        reason=facts["reason"],
        size=facts["size"],
        timings=Timings(seconds["hashing"], seconds["waiting"], seconds["building"], seconds["verifying"]),
        identity=facts["identity"],
        plugins=tuple(Path(path) for path in facts["plugins"]),
    )

"""Facts about one cached engine."""

import json
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tensoracle.core import StateError, _native
from tensoracle.core.paths import PathLike, user_path

# By key, while their engines are loaded. An Entry itself is plain data, and can be pickled.
_unsaved: "weakref.WeakValueDictionary[str, _native.Entry]" = weakref.WeakValueDictionary()
# For an entry that is a program only because that is faster, what builds its model as one plan.
_plan_builders: "weakref.WeakKeyDictionary[Entry, Callable[[], Entry]]" = weakref.WeakKeyDictionary()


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
    refitted_from: str | None = None
    """The key of the entry whose plan was given these weights, if it was not built anew."""
    keep_fp32: tuple[str, ...] = ()
    """What `keep_fp32="auto"` found."""
    tuning: Mapping[str, Any] | None = field(default=None, repr=False, hash=False)
    """From `tune=True`: the `form` that was kept, the `gpu`, and each form's `microseconds`, or None if it failed."""
    launches: tuple[str, ...] = ()
    """If it is a program, the operators that it launches between its plans, in their order."""

    weight_bytes: int = 0
    """The GPU memory that its weights take once it is loaded."""

    def save_plan(self, path: PathLike) -> None:
        """Writes the plan, bare, for Triton, trtexec or `load_plan`. The engine file is verified first.

        If the entry is a program only because tensoracle's kernels are faster, the form "one_plan" is built for this.
        Raises FileError, CorruptEngineError, StateError if the entry's file no longer holds it, and ArgumentError for
        any other program, which is no one plan.
        """
        destination = user_path(path, "the plan's path")
        whole = _plan_builders[self]() if self in _plan_builders else self
        whole._reopen().save_plan(destination.resolve())

    def _reopen(self) -> _native.Entry:
        if self.path is None:
            if (native := _unsaved.get(self.key)) is None:
                raise StateError(f"engine {self.name!r} was never saved, and is closed", kind="closed")
            return native
        file = str(self.path)
        query = (
            {"plan": file, "backend": self.identity["backend"]}
            if "bare_plan" in self.identity
            else {"path": file}
        )
        native = _native.open_entry(json.dumps(query | {"will_load": False}))
        if json.loads(native.describe())["key"] != self.key:
            raise StateError(f"{file!r} has been replaced by another engine", kind="changed")
        return native


def offer_one_plan(entry: Entry, build: Callable[[], Entry]) -> None:
    """`build` is kept for as long as `entry` is."""
    _plan_builders[entry] = build


def describe_entry(native: _native.Entry) -> Entry:
    facts = json.loads(native.describe())
    seconds = facts["seconds"]
    if facts["path"] is None:
        _unsaved[facts["key"]] = native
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
        refitted_from=facts["build"].get("refitted_from"),
        keep_fp32=tuple(facts["build"].get("notes", {}).get("keep_fp32", ())),
        tuning=facts["build"].get("notes", {}).get("tuning"),
        weight_bytes=facts["build"].get("notes", {}).get("weight_bytes", facts["size"]),
        launches=tuple(facts["build"].get("program", {}).get("launches", ())),
    )

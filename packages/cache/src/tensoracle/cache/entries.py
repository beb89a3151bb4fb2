"""Facts about cached engines, and the rule by which a name or the start of a key chooses among them."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Protocol, TypeVar

from tensoracle.core import ArgumentError, CacheMissError, TensoracleError, _native

SHORT_KEY = 12
_LAST_SECOND_OF_9999 = 253_402_300_799


def is_digest(text: object) -> bool:
    """Whether `text` could be a whole key, or a file's digest."""
    return isinstance(text, str) and re.fullmatch("[0-9a-f]{64}", text) is not None


def as_time(seconds: float) -> datetime:
    """A file's time can be anything, so it is brought within what datetime can hold."""
    return datetime.fromtimestamp(min(max(seconds, 0), _LAST_SECOND_OF_9999), UTC)


@dataclass(frozen=True)
class CachedEntry:
    """One engine in a cache, as its header describes it."""

    name: str
    key: str
    path: Path
    size: int
    """Bytes, side files included."""
    last_use: datetime
    """The save, or the last successful open."""
    read_only: bool
    """Whether it is in a layer."""
    backend: Mapping[str, str] | None = field(hash=False)
    target: Mapping[str, Any] | None = field(hash=False)
    side_files: tuple[Path, ...] = field(repr=False)
    problem: str | None
    """Why the header cannot be read. Then `backend` and `target` are None, and `name` is from the file's."""


def entry_from(facts: Mapping[str, Any]) -> CachedEntry:
    return CachedEntry(
        name=facts["name"],
        key=facts["key"],
        path=Path(facts["path"]),
        size=facts["size"],
        last_use=as_time(facts["last_use"]),
        read_only=facts["read_only"],
        backend=facts["backend"],
        target=facts["target"],
        side_files=tuple(map(Path, facts["side_files"])),
        problem=facts["problem"] or None,
    )


@dataclass(frozen=True)
class SampleVerdict:
    """The result of running an entry's samples on one kind of GPU."""

    gpu: str
    passed: bool
    independent_rows: bool = False
    """Whether a Batcher has proved there that the engine computes each row alone."""


@dataclass(frozen=True)
class EntryDetails:
    """All that an engine's header says."""

    name: str
    key: str
    path: Path
    size: int
    last_use: datetime
    workspace_limit: int | None
    """None if the build left it to TensorRT."""
    weights: tuple[Path, ...]
    """Where they were at build time."""
    identity: Mapping[str, Any] = field(hash=False)
    io: Sequence[Mapping[str, Any]] = field(hash=False)
    build: Mapping[str, Any] = field(hash=False)
    samples: int
    verdicts: tuple[SampleVerdict, ...]
    side_files: tuple[Path, ...]
    weight_bytes: int | None = None
    """GPU memory for each loaded copy of the engine. None if its builder did not say."""
    activation_bytes: int | None = None
    """GPU memory for each execution."""
    keep_fp32: tuple[str, ...] = ()
    """What `keep_fp32="auto"` found."""


@dataclass(frozen=True)
class Difference:
    """One field in which two identities differ, with its values as a miss reports them."""

    field: str
    before: str
    after: str

    def __str__(self) -> str:
        return f"{self.field}: {self.before} -> {self.after}"


@dataclass(frozen=True)
class Verification:
    """The result of reading one file in full. `problem` is None if it is sound."""

    path: Path
    problem: str | None


def inspect_file(path: Path, *, verify: bool = False) -> dict[str, Any]:
    """See tensoracle_cache_inspect."""
    facts: dict[str, Any] = json.loads(_native.cache_inspect(path, verify))
    return facts


def sample_verdicts(side_files: Iterable[Path], checksum: int) -> tuple[SampleVerdict, ...]:
    """The verdicts on the build with this checksum. One that cannot be read counts as none, as for an open."""
    verdicts = []
    for path in side_files:
        try:
            header = inspect_file(path)["header"] if path.suffix == ".check" else {}
        except TensoracleError:
            continue
        if header.get("engine_checksum") == checksum:
            proofs = header.get("proofs")
            has_rows = isinstance(proofs, dict) and proofs.get("rows") == ""
            verdicts.append(SampleVerdict(str(header.get("gpu")), header.get("passed") is True, has_rows))
    return tuple(verdicts)


class _Named(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def key(self) -> str: ...


Named = TypeVar("Named", bound=_Named)


def select(entries: Sequence[Named], selectors: Iterable[str], place: str) -> list[Named]:
    """For each selector, the entries of that name, or else those of the one key that starts with it.

    Raises CacheMissError if one matches nothing, and ArgumentError if it is the start of several keys.
    """
    chosen: dict[int, Named] = {}
    for selector in selectors:
        if not isinstance(selector, str) or not selector:
            raise ArgumentError(f"{selector!r} is neither a name nor the start of a key")
        matches = [entry for entry in entries if entry.name == selector]
        if not matches:
            matches = [entry for entry in entries if entry.key.startswith(selector.lower())]
            require_one_key(matches, selector)
        if not matches:
            raise CacheMissError(
                f"no entry in {place} has the name {selector!r}, or a key that starts with it"
            )
        chosen |= {id(entry): entry for entry in matches}
    return list(chosen.values())


def require_one_key(matches: Sequence[_Named], selector: str) -> None:
    names = {entry.key: entry.name for entry in matches}
    if len(names) > 1:
        shown = [f"{key[:SHORT_KEY]} ({name!r})" for key, name in sorted(names.items())[:5]]
        raise ArgumentError(
            f"{selector!r} matches {len(names)} entries: {', '.join(shown)}{', ...' if len(names) > 5 else ''}. "
            "Give enough of a key to single one out.",
            kind="ambiguous",
        )

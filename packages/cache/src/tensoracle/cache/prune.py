"""A prune's rule, plan and report. The core decides and removes."""

import json
import math
import numbers
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from fractions import Fraction
from pathlib import Path
from typing import Any, Literal

from tensoracle.cache.entries import as_time
from tensoracle.core import ArgumentError, _native
from tensoracle.core.scratch import remove_abandoned_scratch

_SIZE = re.compile(r"(\d{1,30}\.?\d{0,30}|\.\d{1,30})\s*(?:([kmgtp])(i?)(b?)|b?)", re.ASCII | re.IGNORECASE)
_LARGEST_SIZE = 2**63


def parse_size(text: str) -> int:
    """Bytes. `10GB` counts in powers of 1000; `10GiB`, and a bare letter as in `500m`, in powers of 1024."""
    match = _SIZE.fullmatch(text.strip())
    if not match:
        raise ArgumentError(f"{text!r} is not a size; write it like 10GiB, 10GB, 500m or 1.5 G")
    number, prefix, binary, byte = match.groups()
    power = "kmgtp".index(prefix.lower()) + 1 if prefix else 0
    return int(Fraction(number) * (1000 if byte and not binary else 1024) ** power)


def encode_rule(
    unused_for: timedelta | None, max_size: int | str | None, keep: int | None
) -> dict[str, float]:
    if sum(rule is not None for rule in (unused_for, max_size, keep)) != 1:
        raise ArgumentError("give exactly one of unused_for, max_size and keep")
    if keep is not None:
        count: object = keep
        if isinstance(count, bool) or not isinstance(count, numbers.Integral) or keep < 0:
            raise ArgumentError(f"keep is {keep!r}; it must be a number of entries for each name, 0 or more")
        return {"keep": min(int(keep), _LARGEST_SIZE)}
    if unused_for is not None:
        if not isinstance(unused_for, timedelta):
            raise ArgumentError(
                f"unused_for is {unused_for!r}; it must be a timedelta such as timedelta(days=30)"
            )
        return {"unused_for": unused_for.total_seconds()}
    size: object = parse_size(max_size) if isinstance(max_size, str) else max_size
    if isinstance(size, bool) or not isinstance(size, numbers.Real) or not 0 <= float(size) < math.inf:
        raise ArgumentError(
            f"max_size is {max_size!r}; it must be a number of bytes, or text such as '10GiB'"
        )
    return {"max_size": min(int(float(size)), _LARGEST_SIZE)}


@dataclass(frozen=True)
class PruneItem:
    """One file, or an entry with its side files. Only an entry has a `name` and a `key`."""

    kind: Literal["entry", "side_file", "timings", "plugin", "digest", "lock", "temporary", "unknown"]
    path: Path
    size: int
    last_use: datetime
    reason: str
    name: str | None
    key: str | None


def _items(folder: Path, listed: Iterable[Mapping[str, Any]]) -> tuple[PruneItem, ...]:
    return tuple(
        PruneItem(
            kind=item["kind"],
            path=folder / item["file"],
            size=item["size"],
            last_use=as_time(item["last_use"]),
            reason=item["reason"],
            name=item.get("name"),
            key=item.get("key"),
        )
        for item in listed
    )


@dataclass(frozen=True)
class PruneReport:
    """What became of each item of a plan."""

    removed: tuple[PruneItem, ...]
    excluded: tuple[PruneItem, ...]
    missing: tuple[PruneItem, ...]
    failed: tuple[PruneItem, ...]

    @property
    def freed(self) -> int:
        return sum(item.size for item in self.removed)


@dataclass(frozen=True)
class PrunePlan:
    """What a prune would remove, in order, and the size of the cache before and after."""

    path: Path
    size: int
    size_after: int
    remove: tuple[PruneItem, ...]
    excluded: tuple[PruneItem, ...]
    _document: str = field(repr=False)

    def apply(self) -> PruneReport:
        """Removes the items, checking each again first. One that cannot be removed is in `failed`."""
        remove_abandoned_scratch()
        report = json.loads(_native.cache_prune(self._document))
        return PruneReport(**{outcome: _items(self.path, items) for outcome, items in report.items()})


def make_plan(options: str) -> PrunePlan:
    document = _native.cache_plan_prune(options)
    plan = json.loads(document)
    folder = Path(plan["path"])
    remove, excluded = _items(folder, plan["remove"]), _items(folder, plan["excluded"])
    return PrunePlan(folder, plan["size"], plan["size_after"], remove, excluded, document)

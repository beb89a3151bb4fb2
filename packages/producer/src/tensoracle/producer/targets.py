"""The names of GPU architectures."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from tensoracle.core import ArgumentError

DEFAULT_TARGETS = ("sm80", "sm86", "sm89", "sm90", "sm100", "sm120")

_NAME = re.compile(r"(sm|compute)?[_-]?([1-9][0-9]?)\.?([0-9])([af]?)")


class Target(NamedTuple):
    ptx: bool
    capability: int
    suffix: str

    def spelled(self, separator: str = "") -> str:
        return f"{'compute' if self.ptx else 'sm'}{separator}{self.capability}{self.suffix}"


def parse_target(name: object) -> Target:
    """Reads "sm90", "sm_90a", "9.0" or 90 as machine code, and "compute90" as PTX."""
    match = _NAME.fullmatch(str(name).strip().lower())
    if not match:
        raise ArgumentError(f"{name!r} is not a target; use a name such as 'sm86', 'sm90a' or 'compute80'")
    return Target(match[1] == "compute", int(match[2] + match[3]), match[4])


def parse_targets(names: str | Iterable[str | int]) -> list[Target]:
    """The distinct targets, in order of architecture. One string may hold several."""
    items = names if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    targets = {parse_target(word) for item in items for word in re.findall(r"[^\s,;]+", str(item))}
    if not targets:
        raise ArgumentError("there are no targets; name at least one, such as 'sm90'")
    return sorted(targets)


def with_ptx(targets: list[Target], ptx: bool | str) -> list[Target]:
    """Adds PTX for a named architecture or, for True, for the oldest target, which serves the most GPUs."""
    if not ptx:
        return targets
    base = min(targets, key=lambda target: target.capability) if ptx is True else parse_target(ptx)
    return sorted({*targets, base._replace(ptx=True)})

"""Values that are given by a tensor's name, or by a pattern of names in which `*` is any text."""

from collections.abc import Iterable, Mapping
from typing import TypeVar

from tensoracle.core import _native

_Value = TypeVar("_Value")


def by_pattern(given: Mapping[str, _Value], name: str) -> _Value | None:
    """The value for `name` itself, or else for the longest key that matches it."""
    key = name if name in given else _native.best_pattern(list(given), name)
    return None if key is None else given[key]


def unmatched(patterns: Iterable[str], names: Iterable[str]) -> list[str]:
    known = set(names)
    others = (key for key in patterns if key not in known)
    return [key for key in others if all(_native.best_pattern([key], name) is None for name in known)]

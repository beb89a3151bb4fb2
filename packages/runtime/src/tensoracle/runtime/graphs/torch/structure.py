"""Arguments and results as a list of tensors, and the structure that puts them together again.

It takes any object apart, so a library's output classes and caches need no registration.
"""

import enum
import types
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import torch

from tensoracle.core import ArgumentError, _native

_MAX_DEPTH = 32
_WHOLE = (
    type,
    enum.Enum,
    types.ModuleType,
    types.FunctionType,
    types.MethodType,
    torch.nn.Module,
    torch.SymInt,
    torch.SymFloat,
    torch.SymBool,
)


class Leaf(enum.Enum):
    TENSOR = "a tensor"


@dataclass(frozen=True)
class Constant:
    text: str
    """Equal only for equal values."""
    value: Any = field(compare=False)


@dataclass(frozen=True)
class Branch:
    kind: type = field(compare=False)
    family: str
    """Kinds that a module cannot be expected to tell apart share it, as a dict and a BatchEncoding do."""
    items: tuple[tuple[Any, "Structure"], ...] = ()
    attributes: tuple[tuple[str, "Structure"], ...] = ()
    mirrored: tuple[str, ...] = ()
    """Items that are attributes too, as a Hugging Face output's are."""


Structure: TypeAlias = Leaf | Constant | Branch
Named = list[tuple[str, torch.Tensor]]


def _constant(value: Any) -> Constant:
    if isinstance(value, np.ndarray):
        digest = _native.digest_bytes(value.tobytes())[:32]
        return Constant(f"a NumPy array ({value.dtype}, {value.shape}, {digest})", value.copy())
    return Constant(repr(value), value)


def flatten(value: Any, name: str, tensors: Named, depth: int = 0) -> Structure:
    """Appends the tensors in `value` to `tensors`, with dotted names that start with `name`."""
    if isinstance(value, torch.Tensor):
        tensors.append((name, value))
        return Leaf.TENSOR
    if depth > _MAX_DEPTH:
        raise ArgumentError(f"{name[:80]!r} contains itself, or nests deeper than {_MAX_DEPTH} levels")

    def children(pairs: Any) -> tuple[tuple[Any, Structure], ...]:
        return tuple(
            (key, flatten(item, f"{name}.{key}" if name else str(key), tensors, depth + 1))
            for key, item in pairs
        )

    kind: Any = type(value)
    if isinstance(value, list | tuple):
        keys = getattr(value, "_fields", None) or getattr(kind, "__match_args__", None) or range(len(value))
        return Branch(kind, "sequence", children(zip(keys, value, strict=True)))
    if isinstance(value, dict):
        state = getattr(value, "__dict__", {})
        mirrored = tuple(key for key, item in state.items() if key in value and dict.get(value, key) is item)
        others = ((key, item) for key, item in state.items() if key not in mirrored)
        return Branch(kind, "mapping", children(value.items()), children(others), mirrored)
    if isinstance(value, Mapping):
        return Branch(kind, "mapping", children(value.items()))
    if isinstance(value, _WHOLE) or callable(value):
        return _constant(value)
    slots = [slot for slot in getattr(kind, "__slots__", ()) if slot[0] != "_" and hasattr(value, slot)]
    state = getattr(value, "__dict__", {}) | {slot: getattr(value, slot) for slot in slots}
    if not state or not (kind.__new__ is object.__new__ or kind is types.SimpleNamespace):
        return _constant(value)
    return Branch(kind, kind.__qualname__, attributes=children(state.items()))


def rebuild(structure: Structure, tensors: Iterator[Any]) -> Any:
    """The value that `flatten` took apart, with other tensors."""
    if isinstance(structure, Leaf):
        return next(tensors)
    if isinstance(structure, Constant):
        return structure.value
    kind: Any = structure.kind
    items = {key: rebuild(item, tensors) for key, item in structure.items}
    if structure.family == "sequence":
        return kind._make(items.values()) if hasattr(kind, "_make") else kind(list(items.values()))
    if kind is dict:
        return items
    if structure.family == "mapping" and not issubclass(kind, dict):
        return kind(items)
    # As pickle does, without the constructor and its checks.
    value = kind.__new__(kind)
    if items:
        store: Any = OrderedDict.__setitem__ if isinstance(value, OrderedDict) else dict.__setitem__
        for key, item in items.items():
            store(value, key, item)
    for key in structure.mirrored:
        object.__setattr__(value, key, items[key])
    for key, item in structure.attributes:
        object.__setattr__(value, key, rebuild(item, tensors))
    return value


def summary(structure: Structure) -> str:
    if isinstance(structure, Leaf):
        return structure.value
    if isinstance(structure, Constant):
        return structure.text
    return f"a {structure.kind.__name__} with {[key for key, _ in structure.items + structure.attributes]}"


def first_difference(expected: Structure, found: Structure, name: str) -> tuple[str, str, str]:
    """For two structures that differ: the name of the place, and what each has there."""
    if isinstance(expected, Branch) and isinstance(found, Branch):
        before, after = expected.items + expected.attributes, found.items + found.attributes
        if [key for key, _ in before] == [key for key, _ in after]:
            for (key, one), (_, other) in zip(before, after, strict=True):
                if one != other:
                    return first_difference(one, other, f"{name}.{key}" if name else str(key))
    return name, summary(expected), summary(found)

"""A quick look at whether anything in a tree of Python objects may have changed. It keeps nothing of size alive."""

import collections
import contextlib
import contextvars
import enum
import functools
import gc
import threading
import types
import weakref
from collections.abc import Callable, Container
from typing import Any

import numpy as np
import torch
from torch.nn.parameter import is_lazy

from tensoracle.core._native import Inspection, Snapshot, digest_bytes
from tensoracle.runtime.graphs.torch.replica import StandIn

Step = tuple[int, int, Inspection, int, int]
"""As the core's `Snapshot` takes them."""

# Of a NumPy array that no code names, about so many elements are compared.
_SAMPLED = 1024
_PLAIN = (
    *(type(None), int, float, complex, str, bytes, range, np.generic),
    *(torch.device, torch.dtype, types.CodeType),
)
_COLLECTIONS = (tuple, set, frozenset, collections.deque)
CONTAINERS = (dict, list, *_COLLECTIONS)
_OPAQUE = (type, enum.Enum, types.ModuleType, types.FunctionType, types.MethodType, StandIn)
# nn.Module's own attributes for training and saving. An engine is always that of evaluation mode.
_USED = {"_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks"}
_UNUSED = vars(torch.nn.Module()).keys() - _USED
_IGNORED = (0, 0, Inspection.IGNORED, 0, 0)
_TABLES = (Inspection.DICTIONARY, Inspection.VARIABLES)

attributes_of: Callable[[object], Any] = Snapshot.attributes_of


def is_a(value: object, kinds: type | tuple[type, ...]) -> bool:
    """Unlike `isinstance`, it runs no code of a proxy or a lazy module."""
    return issubclass(type(value), kinds)


def is_plain(value: Any, levels: int = 4) -> bool:
    """Whether it cannot change, and to hold it keeps nothing else of size alive. Tuples may nest so many `levels`."""
    if type(value) in (tuple, frozenset, torch.Size):
        return levels > 0 and all(is_plain(item, levels - 1) for item in value)
    return is_a(value, _PLAIN)


def way_into(value: Any) -> Inspection:
    """How the core can look inside a container or an object."""
    if is_a(value, _COLLECTIONS):
        return Inspection.REFERENTS
    if is_a(value, (dict, list)):
        return Inspection.DICTIONARY if is_a(value, dict) else Inspection.LIST
    if is_a(value, _OPAQUE):
        return Inspection.NOTHING
    if attributes_of(value) is not None:
        return Inspection.ATTRIBUTES
    return Inspection.REFERENTS if hasattr(type(value), "__slots__") else Inspection.NOTHING


def _marked(value: Any) -> object:
    return value if is_plain(value) else id(value)


def _read_unseen(held: "Callable[[], Any]", is_named: bool) -> object:
    """What the core cannot see of an array, or of a variable that has a value for each thread or context."""
    value = held()
    if isinstance(value, np.ndarray):
        compared = value if is_named else value.flat[:: value.size // _SAMPLED + 1]
        return value.shape, digest_bytes(compared.tobytes())
    if isinstance(value, contextvars.ContextVar):
        return _marked(value.get(None))
    return value if value is None else {name: _marked(own) for name, own in vars(value).items()}


class TreeSnapshot:
    """A subclass says which objects to look into."""

    def __init__(
        self, root: object, held: Container[int], live: Container[int], named: Container[int]
    ) -> None:
        """`held` has the ids of the tensors that an engine holds a copy of, and `live` of those that it reads.

        `named` has those of the objects that the module's code can reach, which are compared whole.
        """
        self._held, self._live, self._named = held, live, named
        self.steps: list[Step] = []
        self.opened: set[int] = set()
        """The ids of the objects that it looks into."""
        # Python soon gives the address of a freed object to another. So small ones are kept, and others' end is noted.
        self._kept: list[Any] = []
        self._lost: list[object] = []
        self._readings: list[tuple[Callable[[], object], object]] = []
        self._add(0, root, 0)
        self._holds = Snapshot(self.steps, root, torch.Tensor).holds

    def _way_into(self, value: Any, depth: int) -> Inspection:
        raise NotImplementedError

    def _compares(self, table: dict[Any, Any], name: Any) -> bool:
        return True

    def holds(self, root: object) -> bool:
        """Whether the tree is still as it was."""
        return self._holds(root) and self.steps_tell_all()

    def steps_tell_all(self) -> bool:
        """False if something has changed for which a new snapshot could have the same steps."""
        if not self._readings:
            return not self._lost
        return not self._lost and all(read() == earlier for read, earlier in self._readings)

    def expire(self) -> None:
        """It no longer holds after this."""
        self._lost.append(None)

    def _add(self, key: int, value: Any, depth: int) -> None:
        """`depth` counts the objects between `value` and the nearest module above it."""
        look_at = self._inspection(value, depth)
        if look_at == Inspection.NOTHING:
            self.steps.append((key, id(value), look_at, 0, 0))
        elif look_at in (Inspection.ADDRESS, Inspection.VERSION):
            version = value._version if look_at == Inspection.VERSION else 0
            self.steps.append((key, id(value), look_at, version, value.data_ptr()))
        elif look_at == Inspection.ATTRIBUTES:
            self.steps.append((key, id(value), look_at, 0, id(type(value))))
            self._note_end(type(value))
            self._add(0, attributes_of(value), -1 if is_a(value, torch.nn.Module) else depth)
        elif look_at == Inspection.WEAK:
            self.steps.append((key, id(value), look_at, 0, 0))
            self._add(0, value(), depth)
        elif look_at in _TABLES:
            self._add_table(key, value, look_at, depth)
        else:
            items = list.copy(value) if look_at == Inspection.LIST else gc.get_referents(value)
            self.steps.append((key, id(value), look_at, len(items), 0))
            for item in items:
                self._add(0, item, depth + 1)

    def _add_table(self, key: int, table: dict[Any, Any], look_at: Inspection, depth: int) -> None:
        # A list, since another thread may change the table.
        entries = list(dict.items(table))
        self.steps.append((key, id(table), look_at, len(entries), 0))
        for name, item in entries:
            if name in _UNUSED if depth < 0 else not self._compares(table, name):
                self.steps.append(_IGNORED)
            else:
                self._kept += [name] * is_plain(name)
                self._add(id(name), item, depth + 1)

    def _inspection(self, value: Any, depth: int) -> Inspection:
        if is_plain(value):
            self._kept.append(value)
            return Inspection.NOTHING
        if id(value) in self.opened:
            return Inspection.NOTHING
        if is_a(value, torch.Tensor):
            look_at = self._tensor_inspection(value)
        elif is_a(value, (np.ndarray, contextvars.ContextVar, threading.local)):
            look_at = self._note_unseen(value)
        else:
            look_at = self._way_into(value, depth)
            if look_at == Inspection.NOTHING:
                self._note_end(value)
        if look_at != Inspection.NOTHING:
            self.opened.add(id(value))
        return look_at

    def _tensor_inspection(self, tensor: torch.Tensor) -> Inspection:
        if is_lazy(tensor) or not torch._C._has_storage(tensor) or hasattr(tensor, "__tensor_flatten__"):
            return Inspection.NOTHING
        if id(tensor) in self._live:
            return Inspection.ADDRESS
        # Not the tensor's own end, since torch.utils.swap_tensors refuses one that has a weak reference.
        if type(tensor) is torch.Tensor and id(tensor) not in self._held:
            self._note_end(tensor.untyped_storage())
        return Inspection.ADDRESS if tensor.is_inference() else Inspection.VERSION

    def _note_unseen(self, value: Any) -> Inspection:
        held = (lambda: value) if is_a(value, contextvars.ContextVar) else weakref.ref(value)
        self._note_reading(functools.partial(_read_unseen, held, id(value) in self._named))
        return Inspection.NOTHING

    def _note_reading(self, read: Callable[[], object]) -> None:
        self._readings.append((read, read()))

    def _note_end(self, value: object) -> None:
        # A dictionary, for one, takes no weak reference.
        with contextlib.suppress(TypeError):
            self._kept.append(weakref.ref(value, self._lost.append))

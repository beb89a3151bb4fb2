"""A quick look at whether anything in a module may have changed. It keeps neither the module nor a tensor alive."""

import enum
import types
from collections.abc import Container
from typing import Any

import torch

from tensoracle.core._native import Inspection, Snapshot
from tensoracle.runtime.graphs.torch.replica import StandIn

# A longer list or dictionary with no tensor or module, such as a vocabulary, is known by its identity alone.
_MOST_ITEMS = 64
_MOST_DEPTH = 3
# nn.Module's own attributes for training and saving. An engine is always that of evaluation mode.
_USED = {"_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks"}
_UNUSED = vars(torch.nn.Module()).keys() - _USED
_OPAQUE = (type, enum.Enum, types.ModuleType, types.FunctionType, types.MethodType, StandIn)


def _is_plain(value: Any) -> bool:
    """Whether to hold it keeps nothing else of size alive."""
    if isinstance(value, tuple | frozenset):
        return all(map(_is_plain, value))
    return isinstance(value, int | float | str | bytes)


class ModuleSnapshot:
    def __init__(self, module: torch.nn.Module, held: Container[int], live: Container[int]) -> None:
        """`held` has the ids of the tensors that an engine holds a copy of, and `live` of those that it reads."""
        self._live = live
        self._steps: list[tuple[int, int, Inspection, int, int]] = []
        self._seen: set[int] = set()
        # Python soon gives the address of a freed number or string to another, so these are kept.
        self._plain: list[Any] = []
        self._add(0, module, 0)
        self.holds = Snapshot(self._steps, module, torch.Tensor).holds
        """Whether the module, which it is given, still has the same attributes, children and tensors."""
        self.of_weights = [step for step in self._steps if step[1] in held]
        """Equal for two snapshots only if PyTorch has seen no held tensor replaced or written between them."""
        self.of_the_rest = [step for step in self._steps if step[1] not in held]
        del self._steps, self._seen

    def _add(self, key: int, value: Any, depth: int) -> None:
        """`depth` counts the objects between `value` and the nearest module above it."""
        look_at, number, address = self._inspection(value, depth), 0, 0
        if look_at in (Inspection.DICTIONARY, Inspection.LIST):
            number = len(value)
        elif look_at in (Inspection.ADDRESS, Inspection.VERSION):
            number, address = value._version if look_at == Inspection.VERSION else 0, value.data_ptr()
        self._steps.append((key, id(value), look_at, number, address))
        if look_at == Inspection.ATTRIBUTES:
            self._add(0, vars(value), -1 if isinstance(value, torch.nn.Module) else depth)
        elif look_at == Inspection.LIST:
            for item in value:
                self._add(0, item, depth + 1)
        elif look_at == Inspection.DICTIONARY:
            for name, item in dict.items(value):
                self._plain += [name] * _is_plain(name)
                if depth < 0 and name in _UNUSED:
                    self._steps.append((id(name), 0, Inspection.IGNORED, 0, 0))
                else:
                    self._add(id(name), item, depth + 1)

    def _inspection(self, value: Any, depth: int) -> Inspection:
        if value is None or _is_plain(value):
            self._plain.append(value)
            return Inspection.NOTHING
        if id(value) in self._seen:
            return Inspection.NOTHING
        self._seen.add(id(value))
        if isinstance(value, torch.Tensor):
            if not torch._C._has_storage(value) or hasattr(value, "__tensor_flatten__"):
                return Inspection.NOTHING
            return (
                Inspection.ADDRESS if value.is_inference() or id(value) in self._live else Inspection.VERSION
            )
        if isinstance(value, torch.nn.Module):
            return Inspection.ATTRIBUTES
        if depth > _MOST_DEPTH or isinstance(value, _OPAQUE):
            return Inspection.NOTHING
        if not isinstance(value, dict | list):
            return (
                Inspection.ATTRIBUTES
                if type(getattr(value, "__dict__", None)) is dict
                else Inspection.NOTHING
            )
        items = value.values() if isinstance(value, dict) else value
        is_large = depth >= 0 and len(value) > _MOST_ITEMS
        if is_large and not any(isinstance(item, torch.Tensor | torch.nn.Module) for item in items):
            return Inspection.NOTHING
        return Inspection.DICTIONARY if isinstance(value, dict) else Inspection.LIST

"""A quick look at whether anything in a module, or in the code that it runs, may have changed."""

import builtins
import functools
import gc
import os
import weakref
from collections.abc import Container
from typing import Any

import torch

from tensoracle.core._native import Inspection
from tensoracle.runtime.graphs.torch.reached_code import ReachedCode
from tensoracle.runtime.graphs.torch.tree_snapshot import CONTAINERS, TreeSnapshot, is_a, way_into

_MOST_DEPTH = 3
# A container with more words, or more items of any kind, is data such as a vocabulary. Unless code names it, it is
# known by its identity alone.
_MOST_WORDS, _MOST_ITEMS = 64, 1024


def _is_data(container: Any) -> bool:
    """It calls no method of a subclass, which might load its items."""
    is_table = is_a(container, dict)
    items = list(dict.values(container)) if is_table else gc.get_referents(container)
    if len(items) <= _MOST_WORDS:
        return False
    kinds = set(map(type, items))
    if any(issubclass(kind, torch.Tensor | torch.nn.Module) for kind in kinds):
        return False
    is_word_index = is_table and kinds == {int} and str in map(type, list(dict.keys(container)))
    return len(items) > _MOST_ITEMS or str in kinds or is_word_index


class ModuleSnapshot(TreeSnapshot):
    """Of its attributes, children and tensors. It keeps neither the module nor a tensor alive."""

    def __init__(
        self, module: torch.nn.Module, held: Container[int], live: Container[int], named: Container[int]
    ) -> None:
        super().__init__(module, held, live, named)
        self.of_weights = [step for step in self.steps if step[1] in held]
        """Equal for two snapshots only if PyTorch has seen no held tensor replaced or written between them."""
        self.of_the_rest = [step for step in self.steps if step[1] not in held]
        del self.steps

    def _way_into(self, value: Any, depth: int) -> Inspection:
        if depth < 0:
            return Inspection.DICTIONARY
        if is_a(value, torch.nn.Module):
            return Inspection.ATTRIBUTES
        if id(value) in self._named:
            return way_into(value)
        is_left_out = depth > _MOST_DEPTH or (is_a(value, CONTAINERS) and _is_data(value))
        return Inspection.NOTHING if is_left_out else way_into(value)


def _outside_exports(scope: dict[str, Any], name: str) -> object:
    """A global function, without the wrapper that it has while any thread exports."""
    found: Any = scope.get(name, getattr(builtins, name, None))
    is_wrapper = getattr(found, "__globals__", None) is vars(torch.fx._symbolic_trace)
    return found.__wrapped__ if is_wrapper else found


class CodeSnapshot(TreeSnapshot):
    """Of the functions, classes, variables and other modules that a module's code can reach."""

    def __init__(self, reached: ReachedCode, inside: Container[int], live: Container[int]) -> None:
        """`inside` has the ids of the objects that the module's own snapshot looks into."""
        self.named = reached.named
        self._others: list[tuple[weakref.ref[torch.nn.Module], ModuleSnapshot]] = []
        for other in reached.modules:
            if id(other) not in inside and not any(id(other) in own.opened for _, own in self._others):
                self._others.append((weakref.ref(other), ModuleSnapshot(other, (), live, self.named)))
        # Weakly, since a function's closure may hold the module.
        self._roots: list[object] = [weakref.ref(root) for root in reached.roots]
        self._ways = {key: way for key, way in reached.ways.items() if key not in inside}
        self._ways |= dict.fromkeys(map(id, self._roots), Inspection.WEAK)
        self._ways[id(self._roots)] = Inspection.LIST
        self._wanted = reached.wanted
        if reached.reads_environment:
            self._roots.append(variables := vars(os.environ)["_data"])
            self._ways[id(variables)] = Inspection.DICTIONARY
        for key, name in reached.wrapped_in_exports:
            self._wanted[key].discard(name)
        super().__init__(self._roots, (), live, self.named)
        for (_, name), scope in reached.wrapped_in_exports.items():
            self._note_reading(functools.partial(_outside_exports, scope, name))
        del self.steps, self.opened, self._ways, self._wanted

    def is_current(self) -> bool:
        return self.holds(self._roots) and (
            not self._others
            or all((other := held()) is not None and own.holds(other) for held, own in self._others)
        )

    def _way_into(self, value: Any, depth: int) -> Inspection:
        return self._ways.get(id(value), Inspection.NOTHING)

    def _compares(self, table: dict[Any, Any], name: Any) -> bool:
        return id(table) not in self._wanted or name in self._wanted[id(table)]

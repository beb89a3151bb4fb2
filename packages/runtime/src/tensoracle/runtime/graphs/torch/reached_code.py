"""The functions, classes and variables that a module's call can reach, found from the names in its bytecode.

An attribute counts once any reached function names it. So `args.scale` is found, and `args.step` beside it is not.
"""

import argparse
import collections
import contextlib
import dis
import functools
import gc
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.fx import _symbolic_trace

from tensoracle.core._native import Inspection
from tensoracle.runtime.graphs.code_identity import globals_in, library_version, names_in, with_inner_code
from tensoracle.runtime.graphs.torch.replica import StandIn
from tensoracle.runtime.graphs.torch.tree_snapshot import CONTAINERS, attributes_of, is_a, is_plain, way_into
from tensoracle.runtime.graphs.torch.views import runs_an_engine

# Objects and containers between a variable and a value.
_MOST_DEPTH = 6
_CALLABLES = (types.FunctionType, types.MethodType, functools.partial)
_WRAPPERS = (types.MethodType, functools.partial, staticmethod, classmethod, property, types.CellType)
# The standard library's other objects, such as a logger or a file, hold the state of the process.
_HOLDERS = (
    *CONTAINERS,
    *(collections.UserDict, collections.UserList, types.SimpleNamespace, argparse.Namespace),
)
# Code that is not followed reads these: nn.Module's, UserDict's and a FunctionModule's.
_FIRST_NAMES = ("forward", "__call__", "__getattr__", "__getitem__", "data", "_function")
_OF_EVERY_MODULE = vars(torch.nn.Module())
# With these, code can read an attribute that it does not name.
_REFLECTION = {"vars", "__dict__", "asdict", "astuple", "getattr"}
# Programs patch these, as in `F.scaled_dot_product_attention = ...`.
_TORCH_NAMESPACES = ("torch", "torch.nn", "torch.nn.functional")


def _is_own(module_name: object) -> bool:
    package = str(module_name).partition(".")[0]
    return package != "tensoracle" and library_version(package) is None


def _is_followed(module_name: object) -> bool:
    """Of torch, only its layers are. An export on any thread patches the rest, nn.Module included."""
    name = str(module_name)
    package = name.partition(".")[0]
    if package == "torch":
        return name.startswith("torch.nn.modules.") and name != "torch.nn.modules.module"
    return package not in ("tensoracle", "numpy") and library_version(package) != "standard"


def _is_code_or_registry(value: Any) -> bool:
    """A library's other global objects hold its own state, which an export on any thread may change."""
    return callable(value) or is_a(value, (types.ModuleType, Mapping, list, tuple, set))


def _is_special(name: object) -> bool:
    return isinstance(name, str) and name.startswith("__") and name.endswith("__")


def _table_of(kind: type) -> Any:
    """The dictionary of which `vars` gives a view."""
    (table,) = gc.get_referents(type.__dict__["__dict__"].__get__(kind))
    return table


def _imported_by(function: types.FunctionType) -> Iterator[object]:
    steps = (step for code in with_inner_code(function.__code__) for step in dis.get_instructions(code))
    for name in (step.argval for step in steps if step.opname == "IMPORT_NAME"):
        yield sys.modules.get(name)
        yield sys.modules.get(f"{function.__globals__.get('__package__')}.{name}".rstrip("."))


class ReachedCode:
    """It keeps all that it has found alive."""

    def __init__(self, module: torch.nn.Module, *, forward_only: bool) -> None:
        """With `forward_only`, the module's own hooks are left out."""
        self.roots: list[object] = []
        """The functions, methods, classes and Python modules."""
        self.modules: list[torch.nn.Module] = []
        """The module's own tree, and any other that its code names."""
        self.ways: dict[int, Inspection] = {}
        """By id, how to look into each object that matters."""
        self.wanted: dict[int, set[str]] = {}
        """By the id of a table of variables or attributes, the names in it that matter."""
        self.wrapped_in_exports: dict[tuple[int, str], dict[str, Any]] = {}
        """The globals that `torch.fx.wrap` has listed: by their table's id and their name, that table."""
        self.reads_environment = False
        self._unhooked = module if forward_only else None
        self._names, self._reflects = set(_FIRST_NAMES), False
        self._unnamed: dict[str, list[tuple[set[str], Any, int]]] = collections.defaultdict(list)
        self._instances: list[tuple[dict[str, Any], int]] = []
        self._seen: dict[int, object] = {}
        self._queue: collections.deque[tuple[Any, int]] = collections.deque([(module, 0)])
        self._add_torch_classes()
        while self._queue:
            self._visit(*self._queue.popleft())
            while self._reflects and self._instances:
                table, depth = self._instances.pop()
                self._want(table, list(table), depth)
        self.named = frozenset(self._seen)
        """The ids of all that it has found."""

    def _enqueue(self, values: Iterable[Any], depth: int = 0) -> None:
        self._queue.extend((value, depth) for value in values if not is_plain(value))

    def _visit(self, value: Any, depth: int) -> None:
        if id(value) in self._seen or is_a(value, torch.Tensor):
            return
        self._seen[id(value)] = value
        if is_a(value, StandIn):
            self._enqueue([value.replaced])
        elif is_a(value, torch.nn.Module):
            self._add_module(value)
        elif is_a(value, types.FunctionType):
            self._add_function(value)
        elif is_a(value, type):
            self._add_class(value)
        elif is_a(value, types.ModuleType):
            self._add_python_module(value)
        elif is_a(value, functools._lru_cache_wrapper):
            self._enqueue([value.__wrapped__])
        elif is_a(value, _WRAPPERS):
            self.roots += [value] * is_a(value, _CALLABLES)
            self.ways[id(value)] = Inspection.REFERENTS
            self._enqueue(gc.get_referents(value), depth)
        elif depth < _MOST_DEPTH:
            self._add_value(value, depth + 1)

    def _add_value(self, value: Any, depth: int) -> None:
        way, kind = way_into(value), type(value)
        self._enqueue([kind])
        if is_a(value, _HOLDERS) or _is_followed(kind.__module__):
            self.ways[id(value)] = way
            if way == Inspection.ATTRIBUTES:
                self._instances.append((attributes_of(value), depth))
                self._add_members(attributes_of(value), depth)
            elif way != Inspection.NOTHING:
                self._enqueue(gc.get_referents(value), depth)

    def _add_module(self, module: torch.nn.Module) -> None:
        # A compiled module watches its own source, and its attributes change as it runs.
        if runs_an_engine(module):
            return
        self.modules.append(module)
        # A module that is still being made may lack nn.Module's tables.
        table = _OF_EVERY_MODULE | vars(module)
        self._enqueue([type(module), *list(table["_modules"].values())])
        if module is not self._unhooked:
            self._enqueue([*table["_forward_pre_hooks"].values(), *table["_forward_hooks"].values()])
        own = {
            name: value
            for name, value in table.items()
            if name not in _OF_EVERY_MODULE and not is_plain(value)
        }
        self._enqueue(value for value in own.values() if is_a(value, (*_CALLABLES, StandIn)))
        self._add_members(own, 0)

    def _add_class(self, kind: type) -> None:
        self._enqueue(kind.__bases__)
        if not _is_followed(kind.__module__):
            return
        table = _table_of(kind)
        self._add_root(kind, Inspection.REFERENTS)
        self._add_members(table, 0)
        if _is_own(kind.__module__):
            # What a module's constructor did is in its attributes. Any other object may be made during a call.
            special = {name for name, own in list(table.items()) if _is_special(name) and callable(own)}
            self._want(table, special - {"__init__"} if issubclass(kind, torch.nn.Module) else special)

    def _add_torch_classes(self) -> None:
        """A patch of a tensor's method is a new entry in its class. An export patches nn.Module's special methods."""
        for kind, way in ((torch.Tensor, Inspection.DICTIONARY), (torch.nn.Module, Inspection.VARIABLES)):
            self._add_root(kind, Inspection.REFERENTS)
            self.ways[id(_table_of(kind))] = way
        methods = _table_of(torch.nn.Module)
        self.wanted[id(methods)] = {name for name in list(methods) if not _is_special(name)}

    def _add_python_module(self, module: types.ModuleType) -> None:
        table = attributes_of(module)
        name = table.get("__name__")
        if name in _TORCH_NAMESPACES or _is_followed(name):
            self._add_root(module, Inspection.ATTRIBUTES)
            # A library's package gains a variable with each submodule that is imported.
            self._add_members(table, 0, Inspection.DICTIONARY if _is_own(name) else Inspection.VARIABLES)

    def _add_function(self, function: types.FunctionType) -> None:
        scope = function.__globals__
        enclosed = gc.get_referents(*function.__closure__ or ())
        # Not __module__, which functools.wraps copies from another function.
        home = scope.get("__name__")
        if not _is_followed(home):
            # A decorator, such as torch.no_grad(), around what may be the caller's function.
            self._enqueue(value for value in enclosed if is_a(value, _CALLABLES))
            return
        names = set(names_in(function.__code__))
        self.ways.setdefault(id(scope), Inspection.VARIABLES)
        if _is_own(home) or attributes_of(sys.modules.get(str(home))) is not scope:
            self._add_own_function(function, names)
            return
        # A library has hundreds, which programs replace but do not edit. So only their globals are compared.
        self._add_root(sys.modules[str(home)], Inspection.ATTRIBUTES)
        self._enqueue(enclosed)
        self._add_globals(scope, names, _is_code_or_registry)
        self._learn_names(names)

    def _add_own_function(self, function: types.FunctionType, names: set[str]) -> None:
        # The first look at a function's annotations or attributes changes what it refers to.
        with contextlib.suppress(NameError):
            function.__annotations__  # noqa: B018
        self._add_members(vars(function), 0)
        self._add_root(function, Inspection.REFERENTS)
        self._enqueue([function.__closure__, function.__defaults__, function.__kwdefaults__])
        self._enqueue(_imported_by(function))
        constants = (value for code in with_inner_code(function.__code__) for value in code.co_consts)
        texts = {value for value in constants if isinstance(value, str)}
        self._add_globals(
            function.__globals__,
            {*globals_in(function.__code__), *(texts if "globals" in names else ())},
            lambda _: True,
        )
        self._reflects |= not names.isdisjoint(_REFLECTION)
        self.reads_environment |= not names.isdisjoint(("environ", "getenv"))
        self._learn_names(names | texts)

    def _add_globals(self, scope: dict[str, Any], names: set[str], opens: Callable[[Any], bool]) -> None:
        wrapped = {name for name in names if (id(scope), name) in _symbolic_trace._wrapped_fns_to_patch}
        self.wrapped_in_exports |= {(id(scope), name): scope for name in wrapped}
        self.wanted.setdefault(id(scope), set()).update(names)
        self._enqueue(filter(opens, map(scope.get, names)))

    def _add_root(self, value: object, way: Inspection) -> None:
        if id(value) not in self.ways:
            self.roots.append(value)
            self.ways[id(value)] = way

    def _learn_names(self, names: set[str]) -> None:
        for name in (name for name in names - self._names if not _is_special(name)):
            self._names.add(name)
            for wanted, value, depth in self._unnamed.pop(name, ()):
                wanted.add(name)
                self._enqueue([value], depth)

    def _add_members(
        self, table: dict[str, Any], depth: int, way: Inspection = Inspection.DICTIONARY
    ) -> None:
        """Each matters as soon as some code names it."""
        self._seen[id(table)], self.ways[id(table)] = table, way
        self._want(table, self._names.intersection(list(table)), depth)
        for name, value in list(table.items()):
            if name not in self._names:
                self._unnamed[name].append((self.wanted[id(table)], value, depth))

    def _want(self, table: dict[str, Any], names: Iterable[str], depth: int = 0) -> None:
        found = {name: table.get(name) for name in names}
        self.wanted.setdefault(id(table), set()).update(found)
        self._enqueue(found.values(), depth)

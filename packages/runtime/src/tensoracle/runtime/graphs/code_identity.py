"""Python values and code as text for a key: the same in any folder and on any machine.

Code is known by its bytecode, so a comment is no change, and a file that was edited after its import misleads nobody.
The caller's own code is followed through its globals. An installed library is known by its version. What cannot be
described is known by its class alone, and left to the entry's stored call.
"""

import argparse
import array
import collections
import decimal
import dis
import enum
import fractions
import functools
import operator
import os
import re
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tensoracle.core import _native

_MAX_DEPTH, _MAX_ITEMS, _MAX_TEXT = 12, 32, 120
_PLAIN = (type(None), bool, int, float, complex, str, bytes, range, slice, type(...), np.generic, np.dtype)
_GETTERS = (operator.attrgetter, operator.itemgetter, operator.methodcaller)
_BY_REPR = (*_PLAIN, *_GETTERS, bytearray, array.array, decimal.Decimal, fractions.Fraction, re.Pattern)
_OPEN_STANDARD_CLASSES = (types.SimpleNamespace, argparse.Namespace)
# They say where a model or its settings came from or went to, or hold a hash, which differs in each process.
_PROVENANCE = re.compile(
    r"_?name_or_path|hf_device_map|_is_hf_initialized|__pydantic_fields_set__|_use_default_values|_(.*_)?hash"
)
_GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
_DEVICE = re.compile(r"cpu|cuda(:\d+)?")


def telling_names(attributes: Iterable[str]) -> list[str]:
    """Those that may bear on what an object computes, in order."""
    return sorted((name for name in attributes if not _PROVENANCE.fullmatch(str(name))), key=str)


def _attributes(value: object) -> list[tuple[object, Any]]:
    """Those in its `__dict__`, and in the slots of all its classes."""
    found: Any = object.__getstate__(value)
    slots = found[1] if isinstance(found, tuple) else {}
    state = {**getattr(value, "__dict__", {}), **slots}
    return [(name, state[name]) for name in telling_names(state)]


def _by_key(value: Any) -> Any:
    """A library may have filled a dictionary of its configuration from a set, whose order differs in each process."""
    is_by_name = type(value) is dict and all(type(key) is str for key in value)
    return dict(sorted(value.items())) if is_by_name and list(value) != sorted(value) else value


def digest_text(text: str) -> str:
    return _native.digest_bytes(text.encode(errors="backslashreplace"))[:32]


@functools.cache
def library_version(package: str) -> str | None:
    """That of an installed library, without a build's tag such as +cpu. None for the caller's own code."""
    state = getattr(sys.modules.get(package), "__dict__", {})
    file, version = Path(state.get("__file__") or "."), getattr(sys.modules.get(package), "__version__", None)
    if package in sys.stdlib_module_names and (
        not state.get("__file__") or file.is_relative_to(sys.base_prefix)
    ):
        return "standard"
    folder = file.parents[1] if file.name == "__init__.py" else file.parent
    installed = folder.name in ("site-packages", "dist-packages") or any(
        folder.glob(f"{package}-*.dist-info")
    )
    return (
        version.partition("+")[0] if isinstance(version, str) and (installed or package == "torch") else None
    )


def _code_text(code: types.CodeType, docstring: object = None) -> str:
    def constant(value: object) -> str:
        if isinstance(value, types.CodeType):
            return _code_text(value)
        if isinstance(value, frozenset):
            return repr(sorted(map(repr, value)))
        return "None" if value is docstring else repr(value)

    arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    constants = list(map(constant, code.co_consts))
    return repr((code.co_code, code.co_exceptiontable, code.co_names, code.co_freevars, arguments, constants))


def names_in(code: types.CodeType) -> list[str]:
    """Those of its globals and of the attributes that it takes."""
    return sorted({name for part in with_inner_code(code) for name in part.co_names})


def globals_in(code: types.CodeType) -> list[str]:
    """Without the attributes: `x.size()` has nothing to do with a script's variable `size`."""
    steps = (step for part in with_inner_code(code) for step in dis.get_instructions(part))
    return sorted({step.argval for step in steps if step.opname in _GLOBAL_LOADS})


def with_inner_code(code: types.CodeType) -> Iterator[types.CodeType]:
    """It, and the code of the functions and comprehensions that it defines."""
    yield code
    for value in code.co_consts:
        if isinstance(value, types.CodeType):
            yield from with_inner_code(value)


class Describer:
    """Writes values as flat facts, `dotted name -> text`, so that a miss can name the one that changed."""

    def __init__(self, special: Callable[[Any], str | None]) -> None:
        """`special` describes the values that the caller knows, and gives None for the others."""
        self.code: dict[str, str] = {}
        self.globals: dict[str, str] = {}
        self.libraries: dict[str, str] = {}
        self._special = special
        # With each object, so that its id is not reused.
        self._seen: dict[int, tuple[str, object]] = {}
        self._labels: collections.Counter[str] = collections.Counter()

    def _is_library(self, module: object) -> bool:
        package = str(module).partition(".")[0]
        version = library_version(package)
        if version not in (None, "standard"):
            self.libraries[package] = str(version)
        return version is not None

    def _label(self, value: Any, module: object, name: str) -> str:
        """A new name for a class or a function. Only a library's has its module: the caller's may be `__main__`."""
        label = f"{module}.{name}" if self._is_library(module) else name
        self._labels[label] += 1
        label += f"#{self._labels[label]}" if self._labels[label] > 1 else ""
        self._seen[id(value)] = label, value
        return label

    def name_class(self, kind: type) -> str:
        if id(kind) in self._seen:
            return self._seen[id(kind)][0]
        label = self._label(kind, kind.__module__, kind.__qualname__)
        is_library = self._is_library(kind.__module__)
        # What a module's constructor did is in its attributes. Any other object may be made during a call.
        skipped = ("__annotate_func__", "__init__") if hasattr(kind, "forward") else ("__annotate_func__",)
        for name, member in sorted(vars(kind).items()):
            function = member.fget if isinstance(member, property) else getattr(member, "__func__", member)
            if isinstance(function, types.FunctionType):
                # A library's class may have been patched.
                # Another library's addition does not count: transformers gives every module a method.
                patched = library_version(str(function.__globals__.get("__name__")).partition(".")[0]) is None
                if name not in skipped and (patched or not is_library or name == "forward"):
                    self.globals[f"{label}.{name}"] = self._name_function(function)
            elif not is_library and not name.startswith(("__", "_abc_")):
                self.describe(member, f"{label}.{name}", self.globals)
        bases = [self.name_class(base) for base in kind.__bases__ if base is not object]
        if bases and not is_library:
            self.globals[f"{label}.__bases__"] = ", ".join(bases)
        return label

    def _name_function(self, function: types.FunctionType) -> str:
        if id(function) in self._seen:
            return self._seen[id(function)][0]
        # Not __module__, which functools.wraps copies from another function.
        code, module = function.__code__, function.__globals__.get("__name__")
        label = self._label(function, module, code.co_qualname)
        self.code[label] = digest_text(_code_text(code, function.__doc__))
        bound: dict[str, Any] = {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            try:
                bound[name] = cell.cell_contents
            except ValueError:  # The variable has no value yet.
                continue
        if self._is_library(module):
            # A decorator, around what may be the caller's function.
            bound = {name: value for name, value in bound.items() if isinstance(value, types.FunctionType)}
        else:
            scope = function.__globals__
            bound |= {name: scope[name] for name in globals_in(code) if name in scope}
            bound |= {"(defaults)": function.__defaults__, "(keyword defaults)": function.__kwdefaults__}
            bound |= self._members(bound, names_in(code), set())
        for name, value in bound.items():
            if value is not None and name != "__name__":
                self.describe(value, f"{label}:{name}", self.globals)
        return label

    def _members(self, bound: Mapping[str, Any], names: Iterable[str], visited: set[int]) -> dict[str, Any]:
        """What code with these names may take from the caller's own modules among `bound`."""
        members: dict[str, Any] = {}
        for prefix, value in bound.items():
            if isinstance(value, types.ModuleType) and id(value) not in visited:
                visited.add(id(value))
                if not self._is_library(value.__name__):
                    found = {f"{prefix}.{name}": vars(value)[name] for name in names if name in vars(value)}
                    members |= found | self._members(found, names, visited)
        return members

    def _scalar(self, value: Any) -> str | None:
        if isinstance(value, os.PathLike) or (isinstance(value, str) and value[1:] and os.path.isabs(value)):
            return "a path" if not isinstance(value, str) or os.path.exists(value) else repr(value)
        if isinstance(value, str) and _DEVICE.fullmatch(value):
            return "a device"
        # Even the digest of a short password would give it away. The stored call shows a variable that matters.
        if value is os.environ or value is os.environb:
            return "the environment"
        if isinstance(value, enum.Enum):
            return f"{self.name_class(type(value))}.{value.name} = {self._text(value.value)}"
        if isinstance(value, _BY_REPR):
            return repr(value)
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return f"{value.dtype}{list(value.shape)} {_native.digest_bytes(value.tobytes())[:32]}"
        if isinstance(value, type):
            return self.name_class(value)
        if isinstance(value, types.FunctionType):
            return self._name_function(value)
        if isinstance(value, types.ModuleType):
            return value.__name__ if self._is_library(value.__name__) else "a module"
        if isinstance(value, types.BuiltinFunctionType | types.MethodDescriptorType | np.ufunc):
            return f"{getattr(value, '__module__', None)}.{value.__name__}"
        return self._special(value)

    def _text(self, value: Any) -> str:
        """A whole value in one line."""
        facts: dict[str, str] = {}
        self.describe(value, "", facts)
        return " ".join(facts.values())

    def _items(self, value: Any) -> tuple[str, list[tuple[object, Any]]] | None:
        """None unless it is a container."""
        if isinstance(value, list | tuple | collections.deque | collections.UserList):
            return f"{len(value)} items", list(enumerate(value))
        if isinstance(value, set | frozenset):
            return "a set", list(enumerate(sorted(value, key=lambda item: self._scalar(item) or "")))
        if not isinstance(value, Mapping):
            return None
        default = [("default", value.default_factory)] if isinstance(value, collections.defaultdict) else []
        # A configuration, such as diffusers', may have its attributes as items too.
        if library_version(type(value).__module__.partition(".")[0]) not in (None, "standard"):
            value = {key: item for key, item in value.items() if not _PROVENANCE.fullmatch(str(key))}
        keys = [self._scalar(key) or self._text(key) for key in value]
        return f"keys {', '.join(keys)}", [*enumerate(value.values()), *default]

    def _parts(self, value: Any) -> tuple[str, list[tuple[object, Any]]]:
        kind = type(value)
        version = library_version(kind.__module__.partition(".")[0])
        if isinstance(value, types.MethodType):
            return "a method", [("function", value.__func__), ("self", value.__self__)]
        if isinstance(value, functools.partial | functools.partialmethod):
            return "a partial", [("function", value.func), *enumerate(value.args), *value.keywords.items()]
        if isinstance(value, functools.cached_property):
            return "a cached property", [("function", value.func)]
        if items := self._items(value):
            # A library's container keeps its machinery in its attributes, such as the whole of a configuration.
            if version is not None:
                return items
            return f"{self.name_class(kind)}, {items[0]}", items[1] + _attributes(value)
        if hasattr(kind, "__wrapped__") or isinstance(value, functools._lru_cache_wrapper):
            return self.name_class(kind), [("function", value.__wrapped__)]
        # A logger, a lock or a file holds the state of the process.
        if version == "standard" and not isinstance(value, _OPEN_STANDARD_CLASSES):
            return kind.__qualname__, []
        if version in (None, "standard"):
            return self.name_class(kind), _attributes(value)
        return self.name_class(kind), [(name, _by_key(part)) for name, part in _attributes(value)]

    def describe(self, value: Any, name: str, facts: dict[str, str], depth: int = 0) -> None:
        """Adds `value` to `facts` under `name`, and its parts under longer names."""
        if (text := self._scalar(value)) is None and id(value) in self._seen:
            text = f"as {self._seen[id(value)][0]}"
        if text is None:
            text, parts = self._parts(value)
            # Equal tuples may or may not be one object.
            if parts and not isinstance(value, tuple | frozenset | types.MethodType):
                self._seen[id(value)] = name, value
            is_long = len(parts) > _MAX_ITEMS and isinstance(parts[0][0], int)
            inner = {} if is_long else facts
            for key, part in parts if depth < _MAX_DEPTH else ():
                self.describe(part, f"{name}.{key}", inner, depth + 1)
            text += f" {digest_text(repr(inner))}" if is_long else ""
        facts[name] = text if len(text) <= _MAX_TEXT else f"{text[:24]}... {digest_text(text)}"

"""What stands for a graph in the identity when it has no version: its source, and the values bound to it."""

import contextlib
import dataclasses
import enum
import functools
import math
import os
import types
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tensoracle.core import ArgumentError, _native
from tensoracle.runtime.backend.library import trt
from tensoracle.runtime.graph_source import UncoveredError, source_digests

# The core refuses JSON that nests deeper than 32 levels, and a level here can take two of those.
_MAX_DEPTH = 12


class _Encoder:
    """Turns values into JSON, such that values which could give different graphs give different JSON."""

    def __init__(self, graph_files: Sequence[str], *, with_code: bool) -> None:
        self.sources: dict[str, str] = {}
        self._graph_files = [os.path.abspath(path) for path in graph_files]
        self._with_code = with_code
        self._modules: set[str] = set()
        self._open: list[int] = []

    def encode(self, value: Any, where: str) -> object:
        if value is None or type(value) in (bool, str) or (type(value) is int and abs(value) < 2**63):
            return value
        if type(value) is float and math.isfinite(value):
            return value
        if id(value) in self._open and isinstance(value, types.FunctionType):
            return {"$function": value.__qualname__}
        if id(value) in self._open or len(self._open) >= _MAX_DEPTH:
            raise UncoveredError(f"{where} contains itself, or nests deeper than {_MAX_DEPTH} levels")
        self._open.append(id(value))
        try:
            return self._data(value, where) or self._code(value, where)
        finally:
            self._open.pop()

    def fields(self, items: Mapping[Any, Any], where: str) -> dict[str, object]:
        return {name: self.encode(value, f"{where}.{name}") for name, value in items.items()}

    def _data(self, value: Any, where: str) -> dict[str, object] | None:
        kind = type(value)
        if kind in (int, float, complex, range, slice):
            return {"$value": repr(value)}
        if isinstance(value, enum.Enum) or hasattr(kind, "__members__"):
            return {"$enum": f"{kind.__qualname__}.{value.name}", "value": self.encode(value.value, where)}
        if kind in (list, tuple):
            return {
                f"${kind.__name__}": [
                    self.encode(item, f"{where}[{index}]") for index, item in enumerate(value)
                ]
            }
        if kind in (set, frozenset):
            return {"$set": sorted((self.encode(item, where) for item in value), key=repr)}
        if kind is dict:
            # A graph may walk a dict in its order.
            return {
                "$keys": [self.encode(key, where) for key in value],
                **self.fields({repr(k): v for k, v in value.items()}, where),
            }
        if kind in (bytes, bytearray):
            return {"$bytes": _native.digest_bytes(value)}
        if isinstance(value, np.dtype) or (isinstance(value, type) and issubclass(value, np.generic)):
            return {"$dtype": str(np.dtype(value))}
        if (kind is np.ndarray or isinstance(value, np.generic)) and not value.dtype.hasobject:
            return {"$array": f"{value.dtype} {value.shape}", "values": _native.digest_bytes(value.tobytes())}
        if isinstance(value, os.PathLike):
            if os.path.abspath(value) not in self._graph_files:
                raise UncoveredError(
                    f"{where} is a path, which says nothing of its file's content; list it in graph_files"
                )
            return {"$file": self._graph_files.index(os.path.abspath(value))}
        if isinstance(value, tuple) and hasattr(value, "_asdict"):
            return {"$class": self._name(kind), **self.fields(value._asdict(), where)}
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            state = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
            return {"$class": self._name(kind), **self.fields(state | getattr(value, "__dict__", {}), where)}
        return None

    def _code(self, value: Any, where: str) -> dict[str, object]:
        if self._with_code:
            if value is trt or isinstance(value, types.ModuleType):
                return {"$module": "trt" if value is trt else value.__name__}
            if isinstance(value, functools.partial):
                return self.fields(
                    {"function": value.func, "positional": value.args, "keywords": value.keywords}, where
                )
            if isinstance(value, types.MethodType):
                return self.fields({"function": value.__func__, "self": value.__self__}, where)
            if isinstance(value, types.FunctionType):
                return self._function(value, where)
            if isinstance(value, type) and _is_plain_class(value):
                return {"$class": self._name(value)}
            if _is_plain_class(type(value)):
                return {"$class": self._name(type(value)), **self.fields(vars(value), where)}
        raise UncoveredError(f"{where} is a {type(value).__qualname__}, which has no stable description")

    def _name(self, kind: type) -> str:
        if self._with_code:
            if "<locals>" in kind.__qualname__:
                raise UncoveredError(
                    f"the class {kind.__qualname__} is defined inside a function, whose variables it may use"
                )
            for base in kind.__mro__:
                if base.__module__ not in ("builtins", "abc", "typing"):
                    self._cover(base.__module__)
        return kind.__qualname__

    def _cover(self, module: str) -> None:
        if module not in self._modules:
            self._modules.add(module)
            self.sources |= source_digests(module)

    def _function(self, function: types.FunctionType, where: str) -> dict[str, object]:
        code = function.__code__
        if not os.path.isfile(code.co_filename) and code.co_filename.startswith("<"):
            raise UncoveredError(f"{code.co_qualname} was not defined in a file")
        # Not __module__, which functools.wraps copies from another function.
        self._cover(function.__globals__.get("__name__", ""))
        bound = dict(
            zip(code.co_varnames[: code.co_argcount][::-1], (function.__defaults__ or ())[::-1], strict=False)
        )
        bound |= function.__kwdefaults__ or {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # The variable has no value yet.
                bound[name] = cell.cell_contents
        # Two functions of one name, or two lambdas on one line, differ in where they are.
        columns = [
            str(position[2]) for position in code.co_positions() if code.co_name == "<lambda>" and position[2]
        ]
        return {
            "$function": ":".join([code.co_qualname, str(code.co_firstlineno), *columns[:1]]),
            **self.fields(bound, where),
        }


def _is_plain_class(kind: type) -> bool:
    """Whether all that an instance holds is in its __dict__."""
    heap_type = 1 << 9
    return (
        kind is not object
        and all(
            base.__flags__ & heap_type
            and not vars(base).get("__slots__")
            and "pybind11" not in base.__module__
            for base in kind.__mro__[:-1]
        )
        and any("__dict__" in vars(base) for base in kind.__mro__)
    )


def identify_graph(graph: object, graph_files: Sequence[str]) -> tuple[dict[str, str], object]:
    """The digests of the graph's source files, and its bound values. Raises ArgumentError if they cannot be had."""
    encoder = _Encoder(graph_files, with_code=True)
    try:
        arguments = encoder.encode(graph, "graph")
    except UncoveredError as error:
        raise ArgumentError(
            f"with no graph_version, the graph is identified by its source and bound values, but {error}. "
            "Pass graph_version, and put the values that shape the graph in params.",
            kind="uncovered",
        ) from None
    return encoder.sources, arguments


def encode_params(params: Mapping[str, object] | None, graph_files: Sequence[str]) -> dict[str, object]:
    """Strings, booleans, numbers and None stay as they are, so that C++ can declare the same."""
    if params is None:
        return {}
    if not isinstance(params, Mapping) or not all(isinstance(name, str) for name in params):
        raise ArgumentError("params must be a mapping with strings as keys")
    try:
        return _Encoder(graph_files, with_code=False).fields(params, "params")
    except UncoveredError as error:
        raise ArgumentError(
            f"{error}. params takes plain data, enums, dataclasses and NumPy arrays.", kind="uncovered"
        ) from None

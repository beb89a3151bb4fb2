"""`params` as JSON for the identity, such that values which could give different graphs give different JSON."""

import argparse
import collections
import contextlib
import dataclasses
import enum
import inspect
import math
import os
import types
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tensoracle.core import ArgumentError, _native

# The core refuses JSON that nests deeper than 32 levels, and a level here can take two of those.
_MAX_DEPTH = 12
_MAPPINGS = (collections.OrderedDict, collections.defaultdict, collections.Counter, types.MappingProxyType)
# What the classes of these libraries define is their machinery, and says nothing of a configuration.
_LIBRARIES = {"builtins", "abc", "typing", "argparse", "types", "pydantic"}
_MACHINERY = {"model_config", "model_fields", "model_computed_fields"}


class _UncoveredError(Exception):
    """A value cannot enter the identity. The message says which."""


def _state(value: Any) -> dict[str, Any] | None:
    """What an instance of a class for plain data holds; None for any other object."""
    kind = type(value)
    if dataclasses.is_dataclass(kind):
        names = [field.name for field in dataclasses.fields(kind)]
    elif hasattr(kind, "__attrs_attrs__"):
        names = [field.name for field in kind.__attrs_attrs__]
    elif any(
        base.__name__ == "BaseModel" and base.__module__.startswith("pydantic") for base in kind.__mro__
    ):
        # Iterating gives the fields and the extra ones.
        return dict(iter(value)) | {name: getattr(value, name, None) for name in value.__private_attributes__}
    elif isinstance(value, argparse.Namespace | types.SimpleNamespace):
        names = []
    else:
        return None
    return {name: getattr(value, name) for name in names if hasattr(value, name)} | getattr(
        value, "__dict__", {}
    )


def _class_attributes(kind: type) -> list[str]:
    """The constants and properties that an instance has from its class."""
    # Those of a named tuple and of abc.
    generated = {"_fields", "_field_defaults", "_abc_impl", "_is_protocol", "_is_runtime_protocol"}
    names = {
        name
        for base in kind.__mro__
        if base.__module__.partition(".")[0] not in _LIBRARIES
        for name in vars(base)
        if not (name.startswith("__") and name.endswith("__")) and name not in generated | _MACHINERY
    }
    return [name for name in sorted(names) if _is_data(name, inspect.getattr_static(kind, name))]


def _is_data(name: str, attribute: object) -> bool:
    if isinstance(attribute, types.FunctionType | staticmethod):
        # `activation = staticmethod(gelu)` is a setting, where `def activation` is code.
        return getattr(attribute, "__name__", name) != name
    return isinstance(attribute, property | types.MemberDescriptorType) or not hasattr(
        type(attribute), "__get__"
    )


class _Encoder:
    def __init__(self, graph_files: Sequence[str], weights: Sequence[str]) -> None:
        self._graph_files = [os.path.abspath(path) for path in graph_files]
        self._weights = [os.path.abspath(path) for path in weights]
        self._open: list[int] = []

    def encode(self, value: Any, where: str) -> object:
        if value is None or type(value) in (bool, str) or (type(value) is int and abs(value) < 2**63):
            return value
        if type(value) is float and math.isfinite(value):
            return value
        if id(value) in self._open or len(self._open) >= _MAX_DEPTH:
            raise _UncoveredError(f"{where} contains itself, or nests deeper than {_MAX_DEPTH} levels")
        self._open.append(id(value))
        try:
            found = self._leaf(value, where) or self._container(value, where) or self.record(value, where)
        finally:
            self._open.pop()
        if found is None:
            raise _UncoveredError(f"{where} is a {type(value).__qualname__}, which has no stable description")
        return found

    def fields(self, items: Mapping[Any, Any], where: str) -> dict[str, object]:
        return {name: self.encode(value, f"{where}.{name}") for name, value in items.items()}

    def _leaf(self, value: Any, where: str) -> dict[str, object] | None:
        kind = type(value)
        if kind in (int, float, complex, range, slice):
            return {"$value": repr(value)}
        if isinstance(value, enum.Enum) or (hasattr(kind, "__members__") and not isinstance(value, type)):
            return {"$enum": f"{kind.__qualname__}.{value.name}", "value": self.encode(value.value, where)}
        if kind in (bytes, bytearray):
            return {"$bytes": _native.digest_bytes(value)}
        if isinstance(value, np.dtype) or (isinstance(value, type) and issubclass(value, np.generic)):
            return {"$dtype": str(np.dtype(value))}
        if kind.__module__ == "torch" and kind.__name__ in ("dtype", "device", "Size"):
            return {"$value": repr(value)}
        if (kind is np.ndarray or isinstance(value, np.generic)) and not value.dtype.hasobject:
            return {"$array": f"{value.dtype} {value.shape}", "values": _native.digest_bytes(value.tobytes())}
        if isinstance(value, os.PathLike):
            path = os.path.abspath(value)
            if path in self._graph_files:
                return {"$file": self._graph_files.index(path)}
            # The key has the weights in no order, so only a lone path of theirs says which file it is.
            if [path] == self._weights:
                return {"$file": "weights"}
            raise _UncoveredError(
                f"{where} is a path, which says nothing of its file's content; list it in graph_files"
            )
        return None

    def _container(self, value: Any, where: str) -> dict[str, object] | None:
        kind = type(value)
        if kind in (list, tuple):
            return {
                f"${kind.__name__}": [
                    self.encode(item, f"{where}[{index}]") for index, item in enumerate(value)
                ]
            }
        if kind in (set, frozenset):
            return {"$set": sorted((self.encode(item, where) for item in value), key=repr)}
        if kind is not dict and kind not in _MAPPINGS:
            return None
        # A graph may walk a dict in its order.
        encoded = {
            "$keys": [self.encode(key, where) for key in value],
            **self.fields({repr(key): item for key, item in value.items()}, where),
        }
        if kind is collections.defaultdict and value.default_factory is not None:
            encoded["$default"] = self.encode(value.default_factory(), f"{where}'s default")
        return encoded if kind is dict else encoded | {"$class": kind.__qualname__}

    def record(self, value: Any, where: str) -> dict[str, object] | None:
        named_tuple = isinstance(value, tuple) and hasattr(value, "_asdict")
        state = value._asdict() if named_tuple else _state(value)
        if state is None:
            return None
        encoded = {"$class": type(value).__qualname__, **self.fields(state, where)}
        inherited = {
            name: self._class_attribute(value, name)
            for name in _class_attributes(type(value))
            if name not in state
        }
        # The core knows this name: an entry of a release that left these out is found without them.
        return encoded | {"$attributes": inherited} if inherited else encoded

    def _class_attribute(self, owner: Any, name: str) -> object:
        """Its value if that is data. A logger, a class or a failing property is code, as a method is."""
        with contextlib.suppress(Exception):
            value = getattr(owner, name)
            with contextlib.suppress(_UncoveredError):
                return self.encode(value, name)
            return {"$code": getattr(value, "__qualname__", type(value).__qualname__)}
        return {"$code": None}


def encode_params(
    params: object, graph_files: Sequence[str], weights: Sequence[str] = ()
) -> dict[str, object]:
    """Strings, booleans, numbers and None stay as they are, so that C++ can declare the same."""
    if params is None:
        return {}
    encoder = _Encoder(graph_files, weights)
    try:
        if isinstance(params, Mapping) and all(isinstance(name, str) for name in params):
            return encoder.fields(params, "params")
        if (encoded := encoder.record(params, "params")) is not None:
            return encoded
        raise ArgumentError("params must be a mapping with strings as keys, or an object for plain data")
    except _UncoveredError as error:
        raise ArgumentError(
            f"{error}. params takes plain data, enums, dtypes, NumPy arrays, namespaces, and dataclass, attrs and "
            "pydantic objects.",
            kind="uncovered",
        ) from None

"""Two things that TensorRT's C++ ABI tells and its bindings do not. Each is None where it cannot be read safely."""

import ctypes
from dataclasses import dataclass
from typing import Any

# Bits in an element of a plugin's field, by trt.PluginFieldType; 8 for any other.
_FIELD_BITS = {
    **dict.fromkeys(("INT4", "FP4"), 4),
    **dict.fromkeys(("FLOAT16", "BF16", "INT16"), 16),
    **dict.fromkeys(("FLOAT32", "INT32"), 32),
    **dict.fromkeys(("FLOAT64", "INT64"), 64),
    "DIMS": 9 * 64,
}
# Where getFieldsToSerialize is among the virtual functions of this interface, which compiled plugins rely on too.
_RUNTIME_INTERFACE, _FIELDS_SLOT = ("PLUGIN_V3ONE_RUNTIME", 1), 8


class _Weights(ctypes.Structure):
    _fields_ = (("type", ctypes.c_int32), ("values", ctypes.c_void_p), ("count", ctypes.c_int64))


class _Field(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("data", ctypes.c_void_p),
        ("type", ctypes.c_int32),
        ("length", ctypes.c_int32),
    )


class _Fields(ctypes.Structure):
    _fields_ = (("count", ctypes.c_int32), ("fields", ctypes.POINTER(_Field)))


@dataclass(frozen=True)
class PluginField:
    name: str
    type: str
    length: int
    content: bytes


def _pointer_at(address: int) -> int:
    return ctypes.c_void_p.from_address(address).value or 0


def _cpp_object(bound: Any) -> int:
    """An instance of a pybind11 class has this pointer right after Python's header; one of a subclass may not."""
    kinds = type(bound).__mro__
    simple = kinds[-2].__name__ == "pybind11_object" and kinds[0].__module__ == kinds[-3].__module__
    return _pointer_at(id(bound) + object.__basicsize__) if simple else 0


def weights_address(weights: Any) -> int | None:
    """Where a trt.Weights points. The bindings tell that only for the types that NumPy has."""
    address = _cpp_object(weights)
    found = _Weights.from_address(address) if address else None
    if found is None or (found.type, found.count) != (int(weights.dtype), weights.size):
        return None
    return int(found.values or 0)


def compiled_plugin_fields(runtime: Any, field_type: Any) -> list[PluginField] | None:
    """What a C++ plugin's trt.IPluginV3OneRuntime would serialise. `field_type` is trt.PluginFieldType."""
    address, interface = _cpp_object(runtime), runtime.interface_info
    if not address or (interface.kind, interface.major) != _RUNTIME_INTERFACE:
        return None
    function = _pointer_at(_pointer_at(address) + _FIELDS_SLOT * ctypes.sizeof(ctypes.c_void_p))
    stored = ctypes.CFUNCTYPE(ctypes.POINTER(_Fields), ctypes.c_void_p)(function)(address)
    if not stored:
        return None
    found = []
    for field in stored.contents.fields[: stored.contents.count]:
        kind = field_type(field.type).name
        size = (max(field.length, 0) * _FIELD_BITS.get(kind, 8) + 7) // 8
        content = ctypes.string_at(field.data, size) if field.data else b""
        found.append(
            PluginField((field.name or b"").decode(errors="backslashreplace"), kind, field.length, content)
        )
    return found

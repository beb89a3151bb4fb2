"""The allow-list: what is done in place of the few functions that a checkpoint needs."""

import math
from collections.abc import Callable
from typing import Any

from tensoracle.convert.checkpoints import limits
from tensoracle.convert.checkpoints.tree import (
    PACKED_FLOAT4,
    Name,
    Object,
    Tensor,
    TypedStorage,
    Unconvertible,
    element_size,
    safetensors_name,
)

SPARSE = Unconvertible("sparse", "is sparse; save `tensor.to_dense()` instead")
QUANTIZED = Unconvertible(
    "quantized", "is quantized; save `tensor.dequantize()`, or `tensor.int_repr()` and its scales, instead"
)
NESTED = Unconvertible("nested", "is a nested tensor; save the parts from `tensor.unbind()` instead")
NO_DATA = Unconvertible(
    "no_data",
    "has no data (it is a meta or uninitialized tensor); load or initialize the weights, and save again",
)
WRAPPER = Unconvertible(
    "no_data",
    "is a tensor subclass with no data of its own, such as a DTensor or a quantized weight; "
    "save a plain tensor, as from `full_tensor()` or `dequantize()`",
)
NEEDS_TORCH = Unconvertible(
    "needs_torch", "is saved in a form that only torch can read; install the torch extra and pass --use-torch"
)


def check_dtype(dtype: str, shape: tuple[int, ...]) -> Unconvertible | None:
    if safetensors_name(dtype) is None:
        way_out = "`tensor.to(torch.complex64)`" if dtype.startswith("complex") else "it as another type"
        return Unconvertible(
            "dtype", f"has dtype {dtype[:40]}, which safetensors cannot hold; save {way_out}"
        )
    if dtype == PACKED_FLOAT4 and not shape:
        return Unconvertible("dtype", f"is a {dtype} scalar, which safetensors cannot hold; give it an axis")
    return None


def is_count(value: object) -> bool:
    return type(value) is int and 0 <= value < 2**63


def _counts(value: object) -> tuple[int, ...]:
    if not isinstance(value, tuple | list) or len(value) > limits.RANK or not all(map(is_count, value)):
        raise ValueError(f"its shape or strides are not up to {limits.RANK} numbers from zero up")
    return tuple(value)


def _view(typed: Any, offset: Any, shape: Any, strides: Any, dtype: str | None, flags: Any) -> object:
    if not isinstance(typed, TypedStorage) or not is_count(offset):
        raise ValueError("it has no storage, or no valid offset in it")
    shape, strides, dtype = _counts(shape), _counts(strides), dtype or typed.dtype
    if len(shape) != len(strides) or math.prod(filter(None, shape)) >= 2**59:
        raise ValueError(f"shape {shape} with strides {strides} is impossible")
    if refusal := check_dtype(dtype, shape):
        return refusal
    pairs = flags.pairs if isinstance(flags, Object) else [] if flags is None else None
    if pairs is None or len(pairs) > 2 or any(key not in ("neg", "conj") for key, _ in pairs):
        return NEEDS_TORCH
    negated, conjugated = (any(key == flag and on is True for key, on in pairs) for flag in ("neg", "conj"))
    if negated and dtype.startswith(("bool", "float4", "float8")):
        raise ValueError(f"torch cannot negate {dtype}")
    start = offset * element_size(dtype)
    tensor = Tensor(typed.storage, dtype, typed.offset + start, shape, strides, negated, conjugated)
    if tensor.count and start + tensor.extent > typed.size:
        if not typed.size:
            return NO_DATA
        raise ValueError(f"it reaches byte {start + tensor.extent} of a storage of {typed.size} bytes")
    return tensor


def _tensor_v2(
    storage: Any,
    offset: Any,
    shape: Any,
    strides: Any,
    _grad: Any = None,
    _hooks: Any = None,
    flags: Any = None,
) -> object:
    return _view(storage, offset, shape, strides, None, flags)


def _tensor_v3(
    storage: Any,
    offset: Any,
    shape: Any,
    strides: Any,
    _grad: Any,
    _hooks: Any,
    dtype: Any,
    flags: Any = None,
) -> object:
    return _view(storage, offset, shape, strides, _dtype_named(dtype), flags)


def _dtype_named(name: object) -> str:
    if not isinstance(name, Name) or not name.dotted.startswith("torch."):
        raise ValueError("its dtype is not one of torch's")
    return name.dotted.removeprefix("torch.")


def _parameter(data: object = None, *_: object) -> object:
    return data if isinstance(data, Tensor | Unconvertible) else NEEDS_TORCH


def _device_tensor(data: object, dtype: object, *_: object) -> object:
    return data if isinstance(data, Tensor) and data.dtype == _dtype_named(dtype) else NEEDS_TORCH


def _subclass(function: object, _type: object, arguments: object, _state: object) -> object:
    if not isinstance(function, Name) or _TENSORS.get(function.dotted) is _subclass:
        return NEEDS_TORCH
    return _parameter(call(function, arguments))


_TENSORS: dict[str, Callable[..., object]] = {
    "torch._utils._rebuild_tensor": _tensor_v2,
    "torch._utils._rebuild_tensor_v2": _tensor_v2,
    "torch._utils._rebuild_tensor_v3": _tensor_v3,
    "torch._utils._rebuild_parameter": _parameter,
    "torch._utils._rebuild_parameter_with_state": _parameter,
    "torch.nn.parameter.Parameter": _parameter,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": _device_tensor,
    "torch._tensor._rebuild_from_type": _subclass,
    "torch._tensor._rebuild_from_type_v2": _subclass,
    "torch.tensor._rebuild_from_type": _subclass,
}
_REFUSED = {
    "torch._utils._rebuild_sparse_tensor": SPARSE,
    "torch._utils._rebuild_sparse_csr_tensor": SPARSE,
    "torch._utils._rebuild_qtensor": QUANTIZED,
    "torch._utils._rebuild_nested_tensor": NESTED,
    "torch.nested._internal.nested_tensor._rebuild_njt": NESTED,
    "torch._utils._rebuild_meta_tensor_no_storage": NO_DATA,
    "torch.nn.parameter.UninitializedParameter": NO_DATA,
    "torch.nn.parameter.UninitializedBuffer": NO_DATA,
    "torch._utils._rebuild_wrapper_subclass": WRAPPER,
}
_MAPPINGS = {"collections.OrderedDict", "collections.defaultdict", "builtins.dict", "__builtin__.dict"}
_RECONSTRUCTORS = {"copyreg._reconstructor", "copy_reg._reconstructor"}


def _initial_pairs(content: object) -> list[tuple[object, object]] | None:
    if isinstance(content, Object):
        return None if content.pairs is None else list(content.pairs)
    # Python 2 gave an OrderedDict its content as a list of pairs.
    if isinstance(content, list):
        return [(p[0], p[1]) if isinstance(p, list | tuple) and len(p) == 2 else (None, p) for p in content]
    return None


def call(function: object, arguments: object) -> object:
    """What stands for `function(*arguments)`: a tensor, a mapping, or a placeholder."""
    if not isinstance(function, Name) or not isinstance(arguments, tuple):
        return Object("object", (function, arguments))
    name = function.dotted
    if name in _TENSORS:
        try:
            return _TENSORS[name](*arguments) if len(arguments) <= 8 else NEEDS_TORCH
        except TypeError:
            return NEEDS_TORCH
        except ValueError as error:
            return Unconvertible("damaged", f"is damaged: {error}; fetch or save the checkpoint again")
    if name in _REFUSED or name.startswith(("torch._utils._rebuild", "torch._tensor._rebuild")):
        return _REFUSED.get(name, NEEDS_TORCH)
    if name in _MAPPINGS:
        return Object(name, pairs=_initial_pairs(arguments[-1] if arguments else None) or [])
    if name in _RECONSTRUCTORS and len(arguments) == 3 and isinstance(arguments[0], Name):
        # How protocols 0 and 1 make an instance: its class, its built-in base, and that base's value.
        if isinstance(arguments[1], Name) and arguments[1].dotted in _MAPPINGS:
            return Object(arguments[0].dotted, pairs=_initial_pairs(arguments[2]))
        return Object(arguments[0].dotted, arguments[2])
    if name == "torch.Size" and len(arguments) == 1:
        return arguments[0]
    return Object(name, arguments)

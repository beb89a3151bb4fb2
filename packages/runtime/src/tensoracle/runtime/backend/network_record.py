"""A network as the core records it: its inputs and outputs, and a fingerprint of each layer."""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensoracle.core import BuildError, _native
from tensoracle.runtime.backend.constants import dtype_name, held_arrays
from tensoracle.runtime.backend.library import trt
from tensoracle.runtime.backend.log import COMPLAINTS, Errors

_PRODUCTS = {"MATRIX_MULTIPLY", "CONVOLUTION", "DECONVOLUTION", "EINSUM", "ATTENTION_INPUT"}
_UNRECORDED = {"name", "type", "metadata", "num_inputs", "num_outputs"}


def _digest(array: NDArray[Any]) -> str:
    return _native.digest_bytes(np.ascontiguousarray(array).reshape(-1).view(np.uint8))


@functools.cache
def _layer_class(kind: str) -> Any:
    wanted = f"i{kind.replace('_', '')}layer".lower()
    spelled = {
        "iconditionalinputlayer": "iifconditionalinputlayer",
        "iconditionaloutputlayer": "iifconditionaloutputlayer",
    }
    return next(
        (getattr(trt, name) for name in dir(trt) if name.lower() == spelled.get(wanted, wanted)), trt.ILayer
    )


@functools.cache
def _property_names(kind: type) -> list[str]:
    return [
        name for name in dir(kind) if isinstance(getattr(kind, name), property) and name not in _UNRECORDED
    ]


def _properties(owner: Any) -> dict[str, str]:
    found = {}
    for name in _property_names(owner.__class__):
        try:
            value = getattr(owner, name)
            if isinstance(value, np.ndarray):
                found[name] = _digest(value)
            elif isinstance(value, trt.Weights):
                found[name] = f"{value.size} of {value.dtype.name}"
            elif isinstance(value, trt.ITensor):
                found[name] = value.name
            elif isinstance(value, trt.IAttention):
                found |= {f"{name}.{inner}": text for inner, text in _properties(value).items()}
            elif " at 0x" not in (text := str(value)):
                found[name] = text
        except (ValueError, RuntimeError, TypeError):
            continue  # A property that does not apply in the layer's present form.
    return found


def _layer_record(layer: Any) -> dict[str, str]:
    kind = _layer_class(layer.type.name)
    if type(layer) is trt.ILayer:
        # The bindings hand out every layer as the base class.
        layer.__class__ = kind
    inputs = (layer.get_input(index) for index in range(layer.num_inputs))
    outputs = (layer.get_output(index) for index in range(layer.num_outputs))
    return _properties(layer) | {
        "name": layer.name,
        "layer_type": layer.type.name,
        "inputs": ", ".join(tensor.name if tensor is not None else "" for tensor in inputs),
        "outputs": ", ".join(tensor.name for tensor in outputs if tensor is not None),
    }


def _tensor_record(tensor: Any, is_input: bool) -> dict[str, Any]:
    with Errors() as errors:
        try:
            shape = list(tensor.shape)
        except (RuntimeError, ValueError):
            raise BuildError(
                errors.explain(f"TensorRT cannot work out the shape of {tensor.name!r}")
            ) from None
    record = {"name": tensor.name, "input": is_input, "dtype": dtype_name(tensor.dtype), "shape": shape}
    return record | {"shape_tensor": tensor.is_shape_tensor and (is_input or not tensor.is_execution_tensor)}


def record_network(network: Any) -> dict[str, Any]:
    """The document that tensoracle_request_set_network takes."""
    tensors = [_tensor_record(network.get_input(index), True) for index in range(network.num_inputs)]
    tensors += [_tensor_record(network.get_output(index), False) for index in range(network.num_outputs)]
    layers = [network.get_layer(index) for index in range(network.num_layers)]
    with Errors(quiet=COMPLAINTS):
        records = [_layer_record(layer) for layer in layers]
        products = [layer.get_input(0) for layer in layers if layer.type.name in _PRODUCTS]
        fp32_products = any(tensor.dtype == trt.float32 for tensor in products)
    # The bindings cannot read back weights of a type that NumPy lacks, so those are taken from where they are held.
    for position, array in held_arrays(network):
        if records and (array.dtype.isbuiltin != 1 or array.dtype == np.uint8):
            record = records[min(position, len(records) - 1)]
            record["values"] = _native.digest_bytes((record.get("values", "") + _digest(array)).encode())
    return {"tensors": tensors, "layers": records, "fp32_products": fp32_products}

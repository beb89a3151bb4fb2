"""A network as the core takes it, which makes the fingerprint. c/store.h describes the document."""

from typing import Any

import numpy as np

from tensoracle.core import BuildError
from tensoracle.runtime.arrays.dtypes import dtype_name
from tensoracle.runtime.backend.constants import held_arrays
from tensoracle.runtime.backend.layer_record import Fields, LayerRecorder, array_constant
from tensoracle.runtime.backend.library import trt
from tensoracle.runtime.backend.live_inputs import LIVE_PREFIX
from tensoracle.runtime.backend.log import COMPLAINTS, Errors
from tensoracle.runtime.backend.retaining_network import Call, RetainingNetwork
from tensoracle.runtime.backend.split_products import ProductSplitter
from tensoracle.runtime.backend.unbound import weights_address

_PRODUCTS = {"MATRIX_MULTIPLY", "CONVOLUTION", "DECONVOLUTION", "EINSUM", "ATTENTION_INPUT"}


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


def _all_tensors(network: Any, tensors: list[Any]) -> list[Fields]:
    """Each tensor's name, and what has been set on it. The network's inputs come first."""
    every_format = (1 << len(trt.TensorFormat.__members__)) - 1
    records: list[Fields] = [{"name": tensor.name} for tensor in tensors]
    for tensor, record in zip(tensors, records, strict=True):
        # A shape tensor is linear without anyone having said so.
        if tensor.allowed_formats != every_format and not tensor.is_shape_tensor:
            record["allowed_formats"] = str(tensor.allowed_formats)
        if network.is_debug_tensor(tensor):
            record["debug"] = "True"
    for tensor, record in zip(tensors[: network.num_inputs], records, strict=False):
        names = [tensor.get_dimension_name(axis) or "" for axis in range(len(tensor.shape))]
        if any(names):
            record["dimension_names"] = ", ".join(
                name.replace("\\", "\\\\").replace(",", "\\,") for name in names
            )
        if hasattr(tensor, "location") and tensor.location.name == "HOST":
            record["location"] = "TensorLocation.HOST"
    return records


def _call_text(call: Call, layers: list[Fields], recorder: LayerRecorder) -> str:
    def text(value: Any) -> str:
        if isinstance(value, trt.ITensor):
            return f"tensor {recorder.tensors(value)}"
        if call.method.startswith("add_") or not isinstance(value, trt.Weights | np.ndarray):
            return repr(value.tolist() if isinstance(value, np.ndarray) else value)
        address = value.ctypes.data if isinstance(value, np.ndarray) else weights_address(value)
        users = (
            f"the {name} of layer {index}"
            for index, fields in enumerate(layers)
            for name, field in fields.items()
            if isinstance(field, dict) and field.get("address") == address
        )
        return next(users, "unused weights")

    keywords = [f"{name}={text(value)}" for name, value in sorted(call.keywords.items())]
    return f"{call.method}({', '.join([*map(text, call.arguments), *keywords])})"


def _add_calls(calls: list[Call], layers: list[Fields], recorder: LayerRecorder) -> list[str]:
    """Gives each layer that has no getters the call that added it, and returns the other calls."""
    others = []
    for call in calls:
        if call.method.startswith("add_"):
            layers[call.layers_before]["call"] = _call_text(call, layers, recorder)
        elif call.method != "mark_output_for_shapes" or _hides_its_mark(call):
            others.append(_call_text(call, layers, recorder))
    for fields in layers:
        if fields["layer_type"] == "DIST_COLLECTIVE" and "call" not in fields:
            fields["unreadable"] = "the operation"
    return others


def _hides_its_mark(call: Call) -> bool:
    """An output for shapes shows as one, unless the network computes with it too."""
    (tensor,) = (*call.arguments, *call.keywords.values())
    return bool(tensor.is_execution_tensor)


def _add_handed_over(network: RetainingNetwork, layers: list[Fields]) -> None:
    """Format 1 took weights of a type that NumPy lacks from `as_weights`, so comparing with it needs those."""
    for position, array in held_arrays(network) if layers else ():
        if array.dtype.isbuiltin != 1 or array.dtype == np.uint8:
            earlier = layers[min(position, len(layers) - 1)].setdefault("earlier", {})
            earlier.setdefault("values", []).append(array_constant(array.reshape(-1).view(np.uint8)))


def record_network(retaining: RetainingNetwork) -> dict[str, Any]:
    """The document that tensoracle_request_set_network takes. It points to the network's constants."""
    network = retaining._network
    inputs = [network.get_input(index) for index in range(network.num_inputs)]
    outputs = [network.get_output(index) for index in range(network.num_outputs)]
    tensors = [_tensor_record(tensor, True) for tensor in inputs if not tensor.name.startswith(LIVE_PREFIX)]
    tensors += [_tensor_record(tensor, False) for tensor in outputs]
    with Errors(quiet=COMPLAINTS) as errors:
        recorder = LayerRecorder(errors)
        for tensor in inputs:
            recorder.tensors(tensor)
        layers = [recorder.record(network.get_layer(index)) for index in range(network.num_layers)]
        whole = {
            "name": network.name,
            "flags": str(network.flags),
            "outputs": [recorder.tensors(tensor) for tensor in outputs],
        }
        if calls := _add_calls(retaining._calls, layers, recorder):
            whole["calls"] = "; ".join(calls)
        seen = recorder.tensors.seen
        operands = (seen[fields["inputs"][0]] for fields in layers if fields["layer_type"] in _PRODUCTS)
        fp32_products = any(tensor.dtype == trt.float32 for tensor in operands)
        splittable_products = fp32_products and ProductSplitter(network).has_products
        all_tensors = _all_tensors(network, seen)
    _add_handed_over(retaining, layers)
    return {
        "format": 2,
        "tensors": tensors,
        "fp32_products": fp32_products,
        "splittable_products": splittable_products,
        "all_tensors": all_tensors,
        "layers": layers,
        "network": whole,
    }

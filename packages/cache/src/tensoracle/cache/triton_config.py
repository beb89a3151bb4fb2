"""An engine's config.pbtxt for Triton Inference Server, from its header."""

from collections.abc import Mapping, Sequence
from typing import Any

from tensoracle.core import SignatureError

_TYPES = {"float32": "FP32", "float16": "FP16", "bfloat16": "BF16"} | {
    name: name.upper() for name in ("int8", "uint8", "int32", "int64", "bool")
}
Tensor = Mapping[str, Any]
Profile = Mapping[str, Mapping[str, Sequence[int]]]


def _literal(text: str) -> str:
    """As protobuf's text format spells a string."""
    spelled = (
        chr(byte) if 32 <= byte < 127 and byte not in b'"\\' else f"\\{byte:03o}" for byte in text.encode()
    )
    return f'"{"".join(spelled)}"'


def _profiles(header: Mapping[str, Any]) -> Sequence[Profile]:
    identity = header["identity"]
    return header["build"].get("profiles") or [identity["inputs"], *identity.get("more_profiles", ())]


def largest_batch(header: Mapping[str, Any]) -> int:
    """0 unless every first axis varies, and some profile takes each size from 1 up in all inputs at once."""
    tensors, profiles = header["io"], _profiles(header)
    if any(tensor["shape"][:1] != [-1] or tensor.get("shape_tensor") for tensor in tensors):
        return 0
    spans = [{(bounds["min"][0], bounds["max"][0]) for bounds in profile.values()} for profile in profiles]
    if any(len(span) != 1 for span in spans):
        return 0
    largest = 0
    for low, high in sorted(set().union(*spans)):
        if low <= largest + 1:
            largest = max(largest, high)
    return largest


def _tensor_lines(tensor: Tensor, batched: bool, model: str) -> list[str]:
    kind = "input" if tensor["input"] else "output"
    if tensor["dtype"] not in _TYPES or not tensor["shape"]:
        lacks = f"no type {tensor['dtype']}" if tensor["shape"] else "no scalars; give it the shape (1,)"
        raise SignatureError(
            f"Triton cannot serve the {kind} {tensor['name']!r} of {model!r}: it has {lacks}"
        )
    dims = tensor["shape"][1:] if batched else tensor["shape"]
    fields = [f"name: {_literal(tensor['name'])}", f"data_type: TYPE_{_TYPES[tensor['dtype']]}"]
    # Triton takes no empty dims, so one value for each row is sent as a row of one.
    fields += [f"dims: {dims}"] if dims else ["dims: [1]", "reshape { shape: [] }"]
    if tensor.get("shape_tensor"):
        fields.append("is_shape_tensor: true")
    return [f"{kind} {{", *(f"  {field}" for field in fields), "}"]


def model_config(model: str, header: Mapping[str, Any], *, joins_rows: bool) -> str:
    """`joins_rows` lets Triton batch requests. Raises SignatureError for a tensor that it cannot describe."""
    tensors, profiles = header["io"], _profiles(header)
    # With a batch size of 0 and whole shapes, Triton's own completion of the file does not turn batching on.
    batch = largest_batch(header) if joins_rows else 0
    lines = [f"name: {_literal(model)}", 'platform: "tensorrt_plan"', f"max_batch_size: {batch}"]
    lines += [line for tensor in tensors for line in _tensor_lines(tensor, batch > 0, model)]
    if batch > 1:
        lines.append("dynamic_batching {}")
    if len(profiles) > 1:
        numbers = ", ".join(f'"{number}"' for number in range(len(profiles)))
        lines.append(f"instance_group {{ kind: KIND_GPU profile: [{numbers}] }}")
        lines += [
            "# Otherwise each profile reserves the activation memory of the largest.",
            'parameters { key: "execution_context_allocation_strategy" value { string_value: "ON_PROFILE_CHANGE" } }',
        ]
    return "".join(f"{line}\n" for line in lines)

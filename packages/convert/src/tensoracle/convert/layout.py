"""Where each tensor goes in a safetensors file. No I/O."""

import json
from collections.abc import Mapping
from dataclasses import dataclass

from tensoracle.convert import limits
from tensoracle.convert.elements import output_dtype
from tensoracle.convert.tree import PACKED_FLOAT4, Tensor, element_size, safetensors_name


@dataclass(frozen=True)
class Slot:
    """`offset` counts from the end of the header."""

    name: str
    tensor: Tensor
    dtype: str
    offset: int
    size: int


@dataclass(frozen=True)
class Layout:
    header: bytes
    slots: list[Slot]
    data_size: int


def lay_out(tensors: Mapping[str, Tensor], cast_to: str | None) -> Layout:
    """Wide types come first, which aligns every tensor without the gaps that the format forbids."""
    dtypes = {name: output_dtype(tensor.dtype, cast_to) for name, tensor in tensors.items()}
    # transformers looks for this entry.
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    slots, offset = [], 0
    for name in sorted(tensors, key=lambda name: (-element_size(dtypes[name]), name)):
        tensor, dtype = tensors[name], dtypes[name]
        shape, size = list(tensor.shape), tensor.count * element_size(dtype)
        if dtype == PACKED_FLOAT4:
            # torch counts pairs, and safetensors elements.
            shape[-1] *= 2
        header[name] = {
            "dtype": safetensors_name(dtype),
            "shape": shape,
            "data_offsets": [offset, offset + size],
        }
        slots.append(Slot(name, tensor, dtype, offset, size))
        offset += size
    text = json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > limits.HEADER_BYTES:
        raise limits.exceeded(
            f"the header would have {len(text):,} bytes", "convert it in parts with --select"
        )
    return Layout(len(text).to_bytes(8, "little") + text, slots, offset)

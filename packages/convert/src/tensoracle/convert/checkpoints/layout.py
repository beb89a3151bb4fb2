"""Where each tensor goes in a safetensors file. No I/O."""

from collections.abc import Mapping
from dataclasses import dataclass

from tensoracle.convert.checkpoints import limits
from tensoracle.convert.checkpoints.elements import output_dtype
from tensoracle.convert.checkpoints.tree import PACKED_FLOAT4, Tensor, element_size, safetensors_name
from tensoracle.core.safetensors_writer import Planned, place_tensors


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


def _plan(tensor: Tensor, dtype: str) -> Planned:
    # torch counts pairs, and safetensors elements.
    shape = (*tensor.shape[:-1], 2 * tensor.shape[-1]) if dtype == PACKED_FLOAT4 else tensor.shape
    width = element_size(dtype)
    return Planned(str(safetensors_name(dtype)), shape, tensor.count * width, width)


def lay_out(tensors: Mapping[str, Tensor], cast_to: str | None) -> Layout:
    dtypes = {name: output_dtype(tensor.dtype, cast_to) for name, tensor in tensors.items()}
    planned = {name: _plan(tensor, dtypes[name]) for name, tensor in tensors.items()}
    # transformers looks for this entry.
    header, offsets = place_tensors(planned, {"format": "pt"})
    if len(header) - 8 > limits.HEADER_BYTES:
        raise limits.exceeded(
            f"the header would have {len(header) - 8:,} bytes", "convert it in parts with --select"
        )
    slots = [Slot(name, tensors[name], dtypes[name], at, planned[name].size) for name, at in offsets.items()]
    return Layout(header, slots, sum(slot.size for slot in slots))

"""Changes a call's arguments as the module would have, from the outputs of its engine."""

from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

import torch

from tensoracle.core import ArgumentError
from tensoracle.runtime.graphs.torch.answering import CallLayout
from tensoracle.runtime.graphs.torch.structure import Branch, Structure, rebuild


def _byte_range(tensor: torch.Tensor) -> range:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return range(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize if tensor.numel() else 0)


def _may_overlap(one: torch.Tensor, other: torch.Tensor) -> bool:
    first, second = _byte_range(one), _byte_range(other)
    return one.device == other.device and max(first.start, second.start) < min(first.stop, second.stop)


def refuse_shared_memory(layout: CallLayout, inputs: Mapping[str, torch.Tensor]) -> None:
    """The module would see its write to one input in the other too, and the engine does not. Raises ArgumentError."""
    for name in layout.written:
        for other, tensor in inputs.items():
            if other != name and _may_overlap(inputs[name], tensor):
                raise ArgumentError(
                    f"the module writes to its input {name!r}, which shares memory with {other!r} in this call. The "
                    "engine is built for separate tensors: pass a clone as one of them."
                )


def _assign(target: Any, structure: Structure, tensors: Iterator[torch.Tensor]) -> Any:
    """`target`, changed in place to have `structure`; or a new value, if it is of another kind or cannot change."""
    is_mapping = isinstance(target, MutableMapping)
    if not isinstance(structure, Branch):
        return rebuild(structure, tensors)
    if structure.family == "sequence":
        if not isinstance(target, list | tuple):
            return rebuild(structure, tensors)
        earlier = dict(enumerate(target))
        items = [_assign(earlier.get(place), own, tensors) for place, (_, own) in enumerate(structure.items)]
        if isinstance(target, list):
            target[:] = items
            return target
        kind: Any = structure.kind
        return kind._make(items) if hasattr(kind, "_make") else kind(items)
    if not (is_mapping if structure.family == "mapping" else type(target).__qualname__ == structure.family):
        return rebuild(structure, tensors)
    for key, own in structure.items:
        target[key] = _assign(target.get(key), own, tensors)
    for key in target.keys() - dict(structure.items).keys() if is_mapping else ():
        del target[key]
    for key, own in structure.attributes:
        object.__setattr__(target, key, _assign(getattr(target, key, None), own, tensors))
    return target


def update_arguments(
    layout: CallLayout,
    arguments: Mapping[str, Any],
    inputs: Mapping[str, torch.Tensor],
    outputs: Mapping[str, torch.Tensor],
) -> None:
    for name, output in layout.written.items():
        inputs[name].copy_(outputs[output])
    tensors = {**inputs, **outputs}
    for name, (structure, sources) in layout.updated.items():
        _assign(arguments[name], structure, map(tensors.__getitem__, sources))

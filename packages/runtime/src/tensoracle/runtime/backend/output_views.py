"""TensorRT-RTX leaves an output unwritten if a reshape of it to the same shape is one too. It does write a copy."""

import contextlib
from collections.abc import Iterator
from typing import Any

from tensoracle.runtime.backend.library import trt

# With one operand, each may turn out to move nothing.
_VIEWS = ("SHUFFLE", "IDENTITY", "CAST", "SLICE", "SQUEEZE", "UNSQUEEZE", "CONCATENATION")


def viewed_outputs(network: Any) -> set[str]:
    """The names of the outputs that another output may be a view of, or of whose source it may be one."""
    outputs = [network.get_output(index).name for index in range(network.num_outputs)]
    sources: dict[str, tuple[str, str]] = {}
    for layer in map(network.get_layer, range(network.num_layers if len(outputs) > 1 else 0)):
        kind = trt.ILayer.type.fget(layer).name
        if kind in _VIEWS and (kind != "CONCATENATION" or layer.num_inputs == 1):
            sources[layer.get_output(0).name] = layer.get_input(0).name, kind
    by_root: dict[str, list[str]] = {}
    for output in outputs:
        root = output
        while root in sources:
            root = sources[root][0]
        by_root.setdefault(root, []).append(output)
    behind = {source for source, _ in sources.values()}
    related = (output for own in by_root.values() if len(own) > 1 for output in own)
    return {output for output in related if output in behind or sources[output][1] != "IDENTITY"}


def _mark(network: Any, tensors: list[Any]) -> None:
    while network.num_outputs:
        network.unmark_output(network.get_output(0))
    for tensor in tensors:
        network.mark_output(tensor)


@contextlib.contextmanager
def with_viewed_outputs_copied(network: Any) -> Iterator[None]:
    """Meanwhile an identity layer's result takes the name and the place of each such output."""
    viewed = viewed_outputs(network)
    outputs = [network.get_output(index) for index in range(network.num_outputs if viewed else 0)]
    names, marked = [tensor.name for tensor in outputs], list(outputs)
    for place, name in enumerate(names):
        if name in viewed:
            outputs[place].name = f"{name} before its copy"
            marked[place] = network.add_identity(outputs[place]).get_output(0)
            marked[place].name = name
    if viewed:
        _mark(network, marked)
    try:
        yield
    finally:
        if viewed:
            _mark(network, outputs)
        for tensor, copy, name in zip(outputs, marked, names, strict=True):
            if copy is not tensor:
                copy.name = f"copy {network.num_layers} of {name}"
                tensor.name = name

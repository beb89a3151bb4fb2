"""A network's layers as plain data, with tensors by number."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tensoracle.runtime.backend.layer_record import LayerRecorder
from tensoracle.runtime.backend.library import trt
from tensoracle.runtime.backend.live_inputs import LIVE_PREFIX
from tensoracle.runtime.backend.log import COMPLAINTS, Errors


@dataclass(frozen=True)
class FlowLayer:
    kind: str
    inputs: Sequence[int | None]
    outputs: Sequence[int]
    group: str | None
    """The loop or the conditional whose edge it is."""
    fields: Mapping[str, Any]

    @property
    def reads(self) -> list[int]:
        """The tensors whose elements it reads."""
        return [] if self.kind == "SHAPE" else [tensor for tensor in self.inputs if tensor is not None]


class NetworkFlow:
    def __init__(self, network: Any) -> None:
        self.objects = [network.get_layer(index) for index in range(network.num_layers)]
        with Errors(quiet=COMPLAINTS) as errors:
            recorder = LayerRecorder(errors)
            self._numbering = recorder.tensors
            given = map(network.get_input, range(network.num_inputs))
            self.inputs = [self.number(tensor) for tensor in given if not tensor.name.startswith(LIVE_PREFIX)]
            """Live weights are not among them: each plan is given those, and they count as constants."""
            self.outputs = [self.number(network.get_output(index)) for index in range(network.num_outputs)]
            self.layers = [_flow_layer(layer, recorder.record(layer)) for layer in self.objects]
        self.tensors: Sequence[Any] = recorder.tensors.seen
        self.producer = {tensor: index for index, layer in enumerate(self.layers) for tensor in layer.outputs}
        self.groups: dict[str | None, list[int]] = {}
        for index, layer in enumerate(self.layers):
            if layer.group is not None:
                self.groups.setdefault(layer.group, []).append(index)

    def number(self, tensor: Any) -> int:
        number = self._numbering(tensor)
        assert number is not None
        return number

    def computed_from(self, start: Collection[int]) -> set[int]:
        """These tensors, and those that depend on their elements or are drawn at random."""
        readers: dict[int, list[int]] = {}
        for index, layer in enumerate(self.layers):
            for tensor in layer.reads:
                readers.setdefault(tensor, []).append(index)
        drawn = [layer for layer in self.layers if "RANDOM" in layer.fields.get("operation", "")]
        found = {*start, *(tensor for layer in drawn for tensor in layer.outputs)}
        waiting = list(found)
        while waiting:
            for reader in readers.get(waiting.pop(), ()):
                for index in self.groups.get(self.layers[reader].group, [reader]):
                    waiting += [tensor for tensor in self.layers[index].outputs if tensor not in found]
                    found.update(self.layers[index].outputs)
        return found


def _flow_layer(layer: Any, fields: Mapping[str, Any]) -> FlowLayer:
    group = next((f"{name} {fields[name]}" for name in ("loop", "conditional") if name in fields), None)
    # The layer's own type, for which an activation or a pooling gives its function.
    return FlowLayer(trt.ILayer.type.fget(layer).name, fields["inputs"], fields["outputs"], group, fields)


def connect(layer: Any, kind: str, index: int, tensor: Any) -> None:
    if kind != "ATTENTION_INPUT":
        layer.set_input(index, tensor)
    elif layer.attention.mask is layer.get_input(index):
        layer.attention.mask = tensor
    else:
        layer.attention.set_input(index, tensor)

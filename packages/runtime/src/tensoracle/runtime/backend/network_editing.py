"""Changing a network that a graph function has defined: layers in fp32, and other outputs."""

import ctypes
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensoracle.core.dtypes import numpy_dtype
from tensoracle.runtime.arrays.dtypes import dtype_name
from tensoracle.runtime.backend.constants import as_weights, constant, tensorrt_dtype
from tensoracle.runtime.backend.layer_record import LayerRecorder
from tensoracle.runtime.backend.library import trt
from tensoracle.runtime.backend.log import COMPLAINTS, Errors
from tensoracle.runtime.backend.programs.calls import calls_of
from tensoracle.runtime.backend.programs.flow import connect

_HALVES = ("float16", "bfloat16")
# Their types are not theirs to change: a plugin has its kernels, a cache is the caller's memory, and so on.
_FIXED = (
    "PLUGIN",
    "OPERATOR",
    "KV_CACHE_UPDATE",
    "MOE",
    "DIST_COLLECTIVE",
    "FILL",
    "QUANTIZE",
    "DEQUANTIZE",
    "DYNAMIC_QUANTIZE",
)
_OPENING = ("RECURRENCE", "ITERATOR", "CONDITIONAL_INPUT", "ATTENTION_INPUT")
_CLOSING = ("LOOP_OUTPUT", "CONDITIONAL_OUTPUT", "ATTENTION_OUTPUT")


@dataclass(frozen=True)
class LayerOutline:
    name: str
    kind: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    is_narrow: bool
    """Whether it takes or gives a 16-bit float, and could compute in fp32."""


class NetworkEditor:
    """Tensors go by their names, with a number added to one that is taken."""

    def __init__(self, network: Any) -> None:
        self._network = network
        self._layers = [network.get_layer(index) for index in range(network.num_layers)]
        with Errors(quiet=COMPLAINTS) as errors:
            recorder = LayerRecorder(errors)
            inputs = [recorder.tensors(network.get_input(index)) for index in range(network.num_inputs)]
            outputs = [recorder.tensors(network.get_output(index)) for index in range(network.num_outputs)]
            self._records = [recorder.record(layer) for layer in self._layers]
        self._tensors: dict[str, Any] = {}
        for number, tensor in enumerate(recorder.tensors.seen):
            self._tensors[f"{tensor.name}#{number}" if tensor.name in self._tensors else tensor.name] = tensor
        labels: Any = dict(enumerate(self._tensors))
        self.inputs, self.outputs = [labels[one] for one in inputs], [labels[one] for one in outputs]
        self.types = {name: dtype_name(tensor.dtype) for name, tensor in self._tensors.items()}
        self._operands = [[labels.get(one) for one in record["inputs"]] for record in self._records]
        self.layers: list[LayerOutline] = []
        self.enclosed: set[str] = set()
        """The tensors inside a loop, a conditional or an attention, which cannot be outputs."""
        calls = calls_of(network)
        made = [] if calls is None else calls.made
        # A kernel's inputs and outputs have the types that it is declared with.
        taken = {labels[recorder.tensors(one)] for call in made for one in call.operands}
        given = {
            labels[recorder.tensors(result)]: tuple(labels[recorder.tensors(one)] for one in call.operands)
            for call in made
            for result in call.results
        }
        for layer, record, operands in zip(self._layers, self._records, self._operands, strict=True):
            # The layer's own type, for which an activation or a pooling gives its function.
            kind, results = trt.ILayer.type.fget(layer).name, tuple(labels[one] for one in record["outputs"])
            used = tuple(filter(None, operands))
            if results and results[0] in given:
                kind, used = "OPERATOR", given[results[0]]
            is_narrow = (
                not kind.startswith(_FIXED)
                and taken.isdisjoint(results)
                and any(self.types[name] in _HALVES for name in used + results)
            )
            self.layers.append(LayerOutline(layer.name, kind, used, results, is_narrow))
            if kind in _OPENING or (kind not in _CLOSING and not self.enclosed.isdisjoint(used)):
                self.enclosed.update(results)

    def _cast(self, tensor: Any, dtype: Any) -> Any:
        return self._network.add_cast(tensor, dtype).get_output(0)

    def _plus_zero(self, tensor: Any) -> Any:
        """TensorRT-RTX's builder crashes on an fp32 attention whose operands come straight from casts."""
        zero = constant(self._network, np.zeros((1,) * len(tensor.shape), np.float32))
        return self._network.add_elementwise(tensor, zero, trt.ElementWiseOperation.SUM).get_output(0)

    def _widen_attributes(self, layer: Any, record: Mapping[str, Any]) -> None:
        for name, field in record.items():
            if isinstance(field, dict) and field.get("dtype") in _HALVES and field["count"]:
                values = np.frombuffer(
                    ctypes.string_at(field["address"], 2 * field["count"]), numpy_dtype(field["dtype"])
                )
                setattr(layer, name, as_weights(self._network, values, "float32"))

    def widen(self, positions: Collection[int]) -> None:
        """Has these layers compute in fp32. Call it once, and before `mark`."""
        chosen = {position for position in positions if self.layers[position].is_narrow}
        # The two halves of an attention are one layer.
        for position, outline in enumerate(self.layers[:-1]):
            if outline.kind == "ATTENTION_INPUT" and not chosen.isdisjoint((position, position + 1)):
                chosen |= {position, position + 1}
        wide = {name for position in chosen for name in self.layers[position].outputs}
        casts: dict[str, Any] = {}
        for position, layer in enumerate(self._layers):
            outline = self.layers[position]
            if position in chosen:
                self._widen_attributes(layer, self._records[position])
                if outline.kind == "ATTENTION_INPUT":
                    layer.attention.decomposable = True
            for index, name in enumerate(self._operands[position]):
                if name is None or self.types[name] not in _HALVES:
                    continue
                tensor = self._tensors[name]
                if (name in wide) != (position in chosen):
                    if name not in casts:
                        casts[name] = self._cast(
                            tensor, tensorrt_dtype(self.types[name] if name in wide else "float32")
                        )
                    tensor = casts[name]
                    if outline.kind == "ATTENTION_INPUT" and position in chosen:
                        tensor = self._plus_zero(tensor)
                if tensor is not layer.get_input(index):
                    connect(layer, outline.kind, index, tensor)
            # A cast's type cannot be changed, so another takes its place.
            if position in chosen and outline.kind == "CAST" and self.types[outline.outputs[0]] in _HALVES:
                self._tensors[outline.outputs[0]] = self._cast(layer.get_input(0), trt.float32)

    def _replace_outputs(self, tensors: Sequence[Any]) -> list[str]:
        updated = {
            name for outline in self.layers if outline.kind == "KV_CACHE_UPDATE" for name in outline.outputs
        }
        wanted = set(map(id, tensors))
        wanted.update(id(self._tensors[name]) for name in updated)
        for tensor in [self._network.get_output(index) for index in range(self._network.num_outputs)]:
            if id(tensor) not in wanted:
                self._network.unmark_output(tensor)
        for number, tensor in enumerate(tensors):
            if not tensor.is_network_output:
                tensor.name = f"marked tensor {number}"
                self._network.mark_output(tensor)
        return [tensor.name for tensor in tensors]

    def mark(self, names: Sequence[str]) -> dict[str, str]:
        """Makes these tensors the outputs. Returns the engine's name for each."""
        return dict(zip(names, self._replace_outputs([self._tensors[name] for name in names]), strict=True))

    def mark_magnitudes(self, names: Sequence[str], signed: Collection[str]) -> dict[str, str]:
        """As `mark`, for each tensor's largest magnitude, or if it is `signed` its largest value."""
        largest = []
        for name in names:
            tensor = self._tensors[name]
            result = self._cast(tensor, trt.float32)
            if name not in signed:
                result = self._network.add_unary(result, trt.UnaryOperation.ABS).get_output(0)
            if axes := (1 << len(tensor.shape)) - 1:
                result = self._network.add_reduce(result, trt.ReduceOperation.MAX, axes, False).get_output(0)
            largest.append(result)
        return dict(zip(names, self._replace_outputs(largest), strict=True))

    def sizes(self, shapes: Mapping[str, Sequence[int]]) -> dict[str, int]:
        """The elements of each tensor outside `enclosed`, once the inputs are fixed to these shapes."""
        for name in self.inputs:
            if -1 in tuple(self._tensors[name].shape):
                self._tensors[name].shape = shapes[name]
        return {
            name: abs(int(np.prod(tuple(tensor.shape), dtype=np.int64)))
            for name, tensor in self._tensors.items()
            if name not in self.enclosed
        }

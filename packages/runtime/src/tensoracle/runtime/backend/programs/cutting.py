"""Turning one network into each of a program's plans in turn.

TensorRT builds only what the marked outputs need, and works shapes out through layers that it leaves out. So a plan is
the whole network, with other outputs, and with new inputs in the place of the tensors that earlier steps have written.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensoracle.core import BuildError
from tensoracle.runtime.arrays.dtypes import dtype_name
from tensoracle.runtime.backend.constants import constant
from tensoracle.runtime.backend.library import trt
from tensoracle.runtime.backend.log import COMPLAINTS, Errors
from tensoracle.runtime.backend.programs.flow import FlowLayer, NetworkFlow, connect
from tensoracle.runtime.backend.programs.stages import Stage

BOUNDS = ("min", "opt", "max")
Shape = tuple[int, ...]
Ranges = Mapping[str, Mapping[str, Sequence[int]]]
"""One profile: each bound of each input."""
Extents = list[dict[str, Shape]]
"""One tensor's shape at each bound of each profile."""


@dataclass(frozen=True)
class PlanPorts:
    """The number of the tensor that each of a plan's names stands for."""

    inputs: dict[str, int]
    outputs: dict[str, int]
    profiles: list[Ranges]


class NetworkCutter:
    def __init__(self, network: Any, flow: NetworkFlow, profiles: Sequence[Ranges]) -> None:
        self._network, self._flow, self._profiles = network, flow, profiles
        # TensorRT cannot remove an input, so those of earlier plans are used again.
        self._spare: dict[str, list[Any]] = {}
        self._made = 0
        self._shape_inputs = [one for one in flow.inputs if flow.tensors[one].is_shape_tensor]

    @contextlib.contextmanager
    def _reading(self, replaced: Mapping[int, Any], layers: Sequence[int]) -> Iterator[None]:
        """Meanwhile, these layers read other tensors."""
        flow = self._flow
        places = [
            (index, position, tensor)
            for index in layers
            for position, tensor in enumerate(flow.layers[index].inputs)
            if tensor is not None and tensor in replaced
        ]
        for index, position, tensor in places:
            connect(flow.objects[index], flow.layers[index].kind, position, replaced[tensor])
        yield
        for index, position, tensor in places:
            connect(flow.objects[index], flow.layers[index].kind, position, flow.tensors[tensor])

    def _shapes_at(self, ranges: Ranges, bound: str, numbers: Sequence[int]) -> list[Shape]:
        flow, values = self._flow, {}
        declared = {number: tuple(flow.tensors[number].shape) for number in flow.inputs}
        for number, shape in declared.items():
            tensor = flow.tensors[number]
            if number in self._shape_inputs:
                given = np.reshape(ranges[tensor.name][bound], shape)
                values[number] = constant(self._network, given, dtype_name(tensor.dtype))
            elif -1 in shape:
                tensor.shape = ranges[tensor.name][bound]
        with self._reading(values, range(len(flow.layers))), Errors(quiet=COMPLAINTS) as errors:
            try:
                shapes = [tuple(flow.tensors[number].shape) for number in numbers]
            except (RuntimeError, ValueError):
                raise BuildError(errors.explain(f"the network does not accept its {bound} shapes")) from None
        for number, shape in declared.items():
            if -1 in shape:
                flow.tensors[number].shape = shape
        return shapes

    def measure(self, numbers: Sequence[int]) -> dict[int, Extents]:
        """Raises BuildError for a tensor whose shape no profile can describe."""
        found: dict[int, Extents] = {number: [] for number in numbers}
        for ranges in self._profiles:
            at = [self._shapes_at(ranges, bound, numbers) for bound in BOUNDS]
            for number, *shapes in zip(numbers, *at, strict=True):
                if not all(0 <= least <= usual <= most for least, usual, most in zip(*shapes, strict=True)):
                    raise BuildError(
                        f"the tensor {self._flow.tensors[number].name!r} passes between a kernel and a plan, so its "
                        f"sizes must follow from those of the inputs, and grow with them; at the least, usual and "
                        f"largest inputs its shapes are {', '.join(map(str, shapes))}. Declare fixed shapes.",
                        kind="operator",
                    )
                found[number].append(dict(zip(BOUNDS, shapes, strict=True)))
        return found

    def _take_input(self, dtype: Any, shape: Shape) -> Any:
        if spare := self._spare.get(dtype.name):
            tensor = spare.pop()
            tensor.shape = shape
            return tensor
        self._made += 1
        return self._network.add_input(f"program input {self._made}", dtype, shape)

    def _keep_shape_inputs(self) -> None:
        """Each stays a shape tensor, whose values are on the host, in a plan that has no use for it."""
        for number in self._shape_inputs:
            tensor = self._flow.tensors[number]
            same = self._network.add_elementwise(tensor, tensor, trt.ElementWiseOperation.EQUAL)
            self._network.add_assertion(same.get_output(0), tensor.name)

    def _shaped_like_attention(self, layer: FlowLayer, earlier: Mapping[int, Any]) -> Any:
        """Its result has the query's shape, with the values' width."""
        flow, network = self._flow, self._network
        query, _, values = flow.layers[flow.producer[layer.reads[0]]].reads[:3]
        result, rank = flow.tensors[layer.outputs[0]], len(flow.tensors[query].shape)
        sizes = [
            network.add_slice(
                network.add_shape(earlier.get(one, flow.tensors[one])).get_output(0), start, count, (1,)
            )
            for one, start, count in ((query, (0,), (rank - 1,)), (values, (rank - 1,), (1,)))
        ]
        zeros = constant(network, np.zeros((1,) * rank, np.float32), dtype_name(result.dtype))
        spread = network.add_slice(zeros, (0,) * rank, (1,) * rank, (0,) * rank)
        spread.set_input(2, network.add_concatenation([own.get_output(0) for own in sizes]).get_output(0))
        return spread.get_output(0)

    def _bypasses(self, stage: Stage) -> dict[int, Any]:
        """What stands for the results of other plans' attentions and cache updates.

        TensorRT-RTX fails on an attention that is needed for its shape alone. A cache is updated in place.
        """
        found: dict[int, Any] = {}
        for index, layer in enumerate(self._flow.layers):
            if index in stage.layers:
                continue
            if layer.kind == "KV_CACHE_UPDATE":
                found[layer.outputs[0]] = self._flow.tensors[layer.reads[0]]
            elif layer.kind == "ATTENTION_OUTPUT":
                found[layer.outputs[0]] = self._shaped_like_attention(layer, found)
        return found

    @contextlib.contextmanager
    def _idle_caches(self, stage: Stage) -> Iterator[None]:
        """TensorRT builds every update of a KV cache, needed or not. Those of other plans update a tiny stand-in."""
        flow, network = self._flow, self._network
        idle = [
            index
            for index, layer in enumerate(flow.layers)
            if layer.kind == "KV_CACHE_UPDATE" and index not in stage.layers
        ]
        with contextlib.ExitStack() as stack:
            for index in idle:
                layer, updated = flow.layers[index], flow.tensors[flow.layers[index].outputs[0]]
                cache = stack.enter_context(self._input(updated.dtype, (1, 1, 2, 8)))
                row = stack.enter_context(self._input(updated.dtype, (1, 1, 1, 8)))
                position = constant(network, [0], dtype_name(flow.tensors[layer.reads[2]].dtype))
                stack.enter_context(
                    self._reading(dict(zip(layer.reads, (cache, row, position), strict=True)), [index])
                )
                network.mark_output(updated)
                stack.callback(network.unmark_output, updated)
            yield

    @contextlib.contextmanager
    def _input(self, dtype: Any, shape: Shape) -> Iterator[Any]:
        tensor = self._take_input(dtype, shape)
        yield tensor
        tensor.shape = (1,)
        self._spare.setdefault(dtype.name, []).append(tensor)

    @contextlib.contextmanager
    def _in_place_of(self, original: Any, shaped: Any) -> Iterator[tuple[Any, Any]]:
        """A new input, and the same with sizes that TensorRT knows to be tied to those of the other inputs."""
        shape = tuple(original.shape)
        with self._input(original.dtype, shape) as given:
            if -1 not in shape:
                yield given, given
                return
            tied = self._network.add_shuffle(given)
            tied.zero_is_placeholder = False
            tied.set_input(1, self._network.add_shape(shaped).get_output(0))
            yield given, tied.get_output(0)
            tied.set_input(0, original)

    def prepare(self) -> None:
        """Call it once, after `measure`."""
        self._keep_shape_inputs()
        for number in self._flow.outputs:
            self._network.unmark_output(self._flow.tensors[number])

    @contextlib.contextmanager
    def plan_of(self, stage: Stage, extents: Mapping[int, Extents]) -> Iterator[PlanPorts]:
        """Meanwhile the network is that stage's. After a failure it is of no further use."""
        flow, network = self._flow, self._network
        inputs = {flow.tensors[number].name: number for number in flow.inputs}
        profiles = [dict(ranges) for ranges in self._profiles]
        outputs, replaced = {}, {}
        with contextlib.ExitStack() as stack:
            bypasses = self._bypasses(stage)
            stack.enter_context(self._reading(bypasses, range(len(flow.layers))))
            for number in sorted(stage.inputs):
                original = flow.tensors[number]
                given, replaced[number] = stack.enter_context(
                    self._in_place_of(original, bypasses.get(number, original))
                )
                inputs[given.name] = number
                for ranges, own in zip(profiles, extents[number], strict=True):
                    ranges[given.name] = own
            stack.enter_context(self._idle_caches(stage))
            readers = [index for index in stage.layers if flow.layers[index].reads]
            stack.enter_context(self._reading(replaced, readers))
            for number in sorted(stage.outputs):
                tensor = flow.tensors[number]
                if number not in flow.outputs:
                    tensor.name = f"program value {number}"
                network.mark_output(tensor)
                stack.callback(network.unmark_output, tensor)
                outputs[tensor.name] = number
            yield PlanPorts(inputs, outputs, list(profiles))

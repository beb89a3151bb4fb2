"""Which layers go into which plan. It decides from a NetworkFlow alone, and calls no TensorRT.

A layer runs as late as it can: in the plan before the first launch that needs it, or else in the last. Launches that
need no plan between them share one. What follows from constants and shapes alone is computed anew in each plan that
reads it, so it never crosses a cut.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from tensoracle.runtime.backend.programs.flow import NetworkFlow

# TensorRT fuses these with the layer that reads them, and their types cannot be a plan's inputs.
_REPEATED = ("QUANTIZE", "DEQUANTIZE", "DYNAMIC_QUANTIZE", "IDENTITY")


@dataclass(frozen=True)
class Ports:
    """One call's tensors."""

    operands: Sequence[int]
    results: Sequence[int]


@dataclass
class Stage:
    """A plan, which may be empty, and the launches after it."""

    layers: set[int] = field(default_factory=set)
    inputs: set[int] = field(default_factory=set)
    """What it reads of earlier steps. The network's own inputs are not among them."""
    outputs: set[int] = field(default_factory=set)
    calls: list[int] = field(default_factory=list)


class Partition:
    def __init__(self, flow: NetworkFlow, calls: Sequence[Ports]) -> None:
        self._flow, self._calls = flow, calls
        self._call_of = {tensor: number for number, call in enumerate(calls) for tensor in call.results}
        data = [tensor for tensor in flow.inputs if not flow.tensors[tensor].is_shape_tensor]
        self._data = flow.computed_from([*data, *self._call_of])
        self._stage_of: dict[int, Stage] = {}
        self.stages: list[Stage] = []
        self.same: dict[int, int] = {}
        """For an operand or an output, the tensor that has its elements, behind any identity layers."""

        for tensor in flow.outputs:
            self._find_written_output(tensor)
        for level in self._levels():
            operands = [self.source(tensor) for number in level for tensor in calls[number].operands]
            self._add_stage([tensor for tensor in operands if not self.is_constant(tensor)], level)
        self._add_stage([tensor for tensor in flow.outputs if tensor not in self.same], [])

    def is_constant(self, tensor: int) -> bool:
        flow = self._flow
        is_inner = tensor in flow.producer and tensor not in flow.outputs
        return is_inner and flow.layers[flow.producer[tensor]].kind == "CONSTANT"

    def _behind_identities(self, tensor: int) -> int:
        flow = self._flow
        while tensor in flow.producer and tensor not in self._call_of:
            layer = flow.layers[flow.producer[tensor]]
            if layer.kind != "IDENTITY":
                break
            tensor = layer.reads[0]
        return tensor

    def _only_reshapes(self, tensor: int) -> bool:
        flow = self._flow
        layer = flow.layers[flow.producer[tensor]] if tensor in flow.producer else None
        if layer is None or layer.kind != "SHUFFLE":
            return False
        shuffle, shapes = (
            flow.objects[flow.producer[tensor]],
            [flow.tensors[one].shape for one in (layer.reads[0], tensor)],
        )
        orders = zip((shuffle.first_transpose, shuffle.second_transpose), shapes, strict=True)
        return all(
            -1 not in shape and [order[axis] for axis in range(len(shape))] == list(range(len(shape)))
            for order, shape in orders
        )

    def source(self, operand: int) -> int:
        """Only a plan can read a shape tensor, which is on the host, or a live weight. So one copies those.

        An earlier call's result needs no plan to give it another fixed shape.
        """
        found = viewed = self._behind_identities(operand)
        while viewed not in self._call_of and self._only_reshapes(viewed):
            viewed = self._behind_identities(self._flow.layers[self._flow.producer[viewed]].reads[0])
        if viewed in self._call_of:
            return viewed
        return found if found in self._flow.producer or found in self._data else operand

    def _find_written_output(self, output: int) -> None:
        """A kernel writes straight into the first output that is its result."""
        result = self._behind_identities(output)
        is_taken = result != output and result in self._flow.outputs
        if result in self._call_of and not is_taken and result not in self.same.values():
            self.same[output] = result

    def _needs(self, index: int) -> list[int]:
        flow = self._flow
        return [
            tensor
            for one in flow.groups.get(flow.layers[index].group, [index])
            for tensor in flow.layers[one].reads
        ]

    def _calls_before(self, tensors: Iterable[int]) -> set[int]:
        """The nearest ones that these depend on."""
        seen, waiting, found = set(tensors), list(tensors), set()
        while waiting:
            tensor = waiting.pop()
            if tensor in self._call_of:
                found.add(self._call_of[tensor])
            elif tensor in self._data and tensor in self._flow.producer:
                new = set(self._needs(self._flow.producer[tensor])) - seen
                seen |= new
                waiting += new
        return found

    def _levels(self) -> list[list[int]]:
        """The calls that an output depends on, by the number of plans that must run before each."""
        before = [self._calls_before(call.operands) for call in self._calls]
        needed = self._calls_before(self._flow.outputs)
        for number in reversed(range(len(before))):
            if number in needed:
                needed |= before[number]
        level: dict[int, int] = {}
        for number in sorted(needed):
            direct = [self.source(tensor) for tensor in self._calls[number].operands]
            through_a_plan = self._calls_before([tensor for tensor in direct if tensor not in self._call_of])
            level[number] = max((level[one] + (one in through_a_plan) for one in before[number]), default=0)
        return [[number for number in level if level[number] == own] for own in sorted(set(level.values()))]

    def _add_stage(self, wanted: Sequence[int], calls: list[int]) -> None:
        flow, stage = self._flow, Stage(calls=calls)
        waiting = []
        for tensor in wanted:
            if tensor in flow.producer and tensor not in self._call_of:
                self._stage_of.setdefault(tensor, stage).outputs.add(tensor)
                waiting += [tensor] if self._stage_of[tensor] is stage else []
        while waiting:
            index = flow.producer[waiting.pop()]
            if index in stage.layers:
                continue
            for one in flow.groups.get(flow.layers[index].group, [index]):
                self._add_layer(stage, one)
            for tensor in self._needs(index):
                earlier = self._stage_of.get(tensor, stage)
                if tensor in self._call_of or (earlier is not stage and tensor in self._data):
                    stage.inputs.add(tensor)
                    if earlier is not stage:
                        earlier.outputs.add(tensor)
                elif tensor in flow.producer:
                    waiting.append(tensor)
        self.stages.append(stage)

    def _add_layer(self, stage: Stage, index: int) -> None:
        layer = self._flow.layers[index]
        stage.layers.add(index)
        for tensor in layer.outputs:
            if tensor in self._data and layer.kind not in _REPEATED:
                self._stage_of.setdefault(tensor, stage)
            # TensorRT demands that an updated cache is an output.
            if layer.kind == "KV_CACHE_UPDATE":
                stage.outputs.add(tensor)

"""Builds a network's plans, and writes the program that the core takes. cpp/src/program/program.hpp has its form."""

import ctypes
import json
import math
import os
import struct
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from tensoracle.core import BuildError
from tensoracle.core.dtypes import numpy_dtype
from tensoracle.core.operators import Formula, Size, evaluate
from tensoracle.runtime.arrays.dtypes import dtype_name
from tensoracle.runtime.backend.programs.calls import Calls, OperatorCall
from tensoracle.runtime.backend.programs.cutting import BOUNDS, NetworkCutter, Ranges, Shape
from tensoracle.runtime.backend.programs.flow import NetworkFlow
from tensoracle.runtime.backend.programs.stages import Partition, Ports, Stage

BuildPlan = Callable[[Sequence[Ranges]], Any]
"""Builds the network as it is now, with these profiles."""


def _value_at(formula: Formula, shapes: Sequence[Shape]) -> int:
    def unreachable(*_: object) -> int:
        raise AssertionError

    return evaluate(formula, lambda size: shapes[size.operand][size.axis], unreachable)


class ProgramAssembler:
    def __init__(
        self, network: Any, calls: Calls, tensors: Sequence[Mapping[str, Any]], profiles: Sequence[Ranges]
    ) -> None:
        """`tensors` are the records of the network's inputs, and then of its outputs."""
        self._calls, self._profiles = calls.made, profiles
        self._flow = flow = NetworkFlow(network)
        self._ports = [
            Ports(list(map(flow.number, call.operands)), list(map(flow.number, call.results)))
            for call in calls.made
        ]
        self._partition = partition = Partition(flow, self._ports)
        self._cutter = NetworkCutter(network, flow, profiles)
        self._tensors = [dict(record) | self._alias(record) for record in tensors]
        self._numbers = {tensor: place for place, tensor in enumerate([*flow.inputs, *flow.outputs])}
        self._numbers |= {result: self._numbers[output] for output, result in partition.same.items()}
        crossing = {tensor for stage in partition.stages for tensor in stage.outputs}
        for number in (number for stage in partition.stages for number in stage.calls):
            crossing.update(self._ports[number].operands, self._ports[number].results)
        self._extents = self._cutter.measure(sorted(crossing))
        self._values: list[dict[str, Any]] = []
        self._bundles: list[str] = []
        self.sections: dict[str, Any] = {}

    def _alias(self, record: Mapping[str, Any]) -> dict[str, str]:
        flow = self._flow
        for layer in flow.layers:
            if layer.kind == "KV_CACHE_UPDATE" and flow.tensors[layer.outputs[0]].name == record["name"]:
                return {"aliases": flow.tensors[layer.reads[0]].name}
        return {}

    def _add_value(self, value: dict[str, Any]) -> int:
        self._values.append(value)
        return len(self._tensors) + len(self._values) - 1

    def _add_buffer(self, dtype: str, shapes: Sequence[Shape]) -> int:
        most = max(map(math.prod, shapes)) * numpy_dtype(dtype).itemsize
        return self._add_value({"dtype": dtype, "rank": len(shapes[0]), "bytes": most})

    def _value_of(self, number: int) -> int:
        if number in self._numbers:
            return self._numbers[number]
        flow = self._flow
        dtype, shape = dtype_name(flow.tensors[number].dtype), tuple(flow.tensors[number].shape)
        if self._partition.is_constant(number):
            section, size = f"constant/{len(self._values)}", math.prod(shape) * numpy_dtype(dtype).itemsize
            weights = flow.layers[flow.producer[number]].fields.get("weights")
            self.sections[section] = ctypes.string_at(weights["address"], size) if size and weights else b""
            self._numbers[number] = self._add_value({"dtype": dtype, "shape": shape, "constant": section})
        else:
            self._numbers[number] = self._add_buffer(dtype, [own["max"] for own in self._extents[number]])
        return self._numbers[number]

    def _fetch_bundles(self, calls: Sequence[OperatorCall]) -> None:
        """Side by side, since each of tensoracle's own takes seconds to compile."""
        fetches = {call.overload.bundle: call.overload.files for call in calls}
        self._bundles = list(fetches)
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            for number, files in enumerate(pool.map(lambda fetch: fetch(), fetches.values())):
                self.sections |= {f"bundle/{number}/{name}": content for name, content in files.items()}

    def _operand_shapes(self, number: int) -> list[list[Shape]]:
        """At each bound of each profile."""
        operands = self._ports[number].operands
        return [
            [self._extents[operand][profile][bound] for operand in operands]
            for profile in range(len(self._profiles))
            for bound in BOUNDS
        ]

    def _check_launch(self, number: int) -> None:
        """What the declared shapes show now need not wait for a GPU."""
        call = self._calls[number]
        for shapes in self._operand_shapes(number):
            label = f"operator {call.name!r}, on inputs of the shapes {', '.join(map(str, shapes))}"
            try:
                for found, wanted, words in call.bound.requirements:
                    if (size := _value_at(found, shapes)) != (expected := _value_at(wanted, shapes)):
                        raise BuildError(f"{label}: {words} is {size} instead of {expected}", kind="operator")
                extents = [_value_at(formula, shapes) for formula in call.bound.extents]
            except ZeroDivisionError:
                raise BuildError(f"{label}: one of its formulas divides by zero", kind="operator") from None
            grid, block = extents[:3], extents[3:6]
            if min(grid) < 0 or min(block) < 1 or math.prod(block) > 1024 or max(grid[1:]) > 65535:
                raise BuildError(
                    f"{label}: its grid is {tuple(grid)} and its block {tuple(block)}; a block has 1 to 1,024 "
                    "threads, and a grid's second and third sizes are at most 65,535",
                    kind="operator",
                )

    def _launch(self, number: int) -> dict[str, Any]:
        self._check_launch(number)
        call, ports = self._calls[number], self._ports[number]
        spec, results = call.bound.spec, call.bound.results
        inputs = [self._value_of(self._partition.source(operand)) for operand in ports.operands]
        values = dict(
            zip([*spec.inputs, *spec.outputs], [*inputs, *map(self._value_of, ports.results)], strict=True)
        )
        for name in spec.workspace:
            shapes = [
                tuple(_value_at(size, given) for size in results[name].shape)
                for given in self._operand_shapes(number)
            ]
            values[name] = self._add_buffer(results[name].dtype, shapes)

        def terms(formula: Formula) -> list[Any]:
            return [[inputs[term.operand], term.axis] if isinstance(term, Size) else term for term in formula]

        def argument(given: str | Formula | float) -> dict[str, Any]:
            if isinstance(given, float):
                return {"real": struct.unpack("<Q", struct.pack("<d", given))[0]}
            return {"value": values[given]} if isinstance(given, str) else {"integer": terms(given)}

        starts = {name: {"initial": values.get(str(start), "zeros")} for name, start in spec.initial.items()}
        extents = list(map(terms, call.bound.extents))
        return {
            "name": call.name,
            "bundle": self._bundles.index(call.overload.bundle),
            "kernel": spec.kernel,
            "inputs": inputs,
            "outputs": [
                {"value": values[name], "shape": list(map(terms, result.shape)), **starts.get(name, {})}
                for name, result in results.items()
            ],
            "requires": [
                {"equal": [terms(found), terms(wanted)], "axis": words}
                for found, wanted, words in call.bound.requirements
            ],
            "arguments": list(map(argument, call.bound.arguments)),
            "grid": extents[:3],
            "block": extents[3:6],
            "shared_memory": extents[6],
        }

    def _plan(self, stage: Stage, section: str, build: BuildPlan) -> dict[str, Any]:
        with self._cutter.plan_of(stage, self._extents) as ports:
            self.sections[section] = build(ports.profiles)
        inputs, outputs = (
            {name: self._value_of(number) for name, number in own.items()}
            for own in (ports.inputs, ports.outputs)
        )
        return {"plan": section, "inputs": inputs, "outputs": outputs}

    def assemble(self, build: BuildPlan) -> str:
        """The program. It fills in `sections`, and uses the network up. Raises BuildError."""
        stages = self._partition.stages
        self._fetch_bundles([self._calls[number] for stage in stages for number in stage.calls])
        # First, since a fault in a launch shows in no time.
        launches = [list(map(self._launch, stage.calls)) for stage in stages]
        self._cutter.prepare()
        steps = []
        for number, (stage, own) in enumerate(zip(stages, launches, strict=True)):
            steps += [self._plan(stage, f"plan/{number}", build), *own] if stage.outputs else own
        ranged = [
            one["name"]
            for one in self._tensors
            if one["input"] and (-1 in one["shape"] or one["shape_tensor"])
        ]
        return json.dumps(
            {
                "tensors": self._tensors,
                "profiles": [
                    {name: own[name] for name in ranged} for own in self._profiles[: None if ranged else 1]
                ],
                "values": self._values,
                "bundles": [f"bundle/{number}" for number in range(len(self._bundles))],
                "steps": steps,
            }
        )

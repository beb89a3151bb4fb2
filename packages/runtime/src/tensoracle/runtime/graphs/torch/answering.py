"""Runs a module on arrays, and sorts what it gives back into the outputs of an engine."""

import contextlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
import torch

from tensoracle.runtime.arrays.torch_tensors import to_array, to_tensor
from tensoracle.runtime.graphs.references import Arrays
from tensoracle.runtime.graphs.torch.call import Call, flatten_result
from tensoracle.runtime.graphs.torch.counters import Counter, with_formulas
from tensoracle.runtime.graphs.torch.export_lock import export_lock
from tensoracle.runtime.graphs.torch.in_fp32 import in_fp32, plain_inference
from tensoracle.runtime.graphs.torch.operators import OperatorMode
from tensoracle.runtime.graphs.torch.replica import replicate
from tensoracle.runtime.graphs.torch.structure import Named, Structure, flatten


@dataclass(frozen=True)
class CallLayout:
    """How the engine's tensors make up all that a call of the module does."""

    result: Structure
    returned: tuple[str, ...]
    """The outputs that are the result's tensors, in order."""
    written: Mapping[str, str]
    """For each input that the module writes to, the output that has its new values."""
    updated: Mapping[str, tuple[Structure, tuple[str, ...]]]
    """For each argument in which the module puts other things, as in a decoder's cache: what it holds afterwards,
    and the inputs and outputs that are its tensors."""


@dataclass(frozen=True)
class Answer:
    layout: CallLayout
    outputs: Arrays


class Observer(Protocol):
    """Sees one run."""

    def observe(
        self, module: torch.nn.Module, inputs: Mapping[str, torch.Tensor]
    ) -> contextlib.AbstractContextManager[object]: ...

    def conclude(self, outputs: Named) -> None: ...


def call_for_outputs(
    call: Call,
    module: torch.nn.Module,
    inputs: Mapping[str, torch.Tensor],
    written: Collection[str],
    *,
    shared: bool = True,
) -> tuple[CallLayout, Named]:
    """`written` has the inputs that the module writes to. It is read after the call.

    With `shared`, an argument's new tensor that is in the result too gets no output of its own.
    """
    arguments = call.arguments(inputs.values())
    result, outputs = flatten_result(call.invoke(module, arguments), inputs)
    returned = tuple(name for name, _ in outputs)
    names = {id(tensor): name for name, tensor in outputs}

    def output_for(name: str, tensor: torch.Tensor) -> str:
        if id(tensor) not in names or not shared:
            names[id(tensor)] = f"{name}.updated"
            outputs.append((names[id(tensor)], tensor))
        return names[id(tensor)]

    new_values = {name: output_for(name, tensor) for name, tensor in inputs.items() if name in written}
    given, updated = {id(tensor): name for name, tensor in inputs.items()}, {}
    for argument, value in arguments.items():
        held: Named = []
        structure = flatten(value, argument, held)
        if structure != call.structure_of(argument) or any(inputs.get(name) is not one for name, one in held):
            sources = (given.get(id(tensor)) or output_for(name, tensor) for name, tensor in held)
            updated[argument] = structure, tuple(sources)
    return CallLayout(result, returned, new_values, updated), outputs


def output_arrays(outputs: Iterable[tuple[str, torch.Tensor]]) -> Arrays:
    """Copies on the host, with 16-bit floats widened."""
    arrays = {}
    for name, tensor in outputs:
        array = to_array(tensor.float() if tensor.is_floating_point() and tensor.itemsize < 4 else tensor)
        arrays[name] = array.copy() if tensor.is_cpu else array
    return arrays


class Answerer:
    """It holds the form of the example's call, and not the module."""

    def __init__(self, call: Call, example: Arrays, devices: Mapping[str, torch.device]) -> None:
        self.call, self._example_devices = call, devices
        self._dtypes = {name: array.dtype for name, array in example.items()}
        self.written: set[str] = set()
        """The inputs that the module is known to write to."""
        self.counters: dict[str, Counter] = {}
        """The integers in its result that are known to follow from sizes."""
        self.has_native_calls = False
        """Whether it is known to run operators with no torch function in Python, as a TorchScript function does."""

    def tensors(self, module: torch.nn.Module, inputs: Arrays) -> dict[str, torch.Tensor]:
        """Copies in the example's types, where the module's weights are now."""
        places = {tensor.device for tensor in (*module.parameters(), *module.buffers())}
        devices = dict.fromkeys(self._dtypes, places.pop()) if len(places) == 1 else self._example_devices
        with plain_inference():
            return {
                name: to_tensor(np.asarray(inputs[name], dtype), devices[name])
                for name, dtype in self._dtypes.items()
            }

    def tensors_in_fp32(self, module: torch.nn.Module, inputs: Arrays) -> dict[str, torch.Tensor]:
        # What the engine will see of a float64 input.
        narrowed = {
            name: one.astype("f4") if one.dtype == np.float64 else one for name, one in inputs.items()
        }
        with plain_inference():
            tensors = self.tensors(module, narrowed)
            return {name: one.float() if one.itemsize == 2 else one for name, one in tensors.items()}

    @staticmethod
    def replica(module: torch.nn.Module) -> torch.nn.Module:
        with plain_inference():
            return replicate(module, for_answers=True)

    def run(
        self, replica: torch.nn.Module, inputs: Arrays, observers: Sequence[Observer] = ()
    ) -> tuple[CallLayout, Named]:
        """In fp32, with the outputs where the module left them. Raises what the module raises."""
        tensors = self.tensors_in_fp32(replica, inputs)
        # Only an operator mode lets `in_fp32` and a trace see native calls.
        if self.has_native_calls and not any(isinstance(one, OperatorMode) for one in observers):
            observers = [OperatorMode(), *observers]
        with export_lock(), in_fp32(), contextlib.ExitStack() as stack:
            for observer in observers:
                stack.enter_context(observer.observe(replica, tensors))
            layout, outputs = call_for_outputs(self.call, replica, tensors, self.written)
        for observer in observers:
            observer.conclude(outputs)
        return replace(layout, result=with_formulas(layout.result, self.counters, inputs)), outputs

    def answer(self, replica: torch.nn.Module, inputs: Arrays, observers: Sequence[Observer] = ()) -> Answer:
        """As `run`, with the outputs on the host."""
        layout, outputs = self.run(replica, inputs, observers)
        return Answer(layout, output_arrays(outputs))

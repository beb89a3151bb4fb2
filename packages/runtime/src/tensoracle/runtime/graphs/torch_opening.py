"""One open of a PyTorch module: its key, its export on a miss, its answers, and its witness on a hit."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from tensoracle.core import ArgumentError, BuildError, Weights, WeightsError, _native
from tensoracle.runtime.backend.onnx_gaps import warn_of_doubles
from tensoracle.runtime.backend.onnx_parser import Source
from tensoracle.runtime.backend.progress import show_stage
from tensoracle.runtime.declaration import EngineOptions
from tensoracle.runtime.graphs.dims import BATCH, axis_name, resolve_profiles
from tensoracle.runtime.graphs.formed import Rewritten, identify_form
from tensoracle.runtime.graphs.protocol import Graph
from tensoracle.runtime.graphs.references import (
    Arrays,
    Reference,
    References,
    Shapes,
    at_other_shapes,
    clamped,
    differs,
    holds,
    identify_arrays,
    identify_check,
    resized,
    stored_references,
)
from tensoracle.runtime.graphs.rewrites import converter
from tensoracle.runtime.graphs.torch_axes import complete_axes, with_formulas
from tensoracle.runtime.graphs.torch_call import flatten_result
from tensoracle.runtime.graphs.torch_graph import TorchGraph
from tensoracle.runtime.graphs.torch_identity import describe_tensors, identify_module
from tensoracle.runtime.graphs.torch_replica import in_fp32, plain_inference, replicate, start_libraries
from tensoracle.runtime.graphs.torch_structure import Structure, first_difference
from tensoracle.runtime.graphs.verify_inputs import parse_verify
from tensoracle.runtime.onnx_outline import Port
from tensoracle.runtime.torch_arrays import to_array, to_tensor

_log = logging.getLogger("tensoracle")
# Between two runs in fp32, on any two devices. It is far below what an engine's own rounding hides.
_SAME_ANSWER = 1e-4


def _shapes(arrays: Arrays) -> Shapes:
    return {name: array.shape for name, array in arrays.items()}


class OpenedModule(Graph):
    # Change it if the same module could come to give another network.
    graph_version = "torch-3"
    _graph: TorchGraph
    result: Structure
    """That of the module's answer. It is set by a build or by the witness, as are the outputs' names and types."""
    outputs: dict[str, Any]

    def __init__(self, graph: TorchGraph, options: EngineOptions) -> None:
        super().__init__(options)
        self._graph, self._label = graph, type(graph.module).__name__
        shapes = _shapes(graph._example)
        if graph._axes is None and (
            unknown := [name for dims in self.dims for name in dims if name != BATCH]
        ):
            raise ArgumentError(
                f"dims gives {unknown[0]!r}, but with no axes only {BATCH!r} varies; say which axes have that name, "
                f"as in axes={{{graph.input_names[0]!r}: {{0: {BATCH!r}, 1: {unknown[0]!r}}}}}"
            )
        self._axes = complete_axes(graph._axes, shapes, self.profiles, has_batch=any(self.dims))
        self.profiles = resolve_profiles(self._axes, self.profiles, self.dims)
        self._verify = self._parse_verify(options.get("verify"))
        tensors = (*graph.module.parameters(), *graph.module.buffers())
        devices = {tensor.device for tensor in tensors}
        self._devices = dict.fromkeys(shapes, devices.pop()) if len(devices) == 1 else graph._devices
        self._facts: dict[str, Any] = {}
        self._unsteady: tuple[str, str, str] | None = None
        if doubles := [name for name, array in graph._example.items() if array.dtype == np.float64]:
            _log.warning("%s", warn_of_doubles(doubles))

    def _parse_verify(self, verify: Any) -> list[Arrays]:
        if verify is False:
            raise ArgumentError(
                "a module's engine is always checked against it; loosen the check with tolerance="
            )
        example = self._graph._example
        ports = [Port(name, array.dtype.name, tuple(self._axes[name])) for name, array in example.items()]
        return parse_verify(verify, ports, self.profiles)

    def identify(self) -> Mapping[str, object]:
        if not self._facts:
            graph = self._graph
            # Hit or miss, the module is about to answer its example.
            start_libraries(graph.module)
            self._facts |= identify_module(graph.module, graph._call.structures())
            for name, array in graph._example.items():
                self._facts["example"][name] = f"{array.dtype}{self._axes[name]}"
            self._facts |= graph.rewrites.identify() | identify_check(self.limits) | identify_form(self.tune)
            if self._verify:
                self._facts["verify"] = [identify_arrays(inputs) for inputs in self._verify]
        return self._facts

    def _tensors(self, inputs: Arrays) -> list[torch.Tensor]:
        example = self._graph._example
        return [
            to_tensor(np.asarray(inputs[name], example[name].dtype), self._devices[name]) for name in example
        ]

    def _run(self, module: torch.nn.Module, inputs: Arrays) -> tuple[Structure, Reference]:
        # What the engine will see of a float64 input.
        inputs = {
            name: array.astype("f4") if array.dtype == np.float64 else array for name, array in inputs.items()
        }
        with plain_inference():
            tensors = [tensor.float() if tensor.itemsize == 2 else tensor for tensor in self._tensors(inputs)]
        with in_fp32():
            structure, named = flatten_result(self._graph._call.invoke(module, tensors), inputs)
        outputs = {
            name: to_array(
                tensor.float() if tensor.is_floating_point() and tensor.itemsize < 4 else tensor
            ).copy()
            for name, tensor in named
        }
        return structure, Reference(inputs, outputs)

    def _replica(self) -> torch.nn.Module:
        with plain_inference():
            return replicate(self._graph.module)

    def _first_answer(self, inputs: Arrays, module: torch.nn.Module | None = None) -> Reference:
        self.result, reference = self._run(self._replica() if module is None else module, inputs)
        self.outputs = {name: array.dtype for name, array in reference.outputs.items()}
        return reference

    def _answer(self, inputs: Arrays) -> Reference:
        structure, reference = self._run(self._replica(), inputs)
        if structure != self.result:
            self._unsteady = first_difference(self.result, structure, "result")
        return reference

    def _example_inputs(self) -> list[Arrays]:
        """The example, at the nearest shapes that the engine takes. One of zeros says little, so noise goes first."""
        example, shapes = self._graph._example, _shapes(self._graph._example)
        if not any(holds(profile, shapes) for profile in self.profiles):
            shapes = with_formulas(self._axes, clamped(self.profiles[0], shapes))
        example = {name: resized(array, shapes[name]) for name, array in example.items()}
        noise = {
            name: np.random.default_rng(index).random(array.shape, np.float32).astype(array.dtype)
            for index, (name, array) in enumerate(example.items())
            if "float" in array.dtype.name
            and "mask" not in name
            and array.size > 16
            and array.min() == array.max()
        }
        return [example | noise, example] if noise else [example]

    def _answer_example(self) -> list[Reference]:
        first, *others = self._example_inputs()
        module = self._replica()
        try:
            reference = self._first_answer(first, module)
        except Exception as error:
            error.add_note(
                f"tensoracle called {self._label} on its example, with the shapes {_shapes(first)}"
            )
            raise
        if not reference.outputs:
            raise BuildError(f"{self._label} returns no tensor, so the engine would have no output")
        again = self._run(module, first)[1].outputs
        for name, array in reference.outputs.items():
            if name not in again or differs(again[name], array, _SAME_ANSWER):
                raise BuildError(
                    f"{self._label} gave two different answers in {name!r} to the same inputs, so it is random or "
                    "keeps state, and an engine does neither. Make the noise or the state an argument and a result.",
                    kind="unsteady",
                )
        return [reference, *map(self._answer, [*others, *self._verify])]

    def _varying(self) -> tuple[dict[str, dict[int, Any]], Shapes]:
        """The axes that take several sizes, and the shapes to export at. torch.export takes a size of 1 as fixed."""
        export = converter("exporting a module", "torch", "tensoracle.convert.onnx.export.guards")
        varying: dict[str, dict[int, Any]] = {}
        shapes = {name: list(shape) for name, shape in _shapes(self._samples[0].inputs).items()}
        for name in self.profiles[0]:
            for axis, size in enumerate(shapes[name]):
                ranges = [profile[name] for profile in self.profiles]
                sizes = sorted({bound[axis] for one in ranges for bound in (one.min, one.opt, one.max)})
                if len(sizes) > 1:
                    label = self._axes[name][axis] and axis_name(self._axes[name], axis)
                    varying.setdefault(name, {})[axis] = export.Axis(label or f"{name}:{axis}", tuple(sizes))
                    shapes[name][axis] = size if size > 1 else max(2, ranges[0].opt[axis])
        return varying, with_formulas(self._axes, {name: tuple(shape) for name, shape in shapes.items()})

    def export(self, rewrites: Mapping[str, Any], stage: Callable[[str], None]) -> Any:
        """The converter's Export. It also takes the module's answers to the example."""
        graph = self._graph
        stage("running the example")
        self._samples = self._answer_example()
        stage("importing the exporter")
        export = converter("exporting a module", "torch", "tensoracle.convert.onnx.torch_export")
        varying, shapes = self._varying()

        def call(module: torch.nn.Module, tensors: Any) -> list[torch.Tensor]:
            named = dict(flatten_result(graph._call.invoke(module, tensors), shapes)[1])
            return [named[name] for name in self.outputs]

        def examine(program: Any) -> None:
            guards = converter("exporting a module", "torch", "tensoracle.convert.onnx.export.guards")
            self._suspects = guards.unguarded_shapes(program, shapes, varying)

        with plain_inference():
            tensors = self._tensors(
                {name: resized(array, shapes[name]) for name, array in graph._example.items()}
            )
            inputs = dict(zip(shapes, tensors, strict=True))
            return export.export_module(
                self._replica(), call, inputs, varying, list(self.outputs), rewrites, stage, examine
            )

    def _rewrite(self) -> Rewritten:
        rewrites = self._graph.rewrites
        with show_stage(self._label) as stage:
            exported = self.export(rewrites.asked() | {"accumulate": None}, stage)
        source = Source(f"the module {self._label}", None, exported.origins)
        rewritten = Rewritten(exported.model, rewrites.accumulate, source)
        self._precision = rewritten.precision()
        return rewritten

    def define(self, network: Any, weights: Weights) -> Mapping[str, object]:
        self._kept_rewritten = self._kept_rewritten or self._rewrite()
        with show_stage(self._label) as stage:
            stage("importing it into TensorRT")
            return self._define_rewritten(network)

    def references(self) -> References:
        first = self._samples[0].inputs

        def answer_at(shapes: Shapes) -> Reference:
            shapes = with_formulas(self._axes, shapes)
            return self._answer({name: resized(array, shapes[name]) for name, array in first.items()})

        done = [_shapes(sample.inputs) for sample in self._samples]
        suspects = [
            shapes for shapes in self._suspects if any(holds(profile, shapes) for profile in self.profiles)
        ]
        samples = [*self._samples, *at_other_shapes(answer_at, self.profiles, done, suspects)]
        if self._unsteady:
            raise BuildError(
                "the module's {} is {} for the example and {} for other inputs, but only tensors can vary in an "
                "engine's result. Return it as a tensor, or leave it out.".format(*self._unsteady),
                kind="unsteady",
            )
        if any(self._facts[kind] != texts for kind, texts in describe_tensors(self._graph.module).items()):
            raise WeightsError(f"the weights of {self._label} changed while it was exported", kind="changed")
        return References(samples, "the module in fp32", self._precision)

    def disowns(self, entry: _native.Entry) -> str | None:
        """The witness: whatever the key cannot see, such as an environment variable, shows in the answer."""
        stored = next(stored_references(entry), None)
        if stored is None:
            return "it has no stored answer"
        expected, layouts = stored
        found = self._first_answer(expected.inputs).outputs
        if found.keys() != layouts.keys():
            return f"the module's outputs are now {list(found)}"
        for name, (shape, step) in layouts.items():
            kept = found[name].reshape(-1)[::step]
            if found[name].shape != shape or differs(kept, expected.outputs[name], _SAME_ANSWER):
                return f"the module's answer to the example has changed in {name!r}"
        return None

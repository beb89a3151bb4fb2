"""One open of a PyTorch module: its key, its export and answers on a miss, and its checks on a hit too."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch

from tensoracle.core import ArgumentError, BuildError, TensoracleError, Weights, WeightsError, _native
from tensoracle.runtime.arrays.torch_tensors import to_tensor
from tensoracle.runtime.backend.live_inputs import LiveInputs
from tensoracle.runtime.backend.progress import show_stage
from tensoracle.runtime.declaring.dims import BATCH, resolve_profiles
from tensoracle.runtime.declaring.options import EngineOptions
from tensoracle.runtime.declaring.ports import Port
from tensoracle.runtime.graphs.onnx.forms import Rewritten, identify_form
from tensoracle.runtime.graphs.onnx.model_graph import ModelGraph
from tensoracle.runtime.graphs.onnx.parsing import Source
from tensoracle.runtime.graphs.protocol import Example
from tensoracle.runtime.graphs.references import (
    Arrays,
    LiveSource,
    References,
    identify_arrays,
    identify_check,
    resized,
    shapes_of,
)
from tensoracle.runtime.graphs.torch.answering import Answer, Answerer, CallLayout
from tensoracle.runtime.graphs.torch.axes import complete_axes
from tensoracle.runtime.graphs.torch.bound_weights import BoundWeights
from tensoracle.runtime.graphs.torch.counters import Counter
from tensoracle.runtime.graphs.torch.functions import follow_variables
from tensoracle.runtime.graphs.torch.graph import TorchGraph
from tensoracle.runtime.graphs.torch.identity import describe_tensors, identify_module
from tensoracle.runtime.graphs.torch.own_rounding import explain_own_rounding
from tensoracle.runtime.graphs.torch.replica import start_libraries
from tensoracle.runtime.graphs.torch.source import ModuleSource
from tensoracle.runtime.graphs.torch.stored_call import (
    has_differed_at_ends,
    module_notes,
    repeat_at_ends,
    repeat_stored_call,
    trace_ends,
)
from tensoracle.runtime.graphs.torch.watch import ModuleWatch
from tensoracle.runtime.graphs.varying import VaryingSizes, clamped, with_formulas
from tensoracle.runtime.graphs.verify_inputs import parse_verify

if TYPE_CHECKING:
    from tensoracle.convert.onnx import Export, RewriteOptions
    from tensoracle.runtime.graphs.torch.exporting import ModuleExporter


# Bytes that torch may keep unused after the answers have been taken.
_MOST_CACHED = 4 << 30


def _give_back_cached_memory() -> None:
    """The answers at the largest sizes, in fp32, can leave torch's cache with most of the GPU, which TensorRT needs."""
    if torch.cuda.is_initialized() and any(
        torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device) > _MOST_CACHED
        for device in range(torch.cuda.device_count())
    ):
        torch.cuda.empty_cache()


class OpenedModule(ModelGraph):
    # Change it if the same module could come to give another network.
    graph_version = "torch-7"
    runs_on_hit = True
    layout: CallLayout
    """It is set by a build or by a hit, as are the outputs' types."""
    output_dtypes: dict[str, Any]

    def __init__(
        self, graph: TorchGraph, options: EngineOptions, *, stands_in: bool = False, pads_calls: bool = False
    ) -> None:
        """`stands_in` says that a CompiledModule will call the engine, and change the arguments as the module does."""
        super().__init__(graph.rewrites, options)
        self._graph, self.label, self._stands_in = graph, type(graph.module).__name__, stands_in
        follow_variables(graph.module)
        self._viewed = graph._view.of(graph.module)
        self._module, self.has_live_weights = self._viewed.module, bool(self._viewed.live)
        self.bound: BoundWeights | None = None
        """Where the engine that was loaded last reads its live weights."""
        if self._viewed.live and (self.finds_fp32_nodes or options.get("refittable")):
            raise ArgumentError("live_weights cannot be combined with keep_fp32='auto' or refittable=True")
        shapes = shapes_of(graph._example)
        if graph._axes is None and (
            unknown := [name for dims in self.dims for name in dims if name != BATCH]
        ):
            raise ArgumentError(
                f"dims gives {unknown[0]!r}, but with no axes only {BATCH!r} varies; say which axes have that name, "
                f"as in axes={{{graph.input_names[0]!r}: {{0: {BATCH!r}, 1: {unknown[0]!r}}}}}"
            )
        self._axes = complete_axes(graph._axes, shapes, self.profiles, has_batch=any(self.dims))
        self.profiles = resolve_profiles(self._axes, self.profiles, self.dims)
        self._sizes = VaryingSizes(self._axes, self.profiles)
        self._verify = self.parse_inputs(options.get("verify"))
        if not self._sizes.accepts(shapes):
            shapes = with_formulas(self._axes, clamped(self.profiles[0], shapes))
        self._example = {name: resized(array, shapes[name]) for name, array in graph._example.items()}
        self._answerer = Answerer(graph._call, graph._example, graph._devices)
        self._facts: dict[str, Any] = {}
        self._exporter: ModuleExporter | None = None
        self._ends: list[tuple[int, str, str]] = []
        self._watch: tuple[_native.Entry, ModuleWatch] | None = None
        self._pads_calls = pads_calls
        self.call = graph._call

    def parse_inputs(self, verify: Any) -> list[Arrays]:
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
            # Hit or miss, the module is about to run.
            start_libraries(graph.module)
            self._facts |= identify_module(self._viewed, graph._call.structures())
            if graph._view.forward_only:
                self._facts["forward_only"] = True
            for name, array in graph._example.items():
                self._facts["example"][name] = f"{array.dtype}{self._axes[name]}"
            self._facts |= graph.rewrites.identify() | identify_check(self.limits)
            self._facts |= identify_form(self.tune, has_own_version=self._has_own_version)
            if self._verify:
                self._facts["verify"] = [identify_arrays(inputs) for inputs in self._verify]
        return self._facts

    def _tensor_facts(self) -> dict[str, dict[str, str]]:
        return {kind: self._facts[kind] for kind in ("weights", "buffers")}

    def _take_layout(self, answer: Answer, write_places: Mapping[str, str]) -> None:
        layout = self.layout = answer.layout
        self.has_counters = bool(self._answerer.counters)
        self.output_dtypes = {name: array.dtype for name, array in answer.outputs.items()}
        known = {*layout.returned, *self._example}
        changed = [
            *layout.written,
            *(name for name, (_, own) in layout.updated.items() if not known.issuperset(own)),
        ]
        if changed and not self._stands_in:
            place = write_places.get(changed[0])
            raise BuildError(
                f"{self.label} writes to its argument {changed[0]!r}{f', at {place}' if place else ''}, and an engine "
                "leaves its inputs alone. Use compile_module, which writes to it as the module does; or have the "
                "module change a clone, and return that.",
                kind="writes",
            )

    def exporter(self) -> "ModuleExporter":
        """The first call studies the module. Raises BuildError."""
        if self._exporter is None:
            from tensoracle.runtime.graphs.torch.exporting import ModuleExporter
            from tensoracle.runtime.graphs.torch.sampling import ModuleSampler

            module = self._module
            self._answerer.written, self._answerer.counters = set(), {}
            self._answerer.has_native_calls = False
            sampler = ModuleSampler(module, self._answerer, self._sizes, self._example, self._verify)
            self._take_layout(sampler.example_answer, sampler.effects.write_places)
            self._exporter = ModuleExporter(
                module, self._answerer, self._sizes, sampler, self._example, list(self._viewed.live)
            )
        return self._exporter

    def export(self, rewrites: "RewriteOptions", stage: Callable[[str], None]) -> "Export":
        stage("running the example")
        return self.exporter().export(rewrites, stage)

    def _rewrite(self) -> Rewritten:
        rewrites = self.rewrites
        with show_stage(self.label) as stage:
            exported = self.export(rewrites.options(), stage)
        source = Source(f"the module {self.label}", None, exported.origins)
        rewritten = Rewritten(exported.model, rewrites.accumulate, source, exported.passes)
        self._precision = rewritten.precision()
        return rewritten

    def define(self, network: Any, weights: Weights) -> Mapping[str, object]:
        self.rewritten()
        with show_stage(self.label) as stage:
            stage("importing it into TensorRT")
            return super().define(network, weights)

    def references(self) -> References:
        exporter = self.exporter()
        references = exporter.sampler.references(self._precision, exporter.suspects)
        self._ends = trace_ends(self._answerer, self._module, references.samples)
        _give_back_cached_memory()
        if describe_tensors(self._module, self._viewed.live.values()) != self._tensor_facts():
            raise WeightsError(f"the weights of {self.label} changed while it was exported", kind="changed")
        return references

    def notes(self) -> Mapping[str, object]:
        trace = self.exporter().sampler.trace
        own: dict[str, object] = {"trace": trace.stored(), "without_tables": trace.digest_without_tables()}
        own |= {"ends": self._ends, "written": sorted(self._answerer.written)}
        own |= {"live": True} if self._viewed.live else {}
        own |= {"native_calls": True} if self._answerer.has_native_calls else {}
        if counters := self._answerer.counters:
            own["counters"] = {path: vars(counter) for path, counter in counters.items()}
        return {**super().notes(), "module": own}

    def _take_notes(self, entry: _native.Entry) -> None:
        notes = module_notes(entry)
        self._answerer.has_native_calls = notes.get("native_calls", False)
        self._answerer.written = set(notes.get("written", ()))
        self._answerer.counters = {path: Counter(**own) for path, own in notes.get("counters", {}).items()}

    def explain(self, error: TensoracleError, entry: _native.Entry | None) -> str:
        if entry is None:
            return super().explain(error, entry)
        own = explain_own_rounding(
            self._answerer, self._graph.module, self._example, entry, self.rewrites.dtype
        )
        return f"{error} {own}".rstrip()

    def difference_from(self, entry: _native.Entry) -> str | None:
        self._take_notes(entry)
        outcome = repeat_stored_call(entry, self._answerer, self._module)
        if not isinstance(outcome, str) and has_differed_at_ends(entry):
            outcome = repeat_at_ends(entry, self._answerer, self._module) or outcome
        if isinstance(outcome, str):
            return f"the module has changed in a way that its key cannot show: {outcome}"
        self._take_layout(outcome, {})
        return None

    def watch(self, entry: _native.Entry) -> ModuleWatch:
        """Over the module, from now on. `entry` is its own."""
        if self._watch is None or self._watch[0] is not entry:
            graph, answerer = self._graph, self._answerer

            def repeat(module: torch.nn.Module, may_have_cached: bool) -> str | None:
                outcome = repeat_stored_call(entry, answerer, module, may_have_cached=may_have_cached)
                if isinstance(outcome, str):
                    return outcome
                return repeat_at_ends(entry, answerer, module, may_have_cached=may_have_cached)

            self._watch = entry, ModuleWatch(graph.module, graph._view, self._tensor_facts(), repeat)
        return self._watch[1]

    def adopt(self, watch: ModuleWatch, entry: _native.Entry) -> None:
        """For loading `entry` again without a key: `watch` has found that it is still the module's."""
        self._take_notes(entry)
        self._watch = entry, watch

    def live_source(self, entry: _native.Entry) -> LiveSource:
        values = None if self._exporter is None else self._exporter.sampler.values
        watch = self.watch(entry)
        if self.bound is not None:
            self.bound.follow(watch.live)
        return ModuleSource(watch, self._answerer, self._example, values, self.bound)

    def live_inputs(self, device: int) -> LiveInputs | None:
        if not self._viewed.live:
            return None
        self.bound = BoundWeights(self._viewed.live, device)
        return self.bound.inputs

    def example(self) -> Example:
        def answer() -> Arrays:
            if self._exporter is not None and not self._viewed.live:
                return self._exporter.sampler.example_answer.outputs
            # Not the view, so that this also checks what it has made of the adapters.
            replica = self._answerer.replica(self._graph.module)
            return self._answerer.answer(replica, self._example).outputs

        def place(array: Any, device: int) -> Any:
            # Host arrays would leave the execution with buffers that a caller on the GPU never needs.
            on_gpu = any(own.type == "cuda" for own in self._graph._devices.values())
            return to_tensor(array, f"cuda:{device}") if on_gpu else array

        return Example(self._example, answer, place, self._stands_in and not self._pads_calls)

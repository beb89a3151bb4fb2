"""Exports a module for all of its declared sizes, or refuses it."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from tensoracle.core import BuildError
from tensoracle.runtime.backend.live_inputs import LIVE_PREFIX
from tensoracle.runtime.declaring.dims import axis_name
from tensoracle.runtime.declaring.extras import needs_extra
from tensoracle.runtime.graphs.references import Arrays, resized
from tensoracle.runtime.graphs.torch.answering import Answerer, call_for_outputs, output_arrays
from tensoracle.runtime.graphs.torch.branches import Suspect, first_baked_in, suspects_of
from tensoracle.runtime.graphs.torch.export_lock import export_lock
from tensoracle.runtime.graphs.torch.in_fp32 import in_fp32, plain_inference
from tensoracle.runtime.graphs.torch.operators import OperatorMode
from tensoracle.runtime.graphs.torch.replica import replicate
from tensoracle.runtime.graphs.torch.sampling import ModuleSampler
from tensoracle.runtime.graphs.torch.views import possible_live_weights
from tensoracle.runtime.graphs.varying import Shapes, VaryingSizes, with_formulas

if TYPE_CHECKING:
    from tensoracle.convert.onnx import Export, RewriteOptions

_INTEGERS = (torch.int64, torch.int32, torch.uint8, torch.bool)


class _BakedIn(Exception):
    def __init__(self, suspect: Suspect) -> None:
        self.suspect = suspect


@contextlib.contextmanager
def _holding(module: torch.nn.Module, tensors: Mapping[str, torch.Tensor]) -> Iterator[None]:
    """Meanwhile `module` has these in place of its weights of those names, also where a weight is tied."""
    own = dict(
        (*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False))
    )
    others = {id(own[name]): tensor for name, tensor in tensors.items()}
    places = [
        (table, name, tensor)
        for child in module.modules()
        for table in (child._parameters, child._buffers)
        for name, tensor in table.items()
        if id(tensor) in others
    ]
    try:
        for table, name, tensor in places:
            table[name] = others[id(tensor)]
        yield
    finally:
        for table, name, tensor in places:
            table[name] = tensor


def _integer_buffers(module: torch.nn.Module) -> dict[str, Callable[[], torch.Tensor]]:
    """What makes each 0-d one anew. The exporter knows the value of a tensor that it has seen made, so the module may
    use it as a size, as Encodec does its strides.
    """
    return {
        name: functools.partial(torch.tensor, buffer.item(), dtype=buffer.dtype, device=buffer.device)
        for name, buffer in module.named_buffers()
        if buffer.ndim == 0 and buffer.dtype in _INTEGERS and not name.endswith("num_batches_tracked")
    }


@dataclass
class ModuleExporter:
    module: torch.nn.Module
    answerer: Answerer
    sizes: VaryingSizes
    sampler: ModuleSampler
    example: Arrays
    live: Sequence[str] = ()
    """The weights that become inputs, after the example's."""
    suspects: Sequence[Shapes] = ()
    """After an export, the declared shapes that break its assumptions. The engine is checked there too."""

    def _varying(self, shapes: Shapes) -> tuple[dict[str, dict[int, str]], Shapes]:
        """The names of the axes that vary, and shapes to trace at: torch.export takes a size of 1 as fixed."""
        axes, profiles = self.sizes.axes, self.sizes.profiles
        varying: dict[str, dict[int, str]] = {}
        traced = {name: list(shape) for name, shape in shapes.items()}
        for name in profiles[0]:
            for axis, size in enumerate(shapes[name]):
                if len({bound[axis] for own in profiles for bound in (own[name].min, own[name].max)}) > 1:
                    label = axes[name][axis] and axis_name(axes[name], axis)
                    varying.setdefault(name, {})[axis] = str(label or f"{name}:{axis}")
                    traced[name][axis] = size if size > 1 else max(2, profiles[0][name].opt[axis])
        return varying, with_formulas(axes, {name: tuple(shape) for name, shape in traced.items()})

    def _live_inputs(self, module: torch.nn.Module) -> dict[str, torch.Tensor]:
        tensors = possible_live_weights(module) if self.live else {}
        return {LIVE_PREFIX + name: tensors[name].detach().contiguous() for name in self.live}

    def _examine(self, program: Any, traced: Shapes) -> None:
        import tensoracle.convert.onnx as convert

        names, weights = list(self.sampler.example_answer.outputs), self._live_inputs(self.module)

        def run_program(inputs: Arrays) -> Arrays:
            tensors = self.answerer.tensors_in_fp32(self.module, inputs)
            with in_fp32(), OperatorMode().observe(self.module, tensors):
                results = convert.run_program(program, [*tensors.values(), *weights.values()])
            return output_arrays(zip(names, results, strict=True))

        suspects = suspects_of(convert.guards_of(program, [*traced, *weights]), self.sizes, traced)
        if suspect := first_baked_in(
            suspects,
            traced,
            lambda shapes: self.sampler.made_up(shapes).inputs,
            self.sampler.outputs,
            run_program,
            makes_choices=self.sampler.makes_choices,
        ):
            raise _BakedIn(suspect)
        self.suspects = [suspect.shapes for suspect in suspects]

    def _export_at(
        self, shapes: Shapes, rewrites: "RewriteOptions", stage: Callable[[str], None]
    ) -> "Export":
        varying, traced = self._varying(shapes)
        names, numbers = list(self.sampler.example_answer.outputs), _integer_buffers(self.module)

        def call(module: torch.nn.Module, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
            inputs = dict(zip(traced, tensors, strict=False))
            weights = dict(zip(self.live, tensors[len(inputs) :], strict=True))
            with _holding(module, weights | {name: make() for name, make in numbers.items()}):
                outputs = call_for_outputs(
                    self.answerer.call, module, inputs, self.answerer.written, shared=False
                )[1]
            return list(map(dict(outputs).__getitem__, names))

        with export_lock(), plain_inference():
            arrays = {name: resized(array, traced[name]) for name, array in self.example.items()}
            with needs_extra("torch", "exporting a module"):
                from tensoracle.convert.onnx import export_module
            replica = replicate(self.module)
            exported = export_module(
                replica,
                call,
                self.answerer.tensors(self.module, arrays) | self._live_inputs(replica),
                varying,
                names,
                rewrites,
                stage,
                lambda program: self._examine(program, traced),
            )
        inputs = exported.model.graph.inputs
        for value in [one for one in inputs if str(one.name).startswith(LIVE_PREFIX) and not one.uses()]:
            inputs.remove(value)
        return exported

    def export(self, rewrites: "RewriteOptions", stage: Callable[[str], None]) -> "Export":
        """Raises BuildError."""
        stage("importing the exporter")
        shapes = {name: array.shape for name, array in self.example.items()}
        try:
            return self._export_at(shapes, rewrites, stage)
        except _BakedIn as baked:
            suspect = baked.suspect
        # The other side may be right for both, as `x[:, :512]` is for a shorter x.
        if self._varying(suspect.shapes)[1] == suspect.shapes:
            try:
                return self._export_at(suspect.shapes, rewrites, stage)
            except (_BakedIn, BuildError):
                pass
        raise self._refusal(suspect, self._varying(shapes)[1])

    def _refusal(self, suspect: Suspect, traced: Shapes) -> BuildError:
        call = self.sampler.trace_at(suspect.shapes).branch_from(self.sampler.trace_at(traced))
        place = suspect.place or (call and call.place)
        there, here = (
            ", ".join(f"{label} = {self.sizes.size_in(shapes, label)}" for label in self.sizes.places)
            for shapes in (suspect.shapes, traced)
        )
        return BuildError(
            f"{type(self.module).__name__} branches on a size{f', at {place}' if place else ''}: it computes something "
            f"else for {there} than for {here}, and an engine holds only one side. Declare sizes that all take one "
            "side, with an engine for each side; or write it without the branch, as with a slice, a mask or "
            "torch.where.",
            kind="branch",
        )

"""The graphs of a generator's entries: its steps, and its encoder if it has one."""

import itertools
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from tensoracle.core import Weights, _native
from tensoracle.runtime.backend.live_inputs import LIVE_PREFIX
from tensoracle.runtime.backend.progress import show_stage
from tensoracle.runtime.declaring.extras import needs_extra
from tensoracle.runtime.declaring.options import EngineOptions, Range
from tensoracle.runtime.generation.layout import ENCODER, STEPS, Layout
from tensoracle.runtime.graphs.onnx.forms import AS_WRITTEN, DEFAULT_FORM, Rewritten, identify_form
from tensoracle.runtime.graphs.onnx.parsing import Source
from tensoracle.runtime.graphs.onnx.targets import target_of
from tensoracle.runtime.graphs.protocol import Graph
from tensoracle.runtime.graphs.torch.export_lock import export_lock
from tensoracle.runtime.graphs.torch.in_fp32 import plain_inference
from tensoracle.runtime.pytorch.generation.calling import decoder_keyword, parameters_of, replicate_model
from tensoracle.runtime.pytorch.generation.precision import rewrites_of_part

if TYPE_CHECKING:
    from tensoracle.convert.onnx import Model
    from tensoracle.runtime.pytorch.generation.subject import Subject

_BATCH, _LENGTH, _PARTS = "batch", "length", "parts"
Ports = dict[str, tuple[torch.dtype, tuple[int | str, ...]]]


def step_ports(model: Any, layout: Layout) -> Ports:
    """Each input's type and axes."""
    whole, dtype = torch.int32, getattr(torch, layout.dtype)
    numbered = decoder_keyword(model, "position_ids") in parameters_of(model)
    ports: Ports = dict.fromkeys(("ids", "positions")[: 1 + numbered], (whole, (_BATCH, _LENGTH)))
    ports |= {
        "start": (whole, (_BATCH,)),
        "last": (whole, (1,)),
        "mask": (whole, (_PARTS, _BATCH, layout.part)),
    }
    ports |= {
        f"past.{own.name}": (dtype, (_BATCH, own.count, layout.slots, own.width)) for own in layout.heads
    }
    if source := layout.source:
        for own in source.heads:
            ports[f"cross.{own.name}"] = dtype, (_BATCH, own.count, source.slots, own.width)
        if not source.shape:
            ports["cross_mask"] = whole, (_BATCH, source.positions)
    return ports


def encoder_ports(layout: Layout) -> Ports:
    if layout.source and layout.source.shape:
        return {"source": (torch.float32, (_BATCH, *layout.source.shape))}
    return dict.fromkeys(("source", "source_mask"), (torch.int32, (_BATCH, _LENGTH)))


def _shape(axes: Sequence[int | str], sizes: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(sizes[axis] if isinstance(axis, str) else axis for axis in axes)


def _drop_unused(program: Any) -> None:
    """Translating takes longer than tracing, and the encoder's graph has all of the decoder's first call."""
    for node in program.graph.find_nodes(
        op="call_function", target=torch.ops.aten._assert_tensor_metadata.default
    ):
        program.graph.erase_node(node)
    program.graph.eliminate_dead_code()
    program.graph_module.recompile()


class _Part(Graph):
    # Change it if the same model could come to give another network, or another check.
    graph_version = "generator-4"
    may_round_attention = True
    part: str

    def __init__(self, subject: "Subject", ports: Ports, sizes: Mapping[str, Sequence[int]]) -> None:
        self._subject, self._layout, self._ports = subject, subject.layout, ports
        self._sizes = {_BATCH: self._layout.sizes.batches, **sizes}
        self._passes: Sequence[str] = ()

    def _varying(self) -> dict[str, dict[int, str]]:
        found = {
            name: {
                place: axis
                for place, axis in enumerate(axes)
                if isinstance(axis, str) and self._sizes[axis][1:]
            }
            for name, (_, axes) in self._ports.items()
        }
        return {name: axes for name, axes in found.items() if axes}

    def declared(self, options: EngineOptions) -> EngineOptions:
        """A profile for each shape, so that each runs as fast as a fixed one."""
        profiles = [
            {name: Range(*[_shape(self._ports[name][1], sizes)] * 3) for name in self._varying()}
            for both in itertools.product(*self._sizes.values())
            for sizes in [dict(zip(self._sizes, both, strict=True))]
        ]
        return options | {"inputs": profiles}

    def identify(self) -> Mapping[str, object]:
        return self._subject.facts | identify_form(False) | {"part": self.part}

    def difference_from(self, entry: _native.Entry) -> str | None:
        difference = self._subject.difference_from(entry)
        return difference and f"the model has changed in a way that its key cannot show: {difference}"

    def notes(self) -> Mapping[str, object]:
        return {"passes": self._passes, "generator": self._subject.notes()}

    def _export(
        self, replica: Any, run: Callable[..., Any], outputs: list[str], live: Mapping[str, torch.Tensor]
    ) -> tuple["Model", Source]:
        with needs_extra("torch", "exporting a model"):
            from tensoracle.convert.onnx import export_module

        subject = self._subject
        # torch.export takes a size of 1 as fixed.
        sizes = {_BATCH: 2, _LENGTH: 5, _PARTS: 2} | {
            name: own[0] for name, own in self._sizes.items() if len(own) == 1
        }
        inputs = {
            name: torch.ones(_shape(axes, sizes), dtype=dtype, device=replica.device)
            for name, (dtype, axes) in self._ports.items()
        }
        places = [
            (replica.get_submodule(path)._parameters, name, key)
            for key in live
            for path, _, name in [key.removeprefix(LIVE_PREFIX).rpartition(".")]
        ]
        inputs |= {name: weight.detach() for name, weight in live.items()}

        def call(module: torch.nn.Module, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
            given = dict(zip(inputs, tensors, strict=True))
            before = [held[name] for held, name, _ in places]
            for held, name, key in places:
                held[name] = given[key]
            try:
                results = run(module, self._layout, given)
            finally:
                for (held, name, _), weight in zip(places, before, strict=True):
                    held[name] = weight
            return [results[name] for name in outputs]

        label = f"{subject.label}'s {self.part}"
        with show_stage(label) as stage, export_lock(), plain_inference():
            options = rewrites_of_part(
                subject.model, subject.rewrites, is_encoder=self.part == ENCODER
            ).options()
            done = export_module(
                replica, call, inputs, self._varying(), outputs, options, stage, _drop_unused
            )
        self._passes = done.passes
        # Such as those of a vision tower.
        for value in [own for own in done.model.graph.inputs if own.name in live and not own.uses()]:
            done.model.graph.inputs.remove(value)
        return done.model, Source(f"the module {subject.label}", None, done.origins)

    @abstractmethod
    def export(self) -> tuple["Model", Source]: ...

    def define(self, network: Any, weights: Weights) -> Mapping[str, object]:
        model, source = self.export()
        Rewritten(model, None, source, ()).add_to(network, AS_WRITTEN)
        return {}


class EncoderGraph(_Part):
    part = ENCODER

    def __init__(self, subject: "Subject") -> None:
        super().__init__(
            subject, encoder_ports(subject.layout), {_LENGTH: subject.layout.sizes.source_lengths or (0,)}
        )

    def outputs(self) -> list[str]:
        source = self._layout.source
        assert source is not None
        return [
            "hidden",
            *(f"cross.{own.name}" for own in source.heads),
            *["cross_mask"] * (not source.shape),
        ]

    def export(self) -> tuple["Model", Source]:
        from tensoracle.runtime.pytorch.generation.step import run_source

        model, origin = self._export(replicate_model(self._subject.model), run_source, self.outputs(), {})
        from tensoracle.convert.onnx import reform

        self._passes = [*self._passes, *reform(model, DEFAULT_FORM, accumulate="float32", target=target_of())]
        return model, origin


class StepGraph(_Part):
    part = STEPS

    def __init__(self, subject: "Subject", encoder_key: str | None) -> None:
        layout = subject.layout
        sizes = {_LENGTH: layout.sizes.chunks, _PARTS: [span // layout.part for span in layout.spans]}
        super().__init__(subject, step_ports(subject.model, layout), sizes)
        self._encoder_key = encoder_key

    def identify(self) -> Mapping[str, object]:
        return {**super().identify(), **self._subject.loop_facts(), "encoder": self._encoder_key}

    def notes(self) -> Mapping[str, object]:
        return {"passes": self._passes, "generator": self._subject.notes() | self._subject.loop_notes()}

    def export(self) -> tuple["Model", Source]:
        from tensoracle.runtime.pytorch.generation.rehearsal import faithful_step_model
        from tensoracle.runtime.pytorch.generation.step import run_step

        names = [own.name for own in self._layout.heads]
        outputs = ["logits", *(f"new.{name}" for name in names)]
        subject = self._subject
        last = subject.answers[-1]
        replica = faithful_step_model(subject.model, self._layout, last.script, last.logits)
        model, source = self._export(replica, run_step, outputs, subject.live_weights())
        from tensoracle.convert.onnx import finish_step

        cross = [name for name in self._ports if name.startswith("cross.")]
        self._passes = [*self._passes, *finish_step(model, self._layout.dtype, names, cross, target_of())]
        return model, source

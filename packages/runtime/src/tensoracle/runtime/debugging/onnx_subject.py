"""An ONNX model under the search, whether it came from a file or from a module. It needs the `onnx` extra."""

import contextlib
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tensoracle.convert.onnx import DebuggedModel, Excerpt, Model, save_model
from tensoracle.core.atomic_file import atomic_write
from tensoracle.core.safetensors_writer import write_safetensors
from tensoracle.core.scratch import scratch_folder
from tensoracle.runtime.debugging.flow import Flow, Node
from tensoracle.runtime.debugging.subject import Candidate, Subject, TensorSummary
from tensoracle.runtime.graphs.references import Arrays
from tensoracle.runtime.profiling.records import module_of

Runner = Callable[[Path, Sequence[Arrays]], contextlib.AbstractContextManager[Candidate]]
"""Makes an engine of an ONNX file, for these sets of inputs."""


def _flow_of(model: DebuggedModel) -> Flow:
    nodes = [
        Node(
            position,
            own.name,
            own.operator,
            own.inputs,
            own.outputs,
            module_of(own.own_name),
            model.origins.get(own.name, ""),
        )
        for position, own in enumerate(model.nodes)
    ]
    return Flow(nodes, model.inputs, model.outputs, model.readable)


@contextlib.contextmanager
def _engine_of(model: Model, runner: Runner, cases: Sequence[Arrays]) -> Iterator[Candidate]:
    with contextlib.ExitStack() as stack:
        with scratch_folder() as folder:
            engine = stack.enter_context(runner(save_model(model, folder), cases))
        yield engine


@dataclass(frozen=True)
class _Excerpt:
    part: Excerpt
    runner: Runner

    @property
    def inputs(self) -> Arrays:
        return self.part.inputs

    def reference(self, inputs: Arrays) -> Arrays:
        return self.part.answers(inputs)

    def engine(self) -> contextlib.AbstractContextManager[Candidate]:
        return _engine_of(self.part.model, self.runner, [self.inputs])

    def save(self, stem: Path) -> list[Path]:
        stems = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
        choices = ([Path(f"{one}{suffix}") for suffix in (".onnx", ".safetensors")] for one in stems)
        paths = next(paths for paths in choices if not any(path.exists() for path in paths))
        with atomic_write(paths[0]) as file:
            file.write(self.part.serialised())
        with atomic_write(paths[1]) as file:
            write_safetensors(file, self.inputs)
        return paths


class OnnxSubject(Subject):
    source = "onnxruntime"

    def __init__(self, model: DebuggedModel, runner: Runner) -> None:
        self._model, self._runner, self._asked = model, runner, model.keep_fp32
        self.flow, self.precision = _flow_of(model), model.precision

    def answers(self, inputs: Arrays) -> Arrays:
        return self._model.answers(inputs)

    def reference(self, inputs: Arrays, tensors: Sequence[str]) -> Arrays:
        return self._model.tensors(inputs, tensors)

    def survey(self, inputs: Arrays) -> Mapping[str, TensorSummary]:
        measured = self._model.measure(inputs, self.flow.scores)
        surveyed = {name: TensorSummary(own.size, own.largest, own.values) for name, own in measured.items()}
        for name, array in inputs.items():
            if "float" in array.dtype.name:
                magnitudes = array if name in self.flow.scores else np.abs(array)
                surveyed[name] = TensorSummary(array.size, float(magnitudes.max(initial=0)))
        return surveyed

    def _narrow(self, patterns: tuple[str, ...]) -> set[Node]:
        return {self.flow.nodes[position] for position in self._model.positions_in_16_bits(patterns)}

    def narrow(self, keep: Collection[Node]) -> set[Node]:
        return self._narrow(self.patterns(keep))

    def patterns(self, keep: Collection[Node]) -> tuple[str, ...]:
        """A module stands for its nodes if all that compute in 16 bits are kept."""
        left = {node.module for node in self._narrow(self._asked) - set(keep)}
        patterns = list(self._asked)
        for node in sorted(keep, key=lambda node: node.position):
            parts = node.module.split(".") if node.place and node.module else []
            paths = (".".join(parts[:count]) for count in range(1, len(parts) + 1))
            whole = (path for path in paths if not any(f"{other}.".startswith(f"{path}.") for other in left))
            patterns.append(next(whole, node.name))
        return tuple(dict.fromkeys(patterns))

    def engine(
        self, inputs: Sequence[Arrays], tensors: Sequence[str], keep: Collection[Node]
    ) -> contextlib.AbstractContextManager[Candidate]:
        return self.engine_keeping(inputs, tensors, self.patterns(keep))

    def engine_keeping(
        self, inputs: Sequence[Arrays], tensors: Sequence[str], patterns: tuple[str, ...]
    ) -> contextlib.AbstractContextManager[Candidate]:
        return _engine_of(self._model.for_engine(tensors, patterns), self._runner, inputs)

    def engine_as_written(
        self, inputs: Sequence[Arrays]
    ) -> contextlib.AbstractContextManager[Candidate] | None:
        plain = self._model.for_engine_as_written()
        return None if plain is None else _engine_of(plain, self._runner, inputs)

    def excerpt(
        self, inputs: Arrays, nodes: Sequence[Node], tensor: str, keep: Collection[Node] | None
    ) -> _Excerpt:
        flow, inside = self.flow, set(nodes)
        edge: set[str] = set()
        waiting = list(nodes)
        while waiting:
            for name in waiting.pop().inputs:
                producer = flow.producers.get(name)
                # A quantised tensor is no input, and a weight's DequantizeLinear belongs with its product.
                opaque = (
                    name not in flow.readable
                    if name in flow.varying
                    else producer and "quantize" in producer.word
                )
                if producer and producer not in inside and opaque:
                    inside.add(producer)
                    waiting.append(producer)
                edge.add(name)
        computed = flow.in_order(
            name for name in edge if name in flow.producers and flow.producers[name] not in inside
        )
        given = {**inputs, **(self.reference(inputs, computed) if computed else {})}
        patterns = None if keep is None else self.patterns(keep)
        return _Excerpt(
            self._model.excerpt(tensor, given, set(computed) - flow.varying, patterns), self._runner
        )

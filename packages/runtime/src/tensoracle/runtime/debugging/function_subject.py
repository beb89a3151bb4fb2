"""A graph function under the search. Its reference is the same network with every layer in fp32."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tensoracle.core import ArgumentError, Weights
from tensoracle.runtime.backend.network_editing import NetworkEditor
from tensoracle.runtime.debugging.flow import Flow, Node
from tensoracle.runtime.debugging.subject import Candidate, Subject, TensorSummary
from tensoracle.runtime.debugging.trial_engines import TrialEngines
from tensoracle.runtime.declaring.dims import resolve_profiles
from tensoracle.runtime.declaring.options import Profile
from tensoracle.runtime.graphs.function import FunctionGraph, _axes_of
from tensoracle.runtime.graphs.references import Arrays

_READABLE = {"float32", "float16", "bfloat16", "int32", "int64", "bool"}


@dataclass(frozen=True)
class _Renamed:
    """An engine whose outputs go by the flow's names."""

    engine: Candidate
    names: Mapping[str, str]

    @property
    def modes(self) -> Sequence[str]:
        return self.engine.modes

    def run(self, inputs: Arrays, mode: str = "") -> Arrays:
        found = self.engine.run(inputs, mode)
        return {name: found[own] for name, own in self.names.items()}

    def microseconds(self, inputs: Arrays) -> float:
        return self.engine.microseconds(inputs)


class FunctionSubject(Subject):
    source = "the same graph in fp32"
    takes_keep_fp32 = False
    reference_overlaps = False

    def __init__(self, graph: FunctionGraph, outline: NetworkEditor, engines: TrialEngines) -> None:
        """`outline` is of the function's network, which need not exist any more."""
        self._graph, self._engines = graph, engines
        nodes = [
            Node(position, layer.name, layer.kind, layer.inputs, layer.outputs)
            for position, layer in enumerate(outline.layers)
        ]
        readable = {name for name, dtype in outline.types.items() if dtype in _READABLE} - outline.enclosed
        self.flow = Flow(nodes, outline.inputs, outline.outputs, readable)
        self._floating = self.flow.in_order(
            name for name in self.flow.readable if "float" in outline.types[name]
        )
        self._narrow = {node for node in nodes if outline.layers[node.position].is_narrow}
        types = set(outline.types.values())
        self.precision = next((name for name in ("bfloat16", "float16") if name in types), "float32")
        if not self._narrow:
            raise ArgumentError(
                "a graph function is compared with itself in fp32, and this one has no 16-bit layer, so the two would "
                "be the same. Check it with samples=, or debug the model that it was written from."
            )

    @contextlib.contextmanager
    def _edited(
        self,
        cases: Sequence[Arrays],
        keep: Collection[Node],
        mark: Callable[[NetworkEditor], Mapping[str, str]],
    ) -> Iterator[Candidate]:
        graph, names = self._graph, dict[str, str]()

        def define(network: Any, weights: Weights) -> Sequence[Profile]:
            graph.function(network, weights)
            is_declared = any(graph.profiles) or any(graph.dims)
            declared = resolve_profiles(_axes_of(network), graph.profiles, graph.dims) if is_declared else []
            editor = NetworkEditor(network)
            editor.widen({node.position for node in keep})
            names.update(mark(editor))
            return declared

        with self._engines.open(define, cases) as engine:
            yield _Renamed(engine, names)

    def reference(self, inputs: Arrays, tensors: Sequence[str]) -> Arrays:
        with self._edited([inputs], self._narrow, lambda editor: editor.mark(tensors)) as engine:
            return engine.run(inputs)

    def survey(self, inputs: Arrays) -> Mapping[str, TensorSummary]:
        sizes: dict[str, int] = {}

        def mark(editor: NetworkEditor) -> Mapping[str, str]:
            sizes.update(editor.sizes({name: array.shape for name, array in inputs.items()}))
            return editor.mark_magnitudes([name for name in self._floating if sizes[name]], self.flow.scores)

        with self._edited([inputs], self._narrow, mark) as engine:
            largest = engine.run(inputs)
        return {name: TensorSummary(size, float(largest.get(name, 0))) for name, size in sizes.items()}

    def narrow(self, keep: Collection[Node]) -> set[Node]:
        return self._narrow - set(keep)

    def patterns(self, keep: Collection[Node]) -> tuple[str, ...]:
        return tuple(node.name for node in sorted(keep, key=lambda node: node.position))

    def engine(
        self, inputs: Sequence[Arrays], tensors: Sequence[str], keep: Collection[Node]
    ) -> contextlib.AbstractContextManager[Candidate]:
        return self._edited(inputs, keep, lambda editor: editor.mark(tensors))

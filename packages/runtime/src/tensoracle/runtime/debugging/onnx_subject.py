"""An ONNX model under the search, whether it came from a file or from a module. It needs the `onnx` extra."""

import contextlib
import functools
import itertools
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from tensoracle.convert.onnx import coarsest_type, reference_session, reform, save_model
from tensoracle.convert.onnx.checking.excerpts import add_gauges, excerpt, operands
from tensoracle.convert.onnx.checking.reference import widen
from tensoracle.convert.onnx.graph.element_types import BFLOAT16, FLOAT16, infer_types
from tensoracle.convert.onnx.precision.masks import clamp_masks
from tensoracle.convert.onnx.rewriting import prepare, set_precision
from tensoracle.core.atomic_file import atomic_write
from tensoracle.core.safetensors_writer import write_safetensors
from tensoracle.core.scratch import scratch_folder
from tensoracle.runtime.debugging.flow import Flow, Node
from tensoracle.runtime.debugging.subject import Candidate, Gauge, Subject
from tensoracle.runtime.graphs.onnx.forms import AS_WRITTEN
from tensoracle.runtime.graphs.references import Arrays
from tensoracle.runtime.profiling.records import module_of

Runner = Callable[[Path, Sequence[Arrays]], contextlib.AbstractContextManager[Candidate]]
"""Makes an engine of an ONNX file, for these sets of inputs."""

_READABLE = {"FLOAT", "FLOAT16", "BFLOAT16", "INT32", "INT64", "BOOL"}


def _names(values: Any) -> tuple[str, ...]:
    return tuple(dict.fromkeys(value.name for value in values if value.name))


def _flow_of(model: ir.Model, outputs: Sequence[str], origins: Mapping[str, str]) -> Flow:
    graph, nodes = model.graph, []
    uses = Counter(node.name for node in graph)
    for position, node in enumerate(graph):
        results = _names(node.outputs)
        # keep_fp32 takes a result's name too.
        name = node.name if node.name and uses[node.name] == 1 else "".join(results[:1])
        inputs, place = _names(operands(node)), origins.get(name, "")
        nodes.append(Node(position, name, node.op_type, inputs, results, module_of(node.name or ""), place))
    values = [value for node in graph for value in node.outputs]
    readable = _names(value for value in values if value.dtype is not None and value.dtype.name in _READABLE)
    return Flow(nodes, _names(graph.inputs), outputs, readable)


def _run_reference(model: ir.Model, inputs: Arrays) -> Arrays:
    names = _names(model.graph.inputs)
    with reference_session(model) as run:
        return run({name: inputs[name] for name in names})


@contextlib.contextmanager
def _engine_of(model: ir.Model, runner: Runner, cases: Sequence[Arrays]) -> Iterator[Candidate]:
    with contextlib.ExitStack() as stack:
        with scratch_folder() as folder:
            engine = stack.enter_context(runner(save_model(model, folder), cases))
        yield engine


@dataclass(frozen=True)
class _Excerpt:
    model: ir.Model
    as_written: ir.Model
    inputs: Arrays
    runner: Runner

    def reference(self, inputs: Arrays) -> Arrays:
        return _run_reference(self.as_written.clone(), inputs)

    def engine(self) -> contextlib.AbstractContextManager[Candidate]:
        return _engine_of(self.model, self.runner, [self.inputs])

    def save(self, stem: Path) -> list[Path]:
        stems = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
        choices = ([Path(f"{one}{suffix}") for suffix in (".onnx", ".safetensors")] for one in stems)
        paths = next(paths for paths in choices if not any(path.exists() for path in paths))
        with atomic_write(paths[0]) as file:
            file.write(ir.to_proto(self.model).SerializeToString())
        with atomic_write(paths[1]) as file:
            write_safetensors(file, self.inputs)
        return paths


class OnnxSubject(Subject):
    source = "onnxruntime"

    def __init__(
        self,
        model: ir.Model,
        rewrites: Mapping[str, Any],
        runner: Runner,
        origins: Mapping[str, str],
        form: str,
    ) -> None:
        """`rewrites` are the keywords of the converter's `rewrite`, and `form` is that of the engine."""
        self._rewrites, self._runner, self._form = dict(rewrites), runner, form
        self._accumulate = self._rewrites.pop("accumulate", None)
        # Cutting first leaves out the nodes that the engine does not have.
        outputs, default_dtype = self._rewrites.pop("outputs", ()), self._rewrites.pop("default_dtype", None)
        prepare(model, outputs=outputs, origins=origins, may_round_doubles="dtype" in rewrites)
        self._rewrites.setdefault("dtype", default_dtype)
        self._model = model
        self.flow = _flow_of(model, _names(model.graph.outputs), origins)
        self._rewritten = functools.lru_cache(2)(self._rewrite)
        self._narrow: dict[tuple[str, ...], set[Node]] = {}
        self._asked = tuple(self._rewrites.pop("keep_fp32", ()))
        self.precision = coarsest_type(self._rewritten(self._asked))
        self._wide = model.clone()
        widen(self._wide)
        # So that a mask's "minus infinity" is the same number on both sides.
        self._clamped = self._wide.clone()
        if self._rewrites.get("dtype") == "float16":
            clamp_masks(self._clamped, FLOAT16)

    def _rewrite(self, patterns: tuple[str, ...]) -> ir.Model:
        model: ir.Model = self._model.clone()
        nodes = list(model.graph)
        set_precision(model, keep_fp32=patterns, **self._rewrites)
        infer_types(model)
        self._narrow[patterns] = {
            ours
            for ours, node in zip(self.flow.nodes, nodes, strict=True)
            if any(value.dtype in (FLOAT16, BFLOAT16) for value in (*node.inputs, *node.outputs) if value)
        }
        return model

    def answers(self, inputs: Arrays) -> Arrays:
        return _run_reference(excerpt(self._wide, self.flow.outputs), inputs)

    def reference(self, inputs: Arrays, tensors: Sequence[str]) -> Arrays:
        return _run_reference(excerpt(self._clamped, tensors), inputs)

    def survey(self, inputs: Arrays) -> Mapping[str, Gauge]:
        model = excerpt(self._clamped, self.flow.outputs)
        types = {value.name: value.dtype for node in model.graph for value in node.outputs}
        names = {
            name for name in self.flow.producers if (dtype := types.get(name)) and dtype.name in _READABLE
        }
        gauges = add_gauges(model, names, self.flow.scores)
        found = _run_reference(model, inputs)
        surveyed = {
            name: Gauge(int(found[size]), float(found[largest]) if largest else 0.0, found.get(name))
            for name, (size, largest) in gauges.items()
        }
        for name, array in inputs.items():
            if "float" in array.dtype.name:
                magnitudes = array if name in self.flow.scores else np.abs(array)
                surveyed[name] = Gauge(array.size, float(magnitudes.max(initial=0)))
        return surveyed

    def narrow(self, keep: Collection[Node]) -> set[Node]:
        if (patterns := self.patterns(keep)) not in self._narrow:
            self._rewritten(patterns)
        return self._narrow[patterns]

    def patterns(self, keep: Collection[Node]) -> tuple[str, ...]:
        """A module stands for its nodes if all that compute in 16 bits are kept."""
        left = {node.module for node in self._narrow[self._asked] - set(keep)}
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
        # Cut first: a form keeps the names of outputs, and of no other tensor.
        model = self._in_form(excerpt(self._rewritten(patterns), tensors), self._form)
        return _engine_of(model, self._runner, inputs)

    def _in_form(self, model: ir.Model, form: str) -> ir.Model:
        reform(model, form, accumulate=self._accumulate)
        return model

    def engine_as_written(
        self, inputs: Sequence[Arrays]
    ) -> contextlib.AbstractContextManager[Candidate] | None:
        plain, formed = (
            self._in_form(excerpt(self._rewritten(self._asked), self.flow.outputs), form)
            for form in (AS_WRITTEN, self._form)
        )
        nodes = [
            [(node.op_type, str(dict(node.attributes))) for node in one.graph] for one in (plain, formed)
        ]
        return None if nodes[0] == nodes[1] else _engine_of(plain, self._runner, inputs)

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
        whole = self._clamped if keep is None else self._rewritten(self.patterns(keep))
        model = excerpt(whole, [tensor], given, set(computed) - flow.varying)
        types: Any = {value.name: value.dtype for value in model.graph.inputs}
        with np.errstate(over="ignore"):
            typed = {name: np.asarray(given[name], dtype.numpy()) for name, dtype in types.items()}
        formed = model if keep is None else self._in_form(model.clone(), self._form)
        return _Excerpt(formed, model, typed, self._runner)

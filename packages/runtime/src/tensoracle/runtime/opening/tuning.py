"""`tune=True`: each form of a graph is built, checked and timed, in a cache of its own."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensoracle.core import (
    BuildError,
    ExecutionError,
    LoadError,
    NoGpuError,
    SampleCheckError,
    Weights,
    _native,
    describe_gpu,
)
from tensoracle.core.input_names import name_in_network
from tensoracle.core.scratch import scratch_folder
from tensoracle.runtime.declaring.options import EngineOptions
from tensoracle.runtime.graphs.onnx.forms import DEFAULT_FORM
from tensoracle.runtime.graphs.onnx.model_graph import ModelGraph
from tensoracle.runtime.graphs.protocol import Example, Graph
from tensoracle.runtime.graphs.references import Arrays, References, add_references, resized
from tensoracle.runtime.profiling.measuring import time_call
from tensoracle.runtime.resolving.loading import open_apart
from tensoracle.runtime.running.engine import Engine

_log = logging.getLogger("tensoracle")
# A form must beat the default by more than two runs of one engine differ.
_MARGIN = 0.99
_MAX_SHAPES = 3
_FIRST_RUNS, _TIMED_MICROSECONDS, _MAX_RUNS = 5, 300_000, 1000
_APART: EngineOptions = {  # type: ignore[typeddict-item]
    "cache_layers": [],
    "remote": False,
    "push": False,
    "no_build": False,
    "refittable": False,
    "tune": False,
    "samples": [],
}


@dataclass
class _Candidate(Graph):
    tuned: ModelGraph
    form: str
    references: References
    graph_version: str | None = "candidate"

    def define(self, network: Any, weights: Weights) -> Mapping[str, object]:
        self.tuned.rewritten().add_to(network, self.form, self.tuned.target())
        return {}

    def add_checks(self, request: _native.Request, types: Mapping[str, str]) -> None:
        add_references(request, self.references, self.tuned.limits, types)

    def example(self) -> Example | None:
        return self.tuned.example()


def _timed_inputs(engine: Engine, example: Arrays) -> list[Arrays]:
    """The example at each profile's opt shapes; with buckets, at the first, the middle and the last."""
    listed = engine.buckets or [{name: bounds.opt for name, bounds in own.items()} for own in engine.profiles]
    chosen = np.unique(np.linspace(0, len(listed) - 1, _MAX_SHAPES).astype(int))
    arrays = {name: example[name_in_network(name, engine.outputs)] for name in engine.inputs}
    return [
        {
            name: np.array(
                resized(array, shapes[name]) if name in shapes and name not in engine.shape_inputs else array,
                engine.inputs[name].dtype,
                order="C",
            )
            for name, array in arrays.items()
        }
        for shapes in ([listed[index] for index in chosen] if listed else [{}])
    ]


def _microseconds(engine: Engine, example: Arrays) -> float:
    times = []
    with engine.create_execution(specialization="eager") as execution:
        for inputs in _timed_inputs(engine, example):
            runs = int(_TIMED_MICROSECONDS / time_call(execution, inputs, _FIRST_RUNS)[0])
            times.append(time_call(execution, inputs, min(max(runs, _FIRST_RUNS), _MAX_RUNS))[0])
    return math.pow(math.prod(times), 1 / len(times))


def fastest(times: Mapping[str, float | None]) -> str:
    """None is a form that failed. If all did, the default, so that the caller gets its error."""
    passed = {form: time for form, time in times.items() if time is not None}
    return min(
        passed, key=lambda form: passed[form] * (_MARGIN if form == DEFAULT_FORM else 1), default=DEFAULT_FORM
    )


def tune(graph: Graph, options: EngineOptions) -> None:
    """Tells the graph which form to build. `options` are as it declared them. Raises NoGpuError."""
    assert isinstance(graph, ModelGraph)
    try:
        gpu = describe_gpu(options.get("device"))["kind"]["name"]
    except NoGpuError as error:
        raise NoGpuError(
            f"tune=True times the engine on a GPU, but {error}. Name the form that it chose elsewhere, as in "
            "tune='fp32_sums', or leave it out."
        ) from None
    rewritten = graph.rewritten()
    references = graph.references()
    assert references is not None
    times: dict[str, float | None] = {}
    for form in rewritten.forms(graph.target()):
        with scratch_folder() as folder:
            own: EngineOptions = options | _APART | {"cache_dir": folder}
            try:
                with open_apart(_Candidate(graph, form, references), own) as engine:
                    times[form] = round(_microseconds(engine, references.samples[0].inputs), 1)
                _log.info("%r takes %s us in the form %r", options["name"], times[form], form)
            except (BuildError, LoadError, ExecutionError, SampleCheckError) as error:
                _log.info("%r fails in the form %r: %s", options["name"], form, error)
                times[form] = None
    graph.take_tuning({"form": fastest(times), "gpu": gpu, "microseconds": times})

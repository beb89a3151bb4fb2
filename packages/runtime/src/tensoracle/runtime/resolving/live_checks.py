"""The checks that need the source at hand: of the caller's own example, and of shapes that are new to an engine."""

import json
import logging
from typing import Any

import numpy as np

from tensoracle.core import SampleCheckError, _native, describe_gpu
from tensoracle.runtime.arrays.on_device import to_host
from tensoracle.runtime.graphs.protocol import Example
from tensoracle.runtime.graphs.references import (
    AT_OTHER_SIZES,
    Arrays,
    HostTensor,
    LiveSource,
    encode_reference,
    host_tensors,
    usual_magnitude,
)
from tensoracle.runtime.running.engine import Engine

_log = logging.getLogger("tensoracle")
# Those of the stored samples come first.
_FIRST_SEED = 1 << 20
# With fewer elements, an output does not show its own usual magnitude.
_LEAST_FOR_MAGNITUDE = 16


def _stored_rule(entry: _native.Entry) -> dict[str, Any]:
    """The rule of the entry's references, with the widest limit that any has for each output."""
    first, *others = (one["rule"] for one in json.loads(entry.describe())["samples"] if "rule" in one)
    for name, output in first["outputs"].items():
        output["limit"] = max(rule["outputs"][name]["limit"] for rule in (first, *others))
    return dict(first)


def lend_source(loaded: _native.Engine, entry: _native.Entry, source: LiveSource | None) -> None:
    """Has the core ask `source` for its answer before it first runs a shape. `entry` has the engine's weights."""

    def answer(query: str) -> tuple[list[HostTensor], str] | None:
        assert source is not None
        asked = json.loads(query)
        shapes = {name: tuple(shape) for name, shape in asked["inputs"].items()}
        reference = source(shapes, _FIRST_SEED + asked["attempt"], asked["has_stored_rows"])
        types = {tensor["name"]: tensor["dtype"] for tensor in json.loads(entry.describe())["io"]}
        return (
            None
            if reference is None
            else encode_reference(reference, _stored_rule(entry) | AT_OTHER_SIZES, types)
        )

    loaded.set_source(entry, None if source is None else answer)


def _run_example(engine: Engine, example: Example) -> Arrays:
    inputs = {
        name: example.place(np.asarray(example.inputs[name], spec.dtype, order="C"), engine.device)
        for name, spec in engine.inputs.items()
    }
    if example.runs_as_first_call:
        return {name: to_host(output) for name, output in engine(inputs).items()}
    with engine._take_execution() as execution:
        return {name: to_host(output) for name, output in execution.run(inputs).items()}


def check_example(engine: Engine, entry: _native.Entry, example: Example) -> None:
    """Keeps the verdict beside the entry, and none of the values. Raises SampleCheckError."""
    expected, found, rule = example.answer(), _run_example(engine, example), _stored_rule(entry)
    for name, output in rule["outputs"].items():
        if expected[name].size >= _LEAST_FOR_MAGNITUDE:
            output["scale"] = usual_magnitude([expected[name]])
    ours, theirs = (host_tensors({name: own[name] for name in rule["outputs"]}) for own in (found, expected))
    verdict = json.loads(_native.judge_outputs(ours, theirs, json.dumps(rule)))
    words = f"on the caller's example, {verdict['words']}"
    engine._open().record_example("" if verdict["passed"] else words)
    if not verdict["passed"]:
        gpu = describe_gpu(engine.device)["kind"]["name"]
        raise SampleCheckError(
            f"engine {engine.entry.name!r} gives wrong answers on {gpu}: {words}", kind="example"
        )
    _log.info("engine %r passed its check %s", engine.entry.name, words)

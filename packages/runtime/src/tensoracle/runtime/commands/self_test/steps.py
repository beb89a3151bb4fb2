"""The two halves of a case. Each runs in a process of its own, which prints one line of JSON."""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np

from tensoracle.core import TensoracleError, Weights
from tensoracle.core.safetensors_writer import write_safetensors
from tensoracle.runtime import (
    EngineOptions,
    active_backend,
    build_engine,
    load_engine,
    open_engine,
)
from tensoracle.runtime.backend.plugin_registry import holds_plugins
from tensoracle.runtime.commands.self_test.cases import Case, all_cases
from tensoracle.runtime.graphs.onnx.parsing import Source, parse_model
from tensoracle.runtime.running.engine import Engine

# Of the largest answer. fp16 and TF32 stay under a fifth of it, and a wrong kernel is off by the answer's size.
_TOLERANCE = 0.02
_CALLS = 6


def _declare(case: Case, folder: Path, settings: EngineOptions) -> tuple[Any, EngineOptions]:
    def function(network: Any, weights: Weights) -> None:
        # The parser alone, since `from_onnx` needs the `onnx` extra, which the self-test does not.
        if isinstance(case.graph, Path):
            parse_model(network, case.graph, Source(case.graph.name, case.graph, {}))
        else:
            case.graph(network, weights)

    options = settings | {"inputs": case.inputs, "cache_dir": folder, "cache_layers": [], "remote": False}
    options["kernels"] = case.kernels
    if case.weights:
        options["weights"] = folder / "weights.safetensors"
    if isinstance(case.graph, Path):
        options["graph_version"], options["graph_files"] = "1", [case.graph]
    return function, options


def build(case: Case, folder: Path, settings: EngineOptions) -> dict[str, Any]:
    backend = active_backend()
    if case.has_plugin and not holds_plugins(backend):
        return {"status": "skipped", "detail": f"{backend.name} {backend.version} cannot hold a plugin"}
    with (folder / "weights.safetensors").open("wb") as file:
        write_safetensors(file, case.weights)
    graph, options = _declare(case, folder, settings)
    build_engine(graph, **options | {"no_build": False})
    return {"status": "passed"}


def check_answers(case: Case, engine: Engine) -> dict[str, Any]:
    """Each call has new inputs, so a replay that reads old ones is caught."""
    random, worst = np.random.default_rng(1), 0.0
    with engine.create_execution() as execution:
        for size in case.sizes:
            for call in range(1, _CALLS + 1):
                inputs = case.draw(random, size)
                found, expected = execution.run(inputs)["y"], case.answer(inputs)
                wrong = f"call {call} at size {size} gave a wrong answer"
                if found.shape != expected.shape:
                    return {"status": "failed", "detail": f"{wrong}: {found.shape} for {expected.shape}"}
                error = float(np.abs(found - expected).max() / np.abs(expected).max())
                if not error <= _TOLERANCE:
                    detail = f"{wrong}: its error is {error:.1e}, and the limit is {_TOLERANCE}"
                    return {"status": "failed", "detail": detail}
                worst = max(worst, error)
        replays = execution.statistics.replays
    # A plugin is free to do what a graph cannot hold.
    status = "passed" if replays or case.has_plugin else "failed"
    detail = (
        f"{_CALLS * len(case.sizes)} right answers, {replays} from CUDA graphs; largest error {worst:.1e}"
    )
    return {"status": status, "detail": detail}


def run(case: Case, folder: Path, settings: EngineOptions) -> dict[str, Any]:
    if active_backend().name == "tensorrt_lean":
        engine = load_engine(name=settings["name"], cache_dir=folder, cache_layers=[])
    else:
        graph, options = _declare(case, folder, settings)
        engine = open_engine(graph, **options | {"no_build": True})
    with engine:
        return check_answers(case, engine)


def _main(step: str, folder: str, settings: str) -> None:
    options: EngineOptions = json.loads(settings)
    try:
        result = {"build": build, "run": run}[step](all_cases()[options["name"]], Path(folder), options)
    except TensoracleError as error:
        result = {"status": "failed", "detail": str(error)}
    print(json.dumps(result))


if __name__ == "__main__":
    _main(*sys.argv[1:])

"""Buckets on BERT-base: against fixed shapes, under random padded calls, and with a new checkpoint."""

import functools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import bench_models
import numpy as np

from tensoracle.runtime import Buckets, Engine, build_engine, open_engine

BATCHES, LENGTHS, CALLS = (1, 8, 32), (32, 128), 10_000
Measure = Callable[[], dict[str, Any]]


def _options(model: bench_models.Model, dims: dict[str, Any]) -> Any:
    return model.options | {"inputs": None, "dims": dims, "graph_version": "1"}


def _resident() -> int:
    return 1024 * int(Path("/proc/self/status").read_text().partition("RssAnon:")[2].split()[0])


def against_fixed(model: bench_models.Model, engine: Engine) -> Measure:
    import torch
    from bench_inference import time_in_turns

    cases = {}
    for batch in (1, 32):
        inputs = {name: torch.from_numpy(x).cuda() for name, x in model.inputs(batch).items()}
        fixed = open_engine(model.graph, **_options(model, {"batch": batch, "length": bench_models.LENGTH}))
        calls = {}
        for name, execution in (("fixed", fixed.create_execution()), ("bucket", engine.create_execution())):
            calls[name] = functools.partial(execution.run, inputs, out=execution.run(inputs))
            for _ in range(8):
                calls[name]()
        torch.testing.assert_close(calls["bucket"](), calls["fixed"](), atol=5e-3, rtol=0)
        cases[f"batch {batch}"] = calls
    return lambda: {
        name: time_in_turns(calls, torch.cuda.synchronize)["latency"] for name, calls in cases.items()
    }


def random_calls(engine: Engine, count: int = CALLS) -> Measure:
    import torch

    execution, random = engine.create_execution(pad=0), np.random.default_rng(0)
    execution.warm_up()
    shapes = random.integers(1, (BATCHES[-1] + 1, LENGTHS[-1] + 1), (count, 2)).tolist()
    ones = np.ones((BATCHES[-1], LENGTHS[-1]), np.int32)

    def measure() -> dict[str, Any]:
        seconds = np.ones(count)
        memory = _resident(), torch.cuda.mem_get_info()[0]
        for index, (batch, length) in enumerate(shapes):
            tokens = ones[:batch, :length].copy()
            start = time.perf_counter()
            execution.run({"ids": tokens, "mask": tokens})
            seconds[index] = time.perf_counter() - start
        added = _resident() - memory[0], memory[1] - torch.cuda.mem_get_info()[0]
        buckets = np.searchsorted(BATCHES, np.array(shapes)[:, 0]) * 10 + np.searchsorted(
            LENGTHS, np.array(shapes)[:, 1]
        )
        ratios = np.concatenate(
            [seconds[buckets == one] / np.median(seconds[buckets == one]) for one in set(buckets)]
        )
        return {
            "calls": count,
            "enqueues": execution.statistics.enqueues,
            "slowest over its bucket's median": float(ratios.max()),
            "calls above 3 times": int((ratios > 3).sum()),
            "host bytes added": added[0],
            "GPU bytes added": added[1],
        }

    return measure


def _first_result(folder: Path, weights: str) -> float:
    """In a new process, from the entry being in the cache."""
    from bench_plain import start_cuda

    from tensoracle.runtime import active_backend

    model = bench_models.bert(folder)
    options = _options(model, {"batch": 1, "length": bench_models.LENGTH}) | {"weights": weights}
    active_backend()
    start_cuda()
    start = time.perf_counter()
    open_engine(model.graph, **options, no_build=True)(model.inputs(1))
    return time.perf_counter() - start


def new_checkpoint(model: bench_models.Model, folder: Path) -> Measure:
    from safetensors.numpy import load_file, save_file

    def timed(weights: Path) -> float:
        command = [sys.executable, __file__, str(folder), str(weights)]
        return float(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)

    known, random = folder / "bert.safetensors", np.random.default_rng(1)
    others = [folder / f"bert-{index}.safetensors" for index in range(2)]
    for path in others:
        save_file({name: random.permuted(x, axis=-1) for name, x in load_file(known).items()}, path)
    for path in (known, *others):
        build_engine(
            model.graph, **_options(model, {"batch": 1, "length": bench_models.LENGTH}) | {"weights": path}
        )
    timed(known)
    return lambda: {
        "new checkpoint": statistics.median(map(timed, others)),
        "hit": statistics.median(map(timed, others)),
    }


def prepare(folder: Path) -> dict[str, Measure]:
    os.environ["TENSORACLE_CACHE_DIR"] = str(folder / "cache")
    model = bench_models.bert(folder)
    engine = open_engine(
        model.graph, **_options(model, {"batch": Buckets(*BATCHES), "length": Buckets(*LENGTHS)})
    )
    return {
        "random padded calls": random_calls(engine),
        "against a fixed shape, microseconds": against_fixed(model, engine),
        "first result, seconds": new_checkpoint(model, folder),
    }


if __name__ == "__main__":
    if sys.argv[1:]:
        print(_first_result(Path(sys.argv[1]), sys.argv[2]))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            print(json.dumps({name: measure() for name, measure in prepare(Path(scratch)).items()}, indent=1))

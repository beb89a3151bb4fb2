"""A new process to its first result, and the host memory that it takes. Run as a script, this is that process."""

import importlib
import json
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

Arrays = dict[str, Any]
# Our contenders. With no version, the graph function runs on every open.
VERSIONS = {"tensoracle": "1", "no version": None}


def _anonymous_memory() -> int:
    return 1024 * int(Path("/proc/self/status").read_text().partition("RssAnon:")[2].split()[0])


def _plain(way: str, backend: str, stem: Path, inputs: Arrays) -> Callable[[], Any]:
    from bench_plain import PlainEngine, check
    from cuda.bindings import driver

    trt = importlib.import_module(backend)

    def first_result() -> Any:
        logger = trt.Logger()
        plain = PlainEngine(trt, logger, stem.with_suffix(".plan"), mapped=way != "usual")
        if way != "usual":
            plain.use_kernel_cache(stem.with_suffix(".kernels"))
        # Compiling nothing for the shape is the quickest way to a first result.
        context, stream = plain.context("NONE"), check(driver.cuStreamCreate(1))
        for name, array in inputs.items():
            address = check(driver.cuMemAlloc(array.nbytes))
            check(driver.cuMemcpyHtoDAsync(address, array.ctypes.data, array.nbytes, stream))
            context.set_input_shape(name, array.shape)
            context.set_tensor_address(name, int(address))
        output = plain.engine.get_tensor_name(len(inputs))
        result = np.empty(context.get_tensor_shape(output), trt.nptype(plain.engine.get_tensor_dtype(output)))
        address = check(driver.cuMemAlloc(result.nbytes))
        context.set_tensor_address(output, int(address))
        context.execute_async_v3(int(stream))
        check(driver.cuMemcpyDtoHAsync(result.ctypes.data, address, result.nbytes, stream))
        check(driver.cuStreamSynchronize(stream))
        if way == "prepare" and plain.kernels is not None:
            stem.with_suffix(".kernels").write_bytes(plain.kernels.serialize())
        return result, (context, plain, logger)

    return first_result


def _ours(way: str, stem: Path, inputs: Arrays) -> Callable[[], Any]:
    import bench_models

    from tensoracle.runtime import open_engine

    model = getattr(bench_models, stem.name)(stem.parent)

    def first_result() -> Any:
        engine = open_engine(model.graph, **model.options, graph_version=VERSIONS[way], no_build=True)
        execution = engine.create_execution()
        (result,) = execution.run(inputs).values()
        return result, execution

    return first_result


def _child(way: str, backend: str, stem: Path, mode: str) -> None:
    inputs = dict(np.load(stem.with_suffix(".npz")))
    first_result = _ours(way, stem, inputs) if way in VERSIONS else _plain(way, backend, stem, inputs)
    if way not in VERSIONS or mode != "process":
        from bench_plain import start_cuda

        importlib.import_module(backend)
        start_cuda()
    samples, done = [_anonymous_memory()], threading.Event()

    def watch_memory() -> None:
        while not done.wait(0.002):
            samples.append(_anonymous_memory())

    if mode == "memory":
        threading.Thread(target=watch_memory).start()
    start = time.monotonic()
    result, _alive = first_result()
    end = time.monotonic()
    done.set()
    added = max(*samples, _anonymous_memory()) - samples[0]
    print(json.dumps({"start": start, "end": end, "memory": added, "result": result.ravel()[:256].tolist()}))


def _measure(way: str, stem: Path, mode: str, expected: list[list[float]]) -> float:
    from tensoracle.runtime import active_backend

    command = [sys.executable, __file__, way, active_backend().name, str(stem), mode]
    launched = time.monotonic()
    found = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines()[-1])
    expected.append(found["result"])
    if not np.linalg.norm(np.subtract(found["result"], expected[0])) < 1e-2 * np.linalg.norm(expected[0]):
        raise RuntimeError(f"{way} gave another result")
    return float(
        found["memory"]
        if mode == "memory"
        else found["end"] - (launched if mode == "process" else found["start"])
    )


def measure_startup(
    model_name: str, folder: Path, modes: dict[str, dict[str, int]]
) -> dict[str, dict[str, float]]:
    """The median for each mode ("initialised", "process", "memory") and way, over that way's number of runs."""
    import bench_models
    from bench_plain import write_bare_plan

    from tensoracle.runtime import build_engine

    stem, model = folder / model_name, getattr(bench_models, model_name)(folder)
    ours = [way for way in VERSIONS if any(way in runs for runs in modes.values())]
    for way in ours:
        entry = build_engine(model.graph, **model.options, graph_version=VERSIONS[way])
    write_bare_plan(entry.path, stem.with_suffix(".plan"))
    np.savez(stem.with_suffix(".npz"), **model.inputs(1))
    results: list[list[float]] = []
    for way in ("prepare", *ours):
        _measure(way, stem, "process", results)
    medians = {}
    for mode, runs in modes.items():
        turns = [way for turn in range(max(runs.values())) for way, count in runs.items() if turn < count]
        found = [(way, _measure(way, stem, mode, results)) for way in turns]
        medians[mode] = {
            way: statistics.median(value for name, value in found if name == way) for way in runs
        }
    return medians | {"sizes": {"plan": stem.with_suffix(".plan").stat().st_size}}


if __name__ == "__main__":
    _child(sys.argv[1], sys.argv[2], Path(sys.argv[3]), sys.argv[4])

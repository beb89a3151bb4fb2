"""One inference, by each contender, on the same plan and inputs."""

import os
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from bench_models import Model
from bench_plain import PlainEngine, captured, usual_call, write_bare_plan
from cuda.bindings import driver

from tensoracle.runtime import Engine, active_backend, open_engine

ROUNDS, CALLS = 10, 30
Call = Callable[[], Any]


def time_in_turns(contenders: Mapping[str, Call], wait: Call) -> dict[str, dict[str, float]]:
    """Median microseconds until the result, and until the call returns. Contenders take turns, to share any drift."""
    latency: dict[str, list[float]] = {name: [] for name in contenders}
    host: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(ROUNDS):
        for name, call in contenders.items():
            for _ in range(CALLS):
                start = time.perf_counter()
                call()
                returned = time.perf_counter()
                wait()
                latency[name].append(time.perf_counter() - start)
                host[name].append(returned - start)
    return {
        kind: {name: 1e6 * statistics.median(times) for name, times in found.items()}
        for kind, found in (("latency", latency), ("host", host))
    }


def _polygraphy(context: Any) -> Any:
    os.environ["POLYGRAPHY_USE_TENSORRT_RTX"] = str(int(active_backend().is_rtx))
    from polygraphy.backend.trt import TrtRunner

    runner = TrtRunner(context)
    runner.activate()
    return runner


def _one_batch(engine: Engine, plain: PlainEngine, arrays: dict[str, Any]) -> dict[str, dict[str, float]]:
    import torch

    stream = torch.cuda.current_stream().cuda_stream
    inputs = {name: torch.from_numpy(array).cuda() for name, array in arrays.items()}
    execution = engine.create_execution()
    out = execution.run(inputs)
    (output,) = out

    # Every call of this contender gets an input and an output at addresses that it has never seen.
    warm_up = 8
    fresh = [
        ({name: x.clone() for name, x in inputs.items()}, {output: torch.empty_like(out[output])})
        for _ in range(ROUNDS * CALLS + warm_up + 1)
    ]
    unused = iter(fresh)

    def at_new_addresses() -> Any:
        new_inputs, new_out = next(unused)
        return execution.run(new_inputs, out=new_out)

    floor_context = plain.context("EAGER")
    polygraphy = _polygraphy(plain.context("EAGER"))
    contenders: dict[str, Call] = {
        "floor": captured(usual_call(floor_context, inputs, out, stream), stream, stream),
        "same buffers": lambda: execution.run(inputs, out=out),
        "new outputs": lambda: execution.run(inputs),
        "new addresses": at_new_addresses,
        "NumPy": lambda: execution.run(arrays),
        "usual": usual_call(plain.context("EAGER"), inputs, out, stream),
        "Polygraphy": lambda: polygraphy.infer(inputs, copy_outputs_to_host=False),
        "Polygraphy NumPy": lambda: polygraphy.infer(arrays),
    }
    expected = None
    for name, call in contenders.items():
        for _ in range(warm_up):
            call()
        out[output].fill_(float("nan"))
        torch.cuda.synchronize()
        result = call()
        found = (
            torch.as_tensor(result[output] if isinstance(result, dict) else out[output])
            .double()
            .cpu()
            .numpy()
        )
        expected = found if expected is None else expected
        if not np.linalg.norm(found - expected) < 1e-2 * np.linalg.norm(expected):
            raise RuntimeError(f"{name} disagrees with the floor on {engine.entry.name}")
    handle = driver.CUstream(stream)
    times = time_in_turns(contenders, lambda: driver.cuStreamSynchronize(handle))
    polygraphy.deactivate()
    execution.close()
    return times


def measure_inference(model: Model, folder: Path) -> list[dict[str, Any]]:
    import torch

    engine, backend = open_engine(model.graph, **model.options), active_backend()
    write_bare_plan(engine.entry.path, folder / "inference.plan")
    plain = PlainEngine(backend.module, backend.logger, folder / "inference.plan", mapped=True)
    plain.use_kernel_cache()
    with torch.cuda.stream(torch.cuda.Stream()):
        return [
            {"model": engine.entry.name, "batch": batch, **_one_batch(engine, plain, model.inputs(batch))}
            for batch in (1, 32)
        ]

"""A Batcher against full batches made by hand, on BERT-base with seeded weights and 128 tokens. Prints JSON."""

import argparse
import asyncio
import json
import os
import resource
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from bench_models import LENGTH, Arrays, bert

from tensoracle.runtime import Batcher, Buckets, Execution, open_engine
from tensoracle.runtime.declaring.options import Dims

SIZES = (1, 8, 32)
Answers = list[tuple[int, Any]]


def _by_hand(execution: Execution, batch: Arrays, seconds: float) -> float:
    start, calls = time.perf_counter(), 0
    while time.perf_counter() - start < seconds:
        execution.run(batch)
        calls += 1
    return calls * SIZES[-1] / (time.perf_counter() - start)


def _threads(
    batcher: Batcher, requests: Sequence[Arrays], callers: int, seconds: float
) -> tuple[float, Answers]:
    answers: Answers = []
    go, stop = threading.Event(), threading.Event()

    def call(number: int) -> None:
        go.wait()
        while not stop.is_set():
            number = (number + 1) % len(requests)
            answers.append((number, batcher.submit(requests[number]).result()["embeddings"]))

    threads = [threading.Thread(target=call, args=(number,)) for number in range(callers)]
    for thread in threads:
        thread.start()
    go.set()
    while len(answers) < callers:
        time.sleep(0.01)
    start, before = time.perf_counter(), len(answers)
    time.sleep(seconds)
    rate = (len(answers) - before) / (time.perf_counter() - start)
    stop.set()
    for thread in threads:
        thread.join()
    return rate, answers


def _threads_on_one_core(
    batcher: Batcher, requests: Sequence[Arrays], callers: int, seconds: float
) -> tuple[float, Answers]:
    """New threads inherit this one's cores. The batcher's own keep them all."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(cores)})
    try:
        return _threads(batcher, requests, callers, seconds)
    finally:
        os.sched_setaffinity(0, cores)


def _tasks(
    batcher: Batcher, requests: Sequence[Arrays], callers: int, seconds: float
) -> tuple[float, Answers]:
    answers: Answers = []

    async def call(number: int) -> None:
        while time.perf_counter() - start < seconds:
            number = (number + 1) % len(requests)
            answers.append((number, (await batcher.run(requests[number]))["embeddings"]))

    async def call_all() -> None:
        await asyncio.gather(*map(call, range(callers)))

    start = time.perf_counter()
    asyncio.run(call_all())
    return len(answers) / (time.perf_counter() - start), answers


def _lone(batcher: Batcher, execution: Execution, request: Arrays) -> dict[str, float]:
    """Median microseconds. The contenders take turns, to share any drift."""
    calls: dict[str, Callable[[], Any]] = {
        "run": lambda: execution.run(request),
        "result": lambda: batcher.submit(request).result(),
        "result_with_timeout": lambda: batcher.submit(request).result(60),
        "await": lambda: batcher.run(request),
    }
    times: dict[str, list[float]] = {name: [] for name in calls}

    async def measure() -> None:
        for name in list(calls) * 10:
            for _ in range(30):
                start = time.perf_counter()
                returned = calls[name]()
                if name == "await":
                    await returned
                times[name].append(time.perf_counter() - start)

    asyncio.run(measure())
    return {name: round(1e6 * statistics.median(found), 1) for name, found in times.items()}


def measure(folder: Path, seconds: float) -> dict[str, Any]:
    model = bert(folder)
    dims: Dims = {"batch": Buckets(*SIZES), "length": LENGTH}
    engine = open_engine(model.graph, **model.options | {"inputs": None, "dims": dims})
    batch = model.inputs(SIZES[-1])
    requests = [{name: array[row : row + 1] for name, array in batch.items()} for row in range(SIZES[-1])]
    with engine.create_execution() as execution, Batcher(engine, pad={"ids": 0, "mask": 0}) as batcher:
        for _ in range(8):
            expected = execution.run(batch)["embeddings"]
            execution.run(requests[0])
        distances = np.linalg.norm(expected[:, None] - expected, axis=-1)
        result: dict[str, Any] = {
            "lone_microseconds": _lone(batcher, execution, requests[0]),
            "rows_a_second_by_hand": round(by_hand := _by_hand(execution, batch, seconds)),
            "least_distance_between_rows": float(distances[distances > 0].min()),
        }
        for load in (_tasks, _threads, _threads_on_one_core):
            for callers in (256, 2560):
                rate, answers = load(batcher, requests, callers, seconds)
                result[f"{callers} {load.__name__[1:].replace('_', ' ')}"] = {
                    "rows_a_second": round(rate),
                    "share_of_by_hand": round(rate / by_hand, 3),
                    "largest_error": max(
                        float(np.linalg.norm(row - expected[number])) for number, row in answers
                    ),
                    "mebibytes_now": int(Path("/proc/self/statm").read_text().split()[1])
                    * resource.getpagesize()
                    >> 20,
                }
                del answers
        result["statistics"] = vars(batcher.statistics)
    return result


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, help="keeps the weights between runs")
    parser.add_argument("--seconds", type=float, default=3, help="for each load")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps(measure(options.folder or Path(scratch), options.seconds), indent=2))

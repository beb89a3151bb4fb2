"""Times compare_outputs beside one read of the same memory, and beside the usual tools. Prints Markdown.

torch and Polygraphy are measured if they are installed. With --gpu, torch tensors on the GPU are too.
"""

import argparse
import functools
import importlib
import importlib.util
import os
import re
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensoracle.compare import compare_outputs

Array = NDArray[Any]
Job = Callable[[], object]
ATOL = RTOL = 1e-2
CORES = len(os.sched_getaffinity(0))


def read_pass(*arrays: Array) -> None:
    """Reads every byte once on all cores, with a vectorised reduction that releases the GIL."""
    parts = [part for array in arrays for part in np.array_split(array.reshape(-1).view(np.uint32), CORES)]
    with ThreadPoolExecutor(CORES) as pool:
        list(pool.map(np.max, parts))


def polygraphy_job(candidate: Array, reference: Array) -> Job:
    comparator = importlib.import_module("polygraphy.comparator")
    logger = importlib.import_module("polygraphy.logger").G_LOGGER
    logger.module_severity = logger.ERROR
    compare = comparator.SimpleCompareFunc(atol=ATOL, rtol=RTOL)
    results = [comparator.IterationResult({"output": side}) for side in (candidate, reference)]
    return lambda: compare(*results)


def rivals(candidate: Array, reference: Array, gpu: bool) -> dict[str, Job]:
    jobs: dict[str, Job] = {
        "`numpy.testing.assert_allclose`": lambda: np.testing.assert_allclose(
            candidate, reference, RTOL, ATOL
        )
    }
    if importlib.util.find_spec("torch"):
        torch = importlib.import_module("torch")
        tensors = torch.from_numpy(candidate), torch.from_numpy(reference)
        close = functools.partial(torch.testing.assert_close, atol=ATOL, rtol=RTOL, check_dtype=False)
        jobs["`torch.testing.assert_close`"] = lambda: close(*tensors)
        if gpu:
            moved = [tensor.cuda() for tensor in tensors]
            jobs["`compare_outputs`, on the GPU"] = lambda: compare_outputs(*moved, atol=ATOL, rtol=RTOL)
            jobs["`.cpu()` of both"] = lambda: [tensor.cpu() for tensor in moved]
    if importlib.util.find_spec("polygraphy"):
        jobs["Polygraphy `SimpleCompareFunc`"] = polygraphy_job(candidate, reference)
    return jobs


def kibibytes(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def run_once(job: Job) -> tuple[float, float]:
    """Seconds, and the growth of the peak resident size in MiB."""
    Path("/proc/self/clear_refs").write_text("5")
    before, start = kibibytes("VmRSS"), time.perf_counter()
    job()
    return time.perf_counter() - start, max(0, kibibytes("VmHWM") - before) / 1024


def report(case: str, candidate: Array, reference: Array, others: dict[str, Job], rounds: int) -> None:
    ours: dict[str, Job] = {
        "one read pass": lambda: read_pass(candidate, reference),
        "`compare_outputs`": lambda: compare_outputs(
            candidate, reference, atol=ATOL, rtol=RTOL, allow_matching_nonfinite=True
        ),
    }
    runs: dict[str, list[tuple[float, float]]] = {name: [] for name in ours | others}
    for jobs in [ours] * rounds + [others] * 2:
        for name, job in jobs.items():
            runs[name].append(run_once(job))
    floor = min(runs["one read pass"])[0]
    for name, results in runs.items():
        seconds, memory = min(results)[0], max(memory for _, memory in results)
        print(f"| {case} | {name} | {seconds:.3f} | {seconds / floor:.2f} | {memory:.0f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mib", type=int, default=256, help="the size of a float32 array")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--no-rivals", action="store_true")
    parser.add_argument("--gpu", action="store_true")
    options = parser.parse_args()
    reference = np.random.default_rng(0).standard_normal((options.mib * 256, 1024), np.float32)
    print(f"{options.mib} MiB of float32 a side, {CORES} cores, best of {options.rounds} (rivals: of 2)\n")
    print("| Arrays | Method | Seconds | x read pass | Extra MiB |\n|---|---|--:|--:|--:|")
    for dtype in ("float32", "float16"):
        candidate = (reference * np.float32(1.001)).astype(dtype)
        others = {} if options.no_rivals else rivals(candidate, reference, options.gpu)
        report(f"{dtype}, float32", candidate, reference, others, options.rounds)
    candidate = reference * np.float32(1.001)
    candidate[:, 512:] = reference[:, 512:] = -np.inf
    report("float32, half masked", candidate, reference, {}, options.rounds)


if __name__ == "__main__":
    main()

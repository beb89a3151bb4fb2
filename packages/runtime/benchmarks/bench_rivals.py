"""compile_module beside eager PyTorch, torch.compile and Torch-TensorRT, the last two with CUDA graphs.

Each contender starts each case in a process of its own, with an empty cache (cold) and then in another with a full
one (warm). A start's clock runs from the model on the GPU, before the contender's own imports, to its first result.
The cold processes stay, and then take turns to be timed. Needs torch, transformers and timm.
"""

import argparse
import contextlib
import copy
import ctypes
import gc
import importlib
import json
import multiprocessing
import os
import signal
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import torch
from rival_cases import CASES, import_libraries, make_case
from rival_contenders import CONTENDERS, EAGER, FLOOR, OURS, Call, Setting, first_output

_TURNS, _CALLS, _WARM_UP = 5, 30, 4
Figures = dict[str, dict[str, dict[str, Any]]]


def _microseconds(call: Call) -> Iterator[float]:
    for index in range(-_WARM_UP, _CALLS):
        start = time.perf_counter()
        call()
        torch.cuda.synchronize()
        if index >= 0:
            yield 1e6 * (time.perf_counter() - start)


def _errors(setting: Setting, calls: dict[str, Call]) -> dict[str, float]:
    """Each call's relative L2 error against the module in fp32, once it has settled into its graph."""
    found = {name: [call().float() for _ in range(_WARM_UP)][-1] for name, call in calls.items()}
    inputs = {name: one.float() if one.is_floating_point() else one for name, one in setting.inputs.items()}
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        expected = first_output(copy.deepcopy(setting.module).float()(**inputs))
    return {name: float((one - expected).norm() / expected.norm()) for name, one in found.items()}


@dataclass(frozen=True)
class Start:
    case: str
    contender: str
    kind: str


def _work(start: Start, folder: Path, options: argparse.Namespace, pipe: Connection) -> None:
    """Sends its figures by contender. After a cold start, it then times a contender each time that it is told to."""
    os.setsid()
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    cache = folder / f"{start.case} {start.contender}".replace(":", "-").replace(" ", "-")
    cache.mkdir(exist_ok=True)
    with torch.device("cuda"):
        module, inputs = make_case(start.case)
    setting = Setting(module, inputs, cache, options.torch_tensorrt)
    torch.cuda.synchronize()

    began = time.perf_counter()
    started = CONTENDERS[start.contender](setting)
    started.call()
    torch.cuda.synchronize()
    figures = {start.contender: {f"{start.kind}_seconds": time.perf_counter() - began}}
    if start.kind == "warm":
        pipe.send(figures)
        return
    calls = {start.contender: started.call}
    try:
        calls |= started.finish()
    # The contender itself can still be timed.
    except Exception:
        traceback.print_exc()
        figures[start.contender]["unfinished"] = True
    for name, error in _errors(setting, calls).items():
        figures.setdefault(name, {})["error"] = error
    # Thirty of these processes wait together.
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    torch.cuda.empty_cache()
    pipe.send(figures)
    with contextlib.suppress(EOFError):
        while True:
            pipe.send(list(_microseconds(calls[pipe.recv()])))


class Workers:
    def __init__(self, folder: Path, options: argparse.Namespace) -> None:
        self._folder, self._options = folder, options
        self._processes: dict[Connection, Any] = {}
        self.figures: Figures = {case: {} for case in options.cases}
        self._timed: dict[str, dict[str, Connection]] = {case: {} for case in options.cases}

    def _launch(self, start: Start) -> Connection:
        # This process has imported the models' libraries, and has not started CUDA.
        context = multiprocessing.get_context("fork")
        ours, theirs = context.Pipe()

        def work() -> None:
            # Otherwise no worker would notice the end of this process.
            for inherited in self._processes:
                inherited.close()
            _work(start, self._folder, self._options, theirs)

        self._processes[ours] = context.Process(target=work)
        self._processes[ours].start()
        theirs.close()
        return ours

    def _stop(self, pipe: Connection) -> None:
        process = self._processes.pop(pipe)
        # The group holds its compilers.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.kill()
        process.join()

    def _collect(self, start: Start, pipe: Connection) -> bool:
        """Whether a warm start is to follow."""
        try:
            figures = pipe.recv()
        except EOFError:
            print(f"{start} failed", file=sys.stderr, flush=True)
            self._stop(pipe)
            return False
        print(start.case, figures, file=sys.stderr, flush=True)
        finished = not figures[start.contender].pop("unfinished", False)
        for name, own in figures.items():
            self.figures[start.case].setdefault(name, {}).update(own)
            self._timed[start.case].setdefault(name, pipe)
        return finished and start.kind == "cold"

    def prepare(self) -> None:
        options, deadline = self._options, time.monotonic() + self._options.limit
        waiting = [Start(case, name, "cold") for case in options.cases for name in options.contenders]
        running: dict[Any, Start] = {}
        while (waiting or running) and time.monotonic() < deadline:
            while waiting and len(running) < options.jobs:
                start = waiting.pop(0)
                running[self._launch(start)] = start
            for pipe in wait(list(running), timeout=1):
                start = running.pop(pipe)
                if self._collect(start, pipe):  # type: ignore[arg-type]
                    waiting.append(Start(start.case, start.contender, "warm"))
            # Under --limit, the cold starts matter most, since the calls are timed in them.
            waiting.sort(
                key=lambda one: 1 + options.contenders.index(one.contender) if one.kind == "warm" else 0
            )
        for start in [*running.values(), *waiting]:
            print(f"{start} was not ready in time", file=sys.stderr, flush=True)
        for pipe in running:
            self._stop(pipe)

    def time_calls(self) -> None:
        for case, pipes in self._timed.items():
            samples: dict[str, list[float]] = {name: [] for name in pipes}
            for name in list(pipes) * _TURNS:
                with contextlib.suppress(EOFError, OSError):
                    pipes[name].send(name)
                    samples[name] += pipes[name].recv()
            for name, own in samples.items():
                if len(own) == _TURNS * _CALLS:
                    self.figures[case][name]["microseconds"] = statistics.median(own)
                else:
                    print(f"{name} failed while {case} was timed", file=sys.stderr)
                    del self.figures[case][name]
            print(case, self.figures[case], file=sys.stderr, flush=True)

    def close(self) -> None:
        for pipe in list(self._processes):
            self._stop(pipe)


def _table(figures: Figures, key: str, style: str, names: list[str]) -> str:
    names = [name for name in names if any(key in own.get(name, ()) for own in figures.values())]
    rows = [[key, *names], ["---"] * (1 + len(names))]
    for case, own in figures.items():
        rows.append([case, *(format(own[n][key], style) if key in own.get(n, ()) else "" for n in names)])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def speed_ups(figures: Figures) -> dict[str, dict[str, float]]:
    """For each other contender, its time over compile_module's, in the cases that both ran."""
    ratios: dict[str, list[float]] = {}
    for own in (own for own in figures.values() if OURS in own):
        for name in own.keys() - {OURS}:
            ratios.setdefault(name, []).append(own[name]["microseconds"] / own[OURS]["microseconds"])
    return {
        name: {
            "geometric_mean": statistics.geometric_mean(own),
            "least": min(own),
            "most": max(own),
            "cases": len(own),
        }
        for name, own in sorted(ratios.items())
    }


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", default=CASES, metavar="MODEL:BATCH")
    usual = [name for name in CONTENDERS if name not in ("tuned", "bucketed")]
    parser.add_argument("--contenders", nargs="+", default=usual, choices=list(CONTENDERS))
    parser.add_argument(
        "--torch-tensorrt", type=Path, help="a folder with Torch-TensorRT and its own TensorRT"
    )
    parser.add_argument(
        "--jobs", type=int, default=1, help="starts at a time; more are sooner done, and each slower"
    )
    parser.add_argument("--limit", type=float, default=float("inf"), help="seconds for all the starts")
    parser.add_argument("--wait-for", type=Path, help="time the calls only once this file exists")
    parser.add_argument("--json", type=Path, help="write the figures here, for bench_chart.py")
    return parser.parse_args()


def _report(figures: Figures, options: argparse.Namespace) -> None:
    figures = {case: figures[case] for case in [*CASES, *figures] if case in figures}
    results = {
        "hardware": torch.cuda.get_device_name(),
        "versions": {
            name: importlib.import_module(name).__version__ for name in ("torch", "transformers", "timm")
        },
        "jobs": options.jobs,
        "rivals": figures,
        "speed_ups": speed_ups(figures),
    }
    columns = {"microseconds": ",.0f", "error": ".1e", "cold_seconds": ".1f", "warm_seconds": ".2f"}
    for key, style in columns.items():
        print(_table(figures, key, style, [*options.contenders, EAGER, FLOOR]))
    print(json.dumps(results["speed_ups"], indent=1), flush=True)
    if options.json:
        options.json.write_text(json.dumps(results, indent=1) + "\n")


def main() -> None:
    options = _arguments()
    # Asked in the usual way, whether there is a GPU starts CUDA, which a fork cannot use.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    import_libraries()
    with tempfile.TemporaryDirectory() as folder:
        workers = Workers(Path(folder), options)
        try:
            workers.prepare()
            print("prepared", file=sys.stderr, flush=True)
            while options.wait_for and not options.wait_for.exists():
                time.sleep(0.1)
            workers.time_calls()
            _report(workers.figures, options)
        finally:
            workers.close()


if __name__ == "__main__":
    main()

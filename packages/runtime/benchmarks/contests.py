"""Starts each contender of each case in a process of its own, cold and then warm, and times the cold ones in turns.

A case is timed once all its contenders have started, while the other processes are paused. Its processes then end, so
that the GPU holds only a few cases at a time.
"""

import argparse
import contextlib
import ctypes
import gc
import itertools
import multiprocessing
import os
import re
import signal
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import torch

# The seconds for which the processes have been paused. They share it.
_paused = multiprocessing.RawValue(ctypes.c_double)
Figures = dict[str, dict[str, dict[str, Any]]]


@dataclass(frozen=True)
class Start:
    case: str
    contender: str
    kind: str


Work = Callable[[Start, Path, argparse.Namespace, Connection], None]
"""With the contender's cache folder. It calls `wait_for_turn`, sends its figures by contender, and after a cold start
calls `take_turns`.
"""


def clock() -> float:
    """In seconds. It stands still while this process is paused."""
    return time.perf_counter() - float(_paused.value)


def _microseconds(call: Callable[[], object], count: int, warm_up: int) -> Iterator[float]:
    for index in range(-warm_up, count):
        start = time.perf_counter()
        call()
        torch.cuda.synchronize()
        if index >= 0:
            yield 1e6 * (time.perf_counter() - start)


def wait_for_turn(start: Start, pipe: Connection) -> None:
    """Call it just before a start's clock. Processes that start CUDA together hold each other up for seconds."""
    if start.kind == "warm":
        pipe.send("ready")
        pipe.recv()


def take_turns(
    pipe: Connection, figures: object, calls: Mapping[str, Callable[[], object]], count: int, warm_up: int
) -> None:
    """Sends `figures`, and then times one of `calls` each time that it is told to."""
    # Many of these processes wait together.
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    torch.cuda.empty_cache()
    pipe.send(figures)
    with contextlib.suppress(EOFError):
        while True:
            pipe.send(list(_microseconds(calls[pipe.recv()], count, warm_up)))


class Workers:
    def __init__(self, folder: Path, options: argparse.Namespace, work: Work) -> None:
        self._folder, self._options, self._work = folder, options, work
        self._processes: dict[Connection, Any] = {}
        self._cached: list[Start] = []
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
            os.setsid()
            torch.set_grad_enabled(False)
            torch.set_num_threads(1)
            cache = self._folder / re.sub("[: ]", "-", f"{start.case} {start.contender}")
            cache.mkdir(exist_ok=True)
            self._work(start, cache, self._options, theirs)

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
        """Whether the contender has finished its work."""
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
            if start.kind == "cold":
                self._timed[start.case].setdefault(name, pipe)
        return finished

    @contextlib.contextmanager
    def _alone(self, pipes: Collection[Connection]) -> Iterator[None]:
        """Pauses every other process, with its compilers."""

        def send(number: int) -> None:
            for pipe in self._processes.keys() - pipes:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(self._processes[pipe].pid, number)

        began = time.perf_counter()
        send(signal.SIGSTOP)
        try:
            yield
        finally:
            _paused.value += time.perf_counter() - began
            send(signal.SIGCONT)

    def _has_room(self, running: int) -> bool:
        return bool(running < self._options.jobs)

    def start_cold(self) -> None:
        """Times each case's calls too."""
        options, deadline = self._options, time.monotonic() + self._options.limit
        waiting = [Start(case, name, "cold") for case in options.cases for name in options.contenders]
        running: dict[Any, Start] = {}
        while (waiting or running) and time.monotonic() < deadline:
            while waiting and self._has_room(len(running)):
                start = waiting.pop(0)
                running[self._launch(start)] = start
            for pipe in wait(list(running), timeout=1):
                start = running.pop(pipe)
                if self._collect(start, pipe):  # type: ignore[arg-type]
                    self._cached.append(start)
            for case in self._timed.keys() - {start.case for start in (*waiting, *running.values())}:
                self._time_calls(case)
        for start in [*running.values(), *waiting]:
            print(f"{start} was not ready in time", file=sys.stderr, flush=True)
        for pipe in running:
            self._stop(pipe)
        for case in list(self._timed):
            self._time_calls(case)

    def start_warm(self) -> None:
        """After every cold start. They set up side by side, and then run their clocks one at a time."""
        starts = [Start(one.case, one.contender, "warm") for one in self._cached]
        for first in range(0, len(starts), self._options.jobs):
            pipes = {self._launch(start): start for start in starts[first : first + self._options.jobs]}
            for pipe in pipes:
                wait([pipe])
            for pipe, start in pipes.items():
                with self._alone([pipe]):
                    with contextlib.suppress(EOFError, OSError):
                        pipe.send(pipe.recv())
                    self._collect(start, pipe)
                    if pipe in self._processes:
                        self._stop(pipe)

    def _time_calls(self, case: str) -> None:
        pipes = self._timed.pop(case)
        samples: dict[str, list[list[float]]] = {name: [] for name in pipes}
        with self._alone(pipes.values()):
            for name in list(pipes) * self._options.turns:
                with contextlib.suppress(EOFError, OSError):
                    pipes[name].send(name)
                    samples[name].append(pipes[name].recv())
        for name, own in samples.items():
            if len(own) == self._options.turns:
                self.figures[case][name]["microseconds"] = statistics.median(itertools.chain(*own))
            else:
                print(f"{name} failed while {case} was timed", file=sys.stderr)
                del self.figures[case][name]
        print(case, self.figures[case], file=sys.stderr, flush=True)
        for pipe in set(pipes.values()):
            self._stop(pipe)

    def close(self) -> None:
        for pipe in list(self._processes):
            self._stop(pipe)


def table(figures: Figures, key: str, style: str, names: list[str]) -> str:
    names = [name for name in names if any(key in own.get(name, ()) for own in figures.values())]
    rows = [[key, *names], ["---"] * (1 + len(names))]
    for case, own in figures.items():
        rows.append([case, *(format(own[n][key], style) if key in own.get(n, ()) else "" for n in names)])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def speed_ups(figures: Figures, ours: str) -> dict[str, dict[str, float]]:
    """For each other contender, its time over that of `ours`, in the cases that both ran."""
    ratios: dict[str, list[float]] = {}
    for own in (own for own in figures.values() if ours in own):
        for name in own.keys() - {ours}:
            ratios.setdefault(name, []).append(own[name]["microseconds"] / own[ours]["microseconds"])
    return {
        name: {
            "geometric_mean": statistics.geometric_mean(own),
            "least": min(own),
            "most": max(own),
            "cases": len(own),
        }
        for name, own in sorted(ratios.items())
    }


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--jobs", type=int, default=1, help="starts at a time; more are sooner done, and each slower"
    )
    parser.add_argument(
        "--limit",
        type=float,
        default=float("inf"),
        help="seconds for the cold starts",
    )
    parser.add_argument("--turns", type=int, default=5, help="how often each contender is timed in a case")
    parser.add_argument("--json", type=Path, help="write the figures here")


def hold_contest(options: argparse.Namespace, work: Work, import_libraries: Callable[[], None]) -> Figures:
    # Asked in the usual way, whether there is a GPU starts CUDA, which a fork cannot use.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    import_libraries()
    with tempfile.TemporaryDirectory() as folder:
        workers = Workers(Path(folder), options, work)
        try:
            workers.start_cold()
            workers.start_warm()
            return workers.figures
        finally:
            workers.close()

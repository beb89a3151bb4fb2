"""The progress of an export and a build on a terminal, and the builder's cancellation by Ctrl-C."""

import contextlib
import logging
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, Self

from tensoracle.core import _native
from tensoracle.core.progress import can_draw
from tensoracle.core.terminal import printable, show_status
from tensoracle.runtime.backend.library import trt
from tensoracle.runtime.backend.log import shielded

_log = logging.getLogger("tensoracle")
_REDRAW_SECONDS = 0.25


def _keep_drawing(finished: threading.Event, line: Callable[[float], str]) -> None:
    start, drawn = time.monotonic(), False
    while not finished.wait(_REDRAW_SECONDS):
        show_status(line(time.monotonic() - start))
        drawn = True
    if drawn:
        show_status("")


@contextlib.contextmanager
def show_stage(name: str) -> Iterator[Callable[[str], None]]:
    """Yields the function to call with each stage of an export. A terminal shows it; elsewhere it is logged."""
    if not can_draw():
        yield lambda stage: _log.info("exporting %s: %s", name, stage)
        return
    stages, finished = [""], threading.Event()

    def line(seconds: float) -> str:
        return f"exporting {printable(name)}: {seconds:.0f} s, {stages[-1]}"

    drawer = threading.Thread(target=_keep_drawing, args=(finished, line), daemon=True)
    drawer.start()
    try:
        yield stages.append
    finally:
        finished.set()
        drawer.join()


def show_step(words: str) -> None:
    """One step of several builds, on a line of its own above their progress. With no terminal it is logged."""
    if can_draw():
        print(printable(words), file=sys.stderr, flush=True)
    else:
        _log.info("%s", words)


class BuildProgress:
    """While it is entered, `monitor` is an IProgressMonitor for one build.

    Python would raise KeyboardInterrupt inside one of TensorRT's callbacks, where the bindings swallow it. So the
    signal is only noted here, the builder is told to stop, and the signal is delivered again on the way out.
    """

    def __init__(self, name: str) -> None:
        self._name = printable(name)
        self._phases: dict[str, tuple[int, int]] = {}
        self._interrupted = False
        self._finished = threading.Event()
        self._drawer = threading.Thread(target=_keep_drawing, args=(self._finished, self._line), daemon=True)
        self._previous_handler: Any = None

    def __enter__(self) -> Self:
        self.monitor = self._make_monitor()
        if threading.current_thread() is threading.main_thread() and callable(
            signal.getsignal(signal.SIGINT)
        ):
            self._previous_handler = signal.signal(signal.SIGINT, self._note_interrupt)
        if can_draw():
            self._drawer.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._finished.set()
        if self._drawer.ident is not None:
            self._drawer.join()
        if self._previous_handler is not None:
            signal.signal(signal.SIGINT, self._previous_handler)
        if self._interrupted:
            self._previous_handler(signal.SIGINT, None)

    def _note_interrupt(self, number: int, frame: FrameType | None) -> None:
        self._interrupted = True

    def _phase_start(self, phase: str, parent: str | None, steps: int) -> None:
        self._phases[phase] = (0, steps)

    def _step_complete(self, phase: str, step: int) -> bool:
        if phase in self._phases:
            self._phases[phase] = (step + 1, self._phases[phase][1])
        return not (self._interrupted or _native.is_exiting())

    def _make_monitor(self) -> Any:
        class Monitor(trt.IProgressMonitor):  # type: ignore[misc]
            phase_start = shielded(self._phase_start)
            step_complete = shielded(self._step_complete)
            phase_finish = shielded(lambda phase: self._phases.pop(phase, None))

        return Monitor()

    def _line(self, seconds: float) -> str:
        line = f"building {self._name}: {seconds:.0f} s"
        for phase, (done, steps) in list(self._phases.items())[-1:]:
            line += f", {printable(phase).lower()} {done}/{steps}"
        return line

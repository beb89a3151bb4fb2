"""Wakes the threads that wait for a batch one after another.

Woken at once, they queue for the GIL, which then stands idle while each is woken a second time. In a relay each
wakes the next before it goes on, so that the next one's waking overlaps its own work.
"""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future

from tensoracle.runtime.serving.request import Results

_RUNNERS = 2
# A signal can make a thread drop the baton, so no sleeper relies on it for longer.
_LONGEST_SLEEP = 1.0


class RelayFuture(Future[Results]):
    """Whoever settles it must then call `wake`."""

    _gate: "threading.Lock | None" = None
    _sleeping = False
    _behind: "deque[RelayFuture] | None" = None

    def result(self, timeout: float | None = None) -> Results:
        gate = threading.Lock()
        gate.acquire()
        # Only the first thread to ask takes part.
        if vars(self).setdefault("_gate", gate) is not gate:
            return super().result(timeout)
        deadline = None if timeout is None else time.monotonic() + timeout
        try:
            self._sleeping = True
            while not self.done():
                left = (
                    _LONGEST_SLEEP if deadline is None else min(deadline - time.monotonic(), _LONGEST_SLEEP)
                )
                if left <= 0 or gate.acquire(timeout=left):
                    break
        finally:
            self._sleeping = False
            behind, self._behind = self._behind, None
            if behind:
                _pass_on(behind)
        return super().result(0)


def _pass_on(line: deque[RelayFuture]) -> None:
    while True:
        try:
            future = line.popleft()
        except IndexError:
            return
        # In this order: a thread that is still asleep after the first step is sure to see the line.
        future._behind = line
        if future._sleeping and future._gate is not None:
            # A future that is cancelled twice is woken twice.
            with contextlib.suppress(RuntimeError):
                future._gate.release()
            return
        future._behind = None


def wake(futures: Iterable[object]) -> None:
    """For futures that are settled."""
    line = deque(future for future in futures if isinstance(future, RelayFuture) and future._sleeping)
    for _ in range(_RUNNERS):
        if line:
            _pass_on(line)

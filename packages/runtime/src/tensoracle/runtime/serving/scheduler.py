"""The threads of a Batcher, and when they start a batch."""

import contextlib
import math
import os
import threading
import time
from collections import Counter
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass

from tensoracle.core import StateError, TensoracleError, _native
from tensoracle.runtime.running.execution import Execution
from tensoracle.runtime.serving.delivery import Answer, deliver, still_wanted
from tensoracle.runtime.serving.errors import QueueFullError, RequestTimeoutError
from tensoracle.runtime.serving.served_engine import EXECUTIONS, Request, ServedEngine, rows_of
from tensoracle.runtime.serving.waiting import Waiting

_ENDS = ("completed", "failed", "cancelled", "timed_out", "refused")
# How long a caller looks after its lone request, and how long it waits for the GPU before it lets others work.
_WATCH_SECONDS, _GLANCE_SECONDS = 5e-3, 50e-6


@dataclass(frozen=True)
class BatcherStatistics:
    """The requests that wait now, and counts of requests and batches since the start."""

    queue_depth: int
    completed: int
    failed: int
    cancelled: int
    timed_out: int
    refused: int
    """Because the queue was full."""
    batch_sizes: Mapping[int, int]
    """How many batches had each number of the callers' rows."""
    padding: float
    """The share of the batches' input elements that no caller sent."""


@dataclass(eq=False)
class _Batch:
    """Requests that have left the queue, and the execution that they hold."""

    requests: list[Request]
    execution: Execution
    started: _native.StartedCall | None = None


def _restored(request: Request, answer: Answer) -> Answer:
    if request.restore is None or isinstance(answer, BaseException):
        return answer
    try:
        return {name: request.restore(array) for name, array in answer.items()}
    except Exception as error:
        return error


def _answers(
    batch: Sequence[Request], execution: Execution, started: _native.StartedCall | None = None
) -> list[Answer]:
    try:
        return list(batch[0].served.run(batch, execution, started))
    except Exception as error:
        if len(batch) == 1:
            return [error]
    # Only trying each shows whose fault it was.
    return [answer for request in batch for answer in _answers([request], execution)]


class Scheduler:
    def __init__(self, served: ServedEngine, max_queue: int) -> None:
        self.served = served
        self._max_queue = max_queue
        self._process = os.getpid()
        # Reentrant, since the garbage collector may call `stop` on any thread.
        self._lock = threading.RLock()
        self._work, self._drained = threading.Condition(self._lock), threading.Condition(self._lock)
        self._waiting = Waiting()
        self._running = 0
        # The batch that a caller has started, and when a thread of these takes it over.
        self._watched: _Batch | None = None
        self._watched_until = math.inf
        self._closed = False
        self._counts: Counter[str] = Counter()
        self._batch_sizes: Counter[int] = Counter()
        # The one more hands out answers, and watches the deadlines, while the others wait for the GPU.
        self._threads = [
            threading.Thread(target=self._serve, name="tensoracle-batcher", daemon=True)
            for _ in range(EXECUTIONS + 1)
        ]
        for thread in self._threads:
            thread.start()

    def check_open(self) -> None:
        if os.getpid() != self._process:
            raise StateError(
                "this Batcher belongs to the process that this one was forked from", kind="forked"
            )
        if self._closed:
            raise StateError("this Batcher is closed", kind="closed")

    def add(self, request: Request, timeout: float | None) -> bool:
        """False if the engine was swapped since it accepted the request."""
        deadline = None if timeout is None else time.monotonic() + timeout
        with self._lock:
            if self._closed:
                self.check_open()
            if request.served is not self.served:
                return False
            if len(self._waiting) >= self._max_queue:
                self._counts["refused"] += 1
                raise QueueFullError(
                    f"{self._max_queue} requests are waiting, which is max_queue; try again later",
                    kind="full",
                )
            could_start = self._may_start()
            self._waiting.add(request, deadline)
            request.served.pending += 1
            is_urgent = deadline is not None and deadline == self._waiting.next_deadline()
            if is_urgent or (not could_start and self._may_start()):
                self._work.notify()
        return True

    def withdraw(self, request: Request) -> bool:
        """False if it has left the queue."""
        with self._lock:
            if not self._waiting.remove(request):
                return False
            self._counts["cancelled"] += 1
            self._release(request.served, 1)
        return True

    def _may_start(self) -> bool:
        """A batch never waits for company while the GPU is idle. A second one beside it must be worth its launch."""
        if not self._waiting.rows or self._running >= EXECUTIONS:
            return False
        return not self._running or self._waiting.rows >= self._waiting.oldest().route.capacity

    def _release(self, served: ServedEngine, count: int) -> None:
        served.pending -= count
        if not served.pending and (self._closed or served is not self.served):
            self._drained.notify_all()
            self._work.notify_all()
        elif self._may_start():
            self._work.notify()

    def _start(self) -> _Batch:
        batch = self._waiting.take_batch()
        self._running += 1
        if self._may_start() or self._waiting.next_deadline() is not None:
            self._work.notify()
        return _Batch(batch, batch[0].served.idle.pop())

    def _count(self, batch: Sequence[Request], answers: Sequence[Answer]) -> None:
        counts, route = self._counts, batch[0].route
        rows = rows_of(batch)
        failed = sum([isinstance(answer, BaseException) for answer in answers])
        self._batch_sizes[rows] += 1
        counts["completed"] += len(batch) - failed
        counts["failed"] += failed
        counts["sent"] += sum([request.route.elements for request in batch])
        counts["run"] += route.size_for(rows) * route.padded_row_elements

    def _run(self, work: _Batch, *, by_caller: bool = False) -> None:
        taken, execution = work.requests, work.execution
        served, batch = taken[0].served, [request for request in taken if still_wanted(request)]
        answers: list[Answer] = []
        try:
            answers = list(map(_restored, batch, _answers(batch, execution, work.started))) if batch else []
        except BaseException as error:
            # Ctrl-C, on a caller's thread.
            answers = [error] * len(batch)
            raise
        finally:
            with self._lock:
                self._running -= 1
                served.idle.append(execution)
                self._counts["cancelled"] += len(taken) - len(batch)
                if batch:
                    self._count(batch, answers)
                self._release(served, len(taken))
            deliver(batch, answers, by_caller=by_caller)

    def _start_if_alone(self, request: Request, *, watched: bool) -> _Batch | None:
        if self._running or os.getpid() != self._process:
            return None
        with self._lock:
            if self._running or len(self._waiting) != 1 or self._waiting.oldest() is not request:
                return None
            if (deadline := self._waiting.next_deadline()) is not None and deadline <= time.monotonic():
                return None
            work = self._start()
            self._watched = work if watched else None
            return work

    def run_if_alone(self, request: Request) -> None:
        """On the thread that is about to wait for it, which saves waking two threads in turn."""
        if work := self._start_if_alone(request, watched=False):
            self._run(work, by_caller=True)

    def watch_if_alone(self, request: Request) -> Generator[None, None, None]:
        """`run_if_alone`, for a caller that must not be held up: it yields while the GPU works.

        If that takes long, or the caller closes it or does not come back, one of the threads finishes the request.
        """
        if (work := self._start_if_alone(request, watched=True)) is None:
            return
        try:
            # The thread that takes it over meets the error again, and reports it.
            with contextlib.suppress(TensoracleError):
                work.started = request.served.start(work.requests, work.execution)
                if not work.started:
                    return
                self._hand_over(work, _WATCH_SECONDS)
                # Always once, or a task that calls a quick engine again and again would keep its loop to itself.
                yield
                while self._watched is work and not work.execution._native.wait(_GLANCE_SECONDS):
                    yield
                if self._take_watched(work):
                    self._run(work, by_caller=True)
        finally:
            self._hand_over(work, 0)

    def _hand_over(self, work: _Batch, seconds: float) -> None:
        with self._lock:
            if self._watched is work:
                self._watched_until = time.monotonic() + seconds
                self._work.notify()

    def _take_watched(self, work: _Batch | None) -> _Batch | None:
        with self._lock:
            if self._watched is not work:
                return None
            self._watched, self._watched_until = None, math.inf
            return work

    def _serve(self) -> None:
        while self._serve_once():
            pass

    def _serve_once(self) -> bool:
        """A function of its own, so that an idle thread holds no request."""
        with self._lock:
            while True:
                now = time.monotonic()
                expired, is_due = self._waiting.take_expired(now), self._watched_until <= now
                if expired or is_due or self._may_start():
                    break
                if self._closed and not self._waiting and not self._watched:
                    return False
                deadline = min(self._waiting.next_deadline() or math.inf, self._watched_until)
                self._work.wait(None if deadline == math.inf else min(deadline - now, 3600))
            for request in expired:
                self._counts["timed_out"] += 1
                self._release(request.served, 1)
            work = None if expired else self._take_watched(self._watched) if is_due else self._start()
        if work:
            self._run(work)
        else:
            expired = [request for request in expired if still_wanted(request)]
            deliver(
                expired, [RequestTimeoutError("the request's time ran out in the queue") for _ in expired]
            )
        return True

    def _retire(self, served: ServedEngine) -> None:
        with self._lock:
            self._drained.wait_for(lambda: not served.pending)
        served.close()

    def swap(self, served: ServedEngine) -> None:
        try:
            with self._lock:
                self.check_open()
                served, self.served = self.served, served
        finally:
            self._retire(served)

    def stop(self) -> None:
        """The threads end when they have finished what was accepted."""
        if os.getpid() != self._process:
            return
        with self._lock:
            self._closed = True
            self._work.notify_all()

    def close(self) -> None:
        if os.getpid() != self._process:
            return
        self.stop()
        # A future's callback may be the caller. It cannot wait for its own thread, nor for another such one.
        if threading.current_thread() in self._threads:
            threading.Thread(target=self.close, name="tensoracle-batcher-close", daemon=True).start()
            return
        for thread in self._threads:
            thread.join()
        self._retire(self.served)

    def statistics(self) -> BatcherStatistics:
        with self._lock:
            counts = self._counts
            return BatcherStatistics(
                queue_depth=len(self._waiting),
                **{end: counts[end] for end in _ENDS},
                batch_sizes=dict(sorted(self._batch_sizes.items())),
                padding=1 - counts["sent"] / counts["run"] if counts["run"] else 0.0,
            )

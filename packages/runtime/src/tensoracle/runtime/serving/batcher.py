"""Joins the requests of many callers into batches."""

import contextlib
import numbers
import time
import weakref
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any, Self

from tensoracle.core import ArgumentError
from tensoracle.runtime.running.engine import Engine
from tensoracle.runtime.running.execution import Pad
from tensoracle.runtime.serving.scheduler import BatcherStatistics, Scheduler
from tensoracle.runtime.serving.served_engine import Request, Results, ServedEngine


class _Ticket(Future[Results]):
    """Cancelling it frees its place at once. It does not keep its request's arrays alive."""

    scheduler: Scheduler
    request: "weakref.ref[Request]"

    def cancel(self) -> bool:
        if not super().cancel():
            return False
        if (request := self.request()) is not None and self.scheduler.withdraw(request):
            # Only this tells `concurrent.futures.wait`.
            self.set_running_or_notify_cancel()
        return True

    def result(self, timeout: float | None = None) -> Results:
        if (request := self.request()) is not None:
            if timeout is None:
                self.scheduler.run_if_alone(request)
            elif timeout > 0:
                deadline = time.monotonic() + timeout
                with contextlib.closing(self.scheduler.watch_if_alone(request)) as turns:
                    for _ in turns:
                        if time.monotonic() >= deadline:
                            break
                timeout = deadline - time.monotonic()
        return super().result(timeout)


def _positive(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < 1:
        raise ArgumentError(f"{name} is {value!r}; it must be a whole number, 1 or more")
    return int(value)


class Batcher:
    """Runs the requests of many threads or tasks in batches. The first axis is the rows.

    Requests are joined only if the engine is proved to compute each row alone; otherwise each runs by itself.
    `pad` gives the value that fills an input up to the next bucket, or on a range to the next power of two. Without
    it only requests of one shape are joined. `max_batch` limits a batch's rows, and `max_queue` the requests that
    wait. `cast` is that of `Execution.run`. The engine stays the caller's, and may be closed at any time. Its
    buckets are warmed up here.

    Raises SignatureError for an engine with a shape tensor, or with an output that has no rows; and
    ArgumentError for a `pad` whose values would reach an answer.
    """

    def __init__(
        self,
        engine: Engine,
        *,
        pad: Pad | None = None,
        max_batch: int | None = None,
        max_queue: int = 4096,
        cast: bool = False,
    ) -> None:
        limit = _positive("max_queue", max_queue)
        rows = None if max_batch is None else _positive("max_batch", max_batch)
        values = {} if pad is None else dict(pad) if isinstance(pad, Mapping) else {"*": pad}
        self._settings = (values, rows, bool(cast))
        self._scheduler = Scheduler(ServedEngine(engine, *self._settings), limit)
        weakref.finalize(self, self._scheduler.stop)

    def _add(self, inputs: Mapping[str, Any], timeout: float | None, future: Any) -> Request:
        if timeout is not None and not (isinstance(timeout, numbers.Real) and timeout >= 0):
            raise ArgumentError(f"timeout is {timeout!r}; it must be a number of seconds, 0 or more")
        scheduler = self._scheduler
        scheduler.check_open()
        while True:
            request = scheduler.served.accept(inputs)
            request.future = future
            if scheduler.add(request, timeout):
                return request

    def submit(self, inputs: Mapping[str, Any], *, timeout: float | None = None) -> Future[Results]:
        """Queues a copy of `inputs`. The future gives their rows of every output, as arrays of their kind.

        If its batch has not begun within `timeout` seconds, it fails with RequestTimeoutError.
        Raises ArgumentError for a bad request, QueueFullError, and StateError after `close`.
        """
        ticket = _Ticket()
        ticket.scheduler = self._scheduler
        ticket.request = weakref.ref(self._add(inputs, timeout, ticket))
        return ticket

    async def run(self, inputs: Mapping[str, Any], *, timeout: float | None = None) -> Results:
        """`submit`, for asyncio. Cancelling the task, as `asyncio.timeout` does, frees the request's place."""
        # It takes long to import, and a caller of this has done so.
        import asyncio

        future: asyncio.Future[Results] = asyncio.get_running_loop().create_future()
        request = self._add(inputs, timeout, future)
        try:
            with contextlib.closing(self._scheduler.watch_if_alone(request)) as turns:
                for _ in turns:
                    await asyncio.sleep(0)
            return await future
        except asyncio.CancelledError:
            future.cancel()
            self._scheduler.withdraw(request)
            raise

    def swap(self, engine: Engine) -> None:
        """Gives new requests to `engine`, and returns once the earlier engine has answered all that it accepted.

        If `engine` cannot be served, it raises what the constructor does and nothing changes.
        """
        self._scheduler.check_open()
        self._scheduler.swap(ServedEngine(engine, *self._settings))

    @property
    def statistics(self) -> BatcherStatistics:
        return self._scheduler.statistics()

    def close(self) -> None:
        """Refuses new requests, finishes the accepted ones, and frees the executions. Closing again does nothing."""
        self._scheduler.close()

    def __enter__(self) -> Self:
        self._scheduler.check_open()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

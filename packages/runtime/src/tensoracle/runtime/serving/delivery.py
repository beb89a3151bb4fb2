"""Handing answers to their callers' futures."""

import contextlib
from collections.abc import Iterable
from concurrent.futures import Future
from typing import Any

from tensoracle.runtime.serving.served_engine import Request, Results

Answer = Results | BaseException


def still_wanted(request: Request) -> bool:
    """Call it once, when the request leaves the queue. After that a caller's thread cannot cancel it."""
    future = request.future
    return future.set_running_or_notify_cancel() if isinstance(future, Future) else True


def _settle(pairs: Iterable[tuple[Any, Answer]]) -> None:
    for future, answer in pairs:
        if not future.done():
            (future.set_exception if isinstance(answer, BaseException) else future.set_result)(answer)


def deliver(requests: Iterable[Request], answers: Iterable[Answer], *, by_caller: bool = False) -> None:
    """Each event loop is woken once, however many of the requests are its own, or not at all `by_caller`."""
    by_loop: dict[Any, list[tuple[Any, Answer]]] = {}
    for request, answer in zip(requests, answers, strict=True):
        future, request.future = request.future, None
        if future is not None:
            loop = None if by_caller or isinstance(future, Future) else future.get_loop()
            by_loop.setdefault(loop, []).append((future, answer))
    for loop, pairs in by_loop.items():
        if loop is None:
            _settle(pairs)
        else:
            # A loop that has closed has nobody left to tell.
            with contextlib.suppress(RuntimeError):
                loop.call_soon_threadsafe(_settle, pairs)

"""The progress of long work, drawn on stderr if that is a terminal."""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar

from tensoracle.core.terminal import format_size, show_status

_DRAW_EVERY_SECONDS = 0.1
_BAR_WIDTH = 25
bars_wanted = ContextVar("bars_wanted", default=True)
"""A command's --quiet clears it."""


def can_draw() -> bool:
    """Whether a line of progress may be drawn on stderr."""
    terminal = sys.stderr is not None and sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
    return terminal and bars_wanted.get()


@contextlib.contextmanager
def progress_bar(activity: str = "") -> Iterator[Callable[[int, int], None]]:
    """Yields the function to call with the bytes done and the total. The bar is erased at the end."""
    if not can_draw():
        yield lambda done, total: None
        return
    start, drawn = time.monotonic(), -float("inf")

    def draw(done: int, total: int) -> None:
        nonlocal drawn
        now = time.monotonic()
        if done < total and now - drawn < _DRAW_EVERY_SECONDS:
            return
        drawn = now
        bar = "#" * (_BAR_WIDTH * done // total if total else _BAR_WIDTH)
        speed = f", {format_size(done / (now - start))}/s" if now - start >= 1 else ""
        show_status(f"[{bar:{_BAR_WIDTH}}] {format_size(done)} of {format_size(total)}{speed} {activity}")

    try:
        yield draw
    finally:
        show_status("")

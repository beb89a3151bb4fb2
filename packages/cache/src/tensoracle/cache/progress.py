"""The progress of a transfer: a bar on a terminal, and lines in the log."""

import contextlib
import logging
import sys
import time
from collections.abc import Callable, Iterator

from tensoracle.core.terminal import format_size, printable

_log = logging.getLogger("tensoracle")
_LOG_EVERY_SECONDS = 10


@contextlib.contextmanager
def _bar(activity: str, total: int) -> Iterator[Callable[[int], None]]:
    if not (sys.stderr and sys.stderr.isatty()):
        yield lambda done: None
        return
    from rich import progress
    from rich.console import Console

    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(binary_units=True),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
    )
    console = Console(stderr=True)
    with progress.Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(activity, total=total)
        yield lambda done: bar.update(task, completed=done)


@contextlib.contextmanager
def transfer(activity: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yields the function to call with the size of each block that is done."""
    activity, done, logged = printable(activity), 0, time.monotonic()
    _log.info("%s (%s)", activity, format_size(total))
    with _bar(activity, total) as show:

        def advance(size: int) -> None:
            nonlocal done, logged
            done += size
            show(done)
            if time.monotonic() - logged >= _LOG_EVERY_SECONDS:
                logged = time.monotonic()
                _log.info("still %s: %s of %s", activity, format_size(done), format_size(total))

        yield advance

"""The progress of a transfer: a bar on a terminal, and lines in the log."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator

from tensoracle.core.progress import progress_bar
from tensoracle.core.terminal import format_size, printable

_log = logging.getLogger("tensoracle")
_LOG_EVERY_SECONDS = 10


@contextlib.contextmanager
def transfer(activity: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yields the function to call with the size of each block that is done."""
    activity, done, logged = printable(activity), 0, time.monotonic()
    _log.info("%s (%s)", activity, format_size(total))
    with progress_bar(activity) as show:

        def advance(size: int) -> None:
            nonlocal done, logged
            done += size
            show(done, total)
            if time.monotonic() - logged >= _LOG_EVERY_SECONDS:
                logged = time.monotonic()
                _log.info("still %s: %s of %s", activity, format_size(done), format_size(total))

        yield advance

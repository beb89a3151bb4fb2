"""TensorRT's messages: into `logging`, and into the error that a failed call raises."""

import functools
import logging
import re
import threading
from collections.abc import Callable, Sequence
from typing import Any, Self

from tensoracle.core import _native

_log = logging.getLogger("tensoracle.tensorrt")
# By ILogger.Severity. TensorRT's information is a builder's diary, so it counts as debugging.
_LEVELS = (logging.CRITICAL, logging.ERROR, logging.WARNING, logging.DEBUG, logging.DEBUG - 5)
# The ONNX parser says so of every int64 input and output. A call with another type is refused in any case.
# It also remarks on each empty constant, such as the shape of a scalar.
_HARMLESS = ("has Int64 binding.", "Overriding data to nullptr")
# It only warns that it takes uint8 for int8, which cuts off the upper half of the values.
UINT8_AS_INT8 = "Defaulting to INT8 instead"
# TensorRT gives no error code to Python. It says "OutOfMemory", or passes on CUDA's words or name.
_OUT_OF_MEMORY = re.compile("out.?of.?memory", re.IGNORECASE)

# For a call whose failure is raised or handled, and for one that only probes.
ERRORS = (logging.ERROR,)
COMPLAINTS = (logging.ERROR, logging.WARNING)


class _Thread(threading.local):
    collector: "Errors | None" = None


_thread = _Thread()


class Errors:
    """Collects the errors that TensorRT reports on this thread. The levels in `quiet` are logged as debugging.

    So are the warnings that start with one of `expected`.
    """

    __slots__ = ("_outer", "expected", "messages", "quiet", "totals")

    def __init__(self, *, quiet: Sequence[int] = (), expected: tuple[str, ...] = ()) -> None:
        self.messages: list[str] = []
        self.quiet, self.expected = quiet, expected
        self.totals = ""
        """The sizes that a builder logs."""

    def __enter__(self) -> Self:
        self._outer, _thread.collector = _thread.collector, self
        return self

    def __exit__(self, *exception: object) -> None:
        _thread.collector = self._outer

    def kind(self, otherwise: str = "") -> str:
        """The `kind` for the error that reports them."""
        is_shortage = any(map(_OUT_OF_MEMORY.search, self.messages))
        return "out_of_memory" if is_shortage else otherwise

    def explain(self, summary: str) -> str:
        """`summary`, followed by TensorRT's own words."""
        return (
            "\n  ".join([f"{summary}:", *self.messages])
            if self.messages
            else f"{summary}, and gave no reason"
        )


def shielded(function: Callable[..., object]) -> Any:
    """`function` as a method for TensorRT to call. Its exception is raised once TensorRT has returned.

    The bindings swallow an exception, and Ctrl-C raises one in whichever code runs next. They also run signal
    handlers themselves, just after looking the method up, so the look-up does that first.
    """
    return property(
        functools.partial(_native.after_signals, functools.partial(_native.call_shielded, function))
    )


def _record(severity: Any, message: str) -> None:
    level = logging.DEBUG if message.endswith(_HARMLESS) else _LEVELS[int(severity)]
    level = logging.ERROR if UINT8_AS_INT8 in message else level
    collector = _thread.collector
    if collector is not None:
        if level >= logging.ERROR:
            collector.messages.append(message)
        elif message.startswith("Total "):
            collector.totals += f"{message}\n"
        is_expected = level == logging.WARNING and message.startswith(collector.expected)
        level = logging.DEBUG if level in collector.quiet or is_expected else level
    _log.log(level, "%s", message)


def make_logger(module: Any) -> Any:
    """The one ILogger of the process: TensorRT ignores any later one."""

    class Logger(module.ILogger):  # type: ignore[misc]
        log = shielded(_record)

    return Logger()

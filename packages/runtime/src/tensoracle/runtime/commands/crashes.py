"""Ends a build that TensorRT crashes in with a message, and not with a bare signal."""

import contextlib
import threading
from collections.abc import Iterator

from tensoracle.core import _native
from tensoracle.core.terminal import FAILED, printable

_FOR_A_MODEL = (
    "--optimization-level 0, or another precision, which take other paths through the builder; --outputs with a "
    "tensor from the middle of the model, to find the node"
)


@contextlib.contextmanager
def reporting_crashes(graph: str, *, is_onnx: bool) -> Iterator[None]:
    """Signal handlers belong to the whole process, so only its main thread sets them."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    ways = _FOR_A_MODEL if is_onnx else "--optimization-level 0, which takes other paths through the builder"
    _native.report_crashes(
        f"tensoracle build: error: the build of {printable(repr(graph))} crashed, with ",
        f". That is most likely a fault in TensorRT. Try {ways}; or another version of TensorRT.\n",
        FAILED,
    )
    try:
        yield
    finally:
        _native.stop_reporting_crashes()

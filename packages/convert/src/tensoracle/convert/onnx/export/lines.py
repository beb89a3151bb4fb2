"""Gives each traced call the line that made it. torch.export notes only the lines of methods that are named forward."""

import linecache
import sys
from types import FrameType

from torch.fx.experimental.proxy_tensor import get_proxy_mode

from tensoracle.convert.onnx.graph.origins import is_plumbing

_NOTED = "_tensoracle_line_is_noted"


def note_line() -> None:
    """For the calls that have been traced since the last time."""
    frame: FrameType | None = sys._getframe(1)
    while frame and is_plumbing(frame.f_code.co_filename) and frame.f_code.co_name != "forward":
        frame = frame.f_back
    mode, line = get_proxy_mode(), ""
    if frame and frame.f_code.co_name != "forward":
        file, number = frame.f_code.co_filename, frame.f_lineno
        code = linecache.getline(file, number).strip()
        line = f'\n  File "{file}", line {number}, in {frame.f_code.co_name}\n    {code}'
    for node in reversed(mode.tracer.graph.nodes) if mode else ():
        if node.op != "call_function" or getattr(node, _NOTED, False):
            break
        setattr(node, _NOTED, True)
        if line:
            node.meta["stack_trace"] = (node.meta.get("stack_trace") or "").rstrip() + line

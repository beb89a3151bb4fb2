"""Where in the caller's code a torch call is made."""

import linecache
import os
import sys
from pathlib import Path
from types import FrameType

import torch

_PLUMBING = (os.path.dirname(torch.__file__) + os.sep, str(Path(__file__).parents[2]) + os.sep)


def describe_line(file: str, line: int) -> str:
    code = linecache.getline(file, line).strip()
    return f"{file}:{line}" + (f" (`{code}`)" if code else "")


def calling_line() -> str:
    """The innermost frame of this thread that is neither torch's nor tensoracle's, within the module's call."""
    frame: FrameType | None = sys._getframe(1)
    # For a module that is all torch's own.
    forward = "the module"
    while frame is not None and frame.f_code.co_name != "call_for_outputs":
        file = frame.f_code.co_filename
        if not file.startswith(_PLUMBING):
            return describe_line(file, frame.f_lineno)
        if frame.f_code.co_name == "forward" and forward == "the module":
            forward = describe_line(file, frame.f_lineno)
        frame = frame.f_back
    return forward

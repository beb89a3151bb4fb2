"""The graph that `build` is given: an ONNX file, `module:function` or `file.py:function`."""

import contextlib
import functools
import importlib
import importlib.util
import inspect
import os
import re
import sys
import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from tensoracle.core import ArgumentError, BuildError, MissingFileError, TensoracleError
from tensoracle.core.frame import UsageError
from tensoracle.runtime.graphs.function import GraphFunction
from tensoracle.runtime.graphs.onnx.model import from_onnx

_DOTTED = r"[^\W\d]\w*(?:\.[^\W\d]\w*)*"
_FUNCTION = re.compile(rf"(?:(?P<file>.+\.py)|(?P<module>{_DOTTED})):(?P<name>{_DOTTED})")
_OWN_FOLDERS = (str(Path(__file__).parents[1]), str(Path(importlib.__file__).parent), "<frozen ")


@contextlib.contextmanager
def user_code(what: str) -> Iterator[None]:
    """Turns an exception from the user's code into a BuildError that shows the user's frames alone."""
    try:
        yield
    except (TensoracleError, MemoryError):
        raise
    except (Exception, SystemExit) as error:
        frames = [
            frame
            for frame in traceback.extract_tb(error.__traceback__)
            if not frame.filename.startswith(_OWN_FOLDERS) and frame.filename != contextlib.__file__
        ]
        lines = [*traceback.format_list(frames), *traceback.format_exception_only(error)]
        raise BuildError(f"{what} failed:\n{''.join(lines).rstrip()}") from error


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise MissingFileError(f"{str(path)!r} does not exist")
    # As when Python runs a script, its neighbours can be imported.
    sys.path.insert(0, str(path.absolute().parent))
    name = f"{path.stem}_graph" if path.stem in sys.modules else path.stem
    spec = importlib.util.spec_from_file_location(name, path.absolute())
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _import_module(name: str) -> ModuleType:
    sys.path.insert(0, os.getcwd())
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise ArgumentError(
            f"there is no module {name!r} in this folder or among the installed ones"
        ) from None


def bind_function(function: object, text: str, params: Mapping[str, object]) -> GraphFunction:
    if not callable(function):
        raise ArgumentError(f"{text} is a {type(function).__name__}, not a function of (network, weights)")
    try:
        inspect.signature(function).bind(None, None, **params)
    except (TypeError, ValueError) as error:
        raise ArgumentError(
            f"{text} cannot be called with (network, weights) and each --param as a keyword: {error}"
        ) from None
    return functools.partial(function, **params) if params else function


def find_object(text: str) -> object:
    """What `module:name` or `file.py:name` stands for. None for any other text."""
    text = os.path.expanduser(text)
    match = None if os.path.exists(text) else _FUNCTION.fullmatch(text)
    if match is None:
        return None
    with user_code(f"importing {match['file'] or match['module']}"):
        found: object = (
            _import_file(Path(match["file"])) if match["file"] else _import_module(match["module"])
        )
    for part in match["name"].split("."):
        if not hasattr(found, part):
            raise ArgumentError(f"{match['file'] or match['module']} has no {match['name']!r}")
        found = getattr(found, part)
    return found


def load_graph(
    text: str, params: Mapping[str, object], rewrites: Mapping[str, Any]
) -> tuple[GraphFunction, str]:
    """The graph function, with `params` bound as keywords, and a name for its engine.

    `rewrites` are the keywords of `from_onnx`.
    """
    text = os.path.expanduser(text)
    match = None if os.path.exists(text) else _FUNCTION.fullmatch(text)
    if match is None:
        if text.endswith(".py"):
            raise UsageError(f"name the graph function too, as in {text}:graph")
        if params:
            raise UsageError("--param is for a graph function; an ONNX model takes none")
        return from_onnx(text, **rewrites), Path(text).stem
    if rewrites:
        raise UsageError(
            "--dtype, --fp16, --bf16, --keep-fp32, --accumulate and --outputs are for an ONNX model; "
            "a graph function is strongly typed, and chooses its own types and outputs"
        )
    return bind_function(find_object(text), text, params), match["name"]

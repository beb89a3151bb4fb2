"""The tensors that NVIDIA's tools save as JSON. Nothing is unpickled.

Polygraphy  --save-outputs  {"lst": [[runner, [iteration...]]...]}, where iteration = {"outputs": {name: array}}
            --save-inputs   [{name: array}...]
            array = {"array": a .npy file in base64}, or {"values": array}
trtexec     --exportOutput  [{"name", "dimensions": "2x5", "values": [number...]}...]
"""

import base64
import io
import json
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

# A C++ stream prints these bare. Strings are matched too, so that they are left alone.
_NONFINITE = re.compile(rb'("(?:[^"\\]|\\.)*")|-?(nan)(?:\(\w*\))?|inf')
# Polygraphy ends a runner's default name with the time.
_TIME = re.compile(r"-\d\d/\d\d/\d\d-\d\d:\d\d:\d\d$")


@dataclass(frozen=True)
class JsonTensor:
    """`load` raises ValueError if it is damaged. `runner` is "" unless the file has several."""

    name: str
    load: Callable[[], NDArray[Any]]
    runner: str = ""
    typed: bool = True


def _decode(saved: Any) -> NDArray[Any]:
    saved = saved.get("values", saved) if isinstance(saved, dict) else saved
    if isinstance(saved, dict) and "tensor" in saved:
        raise ValueError("Polygraphy saved it as a torch pickle, which is never loaded; save NumPy arrays")
    if not isinstance(saved, dict) or not isinstance(saved.get("array"), str):
        raise ValueError("it is not an array as Polygraphy saves one")
    stream = io.BytesIO(base64.b64decode(saved["array"], validate=True))
    return np.lib.format.read_array(stream, allow_pickle=False)


def _iterations(iterations: list[Any], runner: str = "") -> Iterator[JsonTensor]:
    for number, arrays in enumerate(iterations):
        for name, saved in arrays.items():
            yield JsonTensor(f"{number}/{name}" if iterations[1:] else name, partial(_decode, saved), runner)


def _runs(runs: list[Any]) -> Iterator[JsonTensor]:
    names = [_TIME.sub("", runner) for runner, _ in runs]
    for number, (name, (_, iterations)) in enumerate(zip(names, runs, strict=True)):
        runner = f"{name}-{number}" if names.count(name) > 1 else name
        yield from _iterations([one["outputs"] for one in iterations], runner if runs[1:] else "")


def _printed(dimensions: object, values: object) -> NDArray[Any]:
    """trtexec records no type, and prints a whole float as an integer."""
    shape = tuple(map(int, re.findall(r"-?\d+", str(dimensions))))
    if not isinstance(values, list) or len(values) != math.prod(shape) or min(shape, default=0) < 0:
        raise ValueError(f"its values do not fill its dimensions, {dimensions!r}")
    kinds = set(map(type, values))
    if kinds - {int, float}:
        raise ValueError("its values are not all numbers")
    return np.array(values, np.float32 if float in kinds else np.int64).reshape(shape)


def _tensors(document: Any) -> Iterator[JsonTensor]:
    match document:
        case {"lst": [*runs]}:
            yield from _runs(runs)
        case {"outputs": dict(arrays), "runner_name": _}:
            yield from _iterations([arrays])
        case [{"name": str(), "dimensions": _, "values": _}, *_]:
            for one in document:
                load = partial(_printed, one["dimensions"], one["values"])
                yield JsonTensor(str(one["name"]), load, typed=False)
        case [dict(first), *_] if all(isinstance(one, dict) and "array" in one for one in first.values()):
            yield from _iterations(document)


def list_json_tensors(content: bytes) -> list[JsonTensor]:
    """None are found in other JSON. Raises ValueError for what is not JSON, or is such a file in part only."""
    if b'"dimensions"' in content[:4096] and (b"nan" in content or b"inf" in content):
        content = _NONFINITE.sub(lambda match: match[1] or (b"NaN" if match[2] else b"Infinity"), content)
    try:
        return list(_tensors(json.loads(content)))
    except (LookupError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"its structure is not as expected ({error!r})") from None

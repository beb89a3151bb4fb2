"""A declaration in the form that the core takes."""

import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from tensoracle.core import ArgumentError, _native
from tensoracle.core.dtypes import dtype_code
from tensoracle.core.weights import PathLike, path_list
from tensoracle.runtime.arrays.dtypes import dtype_name
from tensoracle.runtime.declaring.options import (
    PLAIN_OPTIONS,
    DeclaredIo,
    EngineOptions,
    Profile,
    Sample,
    Shape,
    TensorSpec,
    as_shape,
    named,
    parse_profiles,
    plain_option,
)
from tensoracle.runtime.declaring.params import encode_params


def encode_profiles(profiles: Iterable[Profile]) -> list[dict[str, dict[str, Shape]]]:
    return [{name: vars(bounds) for name, bounds in profile.items()} for profile in profiles]


def encode_io(io: DeclaredIo | None) -> dict[str, dict[str, object]] | None:
    if io is None:
        return None
    encoded: dict[str, dict[str, object]] = {}
    for name, given in named(io, "io").items():
        pair = isinstance(given, tuple | list) and len(given) == 2
        spec = given if isinstance(given, TensorSpec) else TensorSpec(*given) if pair else TensorSpec(given)
        encoded[name] = {} if spec.dtype is None else {"dtype": dtype_name(spec.dtype)}
        if spec.shape is not None:
            sizes = (
                [-1 if size is None else size for size in spec.shape]
                if isinstance(spec.shape, Iterable)
                else spec.shape
            )
            encoded[name]["shape"] = as_shape(sizes, f"the shape that io gives {name!r}")
    return encoded


def encode_cache(
    cache_dir: PathLike | None, cache_layers: PathLike | Iterable[PathLike] | None
) -> dict[str, object]:
    return {
        "cache_dir": None if cache_dir is None else path_list([cache_dir], "cache_dir")[0],
        "cache_layers": None if cache_layers is None else path_list(cache_layers, "cache_layers"),
    }


def to_json(document: Mapping[str, object]) -> str:
    def convert(value: object) -> object:
        if isinstance(value, np.generic):
            return value.item()
        raise ArgumentError(f"{value!r} is not a valid setting")

    text = json.dumps(document, default=convert, ensure_ascii=False)
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ArgumentError(
            f"names and paths must be valid UTF-8: {text[max(0, error.start - 40) : error.end]!a}"
        ) from None
    return text


def _add_sample(request: _native.Request, sample: Sample) -> None:
    if not isinstance(sample, Sample):
        raise ArgumentError(f"samples must hold Sample objects, not {type(sample).__name__}")
    tensors = []
    for name, values in [
        *named(sample.inputs, "a sample's inputs").items(),
        *named(sample.outputs, "a sample's outputs").items(),
    ]:
        array = np.asarray(values)
        array = (
            array.astype(array.dtype.newbyteorder("="), order="C", copy=False)
            if not array.dtype.isnative
            else array
        )
        tensors.append((name, dtype_code(array.dtype), list(array.shape), array.tobytes()))
    request.add_sample(tensors, sample.atol, sample.rtol)


class Versioned(Protocol):
    """What a graph adds to the options."""

    graph_version: str | None
    graph_files: tuple[Path, ...]
    takes_weights: bool


def make_request(
    graph: Versioned,
    options: EngineOptions,
    backend: Mapping[str, str],
    *,
    will_load: bool,
    model: Mapping[str, object] | None = None,
    miss_reason: str | None = None,
) -> _native.Request:
    """`model` is what else enters the key."""
    given: Mapping[str, Any] = options
    paths = {
        name: path_list(given[name], name) if given.get(name) is not None else []
        for name in ("weights", "plugins", "graph_files")
    }
    if paths["weights"] and not graph.takes_weights:
        raise ArgumentError(
            "weights= is for a graph function; this model has its own weights, and would ignore those. "
            "Leave it out, or export the model again with that checkpoint."
        )
    # A graph such as from_onnx's brings its own files and version.
    paths["graph_files"] += [os.fspath(path) for path in graph.graph_files]
    declaration = {name: plain_option(name, given.get(name)) for name in PLAIN_OPTIONS} | paths
    declaration |= encode_cache(given.get("cache_dir"), given.get("cache_layers"))
    declaration |= {
        "backend": backend,
        "profiles": encode_profiles(parse_profiles(given.get("inputs"))),
        "model": model,
        "io": encode_io(given.get("io")),
        "params": encode_params(given.get("params"), paths["graph_files"], paths["weights"]),
        "miss_reason": miss_reason,
        "will_load": will_load,
    }
    if declaration["graph_version"] is None:
        declaration["graph_version"] = graph.graph_version
    request = _native.Request(to_json(declaration))
    for sample in given.get("samples") or ():
        _add_sample(request, sample)
    return request

"""The engine that `run` and `bench` are given: a file, a name or a key."""

import argparse
import logging
import os
import re
from typing import Any

from tensoracle.core import CacheMissError, CorruptEngineError
from tensoracle.core.frame import UsageError
from tensoracle.runtime.opening.saved import load_engine, load_plan
from tensoracle.runtime.running.engine import Engine

_log = logging.getLogger("tensoracle")


def add_engine_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "engine",
        metavar="ENGINE",
        help="an engine file, a bare plan, or an entry's name or the start of its key",
    )
    add("--latest", action="store_true", help="of several entries with that name, the last to be built")
    add("--allow-host-code", action="store_true", help="let a version-compatible bare plan run its code")
    add("--device", type=int, metavar="N", help="the GPU to run on")
    add(
        "--plugin",
        action="append",
        default=[],
        metavar="FILE",
        help="a plugin library to load first; repeatable",
    )
    add("--cache-layer", action="append", metavar="DIR", help="a read-only cache to search too; repeatable")


def _load_file(path: str, allow_host_code: bool, shared: dict[str, Any]) -> Engine:
    try:
        return load_engine(path, **shared)
    except CorruptEngineError as error:
        if error.kind != "foreign" or "bare TensorRT plan" not in str(error):
            raise
    _log.info("%r is a bare plan, so it has no checksum to verify", path)
    return load_plan(path, allow_host_code=allow_host_code, **shared)


def load_named_engine(options: argparse.Namespace) -> Engine:
    """A file wins over a name, and a name over a key."""
    text: str = os.path.expanduser(options.engine)
    shared = {
        "plugins": options.plugin,
        "device": options.device,
        "cache_dir": options.cache_dir,
        "cache_layers": options.cache_layer,
    }
    if text.lower().endswith(".onnx"):
        raise UsageError(f"{text!r} is a model, not an engine; give it to `tensoracle build` first")
    if (
        os.path.isfile(text)
        or text.endswith((".engine", ".plan", ".trt"))
        or text.startswith(("/", "./", "../"))
    ):
        if options.latest:
            raise UsageError(f"--latest chooses among the entries of one name, and {text!r} is a file")
        return _load_file(text, options.allow_host_code, shared)
    try:
        return load_engine(name=text, latest=options.latest, **shared)
    except CacheMissError:
        if not re.fullmatch("[0-9a-fA-F]{4,64}", text):
            raise
    return load_engine(key=text.lower(), **shared)

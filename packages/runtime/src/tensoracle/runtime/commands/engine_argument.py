"""The engine that `run` and `bench` are given: a file, a name or a key."""

import argparse
import os
import re

from tensoracle.core import CacheMissError
from tensoracle.core.frame import UsageError
from tensoracle.runtime.engine import Engine
from tensoracle.runtime.opening import load_engine


def add_engine_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("engine", metavar="ENGINE", help="an engine file, or an entry's name or the start of its key")
    add("--device", type=int, metavar="N", help="the GPU to run on")
    add(
        "--plugin",
        action="append",
        default=[],
        metavar="FILE",
        help="a plugin library to load first; repeatable",
    )
    add("--cache-layer", action="append", metavar="DIR", help="a read-only cache to search too; repeatable")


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
        return load_engine(text, **shared)
    try:
        return load_engine(name=text, **shared)
    except CacheMissError:
        if not re.fullmatch("[0-9a-fA-F]{4,64}", text):
            raise
    return load_engine(key=text.lower(), **shared)

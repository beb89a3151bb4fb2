"""The flags that say what is made of a graph, which `build` and `debug` share."""

import argparse
import json
from typing import Any

from tensoracle.runtime.graphs.onnx.forms import FORMS

_REPEATED: dict[str, Any] = {"action": "append", "default": []}


def _param(text: str) -> tuple[str, object]:
    name, equals, value = text.partition("=")
    if not equals or not name.isidentifier():
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE")
    try:
        # As a string, Python's "False" would be true.
        return name, json.loads({"True": "true", "False": "false", "None": "null"}.get(value, value))
    except ValueError:
        return name, value


def add_param(group: argparse._ArgumentGroup) -> None:
    group.add_argument(
        "--param", **_REPEATED, type=_param, metavar="NAME=VALUE", help="a keyword argument; repeatable"
    )


def add_rewrites(group: argparse._ArgumentGroup) -> None:
    """Those that `rewrites_of` reads, and --form, which sets `tune`."""
    add = group.add_mutually_exclusive_group().add_argument
    add("--dtype", metavar="TYPE", help="compute in float16 or bfloat16; inputs and outputs keep their types")
    for flag, dtype in (("--fp16", "float16"), ("--bf16", "bfloat16")):
        add(flag, dest="dtype", action="store_const", const=dtype, help=f"--dtype {dtype}")
    add = group.add_argument
    add(
        "--keep-fp32",
        **_REPEATED,
        metavar="PATTERNS",
        help="operator types, nodes or modules, as in Softmax,/head/*",
    )
    add("--accumulate", metavar="float32", help="sum matrix products in fp32")
    add("--outputs", **_REPEATED, metavar="NAMES", help="cut an ONNX model at these tensors")
    add("--form", dest="tune", choices=FORMS, help="build the graph in this form")


def rewrites_of(options: argparse.Namespace) -> dict[str, Any]:
    lists = {
        name: [part for text in getattr(options, name) for part in text.split(",")]
        for name in ("keep_fp32", "outputs")
    }
    given = {"dtype": options.dtype, "accumulate": options.accumulate} | lists
    return {name: value for name, value in given.items() if value}

"""Run a model's engine beside a reference, and find the node that goes wrong, why, and the cure."""

import argparse
import inspect
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from tensoracle.core import ArgumentError
from tensoracle.core.frame import Outcome, UsageError
from tensoracle.core.paths import user_path
from tensoracle.runtime.commands.destination import check_destination
from tensoracle.runtime.commands.graph_argument import bind_function, find_object, load_graph, user_code
from tensoracle.runtime.commands.graph_flags import add_param, add_rewrites, rewrites_of
from tensoracle.runtime.commands.input_files import INPUTS_HELP, list_inputs
from tensoracle.runtime.commands.shapes import parse_dims, parse_profile
from tensoracle.runtime.debugging.entry_point import debug
from tensoracle.runtime.debugging.report import ROWS, report_lines
from tensoracle.runtime.declaring.extras import needs_extra
from tensoracle.runtime.graphs.onnx.files import read_model
from tensoracle.runtime.graphs.onnx.model import OnnxGraph
from tensoracle.runtime.graphs.onnx.outline import outline_of
from tensoracle.runtime.graphs.torch.graph import TorchGraph, from_torch


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exits with 0 if the engine is sound, and with 1 if it is wrong."
    repeated: dict[str, Any] = {"action": "append", "default": []}
    add = parser.add_argument
    add(
        "model",
        metavar="MODEL",
        help="model.onnx; or file.py:name, for a graph function, a module, a from_torch graph, or a function that "
        "returns one of the last two",
    )
    add("given", nargs="*", metavar="INPUTS", help=f"{INPUTS_HELP}; by default the example, or made-up ones")
    add("--tolerance", type=float, metavar="ERROR", help="the relative error that an output may have")
    add("--no-cure", action="store_true", help="stop at the first fault")
    add("--all", action="store_true", help=f"show every tensor that was read, not {ROWS}")
    add("--plot", type=user_path, metavar="FILE", help="draw the error and the magnitudes along the graph")
    add(
        "--fault-dir",
        default=".",
        metavar="DIR",
        help="where to write a model that shows a fault of TensorRT's",
    )

    group = parser.add_argument_group("as for `tensoracle build`")
    add_rewrites(group)
    add = group.add_argument
    add("--dims", **repeated, help="batch=1/8/32,length=128; by default the inputs' own sizes")
    add("--shapes", **repeated, help="ids:8x64, or min/opt/max as in ids:1x1/8x64/64x512")
    add("--weights", **repeated, metavar="PATH", help="a graph function's safetensors; repeatable")
    add_param(group)
    add("--plugin", **repeated, dest="plugins", metavar="FILE", help="a plugin library; repeatable")
    add(
        "--kernels", **repeated, metavar="FOLDER", help="a bundle whose operators the graph calls; repeatable"
    )
    add("--optimization-level", type=int, choices=range(6), help="default: 3")
    add("--tf32", action="store_true", help="allow TF32 in fp32 products")
    add("--device", type=int, metavar="N", help="the GPU to run on")


def _takes(function: Any, *arguments: object, **keywords: object) -> bool:
    try:
        inspect.signature(function).bind(*arguments, **keywords)
    except (TypeError, ValueError):
        return False
    return True


def _is_model(found: object) -> bool:
    return isinstance(found, OnnxGraph | TorchGraph) or hasattr(found, "named_modules")


def _load(options: argparse.Namespace, inputs: dict[str, Any]) -> tuple[Any, str]:
    text, params, rewrites = options.model, dict(options.param), rewrites_of(options)
    found: Any = find_object(text)
    if found is None:
        return load_graph(text, params, rewrites)
    name = text.rpartition(":")[2]
    if not _is_model(found) and _takes(found, **params) and not _takes(found, None, None, **params):
        with user_code(text):
            found = found(**params)
        if not _is_model(found):
            raise ArgumentError(
                f"{text} returned a {type(found).__name__}; return a module, or from_torch's graph"
            )
    if hasattr(found, "named_modules"):
        if not inputs or options.outputs:
            raise UsageError("a module needs INPUTS, which are its keyword arguments, and takes no --outputs")
        from tensoracle.runtime.arrays.torch_tensors import to_tensor

        device = next((tensor.device for tensor in found.parameters()), "cpu")
        tensors = {key: to_tensor(array, device) for key, array in inputs.items()}
        # A lone array with no name of its own is the first argument.
        example = (
            tuple(tensors.values()) if len(tensors) == 1 and not _takes(found.forward, **tensors) else tensors
        )
        inputs.clear()
        return from_torch(found, example, **rewrites), name
    if rewrites:
        raise UsageError(
            "--dtype, --keep-fp32, --accumulate and --outputs are for an ONNX file or a plain module"
        )
    return found if _is_model(found) else bind_function(found, text, params), name


def _input_names(graph: Any) -> list[str]:
    if isinstance(graph, OnnxGraph):
        return [port.name for port in read_model(graph.path, outline_of).inputs]
    return graph.input_names if isinstance(graph, TorchGraph) else []


def execute(options: argparse.Namespace) -> Outcome:
    with ExitStack() as stack:
        listed = list_inputs(options.given, stack)
        inputs = {name: tensor.read().copy() for name, tensor in listed.items()}
    if options.plot:
        check_destination(options.plot, [Path(options.model), *(tensor.path for tensor in listed.values())])
        with needs_extra("plot", "--plot"):
            from matplotlib.backend_bases import FigureCanvasBase
        formats = FigureCanvasBase.get_supported_filetypes()
        if options.plot.suffix[1:].lower() not in formats:
            raise UsageError(
                f"--plot is {str(options.plot)!r}; name an image file, such as a .png or an .svg"
            )
    graph, name = _load(options, inputs)
    names = _input_names(graph)
    if len(inputs) == len(names) == 1 and next(iter(listed.values())).key in (None, "arr_0"):
        inputs = dict(zip(names, inputs.values(), strict=True))
    settings = {
        key: value
        for key in (
            "tolerance",
            "tune",
            "weights",
            "plugins",
            "kernels",
            "optimization_level",
            "tf32",
            "device",
        )
        if (value := getattr(options, key)) not in (None, [])
    }
    settings |= {"dims": parse_dims(options.dims), "inputs": parse_profile(options.shapes, "--shapes")}
    with user_code(options.model):
        found = debug(
            graph,
            inputs or None,
            name=name,
            cure=not options.no_cure,
            fault_dir=options.fault_dir,
            **settings,
        )
    lines = report_lines(found, None if options.all else ROWS, searched=not options.no_cure)
    if options.plot:
        found.plot(options.plot)
        lines.append(f"wrote {options.plot}")
    return Outcome(found.to_dict(), lines, found.sound)

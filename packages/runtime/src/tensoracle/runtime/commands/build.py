"""Build an engine from an ONNX file or a graph function, unless the cache has it."""

import argparse
import dataclasses
import logging
import re
import shutil
from contextlib import ExitStack
from typing import Any

from tensoracle.core import SignatureError
from tensoracle.core.atomic_file import atomic_write
from tensoracle.core.frame import Outcome, UsageError
from tensoracle.core.paths import user_path
from tensoracle.core.terminal import format_size
from tensoracle.runtime.commands.crashes import reporting_crashes
from tensoracle.runtime.commands.destination import check_destination
from tensoracle.runtime.commands.graph_argument import load_graph, user_code
from tensoracle.runtime.commands.graph_flags import add_param, add_rewrites, rewrites_of
from tensoracle.runtime.commands.input_files import list_inputs
from tensoracle.runtime.commands.outcome import entry_document
from tensoracle.runtime.commands.shapes import merge_bounds, parse_dims, parse_profile, parse_shapes
from tensoracle.runtime.commands.trtexec import workspace_pool
from tensoracle.runtime.declaring.options import EngineOptions, Sample
from tensoracle.runtime.graphs.onnx.model import OnnxGraph
from tensoracle.runtime.opening.engines import build_engine

_log = logging.getLogger("tensoracle")
_BOUNDS = {"min": "the smallest shapes", "opt": "the shapes to tune for", "max": "the largest shapes"}


def _size(text: str) -> int:
    # trtexec takes a bare number as MiB and the API as bytes, so neither is guessed.
    match = re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]+)?)\s*(?:([kmgt])(ib?|b)?|b)|0", text.strip().lower())
    if match is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size with a unit, such as 2GiB, 500MB or 4096B")
    base: int = 1000 if match[3] == "b" else 1024
    return int(float(match[1] or 0) * base ** " kmgt".index(match[2] or " "))


def _capabilities(text: str) -> list[int]:
    matches = [
        re.fullmatch(r"(?:sm_?)?([0-9]{1,2})\.?([0-9])", part.strip().lower()) for part in text.split(",")
    ]
    if not all(matches):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of compute capabilities, such as 86,89")
    return [int(match[1] + match[2]) for match in matches if match]


def configure(parser: argparse.ArgumentParser) -> None:
    repeated: dict[str, Any] = {"action": "append", "default": []}
    # None leaves the choice to the API, and so to the environment.
    switch: dict[str, Any] = {"action": "store_true", "default": None}
    add = parser.add_argument
    add("graph", nargs="?", metavar="GRAPH", help="model.onnx, module:function or file.py:function")
    add("--name", help="the engine's name; by default the file's or the function's")
    add("-o", "--output", type=user_path, metavar="FILE", help="also copy the engine file here")
    add("--plan", type=user_path, metavar="FILE", help="also write the bare plan, for Triton or trtexec")

    group = parser.add_argument_group("graph functions")
    add = group.add_argument
    add("--weights", **repeated, metavar="PATH", help="a safetensors file, folder or index; repeatable")
    add_param(group)
    add(
        "--graph-version",
        metavar="TEXT",
        help="stands for the function's network in the identity, so that a hit does not call it",
    )
    add(
        "--graph-file",
        **repeated,
        dest="graph_files",
        metavar="FILE",
        help="a file that it reads; repeatable",
    )

    group = parser.add_argument_group("ONNX models")
    add_rewrites(group)
    exclusive = group.add_mutually_exclusive_group().add_argument
    exclusive(
        "--verify",
        **repeated,
        nargs="?",
        metavar="INPUTS",
        help="run the check now, if there is a GPU; on these saved inputs, in place of made-up ones; repeatable",
    )
    exclusive("--no-verify", action="store_true", help="do not check the engine against the model")
    add = group.add_argument
    add("--tolerance", type=float, metavar="ERROR", help="the relative error that the check allows")
    add(
        "--tune",
        action="store_true",
        default=None,
        help="time the graph's forms on the GPU, and keep the fastest",
    )

    add = parser.add_argument_group("shapes").add_argument
    add(
        "--dims",
        **repeated,
        help="by the axes' names: batch=1/8/32,length=128, with min/opt/max for a range and 1+8+32 for buckets",
    )
    add("--shapes", **repeated, help="ids:8x64,mask:8x64, or min/opt/max as in ids:1x1/8x64/64x512")
    for bound, summary in _BOUNDS.items():
        add(f"--{bound}-shapes", f"--{bound}Shapes", **repeated, metavar="SHAPES", help=summary)
    add(
        "--add-profile",
        **repeated,
        metavar="SHAPES",
        help="a further profile, spelled as --shapes; repeatable",
    )

    add = parser.add_argument_group("settings").add_argument
    add("--plugin", **repeated, dest="plugins", metavar="FILE", help="a plugin library; repeatable")
    add(
        "--kernels", **repeated, metavar="FOLDER", help="a bundle whose operators the graph calls; repeatable"
    )
    add("--workspace-limit", type=_size, metavar="SIZE", help="such as 2GiB")
    add("--optimization-level", "--builderOptimizationLevel", type=int, choices=range(6), help="default: 3")
    add("--refittable", **switch, help="refit new weights into a cached plan, in place of a build")
    add("--tf32", **switch, help="allow TF32 in fp32 products")
    add(
        "--compute-capabilities",
        type=_capabilities,
        metavar="LIST",
        help="TensorRT-RTX's targets, as in 86,89",
    )
    add(
        "--version-compatible",
        "--versionCompatible",
        "--vc",
        **switch,
        help="let later TensorRT versions load it",
    )
    add(
        "--exclude-lean-runtime",
        "--excludeLeanRuntime",
        **switch,
        help="with --version-compatible: a smaller plan, for this version only",
    )
    add("--hardware-compatibility", choices=("ampere_plus", "same_compute_capability"), help="other GPUs too")
    add("--device", type=int, metavar="N", help="the GPU to build for")

    add = parser.add_argument_group("as trtexec spells them").add_argument
    add("--onnx", metavar="FILE", help="GRAPH")
    add("--saveEngine", type=user_path, metavar="FILE", help="--output; for a bare plan, use --plan")
    add(
        "--memPoolSize",
        dest="workspace_limit",
        type=workspace_pool,
        metavar="workspace:MiB",
        help="--workspace-limit",
    )
    add("--noTF32", dest="no_tf32", action="store_true", help="the default")
    add("--stronglyTyped", "--skipInference", "--buildOnly", action="store_true", help="always so")

    add = parser.add_argument_group("sample checks").add_argument
    add("--sample", **repeated, nargs=2, metavar=("INPUTS", "OUTPUTS"), help="saved arrays; repeatable")
    for flag in ("--atol", "--rtol"):
        add(flag, type=float, default=0.0, help="a tolerance for the samples' outputs (default: 0)")

    add = parser.add_argument_group("cache").add_argument
    exclusive = parser.add_mutually_exclusive_group().add_argument
    exclusive("--force-rebuild", **switch, help="build even on a hit")
    exclusive("--no-build", **switch, help="fail on a miss, with the fields that differ")
    add("--check-graph", **switch, help="on a hit, check that the graph still defines the same network")
    add(
        "--cache-layer",
        action="append",
        dest="cache_layers",
        metavar="DIR",
        help="a read-only cache; repeatable",
    )
    add("--lock-timeout", type=float, metavar="SECONDS", help="the longest wait for another process's build")
    add("--remote", metavar="URL", help="a shared cache to try before building")
    add("--push", **switch, help="send what is built to the remote")


def _profiles(options: argparse.Namespace) -> list[Any]:
    bounds = (parse_shapes(getattr(options, f"{bound}_shapes"), f"--{bound}-shapes") for bound in _BOUNDS)
    first = merge_bounds(parse_profile(options.shapes, "--shapes"), *bounds)
    further = [parse_profile([text], "--add-profile") for text in options.add_profile]
    return [first, *further] if first or not further else further


def _read(argument: str) -> dict[str, Any]:
    with ExitStack() as stack:
        return {name: tensor.read() for name, tensor in list_inputs([argument], stack).items()}


def _samples(options: argparse.Namespace) -> list[Sample]:
    if (options.atol or options.rtol) and not options.sample:
        raise UsageError("--atol and --rtol are for --sample, and there is none")

    return [
        Sample(_read(inputs), _read(outputs), options.atol, options.rtol)
        for inputs, outputs in options.sample
    ]


def execute(options: argparse.Namespace) -> Outcome:
    if options.graph is None and options.onnx is None and any(options.verify[-1:]):
        # In `--verify model.onnx`, the flag has no value.
        options.graph, options.verify[-1] = options.verify[-1], None
    if (options.graph is None) == (options.onnx is None):
        raise UsageError(
            "name one GRAPH: model.onnx (or --onnx=model.onnx), module:function or file.py:function"
        )
    if options.tf32 and options.no_tf32:
        raise UsageError("give --tf32 or --noTF32, not both")
    options.graph = options.onnx if options.graph is None else options.graph
    options.output = options.saveEngine or options.output
    profiles, params = _profiles(options), dict(options.param)
    samples = _samples(options)
    graph, name = load_graph(options.graph, params, rewrites_of(options))
    if isinstance(graph, OnnxGraph) and options.weights:
        raise UsageError("--weights is for a graph function; an ONNX model brings its own")
    if options.plan and options.output and options.plan.resolve() == options.output.resolve():
        raise UsageError("--plan and --output name one file; name two")
    for destination in filter(None, (options.output, options.plan)):
        sources = [
            *options.weights,
            *(file for pair in options.sample for file in pair),
            *filter(None, options.verify),
            *options.graph_files,
            *options.plugins,
            *getattr(graph, "graph_files", ()),
        ]
        check_destination(destination, map(user_path, [*sources, options.graph.rpartition(":")[0]]))
    given: Any = {
        key: value
        for key, value in vars(options).items()
        if key in EngineOptions.__annotations__ and value is not None
    }
    given["dims"] = parse_dims(options.dims)
    verify = [_read(file) for file in options.verify if file] or bool(options.verify) or None
    given["verify"] = False if options.no_verify else verify
    try:
        with user_code(options.graph), reporting_crashes(options.graph, is_onnx=isinstance(graph, OnnxGraph)):
            entry = build_engine(
                graph, **{"name": name, "inputs": profiles, "params": params, "samples": samples} | given
            )
    except SignatureError as error:
        if "Range" not in str(error) and not str(error).startswith(("inputs ", "dims ")):
            raise
        whole = (
            f" `tensoracle inspect {options.graph}` prints a whole line."
            if isinstance(graph, OnnxGraph)
            else ""
        )
        raise SignatureError(
            f"{error}\nHere, inputs is --shapes NAME:8x64, or NAME:1x1/8x64/64x512 for a Range (min/opt/max), "
            f"and dims is --dims NAME=1/8/32.{whole}"
        ) from None
    assert entry.path is not None
    if options.output and not (options.output.exists() and options.output.samefile(entry.path)):
        with entry.path.open("rb") as source, atomic_write(options.output, follow_link=True) as copy:
            shutil.copyfileobj(source, copy)
    if options.plan:
        entry.save_plan(options.plan)
    elif options.saveEngine or (options.output and options.output.suffix in (".plan", ".trt")):
        _log.warning(
            "%r is a tensoracle engine file, not a bare plan; for Triton, trtexec or TensorRT itself, use --plan FILE",
            str(options.output),
        )

    document = entry_document(entry) | {
        "built": entry.built,
        "reason": entry.reason,
        "size": entry.size,
        "seconds": dataclasses.asdict(entry.timings),
        "output": options.output and str(options.output),
        "plan": options.plan and str(options.plan),
    }
    how = f"built in {entry.timings.building:.1f} s ({entry.reason})" if entry.built else entry.reason
    facts = {"name": entry.name, "key": entry.key, "path": entry.path, "size": format_size(entry.size)}
    facts |= {"result": how} | ({"copy": options.output} if options.output else {})
    facts |= {"plan": options.plan} if options.plan else {}
    return Outcome(document, [f"{label:<7} {value}" for label, value in facts.items()])

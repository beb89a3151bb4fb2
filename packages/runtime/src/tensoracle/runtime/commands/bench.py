"""Measure an engine's latency and throughput."""

import argparse
import functools
import json
import logging
import math
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensoracle.core import ArgumentError, _native, describe_gpu
from tensoracle.core.frame import Outcome, UsageError
from tensoracle.core.gpu import DeviceScope
from tensoracle.runtime.arrays.on_device import to_device, with_room
from tensoracle.runtime.backend.library import active_backend
from tensoracle.runtime.commands.engine_argument import add_engine_arguments, load_named_engine
from tensoracle.runtime.commands.input_files import INPUTS_HELP, list_inputs, read_inputs
from tensoracle.runtime.commands.layers import add_layer_arguments, profile_outcome, wants_layers
from tensoracle.runtime.commands.outcome import array_lines, arrays_document, entry_document
from tensoracle.runtime.commands.shapes import parse_shapes
from tensoracle.runtime.declaring.options import Range, Shape, TensorSpec
from tensoracle.runtime.running.engine import Engine

_log = logging.getLogger("tensoracle")
_PERCENTILES = (50, 90, 95, 99)
# Enough for `run` to specialise its kernels for the shape and to capture its CUDA graph.
_SETTLING_CALLS = 20
_MIN_CALLS = 10
_CLOCK = "Each time is the host's clock around one Execution.run, one call at a time: Python's overhead, "
_INCLUDES = {
    False: _CLOCK
    + "copying the inputs from host memory, the inference, copying the outputs back, and the wait.",
    True: _CLOCK + "the inference, and the wait. Inputs and outputs stay in GPU memory.",
}
_EXCLUDES = "Loading, compiling kernels, warming up and allocating the outputs are not included."


def configure(parser: argparse.ArgumentParser) -> None:
    add_engine_arguments(parser)
    add = parser.add_argument
    add("inputs", nargs="*", metavar="INPUTS", help=f"{INPUTS_HELP}; inputs not given are made up")
    add("--shapes", action="append", default=[], help="ids:8x64,mask:8x64; by default those it was tuned for")
    add("--cast", action="store_true", help="convert inputs to the engine's types")
    add("--duration", type=float, metavar="SECONDS", help="how long to measure (default: 3)")
    add("--iterations", type=int, metavar="N", help="measure exactly so many calls instead")
    add("--warmup", type=float, default=0.2, metavar="SECONDS", help="how long to run first (default: 0.2)")
    add("--no-transfers", "--noDataTransfers", action="store_true", help="keep inputs and outputs on the GPU")
    add("--no-cuda-graphs", action="store_true", help="launch every kernel anew in each call")
    add_layer_arguments(parser)


def choose_shapes(
    specs: Mapping[str, TensorSpec], profiles: Sequence[Mapping[str, Range]], given: Mapping[str, Shape]
) -> dict[str, Shape]:
    """`given`, and for the other inputs the optimum of the first profile that takes those."""
    if unknown := given.keys() - specs.keys():
        raise ArgumentError(
            f"--shapes names {min(unknown)!r}; the engine's inputs are {', '.join(map(repr, specs))}"
        )

    def takes(bounds: Range, shape: Shape) -> bool:
        return all(
            low <= size <= high for low, size, high in zip(bounds.min, shape, bounds.max, strict=False)
        )

    fitting = (one for one in profiles if all(takes(one[name], given[name]) for name in given if name in one))
    profile = next(fitting, profiles[0])
    fixed: dict[str, Any] = {name: spec.shape for name, spec in specs.items()}
    return fixed | {name: bounds.opt for name, bounds in profile.items()} | dict(given)


def make_up(dtype: np.dtype[Any], shape: Shape) -> NDArray[Any]:
    """Integers and booleans are ones, which serve both as indices and as a mask that hides nothing."""
    if "float" not in dtype.name:
        return np.ones(shape, dtype)
    return np.asarray(np.random.default_rng(0).random(shape, np.float32)).astype(dtype)


def time_calls(call: Callable[[], object], seconds: float, at_least: int) -> list[float]:
    """The seconds of each call, for `seconds` and `at_least` calls. They add up to the whole time."""
    marks = [time.perf_counter()]
    while len(marks) <= at_least or marks[-1] - marks[0] < seconds:
        call()
        marks.append(time.perf_counter())
    return [float(interval) for interval in np.diff(marks)]


def summarize(seconds: Sequence[float]) -> dict[str, float]:
    """Milliseconds. A percentile is a time that was measured: the nearest rank."""
    ordered = sorted(1000 * value for value in seconds)
    ranks = {f"p{share}": ordered[math.ceil(share * len(ordered) / 100) - 1] for share in _PERCENTILES}
    return {"min": ordered[0], **ranks, "max": ordered[-1], "mean": sum(ordered) / len(ordered)}


def _complete_inputs(
    engine: Engine, saved: Mapping[str, NDArray[Any]], shapes: Mapping[str, Shape]
) -> dict[str, NDArray[Any]]:
    for name, array in saved.items():
        if shapes.get(name, array.shape) != array.shape:
            raise ArgumentError(f"--shapes gives {name!r} {shapes[name]}, but its file has {array.shape}")
    specs = engine.inputs
    ranges = [
        {name: bounds for name, bounds in profile.items() if name not in engine.shape_inputs}
        for profile in engine.profiles
    ]
    chosen = choose_shapes(specs, ranges, {**shapes, **{name: one.shape for name, one in saved.items()}})
    # Before anything of that size is allocated.
    values = {
        name: np.ravel(saved.get(name, engine.profiles[0][name].opt)).tolist() for name in engine.shape_inputs
    }
    _native.select_profile(json.dumps(engine._description), chosen | values)
    arrays = {
        name: np.array(listed, specs[name].dtype).reshape(chosen[name]) for name, listed in values.items()
    }
    return {
        name: saved[name] if name in saved else make_up(np.dtype(specs[name].dtype), shape)
        for name, shape in chosen.items()
    } | arrays


def _measure(
    engine: Engine, inputs: Mapping[str, NDArray[Any]], options: argparse.Namespace
) -> dict[str, Any]:
    with (
        DeviceScope(engine.device),
        engine.create_execution(cuda_graphs=not options.no_cuda_graphs) as execution,
    ):

        def place(arrays: Mapping[str, NDArray[Any]]) -> dict[str, object]:
            if options.no_transfers:
                return {name: to_device(array, engine.device) for name, array in arrays.items()}
            return {name: np.array(array, order="C") for name, array in arrays.items()}

        _log.info("warming up")
        outputs = execution.run(inputs)
        room = {name: with_room(array) for name, array in outputs.items()}
        call = functools.partial(execution.run, place(inputs), out=place(room))
        time_calls(call, 0, _SETTLING_CALLS)
        time_calls(call, options.warmup, 0)
        _log.info("measuring")
        replays = execution.statistics.replays
        duration = 0 if options.iterations else options.duration or 3.0
        seconds = time_calls(call, duration, options.iterations or _MIN_CALLS)
        replays = execution.statistics.replays - replays
    leading = {array.shape[:1] for array in (*inputs.values(), *outputs.values())}
    batch = leading.pop()[0] if len(leading) == 1 and () not in leading else None
    rate = len(seconds) / sum(seconds)
    return {
        "outputs": arrays_document(outputs),
        "calls": len(seconds),
        "cuda_graph_replays": replays,
        "seconds": sum(seconds),
        "latency_ms": summarize(seconds),
        "calls_per_second": rate,
        "batch": batch,
        "items_per_second": None if batch is None else batch * rate,
    }


def _lines(result: Mapping[str, Any], inputs: Mapping[str, NDArray[Any]]) -> list[str]:
    notes = [" (made up)" if name in result["made_up"] else "" for name in inputs]
    items = (
        f", {result['items_per_second']:,.1f} items/s (batch {result['batch']})" if result["batch"] else ""
    )
    return [
        f"{result['name']} ({result['key'][:12]}) on {result['gpu']}, {' '.join(result['backend'].values())}",
        *(line + note for line, note in zip(array_lines(inputs), notes, strict=True)),
        "latency, ms  " + "  ".join(f"{label} {value:.3f}" for label, value in result["latency_ms"].items()),
        f"throughput   {result['calls_per_second']:,.1f} calls/s{items}",
        f"measured     {result['calls']:,} calls in {result['seconds']:.2f} s, "
        f"{result['cuda_graph_replays']:,} of them replayed as a CUDA graph",
        result["includes"],
        result["excludes"],
    ]


def _check_usage(options: argparse.Namespace) -> None:
    if options.duration is not None and options.iterations is not None:
        raise UsageError("give --duration or --iterations, not both")
    for flag, value in (("--duration", options.duration), ("--iterations", options.iterations)):
        if value is not None and not 0 < value < math.inf:
            raise UsageError(f"{flag} is {value}; it must be above 0")
    if wants_layers(options) and (options.duration is not None or options.no_cuda_graphs):
        raise UsageError(
            "--layers takes neither --duration nor --no-cuda-graphs; --iterations sets its calls"
        )
    if not 0 <= options.warmup < math.inf:
        raise UsageError(f"--warmup is {options.warmup}; it must be 0 or more")


def execute(options: argparse.Namespace) -> Outcome:
    _check_usage(options)
    shapes = parse_shapes(options.shapes, "--shapes")
    with ExitStack() as stack:
        listed = list_inputs(options.inputs, stack)
        engine = stack.enter_context(load_named_engine(options))
        saved = read_inputs(listed, engine.inputs, cast=options.cast, partial=True)
        inputs = _complete_inputs(engine, saved, shapes)
        if wants_layers(options):
            return profile_outcome(engine, inputs, options)
        result = entry_document(engine.entry) | {
            "gpu": describe_gpu(engine.device)["kind"]["name"],
            "backend": active_backend().describe(),
            "inputs": arrays_document(inputs),
            "made_up": [name for name in inputs if name not in saved],
            **_measure(engine, inputs, options),
            "transfers": not options.no_transfers,
            "includes": _INCLUDES[options.no_transfers],
            "excludes": _EXCLUDES,
        }
    return Outcome(result, _lines(result, inputs))

"""`tensoracle bench --layers`."""

import argparse
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensoracle.core import ArgumentError, describe_gpu
from tensoracle.core.frame import Outcome, UsageError, fields_of
from tensoracle.core.paths import user_path
from tensoracle.runtime.arrays.lossless import convert
from tensoracle.runtime.commands.destination import check_destination
from tensoracle.runtime.commands.engine_argument import load_named_engine
from tensoracle.runtime.commands.outcome import array_lines, arrays_document, entry_document
from tensoracle.runtime.profiling.comparison import comparison_lines
from tensoracle.runtime.profiling.layers import TOP, LayerProfile, profile_lines
from tensoracle.runtime.profiling.pairing import pair_layers
from tensoracle.runtime.running.engine import Engine

_RUNS = 50


def add_layer_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("layers").add_argument
    add("--layers", action="store_true", help="time each layer instead; the flags below imply it")
    add("--against", metavar="ENGINE", help="another engine with the same inputs, side by side")
    add("--trace", type=user_path, metavar="FILE", help="write a trace that Perfetto opens")
    add("--top", type=int, metavar="N", help=f"the rows to show (default: {TOP}); 0 for all")


def wants_layers(options: argparse.Namespace) -> bool:
    return options.layers or any(one is not None for one in (options.against, options.trace, options.top))


def _profile(
    engine: Engine, inputs: Mapping[str, NDArray[Any]], runs: int
) -> tuple[LayerProfile, dict[str, Any]]:
    if engine.inputs.keys() != inputs.keys():
        raise ArgumentError(
            f"{engine.entry.name!r} takes {list(engine.inputs)}, and the first engine takes {list(inputs)}; "
            "--against needs the same inputs"
        )
    # One engine may take in fp16 what the other takes in fp32.
    typed = {
        name: convert(inputs[name], np.dtype(spec.dtype), f"input {name!r}")
        for name, spec in engine.inputs.items()
    }
    with engine.create_execution() as execution:
        profile = execution.profile(typed, runs=runs)
    sums = {"microseconds": profile.microseconds, "kinds": profile.kinds}
    return profile, entry_document(engine.entry) | sums | fields_of(profile)


def profile_outcome(
    engine: Engine, inputs: Mapping[str, NDArray[Any]], options: argparse.Namespace
) -> Outcome:
    if options.top is not None and options.top < 0:
        raise UsageError(f"--top is {options.top}; it must be 0 or more")
    if options.trace:
        given = [options.engine, options.against or "", *(text.rpartition("=")[2] for text in options.inputs)]
        check_destination(options.trace, map(user_path, filter(None, given)))
    top, runs = TOP if options.top is None else options.top or None, options.iterations or _RUNS
    gpu, entries = describe_gpu(engine.device)["kind"]["name"], [engine.entry]
    profile, document = _profile(engine, inputs, runs)
    document |= {"gpu": gpu, "inputs": arrays_document(inputs)}
    others = []
    if options.against is not None:
        with load_named_engine(argparse.Namespace(**vars(options) | {"engine": options.against})) as second:
            other, document["against"] = _profile(second, inputs, runs)
        entries.append(second.entry)
        others.append(other)
        document["pairs"] = pair_layers(profile, other)
    names = [entry.name for entry in entries]
    if len(set(names)) < len(names):
        names = [entry.key[:12] for entry in entries]
    lines = [
        " against ".join(f"{entry.name} ({entry.key[:12]})" for entry in entries) + f" on {gpu}",
        *array_lines(inputs),
        "",
        *(comparison_lines(profile, others[0], names, top) if others else profile_lines(profile, top)),
    ]
    if options.trace:
        profile.save_trace(options.trace, *others, names=names)
        lines.append(f"wrote {options.trace}")
    return Outcome(document, lines)

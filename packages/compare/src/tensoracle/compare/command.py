"""The `tensoracle-compare` command."""

import argparse
import atexit
import gc
import importlib.util
import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from tensoracle.compare.files import open_pair
from tensoracle.compare.measure import checked_threads
from tensoracle.compare.named import NamedComparison
from tensoracle.compare.raw import RawRules
from tensoracle.compare.report import as_json, as_text
from tensoracle.compare.tolerance import Tolerance
from tensoracle.core import ArgumentError, frame
from tensoracle.core.dtypes import numpy_dtype
from tensoracle.core.paths import user_path

_log = logging.getLogger("tensoracle")
_LIMITS = [field.name for field in fields(Tolerance)]


def _parser() -> argparse.ArgumentParser:
    parser = frame.make_parser(
        "tensoracle-compare",
        "Compare saved outputs with a reference: .npy, .npz, .safetensors, Polygraphy's or trtexec's JSON, "
        "raw .bin dumps, or folders of them.",
        epilog="Exits with 1 outside the limits, and for a NaN or infinity, unequal integers, different shapes, "
        "a name on one side only or an unreadable file, or one in a folder that is not read and differs. "
        "With no limits, floating errors are only measured.",
    )
    add = parser.add_argument
    add("candidate", help="the outputs under test")
    add("reference", help="the outputs known to be right")
    add(
        "--plot",
        type=user_path,
        metavar="FILE",
        help="draw the errors' sizes and places to a .png, .svg or .pdf",
    )
    add(
        "--void-dtype",
        metavar="TYPE",
        help="the type of arrays that NumPy saved without one, such as bfloat16",
    )
    for flag, value in (("--raw-dtype", "TYPE"), ("--raw-shape", "2x5")):
        summary = "of raw dumps, or of those with a name or pattern; by default the other side's; repeatable"
        add(flag, action="append", default=[], metavar=f"[NAME:]{value}", help=summary)
    add("--threads", type=int, metavar="N", help="default: all cores")
    add = parser.add_argument_group("limits").add_argument
    add("--atol", type=float, help="each element must have abs(c - r) <= atol + rtol * abs(r)")
    add("--rtol", type=float, help="comes with --atol; either may be 0")
    add(
        "--max-outside-fraction",
        type=float,
        default=0.0,
        metavar="F",
        help="the share of elements that may miss",
    )
    add("--max-relative-l2", type=float, metavar="E", help="the largest norm(c - r) / norm(r)")
    add("--min-cosine", type=float, metavar="C", help="the smallest cosine similarity")
    add(
        "--tolerance",
        action="append",
        default=[],
        metavar="NAME:LIMITS",
        help="other limits for a name or pattern, as in 'logits:atol=0.01,rtol=0'; repeatable",
    )
    add(
        "--allow-matching-nonfinite",
        action="store_true",
        help="accept a NaN or infinity that both sides have",
    )
    add("--allow-missing", action="store_true", help="accept names that are on one side only")
    add("--allow-unread", action="store_true", help="accept files that are not read, even if they differ")
    return parser


def _named_tolerance(text: str, default: Tolerance) -> tuple[str, Tolerance]:
    name, _, settings = text.rpartition(":")
    try:
        pairs = (setting.split("=") for setting in settings.split(","))
        limits: dict[str, Any] = {key.strip().replace("-", "_"): float(value) for key, value in pairs}
    except ValueError:
        limits = {}
    if not name or not limits or limits.keys() - _LIMITS:
        raise ArgumentError(
            f"--tolerance is {text!r}; write it as 'logits:atol=0.01,rtol=0', with any of {', '.join(_LIMITS)}"
        )
    return name, replace(default, **limits)


def _raw_rules(dtypes: Sequence[str], shapes: Sequence[str]) -> RawRules:
    def by_name(texts: Sequence[str]) -> dict[str, str]:
        return {name or "*": value for name, _, value in (text.rpartition(":") for text in texts)}

    sizes = {}
    for name, text in by_name(shapes).items():
        if not re.fullmatch(r"scalar|-?[0-9]{1,18}([x,]-?[0-9]{1,18})*", text):
            raise ArgumentError(f"--raw-shape has {text!r}; write it as 2x5, or as logits:2x5")
        sizes[name] = [int(size) for size in re.findall("-?[0-9]+", text)]
    return RawRules(by_name(dtypes), sizes)


def _check_plot(path: Path) -> None:
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ArgumentError(f"--plot is {str(path)!r}; name a .png, .svg or .pdf file")
    if importlib.util.find_spec("matplotlib") is None:
        raise ArgumentError("--plot needs matplotlib; install 'tensoracle-compare[plot]'")


def _plot(
    path: Path, candidate: Mapping[str, Any], reference: Mapping[str, Any], result: NamedComparison
) -> bool:
    """Whether it went well. The comparison is printed either way."""
    from tensoracle.compare.plot import plot_errors

    try:
        drawn = plot_errors(path, candidate, reference, result)
    except (ArgumentError, OSError) as error:
        _log.error("%s", error)
        return False
    done = f"drew {len(drawn)} of {len(result.outputs)} tensors, the worst first, in {path}"
    _log.info("%s", done if drawn else "there is nothing to draw")
    return True


def _execute(options: argparse.Namespace) -> frame.Outcome:
    try:
        default = Tolerance(**{name: getattr(options, name) for name in _LIMITS})
        tolerances = dict(_named_tolerance(text, default) for text in options.tolerance)
        rules = _raw_rules(options.raw_dtype, options.raw_shape)
        checked_threads(options.threads)
        if options.void_dtype is not None:
            numpy_dtype(options.void_dtype)
        if options.plot:
            _check_plot(options.plot)
    except ArgumentError as error:
        raise frame.UsageError(str(error)) from None
    with open_pair(options.candidate, options.reference, options.void_dtype, rules) as pair:
        result = pair.compare(
            allow_unread=options.allow_unread,
            tolerance=default,
            tolerances=tolerances,
            allow_matching_nonfinite=options.allow_matching_nonfinite,
            allow_missing=options.allow_missing,
            threads=options.threads,
        )
        drawn = not options.plot or _plot(options.plot, pair.candidate, pair.reference, result)
    # Only one form is made: each takes a while for thousands of tensors.
    document, lines = (as_json(result), []) if options.json else ({}, as_text(result).split("\n"))
    return frame.Outcome(document, lines, result.passed and drawn)


def main(argv: Sequence[str] | None = None) -> int:
    # Scripts run it once for each pair of files. Python's last collections free nothing that matters here.
    atexit.register(gc.freeze)
    parser = _parser()
    return frame.run(parser, parser.parse_args(argv), _execute)

"""The `tensoracle-convert` command."""

import argparse
import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict

from tensoracle.convert import limits
from tensoracle.convert.conversion import Contents, inspect_checkpoint, pth_to_safetensors
from tensoracle.convert.copier import Progress
from tensoracle.convert.elements import CAST_TARGETS
from tensoracle.core import __version__
from tensoracle.core.terminal import DONE, format_size, printable, run_command, show_status

_PROGRAM = "tensoracle-convert"
_JSON_VERSION = 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=_PROGRAM,
        description="Convert a PyTorch checkpoint to safetensors. It needs no torch, and runs nothing in the file.",
    )
    add = parser.add_argument
    add("source", help="a file that torch.save wrote, or a sharded checkpoint's *.index.json")
    add("destination", nargs="?", help="the .safetensors file to write")
    add("--list", action="store_true", help="show the contents and write nothing")
    add(
        "--select", metavar="PATH", help="keep one part, such as state_dict, and drop its path from the names"
    )
    add(
        "--strip-prefix", action="append", default=[], metavar="TEXT", help="remove it from names; repeatable"
    )
    add("--dtype", choices=CAST_TARGETS, help="cast floating tensors, rounding to nearest even")
    add("--strict", action="store_true", help="refuse to leave anything out, or to overflow")
    add("--use-torch", action="store_true", help="read with torch.load(weights_only=True)")
    add(
        "--max-expansion",
        type=float,
        default=limits.EXPANSION,
        metavar="N",
        help="refuse an output of over 1 GiB that is over N times the source's size (default: %(default)g)",
    )
    add("--json", action="store_true", help="print the result as JSON")
    add("-q", "--quiet", action="store_true", help="print no progress bar and no notes on stderr")
    add("--version", action="version", version=f"{_PROGRAM} {__version__}")
    return parser


@contextmanager
def _progress_bar(wanted: bool) -> Iterator[Progress | None]:
    if not wanted:
        yield None
        return
    shown = -1

    def show(written: int, total: int) -> None:
        nonlocal shown
        percent = 100 * written // total if total else 100
        if percent > shown:
            shown = percent
            show_status(f"[{'#' * (percent // 4):25}] {format_size(written)} of {format_size(total)}")

    try:
        yield show
    finally:
        show_status("")


def _tensors(count: int, size: int) -> str:
    return f"{count:,} tensor{'' if count == 1 else 's'}, {format_size(size)}"


def _as_text(contents: Contents) -> str:
    rows = [(printable(t.name), t.dtype, str(list(t.shape)), format_size(t.size)) for t in contents.tensors]
    widths = [min(max(map(len, column)), 100) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    lines.append(_tensors(len(rows), sum(tensor.size for tensor in contents.tensors)))
    for heading, entries in (("left out:", contents.left_out), ("prevents conversion:", contents.problems)):
        if entries:
            lines += ["", heading, *(f"  {printable(str(entry))}" for entry in entries)]
    return "\n".join(lines)


def _run(options: argparse.Namespace) -> int:
    shared = {name: getattr(options, name) for name in ("select", "strip_prefix", "dtype", "use_torch")}
    if options.list:
        contents = inspect_checkpoint(options.source, **shared)
        print(
            json.dumps({"version": _JSON_VERSION, **asdict(contents)}) if options.json else _as_text(contents)
        )
        return DONE
    with _progress_bar(sys.stderr.isatty() and not options.quiet) as progress:
        result = pth_to_safetensors(
            options.source,
            options.destination,
            strict=options.strict,
            max_expansion=options.max_expansion,
            progress=progress,
            quiet=options.quiet,
            **shared,
        )
    if options.json:
        print(json.dumps({"version": _JSON_VERSION, **asdict(result)}, default=str))
    else:
        unchecked = "" if result.checksums_verified else " (the source has no checksums to verify)"
        print(
            f"wrote {printable(str(result.destination))}: {_tensors(len(result.tensors), result.size)}{unchecked}"
        )
    return DONE


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_intermixed_args(argv)
    if options.destination is None and not options.list:
        parser.error("name the destination, or pass --list to see the contents")
    if not options.max_expansion > 0:
        parser.error("--max-expansion must be a positive number")
    return run_command(_PROGRAM, lambda: _run(options))

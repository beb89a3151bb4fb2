"""The `tensoracle-convert` command."""

import argparse
from collections.abc import Iterator, Sequence

from tensoracle.convert.checkpoints import limits
from tensoracle.convert.checkpoints.conversion import Contents, inspect_checkpoint, pth_to_safetensors
from tensoracle.convert.checkpoints.elements import CAST_TARGETS
from tensoracle.core import frame
from tensoracle.core.progress import progress_bar
from tensoracle.core.terminal import format_size, printable
from tensoracle.core.text_table import table


def _parser() -> argparse.ArgumentParser:
    parser = frame.make_parser(
        "tensoracle-convert",
        "Convert a PyTorch checkpoint to safetensors. It needs no torch, and runs nothing in the file.",
    )
    add = parser.add_argument
    add("source", help="a file that torch.save wrote, or a sharded checkpoint's *.index.json")
    add("destination", nargs="?", help="the .safetensors file to write")
    add("--list", action="store_true", help="show the contents and write nothing")
    add(
        "--select",
        metavar="PATH",
        help="keep one part, such as state_dict or 0, and drop its path from the names",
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
    return parser


def _tensors(count: int, size: int) -> str:
    return f"{count:,} tensor{'' if count == 1 else 's'}, {format_size(size)}"


def _listing(contents: Contents) -> Iterator[str]:
    rows = [(printable(t.name), t.dtype, str(list(t.shape)), format_size(t.size)) for t in contents.tensors]
    yield from table("<<<<", rows)
    yield _tensors(len(rows), sum(tensor.size for tensor in contents.tensors))
    for heading, entries in (("left out:", contents.left_out), ("prevents conversion:", contents.problems)):
        if entries:
            yield from ["", heading, *(f"  {entry}" for entry in entries)]


def _execute(options: argparse.Namespace) -> frame.Outcome:
    if options.destination is None and not options.list:
        raise frame.UsageError("name the destination, or pass --list to see the contents")
    if not options.max_expansion > 0:
        raise frame.UsageError("--max-expansion must be a positive number")
    shared = {name: getattr(options, name) for name in ("select", "strip_prefix", "dtype", "use_torch")}
    if options.list:
        contents = inspect_checkpoint(options.source, **shared)
        return frame.Outcome(frame.fields_of(contents), _listing(contents))
    with progress_bar() as progress:
        result = pth_to_safetensors(
            options.source,
            options.destination,
            strict=options.strict,
            max_expansion=options.max_expansion,
            progress=progress,
            quiet=options.quiet,
            **shared,
        )
    unchecked = "" if result.checksums_verified else " (the source has no checksums to verify)"
    summary = f"wrote {result.destination}: {_tensors(len(result.tensors), result.size)}{unchecked}"
    return frame.Outcome(frame.fields_of(result), [summary])


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    return frame.run(parser, parser.parse_intermixed_args(argv), _execute, compact=True)

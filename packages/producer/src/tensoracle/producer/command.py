"""The `tensoracle-producer` command."""

import argparse
import dataclasses
import json
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

from tensoracle.core import __version__
from tensoracle.core.terminal import DONE, printable, run_command
from tensoracle.producer.build import RegisterSpillWarning, compile_bundle
from tensoracle.producer.project import read_project


def _build(options: argparse.Namespace) -> int:
    project = read_project(options.file / "kernels.toml" if options.file.is_dir() else options.file)
    with warnings.catch_warnings(action="ignore", category=RegisterSpillWarning):
        result = compile_bundle(
            project.specs,
            options.output or project.output,
            options.targets or project.targets,
            ptx=project.ptx if options.ptx is None else options.ptx,
            jobs=options.jobs,
            force=options.force,
        )
    for line in [*result.log.splitlines(), *(f"warning: {spill}" for spill in result.spills)]:
        print(printable(line), file=sys.stderr)
    if options.json:
        print(json.dumps(dataclasses.asdict(result), indent=2, default=str))
    else:
        counts = f"{len(result.compiled)} compiled, {len(result.reused)} unchanged"
        print(printable(f"{result.root}: {counts}, digest {result.digest}"))
    return DONE


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="tensoracle-producer", description="Compile CUDA C++ to cubin bundles."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    build = commands.add_parser("build", help="build the bundle that a kernels.toml describes")
    build.add_argument(
        "file", type=Path, nargs="?", default=Path("kernels.toml"), help="default: %(default)s"
    )
    build.add_argument(
        "-o", "--output", type=Path, help="the bundle's folder, instead of the file's `output`"
    )
    build.add_argument(
        "--targets", action="append", help="such as sm86,sm90a, instead of the file's `targets`"
    )
    build.add_argument("--ptx", action=argparse.BooleanOptionalAction, help="add PTX for the oldest target")
    build.add_argument("-j", "--jobs", type=int, help="compilations at once; default: one for each core")
    build.add_argument("--force", action="store_true", help="compile unchanged targets too")
    build.add_argument("--json", action="store_true", help="print the result as JSON")
    options = parser.parse_args(argv)
    return run_command(parser.prog, lambda: _build(options))

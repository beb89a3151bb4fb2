"""The `tensoracle-producer` command."""

import argparse
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

from tensoracle.core import frame
from tensoracle.core.paths import user_path
from tensoracle.core.terminal import printable
from tensoracle.producer.build import RegisterSpillWarning, compile_bundle
from tensoracle.producer.project import read_project


def _build(options: argparse.Namespace) -> frame.Outcome:
    project = read_project(options.file / "kernels.toml" if options.file.is_dir() else options.file)
    with warnings.catch_warnings(action="ignore", category=RegisterSpillWarning):
        result = compile_bundle(
            project.specs,
            options.output or project.output,
            options.targets or project.targets,
            operators=project.operators,
            ptx=project.ptx if options.ptx is None else options.ptx,
            jobs=options.jobs,
            force=options.force,
        )
    for line in [*result.log.splitlines(), *(f"warning: {spill}" for spill in result.spills)]:
        print(printable(line), file=sys.stderr)
    counts = f"{len(result.compiled)} compiled, {len(result.reused)} unchanged"
    return frame.Outcome(frame.fields_of(result), [f"{result.root}: {counts}, digest {result.digest}"])


def main(argv: Sequence[str] | None = None) -> int:
    parser = frame.make_parser("tensoracle-producer", "Compile CUDA C++ to cubin bundles.")
    commands = parser.add_subparsers(dest="command", required=True)
    build = commands.add_parser("build", help="build the bundle that a kernels.toml describes")
    build.add_argument(
        "file", type=user_path, nargs="?", default=Path("kernels.toml"), help="default: %(default)s"
    )
    build.add_argument(
        "-o", "--output", type=user_path, help="the bundle's folder, instead of the file's `output`"
    )
    build.add_argument(
        "--targets", action="append", help="such as sm86,sm90a, instead of the file's `targets`"
    )
    build.add_argument("--ptx", action=argparse.BooleanOptionalAction, help="add PTX for the oldest target")
    build.add_argument("-j", "--jobs", type=int, help="compilations at once; default: one for each core")
    build.add_argument("--force", action="store_true", help="compile unchanged targets too")
    frame.add_shared_flags(build)
    return frame.run(parser, parser.parse_args(argv), _build)

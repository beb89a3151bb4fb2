"""The entry points: `tensoracle-runtime COMMAND`, and each command as `tensoracle COMMAND`."""

import argparse
import contextlib
import functools
import sys
from collections.abc import Sequence
from types import ModuleType

from tensoracle.core import __version__, frame
from tensoracle.core.terminal import WRONG_USAGE
from tensoracle.runtime.commands import bench, build, debug, doctor, inspect, run
from tensoracle.runtime.commands.trtexec import advice_for

# Each has `configure(parser)`, and `execute(options)`, which returns a frame.Outcome.
_COMMANDS: dict[str, ModuleType] = {
    "build": build,
    "inspect": inspect,
    "run": run,
    "bench": bench,
    "debug": debug,
    "doctor": doctor,
}


def _command_main(name: str, argv: Sequence[str] | None = None, program: str = "tensoracle") -> int:
    command, arguments = _COMMANDS[name], sys.argv[1:] if argv is None else argv
    parser = frame.make_parser(f"{program} {name}", command.__doc__, allow_abbrev=False)
    command.configure(parser)
    parser.add_argument("--cache-dir", metavar="DIR", help="the cache; by default the one that an open uses")
    if advice := advice_for(arguments, parser._option_string_actions):
        heading = f"{parser.prog}: error: it does not take these flags of trtexec's:"
        parser.exit(WRONG_USAGE, "\n  ".join([heading, *advice]) + "\n")

    def execute(options: argparse.Namespace) -> frame.Outcome:
        # Whatever the user's own code prints must not mix with the result.
        with contextlib.redirect_stdout(sys.stderr):
            outcome: frame.Outcome = command.execute(options)
        return outcome

    return frame.run(parser, parser.parse_intermixed_args(arguments), execute)


build_main = functools.partial(_command_main, "build")
inspect_main = functools.partial(_command_main, "inspect")
run_main = functools.partial(_command_main, "run")
bench_main = functools.partial(_command_main, "bench")
debug_main = functools.partial(_command_main, "debug")
doctor_main = functools.partial(_command_main, "doctor")


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(prog="tensoracle-runtime", description="Build and run TensorRT engines.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, command in _COMMANDS.items():
        commands.add_parser(name, help=command.__doc__)
    # A subparser cannot take options between its positional arguments, so each command parses its own.
    return _command_main(parser.parse_args(arguments[:1]).command, arguments[1:], parser.prog)

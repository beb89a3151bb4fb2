"""The entry points: `tensoracle-runtime COMMAND`, and each command as `tensoracle COMMAND`."""

import argparse
import contextlib
import functools
import json
import logging
import sys
from collections.abc import Iterator, Sequence
from types import ModuleType

from tensoracle.core import TensoracleError, __version__
from tensoracle.core.terminal import DONE, FAILED, printable, run_command
from tensoracle.runtime.commands import bench, build, doctor, run
from tensoracle.runtime.commands.outcome import Outcome, UsageError

_COMMANDS: dict[str, ModuleType] = {"build": build, "run": run, "bench": bench, "doctor": doctor}
_JSON_VERSION = 1


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return "\n".join(map(printable, super().format(record).splitlines()))


@contextlib.contextmanager
def _progress_on_stderr(program: str, level: int) -> Iterator[None]:
    """The log goes there, and so does whatever a graph function prints."""
    log, handler = logging.getLogger("tensoracle"), logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Formatter(f"{program}: %(message)s"))
    before = log.level, log.propagate
    log.addHandler(handler)
    log.setLevel(level)
    log.propagate = False
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        log.removeHandler(handler)
        log.setLevel(before[0])
        log.propagate = before[1]


def _execute(command: ModuleType, parser: argparse.ArgumentParser, options: argparse.Namespace) -> int:
    try:
        with _progress_on_stderr(parser.prog, options.level):
            outcome: Outcome = command.execute(options)
    except UsageError as error:
        parser.error(printable(str(error)))
    except MemoryError as error:
        raise TensoracleError(f"out of memory: {error}") from None
    if options.json:
        print(json.dumps({"version": _JSON_VERSION, **outcome.document}, indent=2, allow_nan=False))
    else:
        print("\n".join(map(printable, outcome.lines)))
    return DONE if outcome.succeeded else FAILED


def _command_main(name: str, argv: Sequence[str] | None = None, program: str = "tensoracle") -> int:
    command = _COMMANDS[name]
    parser = argparse.ArgumentParser(
        prog=f"{program} {name}", description=command.__doc__, allow_abbrev=False
    )
    command.configure(parser)
    add = parser.add_argument
    add("--cache-dir", metavar="DIR", help="the cache; by default the one that an open uses")
    add("--json", action="store_true", help="print the result as JSON")
    for flags, level, summary in (
        (("-q", "--quiet"), logging.WARNING, "print only warnings and errors on stderr"),
        (("-v", "--verbose"), logging.DEBUG, "print TensorRT's own log too"),
    ):
        add(*flags, dest="level", action="store_const", const=level, default=logging.INFO, help=summary)
    options = parser.parse_intermixed_args(argv)
    return run_command(parser.prog, lambda: _execute(command, parser, options))


build_main = functools.partial(_command_main, "build")
run_main = functools.partial(_command_main, "run")
bench_main = functools.partial(_command_main, "bench")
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

"""The frame of every command: --json, --version, -q and -v, the log on stderr, errors and exit codes.

A command adds its own arguments to a parser from here, and its `execute(options)` returns an Outcome.
"""

import argparse
import contextlib
import dataclasses
import json
import logging
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import datetime
from pathlib import PurePath
from typing import Any

from tensoracle.core import __version__
from tensoracle.core.errors import TensoracleError
from tensoracle.core.progress import bars_wanted
from tensoracle.core.terminal import DONE, FAILED, printable, run_command

JSON_VERSION = 1


class UsageError(Exception):
    """The command line is wrong, whatever the files hold."""


@dataclasses.dataclass(frozen=True)
class Outcome:
    """What a command hands back to be printed."""

    document: Mapping[str, Any]
    """For --json. It may hold dataclasses, paths and times."""
    lines: Iterable[str]
    """For people. It is not read with --json."""
    succeeded: bool = True
    versioned: bool = True
    """False prints the document as it is, without "version"."""


def add_shared_flags(parser: argparse.ArgumentParser) -> None:
    """They have no defaults, so that a parser and its subcommand's can both take them."""
    add = parser.add_argument
    add("--json", action="store_true", default=argparse.SUPPRESS, help="print the result as JSON")
    for flags, level, summary in (
        (("-q", "--quiet"), logging.WARNING, "print no progress or notes on stderr"),
        (("-v", "--verbose"), logging.DEBUG, "print the whole log on stderr"),
    ):
        add(*flags, dest="level", action="store_const", const=level, default=argparse.SUPPRESS, help=summary)


def make_parser(program: str, description: str | None, **settings: Any) -> argparse.ArgumentParser:
    """A parser with the shared flags and --version. `settings` are ArgumentParser's."""
    parser = argparse.ArgumentParser(prog=program, description=description, **settings)
    parser.add_argument("--version", action="version", version=f"{program.split()[0]} {__version__}")
    add_shared_flags(parser)
    return parser


def fields_of(value: Any) -> dict[str, Any]:
    """A dataclass's public fields, as a document."""
    return {name: item for name, item in vars(value).items() if not name.startswith("_")}


def _plain(value: Any) -> object:
    if isinstance(value, PurePath):
        return os.fspath(value)
    if isinstance(value, datetime):
        return value.isoformat()
    if dataclasses.is_dataclass(value):
        return fields_of(value)
    raise TypeError(f"{type(value).__name__} has no JSON form")


def print_lines(lines: Iterable[str]) -> None:
    """Prints on stdout, with escapes for what could steer a terminal, or what its encoding lacks."""
    text = "".join(printable(line) + "\n" for line in lines)
    encoding = sys.stdout.encoding or "utf-8"
    sys.stdout.write(text.encode(encoding, "backslashreplace").decode(encoding))
    sys.stdout.flush()


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return "\n".join(map(printable, super().format(record).splitlines()))


@contextlib.contextmanager
def _progress_on_stderr(program: str, level: int, quiet: bool) -> Iterator[None]:
    log, handler = logging.getLogger("tensoracle"), logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Formatter(f"{program}: %(message)s"))
    with contextlib.ExitStack() as restore:
        restore.callback(bars_wanted.reset, bars_wanted.set(not quiet))
        restore.callback(log.setLevel, log.level)
        restore.callback(setattr, log, "propagate", log.propagate)
        restore.callback(log.removeHandler, handler)
        log.addHandler(handler)
        log.setLevel(level)
        log.propagate = False
        yield


def run(
    parser: argparse.ArgumentParser,
    options: argparse.Namespace,
    execute: Callable[[argparse.Namespace], Outcome],
    *,
    level: int = logging.INFO,
    compact: bool = False,
) -> int:
    """Calls `execute`, prints its outcome or its error, and returns the exit code. Wrong usage exits with 2.

    `options` gains `json` and `quiet`. `level` is the log's without -q or -v. `compact` JSON is one line unless a
    terminal shows it: indenting a long document takes Python's slow encoder.
    """
    options.json = getattr(options, "json", False)
    options.quiet = getattr(options, "level", None) == logging.WARNING

    def act() -> int:
        try:
            with _progress_on_stderr(parser.prog, getattr(options, "level", level), options.quiet):
                outcome = execute(options)
        except UsageError as error:
            parser.error("\n".join(map(printable, str(error).split("\n"))))
        except MemoryError as error:
            raise TensoracleError(f"out of memory: {error}") from None
        if options.json:
            document = (
                {"version": JSON_VERSION, **outcome.document} if outcome.versioned else outcome.document
            )
            indent = None if compact and not sys.stdout.isatty() else 2
            print(json.dumps(document, default=_plain, indent=indent, allow_nan=False))
        else:
            print_lines(outcome.lines)
        return DONE if outcome.succeeded else FAILED

    return run_command(parser.prog, act)

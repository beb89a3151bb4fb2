"""What every tensoracle command does alike: exit codes, error lines, and names that are safe to print."""

import os
import sys
from collections.abc import Callable

from tensoracle.core.errors import TensoracleError

DONE, FAILED, WRONG_USAGE, INTERRUPTED = 0, 1, 2, 130


def printable(text: str) -> str:
    """`text` with control and formatting characters written as escapes, so that it cannot steer a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def format_size(size: float) -> str:
    """A number of bytes for people: `1.5 GiB`."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.1f} TiB"


def show_status(line: str) -> None:
    """Replaces the current line of stderr, which must be a terminal. An empty `line` clears it."""
    width = os.get_terminal_size(sys.stderr.fileno()).columns or 80
    print(f"\r{line[: width - 1]}\x1b[K", end="", file=sys.stderr, flush=True)


def run_command(program: str, action: Callable[[], int]) -> int:
    """Runs a command's body. An expected failure becomes a message on stderr and an exit code."""
    try:
        status = action()
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader has left (`| head`). Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return FAILED
    except (TensoracleError, OSError) as error:
        message = "\n".join(printable(line) for line in str(error).split("\n"))
        print(f"{program}: {message}", file=sys.stderr)
        return FAILED
    except KeyboardInterrupt:
        print(f"{program}: interrupted", file=sys.stderr)
        return INTERRUPTED
    return status

"""A command's output file, which appears whole or not at all."""

import contextlib
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from tensoracle.core import FileError
from tensoracle.runtime.commands.outcome import UsageError


def check_destination(path: Path, sources: Iterable[Path]) -> None:
    """Fails before any long work is done for a file that cannot, or should not, be written."""
    if path.exists():
        if not path.is_file():
            raise UsageError(f"the output {str(path)!r} is a folder or a device; name a file")
        if any(source.exists() and path.samefile(source) for source in sources):
            raise UsageError(f"the output {str(path)!r} is also an input; name another file")
    elif not path.parent.is_dir():
        raise FileError(f"cannot write {str(path)!r}: there is no folder {str(path.parent)!r}")


@contextlib.contextmanager
def whole_file(path: Path) -> Iterator[BinaryIO]:
    """A file that replaces `path`, or what it links to, once the block has ended well. Raises FileError."""
    target = Path(os.path.realpath(path))
    temporary = target.with_name(f".tensoracle-{os.urandom(8).hex()}.tmp")
    try:
        with temporary.open("xb") as file:
            with contextlib.suppress(OSError):
                shutil.copymode(target, temporary)
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(target)
    except OSError as error:
        raise FileError(f"cannot write {str(path)!r}: {error.strerror or error}") from None
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()

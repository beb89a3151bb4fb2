"""What a command's output file must not be."""

from collections.abc import Iterable
from pathlib import Path

from tensoracle.core import FileError
from tensoracle.core.frame import UsageError


def check_destination(path: Path, sources: Iterable[Path]) -> None:
    """Fails before any long work is done for a file that cannot, or should not, be written."""
    if path.exists():
        if not path.is_file():
            raise UsageError(f"the output {str(path)!r} is a folder or a device; name a file")
        if any(source.exists() and path.samefile(source) for source in sources):
            raise UsageError(f"the output {str(path)!r} is also an input; name another file")
    elif not path.parent.is_dir():
        raise FileError(f"cannot write {str(path)!r}: there is no folder {str(path.parent)!r}")

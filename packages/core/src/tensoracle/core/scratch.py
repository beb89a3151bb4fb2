"""Temporary folders that a killed process does not leave behind for good. They may hold a model's weights.

The owner of one holds a lock on it, which the system releases however the process ends. Any later build or prune
removes those whose lock is free.
"""

import contextlib
import fcntl
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path

from tensoracle.core.errors import FileError, TensoracleError

_PREFIX = "tensoracle-scratch-"


def _open_folder(path: str | Path) -> int:
    return os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)


def remove_abandoned_scratch() -> None:
    """Those of this user, in the present temporary folder."""
    with contextlib.suppress(OSError):
        for path in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
            with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
                stack.callback(os.close, descriptor := _open_folder(path))
                if os.fstat(descriptor).st_uid == os.geteuid():
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(path)


def _remove(path: Path, descriptor: int, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(path, ignore_errors=True)
    os.close(descriptor)


class ScratchFolder:
    """It goes with this object, or at `remove`, in the process that made it. Raises FileError."""

    def __init__(self) -> None:
        remove_abandoned_scratch()
        with scratch_errors():
            while (descriptor := self._make_locked()) is None:
                pass
        self.remove = weakref.finalize(self, _remove, self.path, descriptor, os.getpid())

    def _make_locked(self) -> int | None:
        """None if another process took the folder for abandoned before it was locked."""
        self.path = Path(tempfile.mkdtemp(prefix=_PREFIX))
        try:
            descriptor = _open_folder(self.path)
        except FileNotFoundError:
            return None
        # Where locks do not work, nobody else gets one either.
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        if self.path.exists():
            return descriptor
        os.close(descriptor)
        return None


@contextlib.contextmanager
def scratch_errors() -> Iterator[None]:
    """Makes a FileError of the system's error in writing to a scratch folder."""
    try:
        yield
    except TensoracleError:
        raise
    except OSError as error:
        folder = tempfile.tempdir or os.environ.get("TMPDIR", "/tmp")
        raise FileError(
            f"cannot write to the temporary folder {folder!r}: {error.strerror or error}. A build keeps a copy of the "
            "model there. Make room, or name another folder in TMPDIR."
        ) from error


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    folder = ScratchFolder()
    try:
        yield folder.path
    finally:
        folder.remove()

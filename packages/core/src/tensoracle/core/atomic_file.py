"""A file that appears whole or not at all."""

import contextlib
import fcntl
import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, Self

from tensoracle.core.errors import file_errors

# Of the destination's name, so that the temporary one fits too, whatever its characters.
_NAME_LENGTH = 40


class AtomicFile:
    """Write to `stream`, or with `write_at`, and `commit`. Leaving the `with` block before that changes nothing.

    Until then the file has no name, where the file system allows, so that even a kill leaves nothing. Elsewhere
    it is `.<name>.<random>.tmp` and locked, and the next writer of the same path removes any that is not locked.
    A file that is replaced keeps its permissions. A link is replaced, not followed. Raises FileError.
    """

    stream: BinaryIO

    def __init__(self, path: Path) -> None:
        self.path = path
        self._prefix = f".{path.name[:_NAME_LENGTH]}."
        self._cleanup = contextlib.ExitStack()

    def __enter__(self) -> Self:
        with file_errors("write", self.path), contextlib.ExitStack() as cleanup:
            self._folder = os.open(self.path.parent, os.O_PATH | os.O_DIRECTORY)
            cleanup.callback(os.close, self._folder)
            self._remove_leftovers()
            self._create()
            cleanup.callback(self._discard)
            with contextlib.suppress(OSError):
                os.fchmod(self.stream.fileno(), stat.S_IMODE(self.path.stat().st_mode))
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    def _open(self, name: str, flags: int) -> int:
        return os.open(name, flags, 0o666, dir_fd=self._folder)

    def _remove_leftovers(self) -> None:
        pattern = re.compile(re.escape(self._prefix) + r"[0-9a-f]{16}\.tmp")
        with contextlib.suppress(OSError):
            for name in filter(pattern.fullmatch, os.listdir(self.path.parent)):
                with contextlib.suppress(OSError), contextlib.ExitStack() as cleanup:
                    leftover = self._open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
                    cleanup.callback(os.close, leftover)
                    fcntl.flock(leftover, fcntl.LOCK_SH | fcntl.LOCK_NB)
                    os.unlink(name, dir_fd=self._folder)

    def _create(self) -> None:
        while True:
            self._temporary = f"{self._prefix}{os.urandom(8).hex()}.tmp"
            try:
                # Giving it a name later needs /proc.
                os.stat("/proc/self/fd")
                descriptor, self._named = self._open(".", os.O_RDWR | os.O_TMPFILE), False
            except OSError:
                descriptor, self._named = (
                    self._open(self._temporary, os.O_RDWR | os.O_CREAT | os.O_EXCL),
                    True,
                )
            self.stream = os.fdopen(descriptor, "wb")
            # Where nothing can be locked, no leftover is removed either.
            with contextlib.suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            if not self._named or os.access(self._temporary, os.F_OK, dir_fd=self._folder):
                return
            # Another writer took it for a leftover before it was locked.
            self.stream.close()

    def _discard(self) -> None:
        with contextlib.suppress(OSError):
            os.unlink(self._temporary, dir_fd=self._folder)
        with contextlib.suppress(OSError):
            self.stream.close()

    def write_at(self, offset: int, data: memoryview) -> None:
        """Safe from several threads."""
        with file_errors("write", self.path):
            descriptor, done = self.stream.fileno(), 0
            while done < len(data):
                done += os.pwrite(descriptor, data[done:], offset + done)
            if len(data) >= 1 << 16:
                # This starts the disk on these pages without waiting, so that `commit` has little left to sync.
                os.posix_fadvise(descriptor, offset, len(data), os.POSIX_FADV_DONTNEED)

    def commit(self) -> None:
        with file_errors("write", self.path):
            self.stream.flush()
            os.fsync(self.stream.fileno())
            if not self._named:
                os.link(f"/proc/self/fd/{self.stream.fileno()}", self._temporary, dst_dir_fd=self._folder)
            os.replace(self._temporary, self.path.name, src_dir_fd=self._folder, dst_dir_fd=self._folder)
        # The file is in place by now, and some file systems cannot sync a folder.
        with contextlib.suppress(OSError), contextlib.ExitStack() as cleanup:
            folder = self._open(".", os.O_RDONLY | os.O_DIRECTORY)
            cleanup.callback(os.close, folder)
            os.fsync(folder)


@contextlib.contextmanager
def atomic_write(path: Path, *, follow_link: bool = False) -> Iterator[BinaryIO]:
    """The stream of an AtomicFile that is committed if the block ends well. An OSError becomes a FileError.

    With `follow_link`, what `path` links to is replaced, and the link stays.
    """
    target = Path(os.path.realpath(path)) if follow_link and path.is_symlink() else path
    with AtomicFile(target) as file, file_errors("write", path):
        yield file.stream
        file.commit()

"""A destination that appears whole or not at all."""

import contextlib
import os
import secrets
import stat
from collections.abc import Sequence
from pathlib import Path

from tensoracle.convert.errors import CheckpointError, file_errors, quote
from tensoracle.convert.formats import identify
from tensoracle.core import ArgumentError


def check_destination(path: Path, sources: Sequence[Path]) -> None:
    """Raises ArgumentError where writing would destroy something that cannot have been meant."""
    with file_errors("write", path):
        if not path.exists():
            return
        if not path.is_file():
            raise ArgumentError(
                f"the destination {quote(path)} is a folder or a device; name a .safetensors file"
            )
        if any(map(path.samefile, sources)):
            raise ArgumentError(f"the destination {quote(path)} is the source; name another file")
    # `tensoracle-convert *.bin`, with two shards, would otherwise replace the second.
    with contextlib.suppress(CheckpointError, OSError):
        if path.suffix != ".safetensors" and identify(path):
            raise ArgumentError(
                f"the destination {quote(path)} is itself a checkpoint or an index; name a .safetensors file"
            )


class OutputFile:
    """Until `commit` the file has no name, where the file system allows, so even a kill leaves nothing."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._temporary = f".tensoracle-convert-{secrets.token_hex(8)}.tmp"
        self._cleanup = contextlib.ExitStack()

    def __enter__(self) -> "OutputFile":
        with file_errors("write", self.path), contextlib.ExitStack() as cleanup:
            self._folder = os.open(self.path.parent, os.O_RDONLY | os.O_DIRECTORY)
            cleanup.callback(os.close, self._folder)
            cleanup.callback(self._remove_temporary)
            try:
                # Giving it a name later needs /proc.
                os.stat("/proc/self/fd")
                self._file, self._named = (
                    os.open(".", os.O_WRONLY | os.O_TMPFILE, 0o666, dir_fd=self._folder),
                    False,
                )
            except OSError:
                flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
                self._file, self._named = os.open(self._temporary, flags, 0o666, dir_fd=self._folder), True
            cleanup.callback(os.close, self._file)
            # A private file stays private.
            with contextlib.suppress(OSError):
                os.fchmod(self._file, stat.S_IMODE(self.path.stat().st_mode))
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    def _remove_temporary(self) -> None:
        with contextlib.suppress(OSError):
            os.unlink(self._temporary, dir_fd=self._folder)

    def write(self, offset: int, data: memoryview) -> None:
        """Safe from several threads."""
        with file_errors("write", self.path):
            done = 0
            while done < len(data):
                done += os.pwrite(self._file, data[done:], offset + done)
            if len(data) >= 1 << 16:
                # This starts the disk on these pages without waiting, so that `commit` has little left to sync.
                os.posix_fadvise(self._file, offset, len(data), os.POSIX_FADV_DONTNEED)

    def commit(self) -> None:
        with file_errors("write", self.path):
            os.fsync(self._file)
            if not self._named:
                os.link(f"/proc/self/fd/{self._file}", self._temporary, dst_dir_fd=self._folder)
            os.replace(self._temporary, self.path.name, src_dir_fd=self._folder, dst_dir_fd=self._folder)
        # The file is in place by now, and some file systems cannot sync a folder.
        with contextlib.suppress(OSError):
            os.fsync(self._folder)

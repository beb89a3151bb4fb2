"""A folder that fsspec can reach, with a time limit on every call and one error for every failure."""

import collections
import contextlib
import re
import secrets
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import Any, BinaryIO, TypeVar

from tensoracle.core import FileError

_Result = TypeVar("_Result")

_DOWNLOAD_BLOCK, _UPLOAD_BLOCK = 4 << 20, 8 << 20
_REQUESTS_IN_FLIGHT = 4
_MAX_UPLOAD_PARTS = 9000
# These list by prefix, have no folders to make, and show an upload only once it is complete.
_OBJECT_STORES = {"s3", "s3a", "gs", "gcs"}
_SECRETS = re.compile(r"(?<=://)[^/\s]*@|(?<=\S)\?\w[^\s'\"]*")


class RemoteError(FileError):
    """A remote cannot be used. `kind` is "timeout", "unsupported" (a package is missing) or "failed"."""


def without_secrets(text: str) -> str:
    """`text` with the user, password and query of its URLs left out."""
    return _SECRETS.sub("", text)


@dataclass(frozen=True)
class RemoteFile:
    name: str
    size: int
    modified: float


def _describe(name: str, info: Mapping[str, Any]) -> RemoteFile:
    time = info.get("LastModified") or info.get("mtime") or info.get("last_modified") or info.get("created")
    seconds = time.timestamp() if isinstance(time, datetime) else time
    return RemoteFile(name, int(info["size"]), seconds if isinstance(seconds, int | float) else 0)


def _unless_absent(call: Callable[[], _Result]) -> _Result | None:
    try:
        return call()
    except FileNotFoundError as error:
        # A mistyped bucket, or a server that is down, must not pass for a miss.
        if "bucket does not exist" in str(error) or isinstance(error.__cause__, OSError):
            raise
        return None


def _start(call: Callable[[], _Result]) -> Future[_Result]:
    """Not every file system can be given a time-out. A daemon thread can always be left behind."""
    future: Future[_Result] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="tensoracle-remote", daemon=True).start()
    return future


class RemoteFiles:
    """Names are relative to the URL. Raises RemoteError."""

    def __init__(self, url: str, timeout: float, storage_options: Mapping[str, Any]) -> None:
        self._label, self._timeout = without_secrets(url), min(timeout, threading.TIMEOUT_MAX)
        self._is_object_store = url.partition("://")[0] in _OBJECT_STORES
        try:
            import fsspec

            options = {"skip_instance_cache": True, "use_listings_cache": False, **storage_options}
            # The import is slow but local, so it stays outside the time limit.
            with contextlib.suppress(ValueError):
                fsspec.get_filesystem_class(fsspec.core.split_protocol(url)[0])
        except ImportError as error:
            raise RemoteError(
                f"the remote {self._label} needs a package that is not installed ({error}). "
                "Install tensoracle-cache[remote], which has fsspec and s3fs.",
                kind="unsupported",
            ) from None
        if url.startswith(("s3://", "s3a://")):
            # With the default retries, a refused connection takes longer to report than the time limit.
            configured = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
            options.setdefault("config_kwargs", {"retries": {"max_attempts": 1}, **configured})
        self._fs, root = self._call(lambda: fsspec.core.url_to_fs(url, **options))
        self._root = root.rstrip("/")

    def _wait(self, future: Future[_Result]) -> _Result:
        try:
            return future.result(self._timeout)
        except Exception as error:
            if not future.done():
                message = f"the remote {self._label} did not answer within {self._timeout:g} s"
                raise RemoteError(message, kind="timeout") from None
            cause = error.__cause__ if isinstance(error.__cause__, OSError) else error
            reason = without_secrets(str(cause) or type(cause).__name__)
            raise RemoteError(f"cannot use the remote {self._label}: {reason}", kind="failed") from None

    def _call(self, call: Callable[[], _Result]) -> _Result:
        return self._wait(_start(call))

    def find(self, name: str) -> RemoteFile | None:
        def look() -> RemoteFile | None:
            info = self._fs.info(f"{self._root}/{name}")
            return _describe(name, info) if info["type"] == "file" else None

        return self._call(partial(_unless_absent, look))

    def listing(self, part: str, prefix: str = "") -> list[RemoteFile]:
        """The files in the folder `part` whose names start with `prefix`."""
        folder = f"{self._root}/{part}"

        def look() -> list[RemoteFile]:
            if self._is_object_store and prefix:
                found = self._fs.find(folder, prefix=prefix, detail=True).values()
            else:
                found = self._fs.ls(folder, detail=True)
            named = {info["name"].rpartition("/")[2]: info for info in found if info["type"] == "file"}
            return [
                _describe(f"{part}/{name}", named[name]) for name in sorted(named) if name.startswith(prefix)
            ]

        return self._call(partial(_unless_absent, look)) or []

    def read(self, ranges: Iterator[tuple[str, int, int]]) -> Iterator[bytes]:
        """The content of each (name, start, end), in order, with a few requests under way at a time."""
        pending: collections.deque[Future[bytes]] = collections.deque()
        for name, start, end in ranges:
            fetch = partial(self._fs.cat_file, f"{self._root}/{name}", start=start, end=end)
            pending.append(_start(fetch if end > start else bytes))
            if len(pending) >= (_REQUESTS_IN_FLIGHT if self._fs.async_impl else 1):
                yield self._wait(pending.popleft())
        while pending:
            yield self._wait(pending.popleft())

    def download(self, file: RemoteFile, advance: Callable[[int], None]) -> Iterator[bytes]:
        starts = range(0, file.size, _DOWNLOAD_BLOCK)
        for block in self.read((file.name, at, min(at + _DOWNLOAD_BLOCK, file.size)) for at in starts):
            yield block
            advance(len(block))

    def upload(self, name: str, source: BinaryIO, size: int, advance: Callable[[int], None]) -> None:
        """Readers see the whole file or none of it."""
        path, block_size = f"{self._root}/{name}", max(_UPLOAD_BLOCK, size // _MAX_UPLOAD_PARTS)
        folder, _, base = path.rpartition("/")
        if self._is_object_store:
            out = self._call(lambda: self._fs.open(path, "wb", block_size=block_size, autocommit=False))
            publish = out.commit

            def withdraw() -> None:
                # Otherwise its finaliser would try to send the rest.
                out.closed = True
                out.discard()

        else:
            temporary = f"{folder}/.{base}.{secrets.token_hex(8)}.tmp"
            self._call(lambda: self._fs.makedirs(folder, exist_ok=True))
            out = self._call(lambda: self._fs.open(temporary, "wb"))
            publish = partial(self._fs.mv, temporary, path)

            def withdraw() -> None:
                with contextlib.suppress(OSError):
                    out.close()
                self._fs.rm_file(temporary)

        try:
            while block := source.read(block_size):
                self._call(partial(out.write, block))
                advance(len(block))
            self._call(out.close)
            self._call(publish)
        except BaseException as error:
            withdrawal = _start(withdraw)
            if getattr(error, "kind", "") != "timeout":
                with contextlib.suppress(RemoteError):
                    self._wait(withdrawal)
            raise

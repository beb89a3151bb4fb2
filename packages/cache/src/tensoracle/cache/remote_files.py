"""A folder that fsspec can reach, with a time limit on every call and one error for every failure."""

import collections
import contextlib
import os
import re
import secrets
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeVar
from urllib.parse import unquote

from tensoracle.cache import s3
from tensoracle.core import ArgumentError, FileError
from tensoracle.core.atomic_file import AtomicFile

_Result = TypeVar("_Result")

_DOWNLOAD_BLOCK, _UPLOAD_BLOCK = 4 << 20, 8 << 20
_REQUESTS_IN_FLIGHT = 4
_MAX_UPLOAD_PARTS = 9000
# These list by prefix, have no folders to make, and show an upload only once it is complete.
_OBJECT_STORES = {"s3", "s3a", "gs", "gcs"}
_SECRETS = re.compile(r"(?<=://)[^/\s]*@|(?<=\S)\?\w[^\s'\"]*")


class RemoteError(FileError):
    """A remote cannot be used. `kind` is "timeout", "unsupported" (a package is missing), "missing" or "failed"."""


def without_secrets(text: str) -> str:
    """`text` with the user, password and query of its URLs left out."""
    return _SECRETS.sub("", text)


def decode_file_url(url: str) -> str:
    """The path that a `file:` URL names, and any other URL as it is. Raises ArgumentError for another host's."""
    parts = re.fullmatch(r"file:(?://([^/]*))?(/.*)?", url, re.IGNORECASE | re.DOTALL)
    if parts is None:
        return url
    host, path = parts[1] or "", unquote(parts[2] or "", errors="surrogateescape")
    if host in (".", "..", "~"):
        return os.path.abspath(os.path.expanduser(host + path))
    if host.lower() not in ("", "localhost", os.uname().nodename.lower()):
        raise ArgumentError(
            f"the remote {without_secrets(url)!r} names another host; a folder is file:///absolute/path"
        )
    return path


@dataclass(frozen=True)
class RemoteFile:
    name: str
    size: int
    modified: float
    etag: str = ""


class _Upload(NamedTuple):
    write: Callable[[bytes], object]
    publishing: list[Callable[[], object]]
    """Each step is one request."""
    withdraw: Callable[[], object]


def _upload_block(size: int) -> int:
    return max(_UPLOAD_BLOCK, size // _MAX_UPLOAD_PARTS)


def _describe(name: str, info: Mapping[str, Any]) -> RemoteFile:
    time = info.get("LastModified") or info.get("mtime") or info.get("last_modified") or info.get("created")
    seconds = time.timestamp() if isinstance(time, datetime) else time
    modified = seconds if isinstance(seconds, int | float) else 0
    return RemoteFile(name, int(info["size"]), modified, str(info.get("ETag") or ""))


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
        protocol = "file" if os.path.isabs(url) else url.partition("://")[0]
        self._is_object_store = protocol in _OBJECT_STORES
        self._is_s3, self._is_web = protocol in ("s3", "s3a"), protocol in ("http", "https")
        self._is_folder = protocol == "file"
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
        if self._is_s3:
            # With the default retries, a refused connection takes longer to report than the time limit.
            configured = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
            options.setdefault("config_kwargs", {"retries": {"max_attempts": 1}, **configured})
        self._fs, root = self._call(lambda: fsspec.core.url_to_fs(url, **options))
        self._root = root.rstrip("/")
        if self._is_s3:
            s3.retry_server_errors(self._call(self._fs.connect), self._timeout)

    def _wait(self, future: Future[_Result]) -> _Result:
        try:
            return future.result(self._timeout)
        except Exception as error:
            if not future.done():
                message = f"the remote {self._label} did not answer within {self._timeout:g} s"
                raise RemoteError(message, kind="timeout") from None
            cause = error.__cause__ if isinstance(error.__cause__, OSError) else error
            reason = without_secrets(str(cause) or type(cause).__name__)
            if re.search("<html|<!doctype html", reason, re.IGNORECASE):
                reason = s3.WEB_PAGE
            raise RemoteError(f"cannot use the remote {self._label}: {reason}", kind="failed") from None

    def _call(self, call: Callable[[], _Result]) -> _Result:
        return self._wait(_start(call))

    def find(self, name: str) -> RemoteFile | None:
        def look() -> RemoteFile | None:
            info = self._fs.info(f"{self._root}/{name}")
            if str(info.get("ContentType") or info.get("mimetype")).startswith("text/html"):
                raise OSError(s3.WEB_PAGE)
            return _describe(name, info) if info["type"] == "file" else None

        return self._call(partial(_unless_absent, look))

    def listing(self, part: str, prefix: str = "") -> list[RemoteFile]:
        """The files in the folder `part` whose names start with `prefix`."""
        folder = f"{self._root}/{part}"

        def describe(found: Iterable[Mapping[str, Any]]) -> list[RemoteFile]:
            named = {info["name"].rpartition("/")[2]: info for info in found if info["type"] == "file"}
            return [
                _describe(f"{part}/{name}", named[name]) for name in sorted(named) if name.startswith(prefix)
            ]

        def look() -> list[RemoteFile]:
            if self._is_object_store and prefix:
                return describe(self._fs.find(folder, prefix=prefix, detail=True).values())
            found = self._fs.ls(folder, detail=True)
            if self._is_web and any(info.get("size") is None for info in found):
                raise OSError("it answers with a web page, which does not list its files")
            return describe(found)

        if self._is_s3:
            return describe(s3.list_objects(self._fs, f"{folder}/{prefix}", self._call))
        return self._call(partial(_unless_absent, look)) or []

    def require_folder(self) -> None:
        """Tells an empty remote from a mistyped one. In an object store, a folder with nothing in it is none."""
        if self._is_web:
            problem = "lists no engines: it is not there, or it answers with a web page"
        elif self._call(partial(self._fs.isdir, self._root or "/")):
            return
        else:
            problem = "does not exist; check its name, or push to it first"
        raise RemoteError(f"the remote {self._label} {problem}", kind="missing")

    def _in_order(self, requests: Iterable[Callable[[], _Result]]) -> Iterator[_Result]:
        """The results, with a few requests under way at a time."""
        pending: collections.deque[Future[_Result]] = collections.deque()
        for request in requests:
            pending.append(_start(request))
            if len(pending) >= (_REQUESTS_IN_FLIGHT if self._fs.async_impl else 1):
                yield self._wait(pending.popleft())
        while pending:
            yield self._wait(pending.popleft())

    def _read(self, file: RemoteFile, start: int, size: int) -> bytes:
        end = min(start + size, file.size)
        return self._fs.cat_file(f"{self._root}/{file.name}", start=start, end=end) if end > start else b""

    def heads(self, files: Iterable[RemoteFile], size: int) -> Iterator[bytes | None]:
        """The first bytes of each file, or None for one that has gone since it was listed."""
        return self._in_order(partial(_unless_absent, partial(self._read, file, 0, size)) for file in files)

    def is_copy_of(self, file: RemoteFile, source: BinaryIO) -> bool:
        """Whether the two have the same bytes. Where an ETag says so, nothing is downloaded."""
        if file.size != os.fstat(source.fileno()).st_size:
            return False
        source.seek(0)
        if self._is_s3 and s3.has_etag(source, file.etag, _upload_block(file.size)):
            return True
        source.seek(0)
        blocks = self.download(file, lambda size: None)
        return all(block == source.read(_DOWNLOAD_BLOCK) for block in blocks)

    def download(self, file: RemoteFile, advance: Callable[[int], None]) -> Iterator[bytes]:
        starts = range(0, file.size, _DOWNLOAD_BLOCK)
        for block in self._in_order(partial(self._read, file, at, _DOWNLOAD_BLOCK) for at in starts):
            yield block
            advance(len(block))

    def _begin_upload(self, path: str, block_size: int) -> _Upload:
        folder, _, base = path.rpartition("/")
        if self._is_object_store:
            out = self._fs.open(path, "wb", block_size=block_size, autocommit=False)

            def abort() -> None:
                # Otherwise its finaliser would try to send the rest.
                out.closed = True
                out.discard()

            return _Upload(out.write, [out.close, out.commit], abort)
        self._fs.makedirs(folder, exist_ok=True)
        if self._is_folder:
            file = AtomicFile(Path(path)).__enter__()

            def write(block: bytes) -> None:
                # Synced as it goes, so that the commit of a large file is within the time limit too.
                file.stream.write(block)
                if len(block) == block_size:
                    os.fdatasync(file.stream.fileno())

            return _Upload(write, [file.commit, file.__exit__], file.__exit__)
        temporary = f"{folder}/.{base}.{secrets.token_hex(8)}.tmp"
        out = self._fs.open(temporary, "wb")

        def remove() -> None:
            with contextlib.suppress(OSError):
                out.close()
            self._fs.rm_file(temporary)

        return _Upload(out.write, [out.close, partial(self._fs.mv, temporary, path)], remove)

    def upload(self, name: str, source: BinaryIO, size: int, advance: Callable[[int], None]) -> None:
        """Readers see the whole file or none of it."""
        block_size = _upload_block(size)
        upload = self._call(partial(self._begin_upload, f"{self._root}/{name}", block_size))
        try:
            source.seek(0)
            while block := source.read(block_size):
                self._call(partial(upload.write, block))
                advance(len(block))
            for step in upload.publishing:
                self._call(step)
        except BaseException as error:
            withdrawal = _start(upload.withdraw)
            if getattr(error, "kind", "") != "timeout":
                with contextlib.suppress(RemoteError):
                    self._wait(withdrawal)
            raise

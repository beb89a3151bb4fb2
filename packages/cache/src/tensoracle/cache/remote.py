"""A cache that machines share. It has a local cache's layout, at any URL that fsspec can reach."""

import contextlib
import functools
import logging
import os
import re
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any, BinaryIO

from tensoracle.cache.cache import Cache
from tensoracle.cache.entries import SHORT_KEY, as_time, inspect_file, select
from tensoracle.cache.parcel import Arrivals, OutgoingFile, Parcel, has_kernels, plugin_files
from tensoracle.cache.progress import transfer
from tensoracle.cache.remote_files import RemoteFile, RemoteFiles, decode_file_url, without_secrets
from tensoracle.core import (
    ArgumentError,
    CorruptEngineError,
    IncompatibleEngineError,
    TensoracleError,
    digest_file,
)
from tensoracle.core.paths import PathLike, user_path

_log = logging.getLogger("tensoracle")
_DEFAULT_TIMEOUT_SECONDS = 30.0
# Enough for nearly every header, and then for the largest that the format allows.
_HEAD_SIZES = (16 << 10, 20 << 20)
_FILE = re.compile(
    r"engines/(?P<slug>[\w-]+)\.(?P<key>[0-9a-f]{64})\.(engine|[0-9a-f]{16}\.kernels)", re.ASCII
)


@dataclass(frozen=True)
class RemoteEntry:
    """One engine in a remote. The fields are as in CachedEntry; `file` is its path under the URL."""

    name: str
    key: str
    file: str
    size: int
    pushed: datetime
    backend: Mapping[str, str] | None = field(hash=False)
    target: Mapping[str, Any] | None = field(hash=False)
    problem: str | None


@dataclass(frozen=True)
class Transfer:
    """What a push or a pull did for one entry. `size` is the bytes that moved: 0 if it was all there already."""

    name: str
    key: str
    size: int


def _parse_timeout(given: float | None) -> float:
    variable = os.environ.get("TENSORACLE_REMOTE_TIMEOUT") or _DEFAULT_TIMEOUT_SECONDS
    what, value = ("TENSORACLE_REMOTE_TIMEOUT", variable) if given is None else ("timeout", given)
    try:
        if float(value) > 0:
            return float(value)
    except (TypeError, ValueError):
        pass
    raise ArgumentError(f"{what} is {value!r}; it must be a number of seconds above 0")


def _could_match(file: re.Match[str], selector: str) -> bool:
    """Judges by a file's name, in which "_" stands for any byte of the entry's name."""
    name = str(selector).encode(errors="replace")
    pairs = zip(file["slug"].encode(), name, strict=False)
    return file["key"].startswith(str(selector).lower()) or all(a in (b, ord("_")) for a, b in pairs)


def _header_of(head: bytes, size: int, name: str) -> dict[str, Any]:
    """Has the core check the start of an engine file, as a sparse file of the whole length."""
    with tempfile.NamedTemporaryFile() as sparse:
        sparse.write(head)
        sparse.truncate(size)
        sparse.flush()
        try:
            facts = inspect_file(Path(sparse.name))
        except TensoracleError as error:
            raise CorruptEngineError(str(error).replace(sparse.name, name)) from None
    if facts.get("file") != name:
        raise CorruptEngineError(f"{name!r} is not the engine that its name says")
    return dict(facts["header"])


class Remote:
    """A shared cache at `url`, by default TENSORACLE_REMOTE. Whoever can write to it can run code on its readers.

    `timeout` is the longest wait for any one request, by default TENSORACLE_REMOTE_TIMEOUT or 30 seconds.
    `storage_options` go to fsspec. Every method raises RemoteError if the remote cannot be used.
    """

    def __init__(
        self,
        url: PathLike | None = None,
        *,
        timeout: float | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        if url is None:
            url = os.environ.get("TENSORACLE_REMOTE", "")
        self._url = (
            os.path.expanduser(url.strip())
            if isinstance(url, str)
            else os.path.abspath(user_path(url, "the remote"))
        )
        self.url = without_secrets(self._url)
        """For messages: it has no password."""
        if not self._url:
            raise ArgumentError("no remote is set; give its URL, or set TENSORACLE_REMOTE")
        self._url = decode_file_url(self._url)
        if "://" not in self._url and not os.path.isabs(self._url):
            raise ArgumentError(
                f"the remote {self.url!r} is neither a URL like s3://bucket/engines nor an absolute path"
            )
        self.timeout = _parse_timeout(timeout)
        self._storage_options = storage_options or {}

    def __repr__(self) -> str:
        return f"Remote({self.url!r})"

    @functools.cached_property
    def _files(self) -> RemoteFiles:
        return RemoteFiles(self._url, self.timeout, self._storage_options)

    def entries(self, *selectors: str) -> list[RemoteEntry]:
        """The chosen entries, or all, from their headers."""
        return self._entries(self._files.listing("engines"), selectors)

    def _entries(self, listed: Iterable[RemoteFile], selectors: Sequence[str]) -> list[RemoteEntry]:
        sizes: dict[str, int] = {}
        engines = []
        for file in listed:
            named = _FILE.fullmatch(file.name)
            if named and (not selectors or any(_could_match(named, selector) for selector in selectors)):
                sizes[named["key"]] = sizes.get(named["key"], 0) + file.size
                if file.name.endswith(".engine"):
                    engines.append((file, named))
        heads = self._files.heads((file for file, _ in engines), _HEAD_SIZES[0])
        entries = []
        for (file, named), head in zip(engines, heads, strict=True):
            if head is None:
                continue
            try:
                identity, problem = self._header(file, head)["identity"], None
            except CorruptEngineError as error:
                identity, problem = {"name": named["slug"], "backend": None, "target": None}, str(error)
            key, facts = named["key"], (identity["backend"], identity["target"], problem)
            entries.append(
                RemoteEntry(identity["name"], key, file.name, sizes[key], as_time(file.modified), *facts)
            )
        return select(entries, selectors, f"the remote {self.url}") if selectors else entries

    def _header(self, file: RemoteFile, head: bytes) -> dict[str, Any]:
        try:
            return _header_of(head, file.size, file.name)
        except CorruptEngineError:
            if len(head) >= file.size:
                raise
        (longer,) = self._files.heads([file], _HEAD_SIZES[1])
        return _header_of(longer or head, file.size, file.name)

    def push(
        self, cache: Cache, *selectors: str, force: bool = False, plugins: PathLike | Iterable[PathLike] = ()
    ) -> list[Transfer]:
        """Uploads the chosen entries, or all, with their kernel caches and plugin libraries.

        What the remote has is left alone unless `force`, or unless it is damaged or a smaller kernel cache. Every
        entry is verified before any is sent, with the errors of `Cache.export_archive`. One that is pruned
        meanwhile is skipped, with a warning.
        """
        pushed = []
        for parcel in cache._parcels(selectors, plugins):
            with contextlib.ExitStack() as stack:
                if sources := parcel.open(stack):
                    pushed.append(self._send(parcel, sources, force))
        return pushed

    def _send(self, parcel: Parcel, sources: Mapping[OutgoingFile, BinaryIO], force: bool) -> Transfer:
        wanted = [file for file, source in sources.items() if force or self._lacks(file, source)]
        size = sum(file.size for file in wanted)
        with transfer(f"pushing {parcel.name} ({parcel.key[:SHORT_KEY]})", size) as advance:
            for file in wanted:
                self._files.upload(file.name, sources[file], file.size, advance)
        return Transfer(parcel.name, parcel.key, size)

    def _lacks(self, file: OutgoingFile, source: BinaryIO) -> bool:
        there = self._files.find(file.name)
        if there is None or (file.name.endswith(".kernels") and there.size < file.size):
            return True
        if self._files.is_copy_of(there, source):
            return False
        # Two builds of one key differ, and either will do.
        with tempfile.TemporaryDirectory() as scratch, Arrivals(Path(scratch)) as arrivals:
            try:
                self._receive(there, arrivals, "checking")
            except CorruptEngineError as error:
                _log.warning("in the remote %s, %s; replacing it", self.url, str(error).rstrip("."))
                return True
            except IncompatibleEngineError:
                _log.info("the remote's %r is in a later format, and is left alone", file.name)
        return False

    def pull(self, cache: Cache, *selectors: str, force: bool = False) -> list[Transfer]:
        """Downloads the chosen entries, or all. A sound engine in the cache is kept unless `force`.

        Each is verified and checked against its key before it is added. Raises CorruptEngineError at the first
        that fails; those before it stay. A remote that does not exist is a RemoteError.
        """
        listed = self._files.listing("engines")
        if not listed:
            self._files.require_folder()
        neighbours: dict[str, list[RemoteFile]] = {}
        for file in listed:
            neighbours.setdefault(file.name.rsplit(".", 2)[0], []).append(file)
        pulled = []
        for entry in self._entries(listed, selectors):
            size = self._fetch(
                cache, entry.file, force, neighbours.get(entry.file.removesuffix(".engine"), [])
            )
            if size is None:
                _log.warning("%s (%s) left the remote meanwhile; skipped", entry.name, entry.key[:SHORT_KEY])
            else:
                pulled.append(Transfer(entry.name, entry.key, size))
        return pulled

    def fetch(self, cache: Cache, file: str, *, force: bool = False) -> int | None:
        """Pulls one entry by its engine's path within a cache. Returns the bytes moved, or None if it is not there."""
        return self._fetch(cache, file, force, None)

    def _fetch(self, cache: Cache, file: str, force: bool, side_files: list[RemoteFile] | None) -> int | None:
        named = _FILE.fullmatch(file)
        if not named or not file.endswith(".engine"):
            raise ArgumentError(f"{file!r} is not of the form engines/<name>.<key>.engine")
        engine = self._files.find(file)
        if engine is None:
            return None
        with Arrivals(cache.path) as arrivals:
            try:
                header = None if force else _sound_header(cache.path / file)
                moved = [] if header else [engine]
                header = header or self._receive(engine, arrivals)["header"]
                moved += self._receive_plugins(plugin_files(header), cache, arrivals)
            except (CorruptEngineError, IncompatibleEngineError) as error:
                label = f"{named['slug']} ({named['key'][:SHORT_KEY]})"
                raise type(error)(
                    f"the remote {self.url} has an unusable {label}: {error}", kind=error.kind
                ) from None
            moved += self._receive_kernels(file, side_files, cache, arrivals)
            arrivals.commit()
        return sum(one.size for one in moved)

    def _receive(self, file: RemoteFile, arrivals: Arrivals, verb: str = "pulling") -> dict[str, Any]:
        short = re.sub(f"(?<=[./][0-9a-f]{{{SHORT_KEY}}})[0-9a-f]+", "", file.name)
        with transfer(f"{verb} {short}", file.size) as advance:
            return arrivals.add(file.name, self._files.download(file, advance))

    def _receive_plugins(self, names: Sequence[str], cache: Cache, arrivals: Arrivals) -> list[RemoteFile]:
        moved = []
        for name in names:
            if _keep_plugin(cache.path / name):
                continue
            library = self._files.find(name)
            if library is None:
                raise CorruptEngineError(f"its plugin library {name!r} is missing", kind="missing")
            self._receive(library, arrivals)
            moved.append(library)
        return moved

    def _receive_kernels(
        self, engine: str, side_files: list[RemoteFile] | None, cache: Cache, arrivals: Arrivals
    ) -> list[RemoteFile]:
        """They only save time, so the engine is not given up for their sake."""
        moved = []
        try:
            if side_files is None:
                side_files = self._files.listing("engines", f"{Path(engine).stem}.")
            for file in side_files:
                is_kernels = file.name.endswith(".kernels") and _FILE.fullmatch(file.name)
                if is_kernels and not has_kernels(cache.path / file.name, file.size):
                    self._receive(file, arrivals)
                    moved.append(file)
        except TensoracleError as error:
            _log.warning("%s; going on without the remote's kernel caches", error)
        return moved


def _sound_header(path: Path) -> dict[str, Any] | None:
    try:
        return dict(inspect_file(path, verify=True)["header"])
    except TensoracleError:
        return None


def _keep_plugin(path: Path) -> bool:
    """Whether a sound copy is there. Its time is renewed, so that a prune spares it until its engine is in."""
    try:
        os.utime(path)
        return digest_file(path) == path.stem
    except OSError:
        return False

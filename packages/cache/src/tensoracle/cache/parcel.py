"""The files that travel with an entry: gathering them from one cache, and admitting them to another."""

import contextlib
import json
import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO, Self

from tensoracle.cache.entries import SHORT_KEY, SampleVerdict, inspect_file, is_digest, sample_verdicts
from tensoracle.core import (
    CorruptEngineError,
    FileError,
    MissingFileError,
    SampleCheckError,
    TensoracleError,
    _native,
)
from tensoracle.core.errors import file_errors

_log = logging.getLogger("tensoracle")


@dataclass(frozen=True)
class OutgoingFile:
    """A verified file. `name` is its path within a cache."""

    name: str
    source: Path
    size: int
    inode: int

    def open(self) -> BinaryIO:
        """Raises MissingFileError, and a FileError of the kind "changed"."""
        with file_errors("read", self.source):
            file = self.source.open("rb")
        status = os.fstat(file.fileno())
        if (status.st_size, status.st_ino) != (self.size, self.inode):
            file.close()
            raise FileError(f"{os.fspath(self.source)!r} was replaced meanwhile; try again", kind="changed")
        return file


def report_pruned(name: str, key: str) -> None:
    _log.warning("engine %r (%s) was removed from the cache meanwhile; skipped", name, key[:SHORT_KEY])


@dataclass(frozen=True)
class Parcel:
    """An entry's plugin libraries, kernel caches and engine. In that order, no engine arrives incomplete."""

    name: str
    key: str
    files: tuple[OutgoingFile, ...]
    verdicts: tuple[SampleVerdict, ...] = ()
    """They stay here."""

    def open(self, stack: contextlib.ExitStack) -> dict[OutgoingFile, BinaryIO]:
        """Opens the files, which no prune can then take away. If the engine has gone, it warns and gives none."""
        opened = {}
        for file in self.files:
            try:
                opened[file] = stack.enter_context(file.open())
            except FileError as error:
                if not self.files[-1].source.exists():
                    report_pruned(self.name, self.key)
                    return {}
                if not file.name.endswith(".kernels"):
                    raise
                _log.warning("%s; going on without it", error)
        return opened

    def remaining(self) -> "Parcel | None":
        """The parcel as `open` would find it now."""
        with contextlib.ExitStack() as stack:
            files = tuple(self.open(stack))
        return replace(self, files=files) if files else None


def plugin_files(header: Mapping[str, Any]) -> list[str]:
    """The names, within a cache, of the plugin libraries that an engine needs."""
    digests = header["identity"].get("plugins", [])
    if not isinstance(digests, list) or not all(map(is_digest, digests)):
        raise CorruptEngineError(
            f"engine {header['key'][:SHORT_KEY]} lists malformed plugins", kind="malformed"
        )
    return [f"plugins/{digest}.so" for digest in digests]


def _find_plugin(name: str, candidates: Iterable[Path]) -> OutgoingFile | None:
    for path in candidates:
        with contextlib.suppress(OSError):
            status = path.stat()
            if _native.digest_file(path) == Path(name).stem:
                return OutgoingFile(name, path, status.st_size, status.st_ino)
    return None


def _kernels(side_files: Iterable[Path]) -> Iterable[OutgoingFile]:
    found = {}
    for path in (path for path in side_files if path.suffix == ".kernels"):
        try:
            status = path.stat()
            inspect_file(path, verify=True)
            found[path.name] = OutgoingFile(f"engines/{path.name}", path, status.st_size, status.st_ino)
        except (TensoracleError, OSError) as error:
            _log.warning("%s; going on without it", error)
    return found.values()


def gather(
    engine: Path, side_files: Sequence[Path], caches: Sequence[Path], plugins: Sequence[Path]
) -> Parcel:
    """Verifies an entry for shipping. Libraries are looked for in `caches`, `plugins`, and where they were built.

    Raises CorruptEngineError, SampleCheckError if it has given wrong answers here, and MissingFileError.
    """
    with file_errors("read", engine):
        status = engine.stat()
    facts = inspect_file(engine, verify=True)
    header = facts["header"]
    label = f"engine {header['identity']['name']!r} ({header['key'][:SHORT_KEY]})"
    verdicts = sample_verdicts(side_files, facts["checksum"])
    for verdict in verdicts:
        if not verdict.passed:
            raise SampleCheckError(f"{label} failed its sample check on {verdict.gpu}, so it is not shipped")
    built_from = {record["digest"]: record["path"] for record in header["build"].get("plugins", ())}
    libraries = []
    for name in plugin_files(header):
        original = built_from.get(Path(name).stem, "")
        library = _find_plugin(name, [*(cache / name for cache in caches), *plugins, Path(original)])
        if library is None:
            raise MissingFileError(
                f"{label} needs the plugin library that was {original!r} at build time, and that file is gone "
                "or has changed. Give the library's path with --plugin (in Python, plugins=)."
            )
        libraries.append(library)
    itself = OutgoingFile(facts["file"], engine, status.st_size, status.st_ino)
    return Parcel(
        header["identity"]["name"], header["key"], (*libraries, *_kernels(side_files), itself), verdicts
    )


class Arrivals:
    """Files on their way into a cache. Those not committed are discarded at the end of the `with` block."""

    def __init__(self, cache: Path) -> None:
        self._cache = cache
        self._staged: dict[str, tuple[_native.StagedFile, int]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.discard()

    def add(self, name: str, blocks: Iterable[bytes]) -> dict[str, Any]:
        """Writes a file under a temporary name, and returns its facts. Raises CorruptEngineError."""
        staged = _native.StagedFile(self._cache, name)
        try:
            for block in blocks:
                staged.write(block)
            facts: dict[str, Any] = json.loads(staged.verify())
        except BaseException:
            staged.close()
            raise
        self._staged[name] = staged, facts["size"]
        return facts

    def commit(self) -> None:
        """Engines go last, so that whoever finds one also finds what it needs."""
        for name, (staged, size) in sorted(
            self._staged.items(), key=lambda item: item[0].endswith(".engine")
        ):
            if not (name.endswith(".kernels") and has_kernels(self._cache / name, size)):
                staged.commit()
        self.discard()

    def discard(self) -> None:
        while self._staged:
            self._staged.popitem()[1][0].close()


def has_kernels(path: Path, size: int) -> bool:
    """Whether a sound kernel cache of at least this size is there. Kernels are only ever added to one."""
    try:
        return bool(inspect_file(path, verify=True)["size"] >= size)
    except TensoracleError:
        return False

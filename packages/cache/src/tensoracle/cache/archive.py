"""Entries in one file, every byte of it under a checksum. Integers are little-endian.

archive  = magic:8 version:u32 manifest_size:u32 manifest content... sha256:32
manifest = JSON: {"files": [{"name": its path within a cache, "size"}...]}

The contents follow in the manifest's order, and the SHA-256 covers all that is before it.
"""

import hashlib
import json
import os
import stat
import struct
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, NoReturn

from tensoracle.cache.parcel import Arrivals, OutgoingFile, Parcel, plugin_files
from tensoracle.cache.progress import transfer
from tensoracle.core import (
    ArgumentError,
    CorruptEngineError,
    FileError,
    IncompatibleEngineError,
    MissingFileError,
)
from tensoracle.core.atomic_file import atomic_write
from tensoracle.core.errors import file_errors

_MAGIC, _VERSION = b"\x89TORAR\r\n", 1
_PREFIX = struct.Struct("<8sII")
_CHECKSUM_SIZE = 32
_MAX_MANIFEST = 16 << 20
_BLOCK = 1 << 20
# A staged file holds a descriptor. An archive with more files than this is read twice instead.
_MAX_STAGED = 200


def _encode(files: Sequence[OutgoingFile]) -> Iterator[bytes]:
    manifest = json.dumps({"files": [{"name": file.name, "size": file.size} for file in files]}).encode()
    if len(manifest) > _MAX_MANIFEST:
        raise ArgumentError(f"{len(files)} files are too many for one archive", kind="limit")
    yield _PREFIX.pack(_MAGIC, _VERSION, len(manifest)) + manifest
    for file in files:
        with file.open() as source:
            while block := source.read(_BLOCK):
                yield block


def _check_replaceable(path: Path) -> None:
    if not path.parent.is_dir():
        raise MissingFileError(f"cannot write {os.fspath(path)!r}: its folder does not exist")
    if path.is_file():
        with path.open("rb") as file:
            if _MAGIC.startswith(file.read(len(_MAGIC))):
                return
    if path.exists():
        raise ArgumentError(f"{os.fspath(path)!r} exists and is not an archive; it is left as it is")


def write_archive(path: Path, parcels: Sequence[Parcel]) -> list[Parcel]:
    """Writes those of the parcels that no prune takes first, and returns them. With none, it writes nothing.

    The archive appears whole or not at all, and replaces nothing but an archive.
    """
    remaining = _remaining(parcels)
    while remaining:
        _check_replaceable(path)
        try:
            _write(path, list({file.name: file for parcel in remaining for file in parcel.files}.values()))
            break
        except FileError:
            # The manifest comes first, so it starts again without what has gone.
            attempted, remaining = remaining, _remaining(remaining)
            if remaining == attempted:
                raise
    return remaining


def _remaining(parcels: Sequence[Parcel]) -> list[Parcel]:
    return list(filter(None, map(Parcel.remaining, parcels)))


def _write(path: Path, files: Sequence[OutgoingFile]) -> None:
    checksum = hashlib.sha256()
    with atomic_write(path) as out, transfer("exporting", sum(file.size for file in files)) as advance:
        for block in _encode(files):
            checksum.update(block)
            advance(out.write(block))
        out.write(checksum.digest())


class _Reader:
    """One pass over an archive."""

    def __init__(self, file: BinaryIO, path: Path) -> None:
        self._file, self._label, self._checksum = file, repr(os.fspath(path)), hashlib.sha256()
        self.sizes = self._read_manifest()

    def refuse(self, why: str, kind: str) -> NoReturn:
        raise CorruptEngineError(f"{self._label} {why}. Nothing was imported.", kind=kind) from None

    def _read(self, size: int) -> bytes:
        content = self._file.read(size)
        if len(content) != size:
            self.refuse("is truncated", "truncated")
        self._checksum.update(content)
        return content

    def _read_manifest(self) -> dict[str, int]:
        start = self._file.read(len(_MAGIC))
        self._checksum.update(start)
        if start != _MAGIC:
            hints = {b"": ": it is empty", b"version ": ": it is a Git LFS pointer; run `git lfs pull`"}
            self.refuse(f"is not an archive from `tensoracle-cache export`{hints.get(start, '')}", "foreign")
        _, version, size = _PREFIX.unpack(start + self._read(_PREFIX.size - len(start)))
        if version > _VERSION:
            raise IncompatibleEngineError(
                f"{self._label} has format version {version}; this tensoracle reads up to {_VERSION}. "
                "Upgrade tensoracle-cache.",
                kind="format",
            )
        if size > _MAX_MANIFEST:
            self.refuse(f"declares a manifest of {size} bytes; the limit is {_MAX_MANIFEST}", "limit")
        manifest = self._read(size)
        try:
            listed = [(item["name"], item["size"]) for item in json.loads(manifest)["files"]]
        except (ValueError, KeyError, TypeError, RecursionError):
            self.refuse("is damaged: its manifest is malformed", "malformed")
        for name, length in listed:
            if not (isinstance(name, str) and name.isascii() and type(length) is int and length >= 0):
                self.refuse("is damaged: its manifest is malformed", "malformed")
        sizes = dict(listed)
        if len(sizes) != len(listed):
            self.refuse("is damaged: it lists a file twice", "malformed")
        status = os.fstat(self._file.fileno())
        expected = _PREFIX.size + size + sum(sizes.values()) + _CHECKSUM_SIZE
        if stat.S_ISREG(status.st_mode) and status.st_size < expected:
            self.refuse(f"is truncated: it has {status.st_size} bytes instead of {expected}", "truncated")
        return sizes

    def _blocks(self, size: int, advance: Callable[[int], None]) -> Iterator[bytes]:
        for offset in range(0, size, _BLOCK):
            yield (block := self._read(min(_BLOCK, size - offset)))
            advance(len(block))

    def stage(self, arrivals: Arrivals, after_each: Callable[[], None]) -> list[str]:
        """Verifies each file, and then the archive as a whole. Returns the engines' keys."""
        engines, needed = {}, set()
        with transfer("importing", sum(self.sizes.values())) as advance:
            for name, size in self.sizes.items():
                try:
                    facts = arrivals.add(name, self._blocks(size, advance))
                except (ArgumentError, CorruptEngineError) as error:
                    if str(error).startswith(self._label):
                        raise
                    self.refuse(f"is damaged: {error}", error.kind or "malformed")
                if name.endswith(".engine"):
                    engines[name.removesuffix(".engine")] = facts["header"]["key"]
                    needed.update([name, *plugin_files(facts["header"])])
                after_each()
        if self._checksum.digest() != self._read(_CHECKSUM_SIZE) or self._file.read(1):
            self.refuse("is damaged: it fails its checksum", "checksum")
        kernels = {
            name for name in self.sizes if name.endswith(".kernels") and name.rsplit(".", 2)[0] in engines
        }
        for name in sorted(needed ^ (self.sizes.keys() - kernels)):
            self.refuse(f"{'lacks' if name in needed else 'must not hold'} {name!r}", "malformed")
        return list(engines.values())


def read_archive(path: Path, cache: Path) -> list[str]:
    """Verifies all of the archive, and only then adds its files to the cache. Returns the engines' keys."""
    with file_errors("read", path), path.open("rb") as file, Arrivals(cache) as arrivals:
        reader = _Reader(file, path)
        if len(reader.sizes) <= _MAX_STAGED:
            keys = reader.stage(arrivals, lambda: None)
            arrivals.commit()
            return keys
        reader.stage(arrivals, arrivals.discard)
        file.seek(0)
        return _Reader(file, path).stage(arrivals, arrivals.commit)

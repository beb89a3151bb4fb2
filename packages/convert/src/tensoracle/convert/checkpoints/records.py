"""Runs of bytes in a checkpoint file, stored or deflated, read in chunks and checked."""

import mmap
import os
import tempfile
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from tensoracle.convert.checkpoints.errors import CheckpointError, damaged, quote, truncated
from tensoracle.core.errors import file_errors

# Small enough to stay in the CPU's cache from the read, through the checksum, to the write.
CHUNK = 1 << 20
_LARGEST_READ = 16 << 20
# Records are copied side by side. One this large may be all there is, so its checksum gets a thread of its own.
_HUGE_RECORD = 256 << 20


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


class SourceFile:
    """A file as it was when first seen. It is reopened for each use, since there may be a thousand shards."""

    def __init__(self, path: Path) -> None:
        status = path.stat()
        self.path, self.size, self._stamp = path, status.st_size, _stamp(status)

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        with file_errors("read", self.path), self.path.open("rb") as file:
            try:
                yield file
            except CheckpointError:
                self._check_unchanged(file)
                raise
            self._check_unchanged(file)

    def _check_unchanged(self, file: IO[bytes]) -> None:
        if _stamp(os.fstat(file.fileno())) != self._stamp:
            raise CheckpointError(
                f"{quote(self.path)} changed while it was read; wait until it is saved, or convert a copy",
                kind="changed",
            )


@dataclass(eq=False)
class Record:
    """A Storage in a file. `deflated_size` is None if it is stored as it is."""

    source: SourceFile
    name: str
    offset: int
    size: int
    crc: int | None = None
    deflated_size: int | None = None
    big_endian: bool = False

    @contextmanager
    def open(self, spool_folder: Path | None) -> Iterator["_Reader"]:
        with ExitStack() as stack:
            spool = None
            if spool_folder and self.deflated_size is not None:
                spool = stack.enter_context(tempfile.TemporaryFile(dir=spool_folder))
            yield _Reader(self, stack.enter_context(self.source.open()).fileno(), spool)

    def read_all(self) -> bytes:
        with self.open(None) as reader:
            return b"".join(bytes(chunk) for chunk in reader.chunks())


class _Reader:
    def __init__(self, record: Record, descriptor: int, spool: IO[bytes] | None) -> None:
        self._record, self._descriptor, self._spool = record, descriptor, spool
        self._path = record.source.path

    def _read(self, descriptor: int, offset: int, into: memoryview) -> memoryview:
        done = 0
        while done < len(into):
            if not (count := os.preadv(descriptor, [into[done:]], offset + done)):
                raise truncated(self._path, f"it ends within {quote(self._record.name)}")
            done += count
        return into

    def _stored(self, size: int) -> Iterator[memoryview]:
        buffer = memoryview(bytearray(min(CHUNK, size)))
        for start in range(0, size, CHUNK):
            yield self._read(self._descriptor, self._record.offset + start, buffer[: size - start])

    def _inflated(self, deflated_size: int) -> Iterator[memoryview]:
        inflater, pieces = zlib.decompressobj(-zlib.MAX_WBITS), self._stored(deflated_size)
        for start in range(0, self._record.size, CHUNK):
            chunk, wanted = b"", min(CHUNK, self._record.size - start)
            while len(chunk) < wanted:
                packed = inflater.unconsumed_tail or next(pieces, b"")
                try:
                    more = inflater.decompress(packed, wanted - len(chunk))
                except zlib.error as error:
                    raise damaged(
                        self._path, f"{quote(self._record.name)} does not unpack ({error})"
                    ) from None
                if not more and (inflater.eof or not packed):
                    raise damaged(self._path, f"{quote(self._record.name)} unpacks to too few bytes")
                chunk += more
            yield memoryview(chunk)

    def chunks(self) -> Iterator[memoryview]:
        record, crc = self._record, 0
        stored = record.deflated_size is None
        with ThreadPoolExecutor(1) as helper:
            for chunk in self._stored(record.size) if stored else self._inflated(record.deflated_size or 0):
                if self._spool:
                    with file_errors("find room beside the destination to unpack", self._path):
                        self._spool.write(chunk)
                        self._spool.flush()
                if record.crc is None:
                    yield chunk
                elif record.size < _HUGE_RECORD:
                    crc = zlib.crc32(chunk, crc)
                    yield chunk
                else:
                    checksum = helper.submit(zlib.crc32, chunk, crc)
                    yield chunk
                    crc = checksum.result()
        if record.crc == 0 and crc:
            raise CheckpointError(
                f"{quote(self._path)} has no checksum for {quote(record.name)}: it is damaged, or was saved with "
                "no data (torch.serialization.skip_data). Fetch or save it again.",
                kind="no_data",
            )
        if record.crc is not None and crc != record.crc:
            raise CheckpointError(
                f"{quote(self._path)} is damaged: checksum mismatch in {quote(record.name)} "
                f"(CRC-32 {crc:08x}, expected {record.crc:08x}). Fetch or save it again.",
                kind="checksum",
            )

    def span(self, offset: int, size: int) -> memoryview:
        descriptor = self._spool.fileno() if self._spool else self._descriptor
        offset += 0 if self._spool else self._record.offset
        if size <= _LARGEST_READ:
            return self._read(descriptor, offset, memoryview(bytearray(size)))
        slack = offset % mmap.ALLOCATIONGRANULARITY
        return memoryview(mmap.mmap(descriptor, slack + size, prot=mmap.PROT_READ, offset=offset - slack))[
            slack:
        ]

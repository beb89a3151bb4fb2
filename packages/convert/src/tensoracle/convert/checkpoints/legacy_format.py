"""The format before torch 1.6. It has no checksums, and is always little-endian.

pickle(magic) pickle(version) pickle(system) pickle(content) pickle([key, ...]) (int64 count, elements)...
"""

from typing import IO

from tensoracle.convert.checkpoints.errors import CheckpointError, damaged, quote, truncated
from tensoracle.convert.checkpoints.records import Record, SourceFile
from tensoracle.convert.checkpoints.references import resolve
from tensoracle.convert.checkpoints.tree import Checkpoint
from tensoracle.convert.checkpoints.unpickler import unpickle

_MAGIC, _VERSION = 0x1950A86A20F9469CFC6C, 1001


def has_magic(head: bytes) -> bool:
    """Protocols 0 and 1 spell the number in decimal."""
    return _MAGIC.to_bytes(10, "little") in head[:24] or head.startswith(b"L%d" % _MAGIC)


def load_legacy(source: SourceFile, file: IO[bytes]) -> Checkpoint:
    path = source.path
    storages: dict[str, tuple[Record, int]] = {}

    def find(key: str, size: int, width: int) -> Record:
        record, _ = storages.setdefault(key, (Record(source, key, -1, size), width))
        if record.size != size:
            raise damaged(path, f"storage {quote(key)} is given two sizes")
        return record

    def next_pickle() -> object:
        return unpickle(file, source.size, path, lambda identifier: resolve(identifier, find))

    if (next_pickle(), next_pickle()) != (_MAGIC, _VERSION):
        raise CheckpointError(f"{quote(path)} is in an unknown version of torch's format", kind="format")
    _system, root, keys = next_pickle(), next_pickle(), next_pickle()
    if not isinstance(keys, list) or not all(isinstance(key, str) for key in keys):
        raise damaged(path, "its list of storages is not valid")
    if sorted(keys) != sorted(storages):
        raise damaged(path, "it does not list the storages that its tensors use")
    for key in keys:
        record, width = storages[key]
        record.offset = file.tell() + 8
        if record.offset + record.size > source.size:
            raise truncated(path, f"it has {source.size:,} bytes of at least {record.offset + record.size:,}")
        if int.from_bytes(file.read(8), "little") * width != record.size:
            raise damaged(path, f"storage {quote(key)} does not have the size that its tensors expect")
        file.seek(record.offset + record.size)
    return Checkpoint(root, (path,))

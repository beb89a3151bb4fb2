"""The format of torch 1.6 and later: a zip archive of `data.pkl` and one `data/<key>` for each storage."""

import io
import struct
import zipfile
from typing import IO

from tensoracle.convert.checkpoints import limits
from tensoracle.convert.checkpoints.errors import CheckpointError, damaged, quote, truncated
from tensoracle.convert.checkpoints.records import Record, SourceFile
from tensoracle.convert.checkpoints.references import resolve
from tensoracle.convert.checkpoints.tree import Checkpoint
from tensoracle.convert.checkpoints.unpickler import unpickle

# The signature, then the lengths of the name and of the extra field.
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_ENCRYPTED, _UTF8 = 0x1, 0x800


class Archive:
    """zipfile reads the directory. The data is read by `Record`, which needs no lock and can seek."""

    def __init__(self, source: SourceFile, file: IO[bytes]) -> None:
        self._source, self._file, self._path = source, file, source.path
        try:
            entries = zipfile.ZipFile(file).infolist()
        except (zipfile.BadZipFile, ValueError, NotImplementedError, OverflowError) as error:
            if "not a zip file" in str(error):
                raise truncated(self._path, "the zip archive has no directory at its end") from None
            raise damaged(self._path, f"the zip directory is not valid ({error})") from None
        self._entries = {entry.filename: entry for entry in entries}
        if len(self._entries) < len(entries):
            raise damaged(self._path, "the zip archive has two records of one name")
        self._folder = self._find_folder()
        self._records: dict[str, Record] = {}
        # torch.serialization.set_crc32_options(False) writes zeros throughout. One flipped bit cannot.
        self.checksummed = any(entry.CRC for entry in entries)
        self._big_endian = self._read_byte_order()

    def _find_folder(self) -> str:
        names = [name for name in self._entries if not name.startswith("__MACOSX/")]
        folders = [name.removesuffix("data.pkl") for name in names if name.rpartition("/")[2] == "data.pkl"]
        if any(f"{folder}constants.pkl" in self._entries for folder in folders):
            raise CheckpointError(
                f"{quote(self._path)} is a TorchScript archive, which is a program. If you trust it, save its "
                "weights with `torch.save(torch.jit.load(path).state_dict(), 'weights.pt')` and convert those.",
                kind="torchscript",
            )
        if len(folders) == 1:
            return folders[0]
        if any(name.endswith(("/archive_format", "serialized_exported_program.json")) for name in names):
            found = "a torch.export program; if you trust it, save `torch.export.load(path).state_dict`"
        elif names and all(name.endswith(".npy") for name in names):
            found = "a NumPy archive; write `dict(numpy.load(path))` with `safetensors.numpy.save_file`"
        else:
            found = "a zip archive that torch.save did not write; if a checkpoint is inside, unzip it first"
        raise CheckpointError(f"{quote(self._path)} is {found}", kind="format")

    def _read_byte_order(self) -> bool:
        if self._folder + "byteorder" not in self._entries:
            return False
        record = self._record("byteorder")
        if record.size > 6 or (order := record.read_all()) not in (b"little", b"big"):
            raise damaged(self._path, "its byte order is neither little nor big")
        return order == b"big"

    def _record(self, short_name: str) -> Record:
        name = self._folder + short_name
        if (entry := self._entries.get(name)) is None:
            raise damaged(self._path, f"the archive lacks {quote(name)}")
        stored = entry.compress_type == zipfile.ZIP_STORED
        if entry.flag_bits & _ENCRYPTED or not (stored or entry.compress_type == zipfile.ZIP_DEFLATED):
            raise CheckpointError(
                f"{quote(self._path)} is encrypted, or compressed by a method other than deflate; "
                "unzip it, and zip it again with default settings",
                kind="format",
            )
        start = entry.header_offset + _LOCAL_HEADER.size
        if entry.header_offset < 0 or start > self._source.size:
            raise damaged(self._path, f"{quote(name)} lies outside the file")
        self._file.seek(entry.header_offset)
        signature, name_size, extra_size = _LOCAL_HEADER.unpack(self._file.read(_LOCAL_HEADER.size))
        local_name = self._file.read(name_size).decode(
            "utf-8" if entry.flag_bits & _UTF8 else "cp437", "replace"
        )
        start += name_size + extra_size
        fits = start + (entry.file_size if stored else entry.compress_size) <= self._source.size
        if signature != b"PK\x03\x04" or local_name != entry.orig_filename or not fits:
            raise damaged(self._path, f"{quote(name)} is not where the zip directory says")
        crc = entry.CRC if self.checksummed else None
        return Record(
            self._source, name, start, entry.file_size, crc, None if stored else entry.compress_size
        )

    def _storage(self, key: str, size: int, _width: int) -> Record:
        if key not in self._records:
            self._records[key] = self._record(f"data/{key}")
            self._records[key].big_endian = self._big_endian
        record = self._records[key]
        if record.size != size:
            raise damaged(
                self._path, f"{quote(record.name)} has {record.size} bytes, not the {size} expected"
            )
        return record

    def load(self) -> Checkpoint:
        record = self._record("data.pkl")
        if record.size > limits.PICKLE_BYTES:
            raise limits.exceeded(f"{quote(self._path)} has a pickle of over {limits.PICKLE_BYTES >> 20} MiB")
        stream = io.BytesIO(record.read_all())
        root = unpickle(
            stream, record.size, self._path, lambda identifier: resolve(identifier, self._storage)
        )
        return Checkpoint(root, (self._path,), self.checksummed)

    def records(self) -> list[Record]:
        inside = (name for name in self._entries if name.startswith(self._folder))
        return [self._record(name.removeprefix(self._folder)) for name in inside]

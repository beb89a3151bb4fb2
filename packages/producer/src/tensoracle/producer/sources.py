"""A source file and the headers that it reaches, read once and handed to the compiler from memory.

The compiler is given no folder of the user's. It can therefore read nothing that the manifest does not list. It
sees the files under one imaginary folder, so `__FILE__` and line tables do not depend on where the project is.
"""

import codecs
import hashlib
import os
import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tensoracle.bundle.bundle import StrPath
from tensoracle.core import ArgumentError, FileError, MissingFileError

IMAGINARY_FOLDER = "/tensoracle-source/"
_INCLUDE = re.compile(
    rb"(^[ \t]*#[ \t]*include[ \t]*|__has_include[ \t]*\([ \t]*)(?:\"([^\"\n]+)\"|<([^>\n]+)>)", re.MULTILINE
)


def read_file(path: StrPath) -> bytes:
    if not os.path.exists(path):
        raise MissingFileError(f"there is no file {os.fspath(path)!r}")
    if not os.path.isfile(path):
        raise FileError(f"cannot read {os.fspath(path)!r}: not a regular file")
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise FileError(f"cannot read {os.fspath(path)!r}: {error.strerror}") from None


def without_byte_order_mark(content: bytes) -> bytes:
    """Text as editors on Windows save it, as UTF-8."""
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return content.decode("utf-16", errors="replace").encode()
    return content.removeprefix(codecs.BOM_UTF8)


def _reference(name: str) -> bytes:
    return os.fsencode(f"<{IMAGINARY_FOLDER}{name}>")


@dataclass(frozen=True)
class SourceFile:
    path: Path
    sha256: str
    text: bytes  # with each include of a project header renamed to its name in the set


class SourceSet:
    """Includes are followed whatever `#if` surrounds them, so the set may hold more than one target reads."""

    def __init__(self, source: StrPath, include_dirs: Sequence[StrPath]) -> None:
        self._include_dirs = [Path(folder) for folder in include_dirs]
        for folder in self._include_dirs:
            if not folder.is_dir():
                raise MissingFileError(f"there is no include folder {os.fspath(folder)!r}")
        self.files: dict[str, SourceFile] = {}
        self._computed: dict[str, str] = {}
        self._names: dict[Path, str] = {}
        self._unread: list[tuple[str, Path]] = []
        self.main = self._name(Path(source), Path(source).name)
        self._read_pending()

    def digests(self) -> dict[str, str]:
        return {name: file.sha256 for name, file in self.files.items()}

    def texts(self) -> dict[str, bytes]:
        """What the compiler is given, by the name that it asks for. The main file is first."""
        aliases = {spelling: b"#include %s\n" % _reference(name) for spelling, name in self._computed.items()}
        return {IMAGINARY_FOLDER + name: file.text for name, file in self.files.items()} | aliases

    def real_path(self, seen_as: str) -> Path | None:
        file = self.files.get(seen_as.removeprefix(IMAGINARY_FOLDER))
        return file.path if file else None

    def add_computed_include(self, includer: str, spelling: str) -> bool:
        """Adds a header that only the compiler could name (`#include MACRO`). False if there is none."""
        path = self.real_path(includer)
        name = path and self._resolve(includer.removeprefix(IMAGINARY_FOLDER), path, spelling, quoted=True)
        if not name or spelling in self._computed:
            return False
        self._computed[spelling] = name
        self._read_pending()
        return True

    def _name(self, path: Path, wanted: str) -> str:
        real = path.resolve()
        if real not in self._names:
            wanted = wanted.replace("../", "up/")
            while wanted in self._names.values():
                wanted = "other/" + wanted
            self._names[real] = wanted
            self._unread.append((wanted, path))
        return self._names[real]

    def _resolve(self, includer: str, includer_path: Path, spelling: str, quoted: bool) -> str | None:
        places = [(includer_path.parent, posixpath.dirname(includer))] if quoted else []
        for folder, prefix in places + [(folder, "") for folder in self._include_dirs]:
            if os.path.isfile(folder / spelling):
                relative = posixpath.basename(spelling) if posixpath.isabs(spelling) else spelling
                return self._name(folder / spelling, posixpath.normpath(posixpath.join(prefix, relative)))
        return None

    def _read_pending(self) -> None:
        while self._unread:
            self._read(*self._unread.pop(0))

    def _read(self, name: str, path: Path) -> None:
        content = read_file(path)
        text = without_byte_order_mark(content)
        if b"\0" in text:
            raise ArgumentError(
                f"{os.fspath(path)!r} is not CUDA C++ text. Compiled code must be named .cubin or .fatbin."
            )

        def rename(match: re.Match[bytes]) -> bytes:
            found = self._resolve(name, path, os.fsdecode(match[2] or match[3]), quoted=bool(match[2]))
            return match[0] if found is None else match[1] + _reference(found)

        self.files[name] = SourceFile(path, hashlib.sha256(content).hexdigest(), _INCLUDE.sub(rename, text))

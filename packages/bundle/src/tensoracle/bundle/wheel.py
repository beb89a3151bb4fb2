"""Bundles inside wheels, read without unpacking."""

import os
import stat
import zipfile
import zlib
from pathlib import PurePosixPath

from tensoracle.bundle.bundle import MANIFEST_NAME, Bundle, StrPath
from tensoracle.core import (
    BundleError,
    CorruptCubinError,
    MissingFileError,
    PluginBundleMismatchError,
    _native,
)
from tensoracle.core.paths import user_path

_MAX_PLUGIN_SIZE = 2 << 30
# zipfile's ways of saying that an archive is damaged, encrypted or of an unknown kind.
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, UnicodeDecodeError)


class _Wheel:
    def __init__(self, archive: zipfile.ZipFile, path: str) -> None:
        self._archive, self.path = archive, path
        self.members: dict[PurePosixPath, zipfile.ZipInfo] = {}
        for member in archive.infolist():
            name = PurePosixPath(member.filename)
            if name.is_absolute() or ".." in name.parts or "\\" in member.filename:
                raise BundleError(f"{path!r} has a member that leaves it: {member.filename!r}", kind="path")
            # An installer would keep one of the two, and not necessarily the one that was verified.
            if not member.is_dir() and self.members.setdefault(name, member) is not member:
                raise BundleError(f"{path!r} has the member {str(name)!r} twice", kind="duplicate")

    def read(self, name: PurePosixPath, limit: int, blame: type[BundleError]) -> bytes:
        member = self.members[name]
        what = f"{str(name)!r} in {self.path!r}"
        if stat.S_ISLNK(member.external_attr >> 16):
            raise BundleError(f"{what} is a link, not a file", kind="path")
        if member.file_size > limit:
            raise blame(f"{what} has {member.file_size} bytes; at most {limit} were expected", kind="limit")
        # zipfile bounds its output only for these two, which are all that wheels use.
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise BundleError(f"{what} is compressed with a method other than deflate", kind="malformed")
        try:
            with self._archive.open(member) as stream:
                return stream.read(member.file_size + 1)
        except (*_DAMAGE, OSError, ValueError) as error:
            raise blame(f"{what} cannot be unpacked: {error}", kind="malformed") from None

    def find_root(self, wanted: StrPath | None) -> PurePosixPath:
        roots = [name.parent for name in self.members if name.name == MANIFEST_NAME]
        chosen = roots if wanted is None else [root for root in roots if root == PurePosixPath(wanted)]
        if len(chosen) == 1:
            return chosen[0]
        if not roots:
            raise BundleError(f"{self.path!r} holds no bundle: it has no {MANIFEST_NAME}", kind="no_manifest")
        raise BundleError(f"{self.path!r} holds bundles at {_listing(roots)}; name one of those as the root")

    def find_plugin(self, wanted: StrPath) -> PurePosixPath:
        tail = PurePosixPath(wanted)
        if tail in self.members:
            return tail
        found = [name for name in self.members if name.parts[-len(tail.parts) :] == tail.parts]
        if len(found) == 1:
            return found[0]
        libraries = found or [name for name in self.members if ".so" in name.suffixes]
        raise PluginBundleMismatchError(
            f"{self.path!r} has {'more than one' if found else 'no'} member {str(tail)!r}; "
            f"its libraries are: {_listing(libraries) or 'none'}",
            kind="missing",
        )


def _listing(names: list[PurePosixPath]) -> str:
    return ", ".join(repr(str(name)) for name in names)


def _open_archive(path: str) -> zipfile.ZipFile:
    if not os.path.exists(path):
        raise MissingFileError(f"there is no wheel {path!r}")
    if not os.path.isfile(path):
        raise BundleError(f"{path!r} is not a wheel: it is not a regular file", kind="malformed")
    try:
        return zipfile.ZipFile(path)
    except _DAMAGE as error:
        raise BundleError(f"{path!r} is not a wheel: {error}", kind="malformed") from None


def load_wheel(path: StrPath, plugin: StrPath | None = None, *, root: StrPath | None = None) -> Bundle:
    """Verifies a wheel's bundle as inspect_wheel does, and gives its kernels by name."""
    path = user_path(path)
    with _open_archive(os.fspath(path)) as archive:
        wheel = _Wheel(archive, os.fspath(path))
        folder = wheel.find_root(root)

        def read(name: str, limit: int) -> bytes | None:
            if folder / name not in wheel.members:
                return None
            return wheel.read(
                folder / name, limit, BundleError if name == MANIFEST_NAME else CorruptCubinError
            )

        label = f"{wheel.path}/{folder}".encode(errors="backslashreplace").decode()
        verified = _native.read_bundle(read, label)
        if plugin is not None:
            library = wheel.find_plugin(plugin)
            content = wheel.read(library, _MAX_PLUGIN_SIZE, PluginBundleMismatchError)
            verified.check_plugin_bytes(content, str(library))
    return Bundle(verified)


def inspect_wheel(path: StrPath, plugin: StrPath | None = None, *, root: StrPath | None = None) -> str:
    """Verifies the bundle in a wheel and returns its digest. Nothing is unpacked to disk or loaded.

    `plugin` is a member that must embed exactly these cubins: its path in the wheel, or just its file name.
    `root` chooses the bundle's folder where the wheel has several. Raises BundleError or one of its subclasses.
    """
    return load_wheel(path, plugin, root=root).digest

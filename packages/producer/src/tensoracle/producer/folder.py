"""The bundle's folder: what an earlier build left there, and replacing it.

A cubin's name holds part of its digest, so new cubins are written beside the old ones, and renaming the manifest
switches from one whole bundle to the other.
"""

import contextlib
import fcntl
import hashlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tensoracle.bundle.bundle import MANIFEST_NAME
from tensoracle.core import ArgumentError, FileError
from tensoracle.core.atomic_file import atomic_write
from tensoracle.producer.embedding import BANNER

EMBEDDING_NAME = "bundle.cpp"
_CUBIN_NAME = re.compile(r"\w+-\w+-\w+-[0-9a-f]{8}\.(cubin|fatbin|ptx)")


def cubin_name(entry: Mapping[str, Any]) -> str:
    architecture = "multi" if "+" in entry["architecture"] else entry["architecture"]
    return f"{entry['kernel']}-{entry['variant']}-{architecture}-{entry['sha256'][:8]}.{entry['format']}"


def manifest_digest(manifest: Mapping[str, Any]) -> str:
    body = {name: value for name, value in manifest.items() if name != "digest"}
    return hashlib.sha256(
        json.dumps(body, sort_keys=True, separators=(",", ":"), ensure_ascii=False).encode()
    ).hexdigest()


def _content(path: Path) -> bytes | None:
    return path.read_bytes() if path.is_file() else None


def earlier_cubins(root: Path) -> dict[str, tuple[dict[str, Any], bytes]]:
    """The intact entries of the bundle in `root` and their code, by the digest of their inputs."""
    found = {}
    # A damaged bundle is simply built again.
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        manifest = json.loads(_content(root / MANIFEST_NAME) or b"")
        for entry in manifest["cubins"] if manifest_digest(manifest) == manifest["digest"] else ():
            code = _content(root / cubin_name(entry))
            if code and hashlib.sha256(code).hexdigest() == entry["sha256"]:
                found[entry["inputs"]] = entry, code
    return found


def check_replaceable(root: Path) -> None:
    """Refuses a destination where writing would destroy a file that is not a bundle's."""
    if root.exists() and not root.is_dir():
        raise ArgumentError(f"{os.fspath(root)!r} is a file; a bundle needs a folder")
    if root.is_dir() and any(_CUBIN_NAME.fullmatch(name) for name in os.listdir(root)):
        return
    for name, mark in ((MANIFEST_NAME, b'"cubins"'), (EMBEDDING_NAME, BANNER.encode())):
        if (content := _content(root / name)) and mark not in content:
            raise ArgumentError(
                f"{os.fspath(root / name)!r} was not written by the producer; choose another folder"
            )


@contextlib.contextmanager
def _locked(root: Path) -> Iterator[None]:
    descriptor = os.open(root, os.O_RDONLY)
    try:
        # Some network file systems cannot lock a folder. Only builds that overlap need it.
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _write(path: Path, content: bytes) -> None:
    # An untouched file keeps its time, so that a build system does not compile the plugin again.
    if _content(path) == content:
        return
    with atomic_write(path) as stream:
        stream.write(content)


def replace_bundle(root: Path, files: Mapping[str, bytes]) -> None:
    """Writes the files, the manifest last, and then removes the cubins of earlier builds."""
    try:
        root.mkdir(parents=True, exist_ok=True)
        with _locked(root):
            for name in sorted(files, key=lambda name: (name == MANIFEST_NAME, name == EMBEDDING_NAME)):
                _write(root / name, files[name])
            for name in os.listdir(root):
                if name not in files and _CUBIN_NAME.fullmatch(name):
                    (root / name).unlink()
    except OSError as error:
        cause = getattr(error.__cause__ or error, "strerror", error)
        raise FileError(f"cannot write the bundle {os.fspath(root)!r}: {cause}") from None

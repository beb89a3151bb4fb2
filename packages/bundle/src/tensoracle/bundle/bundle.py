"""A verified bundle, as a mapping of names to kernels."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

from tensoracle.core import BundleError, _native

StrPath = str | os.PathLike[str]
MANIFEST_NAME = "bundle.json"


class MissingKernelError(BundleError, KeyError):
    """The bundle has no kernel of that name."""

    def __str__(self) -> str:
        # KeyError would print the message's repr.
        return str(self.args[0])


class Bundle(Mapping[str, _native.Kernel]):
    """Kernels by name. It holds the bytes that were verified, so the files may change or go afterwards."""

    def __init__(self, verified: _native.VerifiedBundle) -> None:
        self.digest: str = verified.digest
        self.manifest: dict[str, Any] = verified.manifest()
        names = dict.fromkeys(cubin["kernel"] for cubin in self.manifest["cubins"])
        self._kernels = {name: verified.kernel(name) for name in names}

    def __getitem__(self, name: str) -> _native.Kernel:
        try:
            return self._kernels[name]
        except KeyError:
            present = ", ".join(map(repr, self))
            raise MissingKernelError(f"the bundle has no kernel {name!r}; it has {present}") from None

    def __iter__(self) -> Iterator[str]:
        return iter(self._kernels)

    def __len__(self) -> int:
        return len(self._kernels)

    def __repr__(self) -> str:
        return f"<Bundle {self.digest[:12]}: {', '.join(self)}>"


def load_bundle(root: StrPath, plugin: StrPath | None = None) -> Bundle:
    """Verifies a bundle folder as inspect_bundle does, and gives its kernels by name.

    The GPU is not touched until a kernel is launched, loaded or queried.
    """
    verified = _native.open_bundle(root)
    if plugin is not None:
        verified.check_plugin(plugin)
    return Bundle(verified)


def inspect_bundle(root: StrPath, plugin: StrPath | None = None) -> str:
    """Verifies a bundle folder and returns its digest.

    `plugin` is a shared library that must embed exactly these cubins; it is read, never loaded. Raises
    BundleError or one of its subclasses, and MissingFileError if `root` or `plugin` does not exist.
    """
    return load_bundle(root, plugin).digest

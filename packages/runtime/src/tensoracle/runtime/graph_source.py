"""The digest of the source code behind a function or a class."""

import os
import sys
import time
from pathlib import Path
from typing import Any

from tensoracle.core import _native


class UncoveredError(Exception):
    """Something that shapes the graph cannot enter the identity. The message says what."""


def _process_start() -> int:
    """Nanoseconds since 1970, rounded up to the kernel's tick, which is still before Python has imported anything."""
    try:
        ticks = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[19]) + 1
    except OSError:
        return time.time_ns()
    age = time.clock_gettime_ns(time.CLOCK_BOOTTIME) - ticks * 10**9 // os.sysconf("SC_CLK_TCK")
    return time.time_ns() - age


# Read now, because a forked child runs the modules that its parent imported.
_STARTED = _process_start()
_import_tokens: dict[int, tuple[object, str]] = {}


def _import_token(spec: object) -> str:
    """A random name for one import of a module. Reloading the module gives it a new spec, and so a new name."""
    return _import_tokens.setdefault(id(spec), (spec, os.urandom(8).hex()))[1]


def _covered_files(module: Any) -> tuple[Path, list[Path]]:
    """The module's file, or all source and extension files of its outermost package; and the folder above them."""
    file = Path(module.__file__).absolute()
    package = [part for part in (module.__package__ or "").split(".") if part]
    for depth in range(1, len(package) + 1):
        outer = sys.modules.get(".".join(package[:depth]))
        # A namespace is shared by unrelated distributions, so the search goes on into it.
        if (
            outer is not None
            and getattr(outer, "__file__", None)
            and len(outer.__path__) == 1
            and outer.__name__ != "tensoracle"
        ):
            root = Path(outer.__file__ or "").absolute().parent
            found = [
                Path(folder, name) for folder, _, names in os.walk(root, followlinks=True) for name in names
            ]
            return root.parent, sorted(
                {file, *(path for path in found if path.suffix in (".py", ".so") and path.is_file())}
            )
    return file.parent, [file]


def source_digests(module_name: str) -> dict[str, str]:
    """A digest for each file that the module's definitions count as coming from."""
    module = sys.modules.get(module_name)
    if module is None or not os.path.isfile(getattr(module, "__file__", None) or ""):
        raise UncoveredError(
            f"the module {module_name!r} has no source file (a notebook, a prompt or an archive)"
        )
    base, files = _covered_files(module)
    digests = {}
    for file in files:
        digest = _native.digest_file(file)
        # The code in memory may be older than a file that changed while this process ran. An engine built from it
        # must not be stored under that file's digest, so it gets a key that no other process shares.
        if file.stat().st_ctime_ns > _STARTED:
            for loaded in list(sys.modules.values()):
                attributes = getattr(loaded, "__dict__", {})
                if attributes.get("__file__") and os.path.abspath(attributes["__file__"]) == os.path.abspath(
                    file
                ):
                    digest = f"{digest[:12]}, changed while process {_import_token(attributes.get('__spec__'))} ran"
        digests[os.path.relpath(file, base)] = digest
    return digests

"""What `doctor` finds on this machine, as plain data. It changes nothing, and contacts nothing."""

import importlib.util
import json
import os
import re
import shutil
import stat
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tensoracle.core import TensoracleError, _native, describe_gpu
from tensoracle.runtime.backend.installation import installation_of
from tensoracle.runtime.backend.library import candidate_backends, installed_backends

_OTHER_VARIABLES = (
    "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE",
    "CUDA_VISIBLE_DEVICES",
    "NVIDIA_TF32_OVERRIDE",
    "XDG_CACHE_HOME",
)
_PROBE_SECONDS = 120
_PROBE = """
import json, sys
from tensoracle.core import BackendError
from tensoracle.runtime import active_backend
try:
    backend = active_backend()
except BackendError as error:
    print(json.dumps([None, [], " ".join(str(error).split())]))
    sys.exit()
names = backend.module.ComputeCapability.__members__ if backend.is_rtx else ()
print(json.dumps([backend.version, sorted(int(name[2:]) for name in names if name.startswith("SM"))]))
"""


@dataclass(frozen=True)
class Driver:
    cuda: int | None = None
    """The newest CUDA that it supports: 13000 is 13.0."""
    gpus: list[dict[str, Any]] = field(default_factory=list)
    problem: str | None = None


@dataclass(frozen=True)
class InstalledBackend:
    name: str
    active: bool
    version: str | None = None
    compute_capabilities: list[int] = field(default_factory=list)
    """Those that TensorRT-RTX has a target for."""
    problem: str | None = None
    cuda: list[int] = field(default_factory=list)
    """The major CUDA version of each of its builds that is installed, if its wheels tell."""


@dataclass(frozen=True)
class CacheFolder:
    path: str
    layer: bool
    exists: bool
    engines: int = 0
    size: int = 0
    free: int | None = None
    unreadable: str | None = None
    unwritable: str | None = None
    world_writable: list[str] = field(default_factory=list)
    """The folders and engine files through which any user could replace an engine."""


@dataclass(frozen=True)
class Machine:
    driver: Driver
    backends: list[InstalledBackend]
    caches: list[CacheFolder]
    """The writable one, then the layers."""
    environment: dict[str, str]
    missing_for_remote: list[str]


def run_python(
    arguments: list[str], variables: dict[str, str], seconds: float
) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        [sys.executable, "-P", *arguments],
        env=os.environ | variables,
        capture_output=True,
        text=True,
        errors="replace",
        timeout=seconds,
    )


def _driver() -> Driver:
    try:
        first = describe_gpu(0)
        return Driver(first["driver"], [describe_gpu(device)["kind"] for device in range(first["count"])])
    except TensoracleError as error:
        return Driver(problem=str(error))


def _probe(name: str) -> tuple[InstalledBackend, bool]:
    """In a process of its own: a process has one backend, and a broken library may crash it.

    Also says whether an open would pass it over for the next one.
    """
    try:
        done = run_python(["-c", _PROBE], {"TENSORACLE_BACKEND": name}, _PROBE_SECONDS)
    except subprocess.TimeoutExpired:
        return InstalledBackend(name, False, problem=f"{name} did not load within {_PROBE_SECONDS} s"), False
    if done.returncode == 0 and done.stdout.rstrip().endswith("]"):
        found = InstalledBackend(name, False, *json.loads(done.stdout.splitlines()[-1]))
        return found, found.problem is not None
    last_words = done.stderr.strip().rpartition("\n")[2]
    problem = last_words or f"importing {name} ended with status {done.returncode}"
    return InstalledBackend(name, False, problem=problem), False


def _backends() -> list[InstalledBackend]:
    try:
        candidates = candidate_backends()
    except TensoracleError:
        candidates = []
    with ThreadPoolExecutor() as pool:
        probed = list(pool.map(_probe, installed_backends()))
    usable = [one.name for one, passed_over in probed if one.name in candidates and not passed_over]
    active = (usable or candidates)[:1]
    return [
        replace(one, active=one.name in active, cuda=list(installation_of(one.name).cuda))
        for one, _ in probed
    ]


def _why_unwritable(folder: Path) -> str | None:
    """Tries it, since permission bits say nothing of a read-only mount, a quota or root."""
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    try:
        with tempfile.TemporaryFile(dir=nearest, buffering=0) as file:
            file.write(b"\0")
    except OSError as error:
        return f"{str(nearest)!r}: {error.strerror}"
    return None


def _mode(path: Path) -> int:
    try:
        return path.stat().st_mode
    except OSError:
        return 0


def _cache_folder(path: Path, layer: bool) -> CacheFolder:
    parts = [path / part for part in ("engines", "digests", "plugins", "locks")]
    engines, size, unreadable = [], 0, None
    try:
        for file in parts[0].iterdir():
            size += file.lstat().st_size
            engines += [file] if file.suffix == ".engine" else []
    except (FileNotFoundError, NotADirectoryError):
        pass
    except OSError as error:
        unreadable = error.strerror
    # In a sticky folder above the cache, such as /tmp, nobody can rename what is another's.
    above = [folder for folder in Path(os.path.realpath(path)).parents if not _mode(folder) & stat.S_ISVTX]
    nearest = next(folder for folder in (path, *path.parents) if os.path.isdir(folder))
    return CacheFolder(
        str(path),
        layer,
        os.path.isdir(path),
        len(engines),
        size,
        None if layer else shutil.disk_usage(nearest).free,
        unreadable,
        None if layer else next(filter(None, map(_why_unwritable, parts)), None),
        [str(one) for one in (path, *parts, *engines, *above) if _mode(one) & stat.S_IWOTH],
    )


def _environment() -> dict[str, str]:
    """People paste this report in public, so a URL's credentials and query stay out of it."""
    return {
        name: re.sub(r"(?<=://).*(?=@)|(?<=\?).*", "***", value) if "://" in value else value
        for name, value in sorted(os.environ.items())
        if name.startswith("TENSORACLE_") or name in _OTHER_VARIABLES
    }


def _missing_for_remote(url: str) -> list[str]:
    needed = ["tensoracle.cache", "fsspec", *(["s3fs"] if url.startswith("s3://") else [])] if url else []
    return [name for name in needed if importlib.util.find_spec(name) is None]


def examine(cache_dir: str | None) -> Machine:
    location = json.loads(_native.locate_cache(cache_dir))
    caches = [_cache_folder(Path(location["path"]), layer=False)]
    caches += [_cache_folder(Path(layer), layer=True) for layer in location["layers"]]
    remote = _missing_for_remote(os.environ.get("TENSORACLE_REMOTE", ""))
    return Machine(_driver(), _backends(), caches, _environment(), remote)

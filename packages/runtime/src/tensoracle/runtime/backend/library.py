"""Chooses and imports one TensorRT for the process."""

import ctypes
import importlib
import importlib.util
import logging
import os
import sys
import threading
from dataclasses import dataclass, field
from typing import Any

from tensoracle.core import BackendError
from tensoracle.runtime.backend.installation import installation_of
from tensoracle.runtime.backend.log import make_logger

# In order of preference, each with the extra that installs it.
EXTRAS = {"tensorrt": "tensorrt", "tensorrt_rtx": "rtx", "tensorrt_lean": "lean"}
_OLDEST_TENSORRT = (10, 16)
_log = logging.getLogger("tensoracle")


@dataclass(frozen=True)
class Backend:
    """The TensorRT in use. `version` is that of the loaded library, which need not be that of its bindings."""

    name: str
    version: str
    module: Any = field(repr=False)
    logger: Any = field(repr=False)

    @property
    def is_rtx(self) -> bool:
        return self.name == "tensorrt_rtx"

    def describe(self) -> dict[str, str]:
        return {"name": self.name, "version": self.version}


def installed_backends() -> list[str]:
    return [name for name in EXTRAS if importlib.util.find_spec(name) is not None]


def backend_named(wanted: str) -> str | None:
    """The backend with this name or this extra."""
    return next((name for name, extra in EXTRAS.items() if wanted in (name, extra)), None)


def candidate_backends() -> list[str]:
    """The one that TENSORACLE_BACKEND names, else all that are installed. Raises BackendError if that is none."""
    installed = installed_backends()
    wanted = os.environ.get("TENSORACLE_BACKEND", "")
    if not wanted:
        if installed:
            return installed
        raise BackendError(
            "no TensorRT is installed. Install one of tensoracle-runtime's extras: [tensorrt] for data-centre GPUs, "
            "[rtx] for RTX GPUs and for building with no GPU, or [lean] to only load and run."
        )
    name = backend_named(wanted)
    if name is None:
        raise BackendError(f"TENSORACLE_BACKEND is {wanted!r}; choose from {', '.join(EXTRAS)}")
    if name not in installed:
        raise BackendError(f"TENSORACLE_BACKEND asks for {name}; install tensoracle-runtime[{EXTRAS[name]}]")
    return [name]


def _loaded_version(module: Any) -> str:
    # A symbol is looked up in the extension's dependencies too, so this asks the library that it really uses.
    extension = ctypes.CDLL(sys.modules[module.Runtime.__module__].__file__)
    parts = ("Major", "Minor", "Patch", "Build")
    return ".".join(str(getattr(extension, f"getInferLib{part}Version")()) for part in parts)


def _refuse_old(name: str, version: tuple[int, ...]) -> None:
    if name != "tensorrt_rtx" and version and version < _OLDEST_TENSORRT:
        found, needed = (".".join(map(str, numbers)) for numbers in (version, _OLDEST_TENSORRT))
        raise BackendError(f"{name} {found} is installed; tensoracle needs TensorRT {needed} or later")


def _import(name: str) -> Backend:
    # Importing one that is too old would take seconds, and leave its libraries in the process.
    _refuse_old(name, installation_of(name).version)
    try:
        module = importlib.import_module(name)
        version = _loaded_version(module)
    except (ImportError, OSError, AttributeError) as error:
        raise BackendError(f"{name} is installed, but does not load: {error}") from error
    _refuse_old(name, tuple(map(int, version.split("."))))
    return Backend(name, version, module, make_logger(module))


def _load() -> Backend:
    refusals: list[BackendError] = []
    for name in candidate_backends():
        try:
            backend = _import(name)
        except BackendError as refusal:
            refusals.append(refusal)
            continue
        for passed in refusals:
            _log.warning("%s. Using %s; set TENSORACLE_BACKEND=%s to skip the attempt.", passed, name, name)
        return backend
    raise BackendError("\n".join(map(str, refusals))) from refusals[0].__cause__


_lock = threading.Lock()
_active: Backend | None = None


def active_backend() -> Backend:
    """The backend that TENSORACLE_BACKEND names, else the first installed one that works. Raises BackendError."""
    global _active
    if _active is None:
        with _lock:
            _active = _active or _load()
    return _active


class _ActiveModule:
    """Stands for the active backend's module, and imports it when an attribute is first read."""

    def __getattr__(self, name: str) -> Any:
        # Tools probe objects for attributes such as __wrapped__; that must not load TensorRT.
        if name.startswith("_") and name != "__version__":
            raise AttributeError(name)
        return getattr(active_backend().module, name)

    def __dir__(self) -> list[str]:
        return dir(active_backend().module)

    def __repr__(self) -> str:
        return "<the active TensorRT module>"


trt: Any = _ActiveModule()

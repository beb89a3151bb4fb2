"""NVIDIA's own plugins, which stand in for operators such as RoiAlign and DeformConv."""

import logging
import threading

from tensoracle.runtime.backend import plugin_registry
from tensoracle.runtime.backend.library import Backend
from tensoracle.runtime.backend.log import ERRORS, Errors

_log = logging.getLogger("tensoracle")
_lock = threading.RLock()
_registered: set[str] = set()


def register_standard_plugins(backend: Backend) -> None:
    """Once for the process. Call it after the user's libraries are registered: the first creator of a name stays."""
    if backend.is_rtx and not plugin_registry.holds_plugins(backend):
        return
    with _lock, Errors(quiet=ERRORS):
        if backend.name in _registered:
            return
        if backend.name == "tensorrt_lean":
            # NVIDIA's wheel has loaded it already, so its name is enough.
            problem = plugin_registry.load(f"libnvinfer_vc_plugin.so.{backend.version.partition('.')[0]}")
        else:
            problem = None if backend.module.init_libnvinfer_plugins(backend.logger, "") else ""
        _registered.add(backend.name)
    if problem is not None:
        # Most engines need none, and one that does names the plugin that it lacks.
        _log.info("NVIDIA's standard plugins were not registered: %s", problem or "no reason was given")

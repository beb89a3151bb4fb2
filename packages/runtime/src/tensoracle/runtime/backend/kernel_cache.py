"""TensorRT-RTX's compiled kernels, kept beside the entry so that later processes need not compile them."""

import atexit
import logging
import os
import threading
from contextlib import AbstractContextManager
from typing import Any

from tensoracle.core import _native
from tensoracle.core.gpu import DeviceScope
from tensoracle.runtime.backend.log import ERRORS, Errors

_log = logging.getLogger("tensoracle")
# Long enough for a burst of new shapes to cost one write, and for background compilation to finish.
_SAVE_DELAY_SECONDS = 2.0
_REMEMBERED_SHAPES = 4096


class KernelCache:
    def __init__(
        self,
        runtime: Any,
        engine: Any,
        entry: _native.Entry,
        device: int,
        lock: AbstractContextManager[object],
    ) -> None:
        config = engine.create_runtime_config()
        self.runtime_cache = config.create_runtime_cache()
        # A pending save can outlive the engine's other owners. Attributes are released in this order.
        self._config, self._engine, self._runtime = config, engine, runtime
        self._entry, self._device = entry, device
        self._lock, self._saving = lock, threading.Lock()
        self._shapes_seen: set[object] = set()
        self._timer: threading.Timer | None = None
        self._saved_size = 0
        self._full = False
        if saved := entry.read_kernels(device):
            with Errors(quiet=ERRORS):
                self._saved_size = len(saved) if self.runtime_cache.deserialize(saved) else 0
            if not self._saved_size:
                _log.info("TensorRT-RTX refused the saved kernels; they will be compiled again")

    @property
    def is_new(self) -> bool:
        return self._saved_size == 0

    def note_shapes(self, shapes: object) -> None:
        """A context ran at these shapes. If they are new, it may have compiled kernels."""
        if shapes not in self._shapes_seen:
            if len(self._shapes_seen) >= _REMEMBERED_SHAPES:
                self._shapes_seen.clear()
            self._shapes_seen.add(shapes)
            self.note_change()

    def note_change(self) -> None:
        """Has the kernels saved soon, off the caller's thread, or at exit if that comes first."""
        if self._timer is None and not self._full:
            _unsaved.add(self)
            self._timer = timer = threading.Timer(_SAVE_DELAY_SECONDS, self.save)
            timer.daemon = True
            timer.start()

    def flush(self) -> None:
        if self in _unsaved:
            self.save()

    def save(self) -> None:
        with self._saving, DeviceScope(self._device), Errors(quiet=ERRORS):
            timer, self._timer = self._timer, None
            if timer is not None:
                timer.cancel()
            if not self._full:
                self._write_if_grown()
            if self._timer is None:
                _unsaved.discard(self)

    def _write_if_grown(self) -> None:
        with self._lock:
            content = self.runtime_cache.serialize()
        # Kernels are only ever added, so the same size means the same kernels.
        if content is None or content.nbytes == self._saved_size or not self._has_room(content):
            return
        if self._has_room(merged := self._merged_with_saved(content)):
            self._entry.write_kernels(self._device, merged)
            self._saved_size = content.nbytes

    def _has_room(self, content: Any) -> bool:
        self._full = not (self.is_new or self._entry.has_room_for_kernels(content.nbytes))
        return not self._full

    def _merged_with_saved(self, content: Any) -> Any:
        """Keeps what other processes have saved. Two that save at once can lose kernels, but damage nothing."""
        saved = self._entry.read_kernels(self._device)
        if saved is None or len(saved) == self._saved_size:
            return content
        merged = self._config.create_runtime_cache()
        return merged.serialize() if merged.deserialize(saved) and merged.deserialize(content) else content


_unsaved: set[KernelCache] = set()


@atexit.register
def _save_at_exit() -> None:
    for cache in list(_unsaved):
        cache.flush()


os.register_at_fork(after_in_child=_unsaved.clear)

"""When and where TensorRT's objects are destroyed."""

import ctypes
import os
import weakref
from contextlib import AbstractContextManager
from typing import Any

from tensoracle.core import StateError
from tensoracle.core.gpu import DeviceScope


def _destroy(objects: list[Any], device: int, lock: AbstractContextManager[object]) -> None:
    with lock, DeviceScope(device):
        while objects:
            objects.pop()


class Owner:
    """Holds TensorRT objects, and destroys them last to first with their device current and `lock` held.

    A forked child never destroys them: their destructors would call CUDA, and wait for threads that it lacks.
    """

    def __init__(self, device: int, lock: AbstractContextManager[object]) -> None:
        self.device, self.lock = device, lock
        self.forked = False
        self._objects: list[Any] = []
        self._finalizer = weakref.finalize(self, _destroy, self._objects, device, lock)
        self._finalizer.atexit = False
        _owners.add(self)

    def own(self, owned: Any) -> Any:
        """Returns a weak proxy, so that only this object decides when `owned` goes."""
        self._objects.append(owned)
        return weakref.proxy(owned)

    def check_not_forked(self) -> None:
        if self.forked:
            raise StateError(
                "this engine was loaded before the process was forked, and CUDA cannot be used in the child. Open "
                "engines after the fork, or start workers with the 'spawn' or 'forkserver' method.",
                kind="forked",
            )


_owners: weakref.WeakSet[Owner] = weakref.WeakSet()


def _abandon_all() -> None:
    for owner in _owners:
        owner.forked = True
        owner._finalizer.detach()
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner._objects))


os.register_at_fork(after_in_child=_abandon_all)

"""The CUDA driver's calls that the token loop makes: memory, copies, events and graphs. No CUDA library is needed."""

import contextlib
import ctypes
import functools
import os
import weakref
from collections.abc import Callable, Sequence
from ctypes import byref, c_size_t, c_void_p
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensoracle.core import CudaError, TensoracleError
from tensoracle.core.gpu import DeviceScope

_OUT_OF_MEMORY = 2
_NON_BLOCKING, _NO_TIMING, _MAPPED, _RELAXED = 1, 2, 2, 2


@functools.cache
def _library() -> ctypes.CDLL:
    """The core has opened it by now."""
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *arguments: Any) -> None:
    result = getattr(_library(), name)(*arguments)
    if result == _OUT_OF_MEMORY:
        raise MemoryError(f"{name} failed: the GPU is out of memory; declare fewer tokens or a smaller batch")
    if result:
        words = ctypes.c_char_p()
        _library().cuGetErrorString(result, byref(words))
        raise CudaError(f"{name} failed with CUDA error {result}: {(words.value or b'').decode()}")


def _create(name: str, *arguments: Any) -> int:
    handle = c_void_p()
    _call(name, byref(handle), *arguments)
    return handle.value or 0


def _release(device: int, process: int, wait: Callable[[], None], owned: list[tuple[str, int]]) -> None:
    # After a fork they are the parent's, and after a failure of the device nothing can be freed.
    if process == os.getpid():
        with contextlib.suppress(TensoracleError), DeviceScope(device):
            wait()
            for name, handle in reversed(owned):
                _call(name, c_void_p(handle))


class Queue:
    """A stream, and what its work uses. Call its methods inside `scope()`. `close` waits, and frees it all."""

    def __init__(self, device: int) -> None:
        self.device = device
        self._owned: list[tuple[str, int]] = []
        with self.scope():
            self._own = self._keep("cuStreamDestroy_v2", _create("cuStreamCreate", _NON_BLOCKING))
        self._stream = c_void_p(self._own)
        # It follows `_stream`, whose value changes in place.
        self.wait = functools.partial(_call, "cuStreamSynchronize", self._stream)
        self.close = weakref.finalize(self, _release, device, os.getpid(), self.wait, self._owned)

    def _keep(self, destructor: str, handle: int) -> int:
        self._owned.append((destructor, handle))
        return handle

    def scope(self) -> contextlib.AbstractContextManager[None]:
        return DeviceScope(self.device)

    @property
    def stream(self) -> int:
        return self._stream.value or 0

    def switch_to(self, stream: int | None) -> None:
        """Waits for the work so far. What follows goes to `stream`, or for None to its own."""
        self.wait()
        self._stream.value = self._own if stream is None else stream

    def allocate(self, size: int) -> int:
        return self._keep("cuMemFree_v2", _create("cuMemAlloc_v2", c_size_t(size)))

    def allocate_on_host(self, shape: tuple[int, int]) -> NDArray[np.int32]:
        """Memory that a kernel can write to at the array's own address. It lasts until `close`."""
        count = shape[0] * shape[1]
        address = self._keep("cuMemFreeHost", _create("cuMemHostAlloc", c_size_t(4 * count), _MAPPED))
        return np.ctypeslib.as_array((ctypes.c_int32 * count).from_address(address)).reshape(shape)

    def upload(self, address: int, array: NDArray[Any]) -> None:
        """The driver has taken its copy of `array` when this returns."""
        dense = np.ascontiguousarray(array)
        source = c_void_p(dense.ctypes.data)
        _call("cuMemcpyHtoDAsync_v2", c_void_p(address), source, c_size_t(dense.nbytes), self._stream)

    def download(self, address: int, shape: Sequence[int], dtype: Any) -> NDArray[Any]:
        array = np.empty(shape, dtype)
        target = c_void_p(array.ctypes.data)
        _call("cuMemcpyDtoHAsync_v2", target, c_void_p(address), c_size_t(array.nbytes), self._stream)
        self.wait()
        return array

    def zero(self, address: int, size: int, repeats: int = 1, stride: int = 0) -> None:
        """Clears `repeats` runs of `size` bytes, which start `stride` apart. Both are multiples of 4."""
        sizes = c_size_t(stride or size), 0, c_size_t(size // 4), c_size_t(repeats)
        _call("cuMemsetD2D32Async", c_void_p(address), *sizes, self._stream)

    def create_event(self) -> int:
        return self._keep("cuEventDestroy_v2", _create("cuEventCreate", _NO_TIMING))

    def record(self, event: int) -> None:
        _call("cuEventRecord", c_void_p(event), self._stream)

    def wait_for(self, event: int) -> None:
        _call("cuEventSynchronize", c_void_p(event))

    def capture(self, issue: Callable[[int], None]) -> int:
        """The graph of what `issue(stream)` does. Nothing runs."""
        graph, stream = c_void_p(), c_void_p(self._own)
        try:
            _call("cuStreamBeginCapture_v2", stream, _RELAXED)
            issue(self._own)
        except BaseException:
            if not _library().cuStreamEndCapture(stream, byref(graph)):
                _call("cuGraphDestroy", graph)
            raise
        _call("cuStreamEndCapture", stream, byref(graph))
        return self.adopt(graph.value or 0)

    def adopt(self, graph: int) -> int:
        return self._keep("cuGraphDestroy", graph)

    def chain(self, *graphs: int) -> int:
        """One graph to `launch`, which runs these in turn."""
        whole, before = c_void_p(self.adopt(_create("cuGraphCreate", 0))), c_void_p()
        for graph in graphs:
            after = (byref(before), c_size_t(1)) if before else (None, c_size_t(0))
            before = c_void_p(_create("cuGraphAddChildGraphNode", whole, *after, c_void_p(graph)))
        ready = _create("cuGraphInstantiateWithFlags", whole, ctypes.c_ulonglong(0))
        return self._keep("cuGraphExecDestroy", ready)

    def launch(self, graph: int) -> None:
        _call("cuGraphLaunch", c_void_p(graph), self._stream)

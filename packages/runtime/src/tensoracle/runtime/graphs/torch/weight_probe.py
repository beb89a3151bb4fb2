"""Reads a few bytes of every weight, to notice writes that PyTorch does not count, such as those through `.data`."""

import time
import types
import weakref
from collections.abc import Iterable, Sequence

import numpy as np
import torch

_BYTES_IN_ALL, _LEAST_BYTES_EACH = 1024, 4
# Reading a GPU takes tens of microseconds. So a few calls in a row do, and then one in each interval.
_READS_IN_A_ROW, _SECONDS_BETWEEN_READS = 8, 0.02


class _DeviceProbe:
    """Its one array spans the memory from the first byte to the last, so that one gather reads them all."""

    def __init__(self, device: torch.device, tensors: Sequence[torch.Tensor]) -> None:
        random, count = np.random.default_rng(0), max(_BYTES_IN_ALL // len(tensors), _LEAST_BYTES_EACH)
        starts, sizes, steps = np.array([(one.data_ptr(), one.numel(), one.itemsize) for one in tensors]).T[
            ..., None
        ]
        # An element's first byte has its last digits.
        addresses = (starts + steps * random.integers(0, sizes, (len(tensors), count))).ravel()
        first = int(addresses.min())
        span = {
            "shape": (int(addresses.max()) - first + 1,),
            "typestr": "|u1",
            "data": (first, False),
            "version": 3,
        }
        self._places, self._stream = addresses - first, None
        if device.type == "cuda":
            # It waits for none of the caller's work. A write that is yet to run is seen by a later read.
            self._stream = torch.cuda.Stream(device, priority=-1)
            torch.cuda.current_stream(device).synchronize()
            with torch.cuda.stream(self._stream):
                self._memory = torch.as_tensor(types.SimpleNamespace(__cuda_array_interface__=span))
                self._places = torch.as_tensor(self._places, device=device)
        else:
            self._memory = np.asarray(types.SimpleNamespace(__array_interface__=span))
        self._expected = self._read()
        self._reads, self._last_read = float(_READS_IN_A_ROW), time.monotonic()

    def _read(self) -> bytes:
        if self._stream is None:
            return bytes(self._memory[self._places].tobytes())
        with torch.cuda.stream(self._stream):
            return bytes(self._memory.take(self._places).cpu().numpy().tobytes())

    def is_due(self) -> bool:
        if self._stream is None:
            return True
        now = time.monotonic()
        reads = min(self._reads + (now - self._last_read) / _SECONDS_BETWEEN_READS, _READS_IN_A_ROW)
        if reads >= 1:
            self._reads, self._last_read = reads - 1, now
        return reads >= 1

    def holds(self) -> bool:
        return self._read() == self._expected


def _is_dense(tensor: torch.Tensor) -> bool:
    """Whether its storage holds as many elements as it has, from its first one on."""
    if type(tensor.data) is not torch.Tensor or tensor.layout != torch.strided or not tensor.numel():
        return False
    needed = (tensor.storage_offset() + tensor.numel()) * tensor.itemsize
    return tensor.device.type in ("cpu", "cuda") and needed <= tensor.untyped_storage().nbytes()


class WeightProbe:
    """It keeps no tensor alive. Ask it only while a snapshot shows that the tensors are where they were."""

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        by_device: dict[torch.device, list[torch.Tensor]] = {}
        for tensor in filter(_is_dense, tensors):
            by_device.setdefault(tensor.device, []).append(tensor)
        self._probes = [
            (_DeviceProbe(device, own), [weakref.ref(tensor.untyped_storage()) for tensor in own])
            for device, own in by_device.items()
        ]

    def holds(self, *, always: bool = False) -> bool:
        for probe, storages in self._probes:
            if always or probe.is_due():
                # Held during the read, since another thread may be moving the module.
                alive = [storage() for storage in storages]
                if any(storage is None for storage in alive) or not probe.holds():
                    return False
        return True

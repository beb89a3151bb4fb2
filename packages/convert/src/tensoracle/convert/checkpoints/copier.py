"""Streams storages into the output. Each is read and checked once, however many tensors share it."""

import os
import threading
from collections import Counter, defaultdict
from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed

from tensoracle.convert.checkpoints.elements import gather, transform
from tensoracle.convert.checkpoints.layout import Layout, Slot
from tensoracle.convert.checkpoints.tree import Storage, StorageReader, element_size
from tensoracle.core.atomic_file import AtomicFile

Progress = Callable[[int, int], object]
# More gain nothing against one disk, and each holds buffers.
_MOST_THREADS = 4


class Copier:
    def __init__(
        self, layout: Layout, output: AtomicFile, cast_to: str | None, progress: Progress | None
    ) -> None:
        self._layout, self._output, self._cast_to, self._progress = layout, output, cast_to, progress
        self._lock = threading.Lock()
        self._stopped = False
        self._written = 0
        self._overflows: Counter[str] = Counter()

    def run(self) -> dict[str, int]:
        """Writes the whole file, and returns how many elements overflowed in each tensor where any did."""
        self._output.write_at(0, memoryview(self._layout.header))
        sharing: defaultdict[Storage, list[Slot]] = defaultdict(list)
        for slot in self._layout.slots:
            if slot.size:
                sharing[slot.tensor.storage].append(slot)
        with ThreadPoolExecutor(min(_MOST_THREADS, len(os.sched_getaffinity(0)))) as pool:
            try:
                for job in as_completed([pool.submit(self._copy, *shared) for shared in sharing.items()]):
                    job.result()
            finally:
                self._stopped = True
                pool.shutdown(cancel_futures=True)
        return dict(sorted(self._overflows.items()))

    def _copy(self, storage: Storage, slots: list[Slot]) -> None:
        strided = [slot for slot in slots if not slot.tensor.dense]
        with storage.open(self._output.path.parent if strided else None) as reader:
            self._copy_dense(reader, [slot for slot in slots if slot.tensor.dense])
            for slot in strided:
                done = 0
                for block in gather(slot.tensor, reader.span(slot.tensor.offset, slot.tensor.extent)):
                    self._emit(slot, done, block)
                    done += len(block)

    def _copy_dense(self, reader: StorageReader, slots: list[Slot]) -> None:
        """Hands each chunk to the tensors that overlap it. It reads to the end, where the checksum is."""
        waiting = sorted(slots, key=lambda slot: -slot.tensor.offset)
        active: list[tuple[Slot, int, int]] = []
        start = 0
        for chunk in reader.chunks():
            if self._stopped:
                raise CancelledError
            end = start + len(chunk)
            while waiting and waiting[-1].tensor.offset < end:
                slot = waiting.pop()
                active.append((slot, slot.tensor.offset, slot.tensor.offset + slot.tensor.extent))
            for slot, first, last in active:
                self._emit(slot, max(start - first, 0), chunk[max(first - start, 0) : last - start])
            active = [entry for entry in active if entry[2] > end]
            start = end

    def _emit(self, slot: Slot, bytes_before: int, data: memoryview) -> None:
        if self._stopped:
            raise CancelledError
        data, overflowed = transform(slot.tensor, data, self._cast_to)
        position = bytes_before // element_size(slot.tensor.dtype) * element_size(slot.dtype)
        self._output.write_at(len(self._layout.header) + slot.offset + position, data)
        with self._lock:
            self._written += len(data)
            if overflowed:
                self._overflows[slot.name] += overflowed
            if self._progress:
                self._progress(self._written, self._layout.data_size)

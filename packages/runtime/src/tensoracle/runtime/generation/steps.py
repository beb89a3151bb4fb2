"""A generator's engines on one GPU, with their KV cache and a CUDA graph for each shape."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensoracle.core import ExecutionError
from tensoracle.core.dtypes import numpy_dtype
from tensoracle.runtime.generation.driver import Queue
from tensoracle.runtime.generation.layout import Heads, Layout, next_size
from tensoracle.runtime.running.engine import ActivationMemory, Engine

Ints = NDArray[np.integer[Any]]
_ALIGNMENT = 256
# The inputs that change with each step. They lie side by side, so that one copy sets them all.
_PER_STEP = ("start", "last", "ids", "positions")


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def fill_rows(array: NDArray[Any], rows: int) -> NDArray[Any]:
    """With copies of the first row, which is sure to be a valid one."""
    return array if len(array) == rows else np.concatenate([array, array[:1].repeat(rows - len(array), 0)])


@dataclass(frozen=True)
class Block:
    """Keys and values of one shape, in one allocation. Each has room for the largest batch."""

    heads: tuple[Heads, ...]
    address: int
    row_shape: tuple[int, int, int]
    row_bytes: int
    stride: int
    """The bytes from one tensor to the next."""


class Shape(NamedTuple):
    batch: int
    length: int = 0
    parts: int = 0


class _Graphs:
    """One engine, at fixed addresses."""

    def __init__(self, engine: Engine, queue: Queue, addresses: Mapping[str, int], memory: ActivationMemory):
        self._queue, self._inputs = queue, engine.inputs
        self._execution = engine.create_execution(specialization="eager", activations=memory)
        self._addresses = {name: addresses[name] for name in (*engine.inputs, *engine.outputs)}
        self._graphs: dict[Shape, int] = {}
        self._ready: dict[tuple[Shape, int | None], int] = {}
        self.close, self.save_kernels = self._execution.close, self._execution._native.save_kernels

    def _capture(self, shape: Shape) -> int:
        """TensorRT can be captured only after a plain run. A step that is repeated writes the same values again."""
        shapes = {}
        for name, spec in self._inputs.items():
            leading = (shape.parts, shape.batch) if name == "mask" else (shape.batch, shape.length)
            if -1 in (sizes := [size or 0 for size in spec.shape or ()]):
                shapes[name] = [size if size >= 0 else leading[axis] for axis, size in enumerate(sizes)]
        queue, stream = self._queue, self._queue.stream
        queue.switch_to(None)
        if shapes:
            self._execution.set_input_shapes(shapes)
        self._execution.enqueue(self._addresses, queue.stream)
        queue.switch_to(stream)
        if not (graph := self._execution._native.capture(self._addresses)):
            raise ExecutionError(
                "the model branches on its data, so its steps cannot be replayed as CUDA graphs"
            )
        return queue.adopt(graph)

    def launch(self, shape: Shape, then: int | None = None) -> None:
        """`then` is a graph that follows in the same launch."""
        if (shape, then) not in self._ready:
            if shape not in self._graphs:
                self._graphs[shape] = self._capture(shape)
            self._ready[shape, then] = self._queue.chain(
                self._graphs[shape], *([] if then is None else [then])
            )
        self._queue.launch(self._ready[shape, then])


class Steps:
    """Its methods only queue work, except `logits`. Call them inside `queue.scope()`, one thread at a time."""

    def __init__(self, layout: Layout, engine: Engine, encoder: Engine | None) -> None:
        self.layout, self.engines = layout, [engine, *([encoder] if encoder else [])]
        self.queue = Queue(engine.device)
        self.addresses: dict[str, int] = {}
        self.batch = layout.sizes.batches[0]
        """The bucket that the steps run at."""
        self.launches = 0
        self.bytes = 0
        """The GPU memory that it has taken, beside the engines' weights and activations."""
        with self.queue.scope():
            self._allocate_inputs()
            self.cache = self._allocate_heads(layout.heads, layout.slots, ("past", "present"))
            source = layout.source
            self.cross = self._allocate_heads(source.heads, source.slots, ("cross",)) if source else []
        memory = ActivationMemory(*self.engines)
        self._graphs = [_Graphs(own, self.queue, self.addresses, memory) for own in self.engines]

    def allocate(self, size: int) -> int:
        self.bytes += size
        return self.queue.allocate(size)

    def _allocate_inputs(self) -> None:
        layout, rows = self.layout, self.layout.sizes.batches[-1]
        tokens = rows * layout.sizes.chunks[-1]
        counts = dict(zip(_PER_STEP, (rows, 1, tokens, tokens), strict=True))
        counts |= {"mask": rows * layout.slots, "logits": rows * layout.logits}
        if source := layout.source:
            counts["source"] = rows * (math.prod(source.shape) if source.shape else source.positions)
            counts |= dict.fromkeys(("source_mask", "cross_mask"), rows * source.positions)
            counts["hidden"] = rows * source.positions * source.width
        # Each element has 4 bytes.
        *offsets, size = itertools.accumulate((_aligned(4 * count) for count in counts.values()), initial=0)
        base = self.allocate(size)
        self.addresses |= {name: base + offset for name, offset in zip(counts, offsets, strict=True)}

    def _allocate_heads(
        self, heads: tuple[Heads, ...], length: int, prefixes: tuple[str, ...]
    ) -> list[Block]:
        blocks = []
        for shape in dict.fromkeys((own.count, length, own.width) for own in heads):
            alike = tuple(own for own in heads if (own.count, length, own.width) == shape)
            row_bytes = math.prod(shape) * numpy_dtype(self.layout.dtype).itemsize
            stride = _aligned(row_bytes * self.layout.sizes.batches[-1])
            blocks.append(Block(alike, self.allocate(stride * len(alike)), shape, row_bytes, stride))
            for (index, own), prefix in itertools.product(enumerate(alike), prefixes):
                self.addresses[f"{prefix}.{own.name}"] = blocks[-1].address + index * stride
        return blocks

    def begin(self, rows: int) -> None:
        """Chooses the bucket, and empties the cache: even a hidden position would spread an earlier NaN."""
        self.batch = next_size(self.layout.sizes.batches, rows)
        for block in self.cache:
            self.queue.zero(block.address, block.row_bytes * self.batch, len(block.heads), block.stride)

    def set_mask(self, mask: Ints) -> None:
        """`mask` is [rows, length], with 0 at padding. Later positions are visible once they are filled."""
        whole = np.ones((self.batch, self.layout.slots), np.int32)
        whole[:, : mask.shape[1]] = fill_rows(mask, self.batch)
        self.queue.upload(
            self.addresses["mask"], whole.reshape(self.batch, -1, self.layout.part).swapaxes(0, 1)
        )

    def encode(self, source: NDArray[Any], mask: Ints | None) -> None:
        """Sets cross-attention's keys and values. `source` is features, or ids with their `mask`."""
        batch = next_size(self.layout.sizes.batches, len(source))
        if mask is None:
            self.queue.upload(
                self.addresses["source"], fill_rows(source.astype(np.float32, copy=False), batch)
            )
            self.run_encoder(batch)
            return
        length = next_size(self.layout.sizes.source_lengths, source.shape[1])
        for name, array in (("source", source), ("source_mask", mask)):
            padded = np.zeros((batch, length), np.int32)
            padded[:, : array.shape[1]] = fill_rows(array, batch)
            self.queue.upload(self.addresses[name], padded)
        self.run_encoder(batch, length)

    def run_encoder(self, batch: int, length: int = 0) -> None:
        """On the source that is in place."""
        self._graphs[1].launch(Shape(batch, length))

    def _chunk_at(self, start: int, left: int) -> int:
        """A chunk is padded at its end, so it must fit the capacity."""
        sizes = self.layout.sizes
        return next_size(tuple(size for size in sizes.chunks if start + size <= sizes.capacity), left)

    def feed(self, ids: Ints, positions: Ints, start: int) -> None:
        """Writes `ids`, [rows, length], to the cache from `start`. The logits are then those that follow the last."""
        ids, positions, done = fill_rows(ids, self.batch), fill_rows(positions, self.batch), 0
        base = self.addresses[_PER_STEP[0]]
        while done < ids.shape[1]:
            chunk = self._chunk_at(start + done, ids.shape[1] - done)
            count = min(chunk, ids.shape[1] - done)
            # The padding repeats the last token. No query sees it, and later steps overwrite it.
            columns = np.minimum(np.arange(chunk), count - 1) + done
            values: tuple[Ints, ...] = (
                np.full(self.batch, start + done),
                np.array(count - 1),
                ids[:, columns],
                positions[:, columns],
            )
            packed = np.zeros((self.addresses[_PER_STEP[-1]] - base) // 4 + self.batch * chunk, np.int32)
            for name, own in zip(_PER_STEP, values, strict=True):
                packed[(self.addresses[name] - base) // 4 :][: own.size] = own.ravel()
            self.queue.upload(base, packed)
            self.run(start + done, chunk)
            done += count

    def run(self, start: int, chunk: int = 1, then: int | None = None) -> None:
        """One step, on the inputs that are in place, and in the same launch the graph `then`."""
        self.launches += 1
        span = next_size(self.layout.spans, start + chunk)
        self._graphs[0].launch(Shape(self.batch, chunk, span // self.layout.part), then)

    def logits(self) -> NDArray[np.float32]:
        """Those of the last step, for each row of the bucket. It waits for them."""
        return self.queue.download(self.addresses["logits"], (self.batch, self.layout.logits), np.float32)

    def save_kernels(self) -> None:
        for graphs in self._graphs:
            graphs.save_kernels()

    def close(self) -> None:
        self.queue.close()
        for graphs in self._graphs:
            graphs.close()
        for engine in self.engines:
            engine.close()

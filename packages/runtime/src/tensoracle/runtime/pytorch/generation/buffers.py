"""The steps' GPU memory as torch tensors, and copies between it and transformers' caches."""

import math
from types import SimpleNamespace
from typing import Any

import torch

from tensoracle.runtime.generation.layout import Heads
from tensoracle.runtime.generation.sampler import Sampler
from tensoracle.runtime.generation.steps import Block, Steps
from tensoracle.runtime.pytorch.generation.calling import held


def bytes_at(address: int, size: int, device: int) -> torch.Tensor:
    """It does not own them."""
    interface = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=f"cuda:{device}")


def current_stream(device: int) -> int:
    return int(torch.cuda.current_stream(device).cuda_stream)


class Buffers:
    """Each tensor has the rows of the largest batch. Use them on the stream that the steps are queued to."""

    def __init__(self, steps: Steps, sampler: Sampler) -> None:
        layout, self._device = steps.layout, steps.queue.device
        self._rows, self._dtype = layout.sizes.batches[-1], getattr(torch, layout.dtype)
        addresses = steps.addresses | sampler.addresses

        def rows(name: str, dtype: torch.dtype, *shape: int) -> torch.Tensor:
            size = self._rows * math.prod(shape) * dtype.itemsize
            return bytes_at(addresses[name], size, self._device).view(dtype).view(self._rows, *shape)

        # An inference tensor could not be written to outside inference mode.
        with torch.inference_mode(False):
            self.logits, self.scores, self.noise = (
                rows(name, torch.float32, layout.logits) for name in ("logits", "scores", "noise")
            )
            self.ids, self.positions, self.start = (
                rows(name, torch.int32) for name in ("ids", "positions", "start")
            )
            self.last = rows("last", torch.int32)[:1]
            self._cache, self._cross = (
                [self._block(own) for own in blocks] for blocks in (steps.cache, steps.cross)
            )
            if source := layout.source:
                self.hidden = rows("hidden", torch.float32, source.positions, source.width)
                self.cross_mask = rows("cross_mask", torch.int32, source.positions)
                self.features = rows("source", torch.float32, *source.shape)

    def _block(self, block: Block) -> tuple[tuple[Heads, ...], torch.Tensor]:
        """[tensors, rows, heads, positions, width]"""
        whole = bytes_at(block.address, block.stride * len(block.heads), self._device).view(self._dtype)
        used = whole.view(len(block.heads), -1)[:, : self._rows * math.prod(block.row_shape)]
        return block.heads, used.unflatten(1, (self._rows, *block.row_shape))

    def reorder(self, rows: torch.Tensor, length: int) -> None:
        """Row i of the cache becomes row `rows[i]`, as beam search asks."""
        for _, block in self._cache:
            filled = block[:, : len(rows), :, :length]
            filled.copy_(filled.index_select(1, rows.to(block.device)))

    def spread_source(self, rows: int, repeats: int) -> None:
        """Gives each of the encoder's rows to as many beams or sequences."""
        for _, block in self._cross:
            block[:, : rows * repeats] = block[:, :rows].repeat_interleave(repeats, 1)

    def take_source(self, cache: Any) -> None:
        """Copies in cross-attention's keys and values."""
        for heads, block in self._cross:
            block.zero_()
            for own, tensor in zip(heads, block, strict=True):
                given = held(cache, own)
                tensor[: len(given), :, : given.shape[2]] = given

    def take_cache(self, cache: Any, length: int) -> None:
        """Copies in self-attention's. A layer with a sliding window has only the last of the `length` positions."""
        for heads, block in self._cache:
            for own, tensor in zip(heads, block, strict=True):
                given = held(cache, own)
                tensor[: len(given), :, length - given.shape[2] : length] = given

    def extend(
        self, cache: Any, rows: int, positions: slice, like: torch.Tensor, *, cross: bool = False
    ) -> None:
        """Appends copies of these positions to transformers' `cache`, in the type and on the device of `like`."""
        layers: dict[int, dict[str, torch.Tensor]] = {}
        for heads, block in self._cross if cross else self._cache:
            for own, tensor in zip(heads, block[:, :rows, :, positions].to(like, copy=True), strict=True):
                layers.setdefault(own.layer, {})[own.kind] = tensor
        for layer, own_states in sorted(layers.items()):
            cache.update(own_states["keys"], own_states["values"], layer)

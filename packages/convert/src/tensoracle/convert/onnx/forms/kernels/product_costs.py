"""Whether our kernel for a linear layer or a convolution pays, and with which tiles."""

import itertools
import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Work:
    """At the usual sizes."""

    rows: tuple[int, ...]
    """Of the result: the tokens, or the batch and an image's sides."""
    channels: int
    columns: int
    taps: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()
    upsamples: bool = False
    has_addend: bool = False
    is_smooth: bool = False
    is_gated: bool = False


@dataclass(frozen=True)
class Tiling:
    rows: int
    columns: int
    turns: bool = False
    pairs: bool = False

    @property
    def name(self) -> str:
        return f"{self.rows}x{self.columns}" + "_turns" * self.turns + "_pairs" * self.pairs


def _count_boxes(work: Work, bits: tuple[int, ...]) -> int:
    return math.prod(-(-side >> own) for side, own in zip(work.rows, bits, strict=True))


def box_of(work: Work, rows: int) -> tuple[int, ...]:
    """The binary logarithms of the sides of a tile's box of pixels, for each axis of `work.rows`."""
    total = rows.bit_length() - 1
    # TMA takes boxes of up to 256 pixels a side, those between the strides included.
    sides = [range((256 // stride).bit_length()) for stride in work.strides]
    boxes = [(total - sum(own), *own) for own in itertools.product(*sides) if sum(own) <= total]
    return min(boxes, key=lambda bits: (_count_boxes(work, bits), bits[0], max(bits), -bits[-1]))


def tiling_for(work: Work, smallest: Work) -> Tiling | None:
    return Tiling(128, 128, True, True) if math.prod(smallest.rows) >= 2048 else None


def group_norm_pays(shape: tuple[int, ...]) -> bool:
    return len(shape) > 2 and math.prod(shape[2:]) >= 64

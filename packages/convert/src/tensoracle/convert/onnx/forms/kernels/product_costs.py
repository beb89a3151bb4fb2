"""Whether our kernel for linear layers and convolutions pays, and with which tiles."""

import itertools
import math
from collections.abc import Sequence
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


# Microseconds on an H200: to start; for each 64 terms of a tile; for each tile; and for its smooth activation. They
# are fitted to 80 layers of transformers, ResNets and diffusion models, for which they choose a tiling that is within
# 2% of the best of fourteen, on average.
_COSTS = {
    Tiling(128, 64, turns=True): (2.3, 0.275, 0.54, 0.0),
    Tiling(128, 96): (2.5, 0.291, 1.36, 0.15),
    Tiling(128, 128, turns=True): (3.1, 0.325, 1.0, 0.0),
    Tiling(128, 160): (2.8, 0.389, 1.95, 0.28),
    Tiling(128, 160, turns=True, pairs=True): (3.9, 0.376, 1.3, 0.0),
    Tiling(128, 192): (3.3, 0.456, 2.0, 0.44),
    Tiling(128, 256, pairs=True): (3.3, 0.61, 2.5, 0.8),
    Tiling(256, 64, turns=True): (2.3, 0.42, 1.3, 0.0),
}
_WORKERS = 132
_LEAST_WIDTH, _LEAST_ROWS, _LEAST_TILES = 64, 768, 72
LEAST_RESULTS = _LEAST_TILES * 128 * 64
# Operations of a mean layer: about 2.5 and 12 microseconds of the tensor cores' time.
_LEAST_LINEAR, _LEAST_CONVOLUTION = 1.6e9, 8e9


def _count_boxes(work: Work, bits: tuple[int, ...]) -> int:
    return math.prod(-(-side >> own) for side, own in zip(work.rows, bits, strict=True))


def box_of(work: Work, rows: int) -> tuple[int, ...]:
    """The binary logarithms of the sides of a tile's box of pixels, for each axis of `work.rows`."""
    total = rows.bit_length() - 1
    # TMA takes boxes of up to 256 pixels a side, those between the strides included.
    sides = [range((256 // stride).bit_length()) for stride in work.strides]
    boxes = [(total - sum(own), *own) for own in itertools.product(*sides) if sum(own) <= total]
    return min(boxes, key=lambda bits: (_count_boxes(work, bits), bits[0], max(bits), -bits[-1]))


def _count_tiles(work: Work, tiling: Tiling) -> int:
    boxes = _count_boxes(work, box_of(work, tiling.rows))
    across = -(-work.columns * (2 if work.is_gated else 1) // tiling.columns) * (4 if work.upsamples else 1)
    return (boxes + boxes % 2 * tiling.pairs) * across


def _microseconds(work: Work, tiling: Tiling) -> float:
    start, step, tile, smooth = _COSTS[tiling]
    steps, waves = -(-work.channels // 64) * math.prod(work.taps), -(-_count_tiles(work, tiling) // _WORKERS)
    return start + waves * (steps * step + tile + work.is_smooth * smooth)


def _pays(work: Work) -> bool:
    """TensorRT has smaller tiles and split sums for a small result, and kernels for narrow layers."""
    is_wide = work.channels * math.prod(work.taps) >= _LEAST_WIDTH and work.columns >= _LEAST_WIDTH
    is_full = work.channels >= (_LEAST_WIDTH // 2 if work.taps else 0)
    has_rows = math.prod(work.rows) >= _LEAST_ROWS
    return is_wide and is_full and has_rows and _count_tiles(work, Tiling(128, 64)) >= _LEAST_TILES


def tiling_for(work: Work, smallest: Work) -> Tiling | None:
    """The fastest for `work`. None if TensorRT is faster there, or at the `smallest` of the usual sizes."""
    fitting = [own for own in _COSTS if not (work.is_gated and own.columns % 64)]
    return min(fitting, key=lambda own: _microseconds(work, own)) if _pays(work) and _pays(smallest) else None


def _mean_operations(works: Sequence[Work]) -> float:
    def operations(work: Work) -> int:
        columns = work.columns * (2 if work.is_gated else 1) * (4 if work.upsamples else 1)
        return 2 * math.prod([*work.rows, *work.taps, work.channels, columns])

    return sum(map(operations, works)) / max(1, len(works))


def linear_layers_pay(works: Sequence[Work]) -> bool:
    """For all of a model's that have a tiling. Shorter ones gain no more than the cuts between plans cost."""
    return _mean_operations(works) >= _LEAST_LINEAR


def convolutions_pay(works: Sequence[Work], copies: int, *, has_group_norms: bool) -> bool:
    """Likewise, if TensorRT would have to copy so many of their images to the channels last.

    A copy costs about what six convolutions gain. Short ones only match TensorRT's, but let us take the group norms.
    """
    gains = has_group_norms or _mean_operations(works) >= _LEAST_CONVOLUTION
    return bool(works) and (not copies or (gains and 6 * copies <= len(works) + 4))

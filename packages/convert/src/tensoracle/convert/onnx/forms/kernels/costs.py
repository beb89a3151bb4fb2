"""Whether a kernel of ours pays, and which of its shapes is the fastest.

Times are microseconds on an H200 with TensorRT-RTX 1.6. Over 223 pairs of a shape and a tiling, the tiling that they
choose is within 4% of the best. benchmarks/bench_kernels.py holds the verdicts against whole layers.
"""

import math
from dataclasses import dataclass

from tensoracle.convert.onnx.forms.kernels.product_costs import LEAST_RESULTS

_MULTIPROCESSORS = 132
# By the queries of a block: the time of a tile of 64-wide heads, as a fixed part and a part for each key; and the
# registers that its scores and sums may fill.
_BLOCKS = {128: (0.25, 0.0082, 160), 192: (0.18, 0.0116, 104), 256: (0.26, 0.0147, 80)}
_TILES = (128, 112, 96, 80, 64, 48, 32)
_SHARED_BYTES = 226 * 1024


@dataclass(frozen=True)
class AttentionWork:
    """At the usual sizes."""

    heads: int
    """Of the whole batch."""
    queries: int
    keys: int
    width: int
    extra: int = 0
    """The terms of a grid's bias."""
    has_bias: bool = False
    has_mask: bool = False
    is_causal: bool = False
    has_lookups: bool = False
    """Whether the bias is DeBERTa's."""
    is_rotated: bool = False


def pays(own_time: float, tensorrt_time: float) -> bool:
    """The estimates are rough, and one plan is the simpler engine."""
    return own_time < 0.95 * tensorrt_time


def _fits(work: AttentionWork, rows: int, tile: int) -> bool:
    """In the registers, and in shared memory with the shallowest rings."""
    values, extra, bias = (
        math.ceil(own / 64) * 128 for own in (work.width, work.extra, tile * work.has_bias)
    )
    shared = rows * (2 * values + extra + 2 * bias) + 2 * tile * (2 * values + extra)
    registers = (tile + work.width + -work.width % 16) // 2 + 8 * work.has_bias
    return shared <= _SHARED_BYTES and registers <= _BLOCKS[rows][2]


def _own_time(work: AttentionWork, rows: int, tile: int) -> float:
    fixed, by_key, _ = _BLOCKS[rows]
    each = fixed + by_key * tile * (0.5 + work.width / 128 + work.extra / 400 + 0.4 * work.has_bias)
    ends = range(rows, work.queries + rows, rows)
    jobs = [
        math.ceil(min(end if work.is_causal else work.keys, work.keys) / tile) * each + 0.3 for end in ends
    ]
    rounds = work.heads * len(jobs) / _MULTIPROCESSORS
    # Jobs of unlike lengths fill the last round.
    return 5 + max(max(jobs), (rounds if work.is_causal else math.ceil(rounds)) * sum(jobs) / len(jobs))


def _tensorrt_time(work: AttentionWork) -> float:
    """Its kernel skips no tile, and reads a mask as it does a bias. A grid's bias has to be written out first."""
    queries, keys = (64 if own <= 64 else own + -own % 128 for own in (work.queries, work.keys))
    millions = work.heads * queries * keys / 1e6
    adds = work.has_bias or work.has_mask or work.is_causal or work.extra
    return 4 + millions * (0.55 + work.width / 142 + (0.8 if adds else 0) + (1 if work.extra else 0))


def _saved(work: AttentionWork) -> float:
    """By our kernels for the positions, over TensorRT's."""
    millions = work.heads * work.queries / 1e6
    return work.is_rotated * 4 * millions * work.width + work.has_lookups * (10 + 8 * millions * work.keys)


def attention_tiling(work: AttentionWork) -> tuple[int, int] | None:
    """The queries of a block and the keys of a tile. None if TensorRT is faster."""
    tilings = [(rows, tile) for rows in _BLOCKS for tile in _TILES if _fits(work, rows, tile)]
    if not tilings or work.width > 256 or not work.queries * work.keys:
        return None
    best = min(tilings, key=lambda own: _own_time(work, *own))
    # At a cut, TensorRT adds the projections' bias and copies the residual in kernels of their own.
    cut = 4 + work.heads * (2 * work.queries + 2 * work.keys) * work.width / 1e6
    # Between two of our products there is no cut. It is TensorRT's attention that would need one.
    if work.heads * work.queries * work.width >= LEAST_RESULTS and work.queries >= 96:
        cut = -3
    return best if pays(_own_time(work, *best) + cut, _tensorrt_time(work) + _saved(work)) else None


def depthwise_rows(shape: tuple[int, ...], size: int, *, has_norm: bool) -> int | None:
    """The rows of a block's patch, for images of [N, C, height, width]. None if TensorRT is faster."""
    batch, channels, height, width = shape
    fitting = [rows for rows in (7, 4, 2, 1) if rows * channels < 7000]
    millions = math.prod(shape) / 1e6
    own_time = 7.5 + millions * (0.9 + 0.065 * size**2)
    tensorrt_time = 3 + 0.27 * size**2 * millions + has_norm * (2 + 1.2 * millions)
    # With no norm, TensorRT would fuse the activation, and the cut may cost two transposes.
    if not fitting or not pays(own_time, tensorrt_time if has_norm or size >= 7 else 0):
        return None
    patches = (batch * math.ceil(height / rows) * math.ceil(width / 7) for rows in fitting)
    # The tallest that gives each multiprocessor twelve warps.
    fills = (count * min(channels, 384) >= 120 * 384 for count in patches)
    return next((rows for rows, enough in zip(fitting, fills, strict=True) if enough), fitting[-1])

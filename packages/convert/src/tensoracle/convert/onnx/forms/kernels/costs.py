"""Whether a kernel of ours pays, and which of its shapes."""

from dataclasses import dataclass


@dataclass(frozen=True)
class AttentionWork:
    """At the usual sizes."""

    heads: int
    """Of the whole batch."""
    queries: int
    keys: int
    width: int
    extra: int = 0
    has_bias: bool = False
    has_mask: bool = False
    is_causal: bool = False


def attention_tiling(work: AttentionWork) -> tuple[int, int] | None:
    """The queries of a block and the keys of a tile. None if TensorRT is faster."""
    if work.width > 128 or (work.extra and (work.has_bias or work.width + work.extra > 192)):
        return None
    if work.heads * work.queries * work.keys < 5e6:
        return None
    return (128, 64) if work.has_bias and work.width > 64 else (128, 128)


def depthwise_rows(shape: tuple[int, ...], size: int, *, has_norm: bool) -> int | None:
    """The rows of a block's patch, for images of [N, C, height, width]. None if TensorRT is faster."""
    batch, channels, height, width = shape
    if size < 7:
        return None
    for rows in (7, 4, 2, 1):
        if batch * -(-height // rows) * -(-width // 7) * min(channels, 384) >= 120 * 384 and rows * channels < 7000:
            return rows
    return None

"""How wrong a tensor is."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

# Half of fp16's range, where masks are clamped, less what a score may add.
_MASKED = -3e4
_FAR_OFF = 0.5
_BLOCK = 1 << 20


@dataclass(frozen=True)
class Measurement:
    error: float
    """The relative L2 error, or the share of elements that are far off if that is more. Infinite for a new NaN."""
    largest: float
    """The largest finite magnitude in the reference."""


def has_nonfinite(values: NDArray[Any], *, is_score: bool) -> bool:
    return not (np.isfinite(values) | (is_score & (values == -np.inf))).all()


def measure(found: NDArray[Any], expected: NDArray[Any], *, is_score: bool = False) -> Measurement:
    """With `is_score`, very negative numbers count as equal. Of integers, the error is the share that differ."""
    if found.shape != expected.shape:
        return Measurement(1.0, 0.0)
    found, expected = found.reshape(-1), expected.reshape(-1)
    if expected.dtype.kind in "biu":
        largest = float(max(-int(expected.min(initial=0)), int(expected.max(initial=0))))
        return Measurement(np.count_nonzero(found != expected) / max(expected.size, 1), largest)
    sample = np.abs(expected[:: expected.size // 4096 + 1].astype(np.float64))
    sample = sample[sample < (-_MASKED if is_score else math.inf)]
    usual = float(np.median(sample)) if sample.size else 0.0
    squares = reference_squares = largest = 0.0
    far, broken = 0, False
    with np.errstate(all="ignore"):
        for start in range(0, expected.size, _BLOCK):
            ours, theirs = (side[start : start + _BLOCK].astype(np.float64) for side in (found, expected))
            agreed = ~np.isfinite(theirs) & ((ours == theirs) | (np.isnan(ours) & np.isnan(theirs)))
            if is_score:
                agreed |= (ours <= _MASKED) & (theirs <= _MASKED)
            if agreed.any():
                ours, theirs = ours[~agreed], theirs[~agreed]
            gaps, sizes = np.abs(ours - theirs), np.abs(theirs)
            broken |= not np.isfinite(gaps).all()
            largest = max(largest, float(np.max(sizes, initial=0, where=np.isfinite(sizes))))
            squares += float(np.square(gaps).sum())
            reference_squares += float(np.square(sizes).sum())
            # A few huge elements hide all the others from a norm.
            far += int(np.count_nonzero(gaps > _FAR_OFF * (sizes + usual)))
    if broken:
        return Measurement(math.inf, largest)
    relative = math.sqrt(squares / reference_squares) if reference_squares else math.sqrt(squares)
    return Measurement(max(relative, far / max(expected.size, 1)), largest)

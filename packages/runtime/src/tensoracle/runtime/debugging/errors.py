"""How wrong a tensor is."""

import json
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensoracle.core import _native
from tensoracle.runtime.graphs.references import host_tensors, usual_magnitude

# Half of fp16's range, where masks are clamped, less what a score may add.
_MASKED = -3e4


@dataclass(frozen=True)
class Measurement:
    error: float
    """The figure that the engine's check holds against its limit: mostly the relative L2 error."""
    largest: float
    """The largest finite magnitude in the reference."""


def has_nonfinite(values: NDArray[Any], *, is_score: bool) -> bool:
    return not (np.isfinite(values) | (is_score & (values == -np.inf))).all()


def measure(
    found: NDArray[Any], expected: NDArray[Any], *, is_score: bool = False, limit: float = 0
) -> Measurement:
    """By the core's rule for an output with that `limit`. With `is_score`, very negative numbers count as equal."""
    if found.shape != expected.shape:
        return Measurement(1.0, 0.0)
    found, expected = found.reshape(-1), expected.reshape(-1)
    if is_score:
        seen = ~((found <= _MASKED) & (expected <= _MASKED))
        found, expected = found[seen], expected[seen]
    finite = expected[np.isfinite(expected)]
    largest = max(-float(finite.min(initial=0)), float(finite.max(initial=0)))
    rule = {
        "source": "",
        "advice": "",
        "outputs": {"y": {"limit": limit, "scale": usual_magnitude([expected])}},
    }
    sides = (host_tensors({"y": side}) for side in (found, expected))
    error = json.loads(_native.judge_outputs(next(sides), next(sides), json.dumps(rule)))["error"]
    return Measurement(math.inf if error is None else error, largest)

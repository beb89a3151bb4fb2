"""What is remembered of quantised weights while the passes see them as floats."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

# The key in the `meta` of a node that reads such weights. It holds a Symmetric, or None if they have no such form.
WAS_QUANTISED = "tensoracle.was_quantised"


@dataclass(frozen=True)
class Symmetric:
    """The weights [K, N] of a MatMul, as integers times scales."""

    numbers: Callable[[], NDArray[Any]]
    """Gives int4 or int8."""
    scales: NDArray[Any]
    """[K / block, N], or [N] with no blocks."""
    block: int = 0

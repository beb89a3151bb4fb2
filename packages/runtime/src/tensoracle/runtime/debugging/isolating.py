"""Whether TensorRT gets a few nodes wrong when their inputs are right."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from tensoracle.core import BuildError, SignatureError
from tensoracle.runtime.debugging.errors import measure
from tensoracle.runtime.debugging.subject import Excerpt
from tensoracle.runtime.graphs.references import Arrays

# What rounding does to a product's operands. TF32 has the digits of fp16.
ROUNDING = {"bfloat16": 2.0**-8, "float16": 2.0**-11}
_BEYOND_ROUNDING = 16


def _nudged(inputs: Arrays, share: float) -> Arrays:
    random = np.random.default_rng(0)
    return {
        name: np.asarray(array * random.uniform(1 - share, 1 + share, array.shape), np.float32)
        if "float" in array.dtype.name
        else array
        for name, array in inputs.items()
    }


def is_miscomputed(excerpt: Excerpt, limit: float, rounding: float, *, may_overflow: bool) -> bool:
    """Whether its engine is off by more than `limit`, and by far more than rounding its inputs could explain."""
    try:
        ((name, expected),) = excerpt.reference(excerpt.inputs).items()
        with excerpt.engine() as engine:
            error = max(
                measure(engine.run(excerpt.inputs, mode)[name], expected).error for mode in engine.modes
            )
        if error <= limit or (may_overflow and error == math.inf):
            return False
        sensitivity = measure(excerpt.reference(_nudged(excerpt.inputs, rounding))[name], expected).error
    # Not every part of a model builds by itself.
    except (BuildError, SignatureError):
        return False
    return error > _BEYOND_ROUNDING * sensitivity


def smallest_showing(sizes: Sequence[int], shows: Callable[[int], Excerpt | None]) -> Excerpt | None:
    """Tries each number of nodes in turn, and then halves the gap below the first that shows the fault."""
    failed = 0
    for size in sizes:
        if (found := shows(size)) is None:
            failed = size
            continue
        while size - failed > max(1, size // 4):
            middle = (size + failed) // 2
            if smaller := shows(middle):
                found, size = smaller, middle
            else:
                failed = middle
        return found
    return None

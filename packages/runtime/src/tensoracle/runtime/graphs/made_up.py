"""Inputs that are made from a seed. An entry stores these in place of the caller's own, which may be private."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensoracle.core import _native
from tensoracle.core.dtypes import dtype_code
from tensoracle.runtime.declaring.options import Shape

# The bytes of inputs in all of an entry's samples, and of any one input.
_ALL_BYTES, _MOST_BYTES = 3 << 20, 64 << 10
_POOL_SIZES = (16, 4096)


@dataclass(frozen=True)
class Values:
    """One way to make up an input."""

    make: Callable[[Shape, "np.random.Generator"], NDArray[Any]]
    ordered: bool = False
    """Whether the elements' order matters to the model, as that of offsets does. Then it is always stored whole."""


@dataclass(frozen=True)
class Draw:
    """What an entry stores of a large input. The core draws each element from the pool."""

    pool: NDArray[Any]
    seed: int

    def tensor(self, shape: Shape) -> NDArray[Any]:
        array = np.empty(shape, self.pool.dtype)
        pool, whole = self.pool.view(np.uint8), array.reshape(-1).view(np.uint8)
        _native.draw_tensor(pool, dtype_code(array.dtype), self.seed, whole)
        return array


@dataclass(frozen=True)
class MadeUp:
    inputs: dict[str, NDArray[Any]]
    draws: dict[str, Draw]
    """For those of the inputs that are too large to store."""


def make_up(values: Mapping[str, Values], shapes: Mapping[str, Shape], seed: int, samples: int = 1) -> MadeUp:
    """One set of inputs, for an entry that will hold about `samples` of them."""
    room = min(_MOST_BYTES, _ALL_BYTES // (samples * max(len(values), 1)))
    made = MadeUp({}, {})
    for index, (name, own) in enumerate(values.items()):
        random, shape = np.random.default_rng([seed, index]), shapes[name]
        # An element has at most 8 bytes.
        if not own.ordered and math.prod(shape) > max(room // 8, _POOL_SIZES[0]):
            pool = own.make((int(np.clip(room // 8, *_POOL_SIZES)),), random)
            made.draws[name] = Draw(np.ascontiguousarray(pool), int(random.integers(1 << 53)))
            made.inputs[name] = made.draws[name].tensor(shape)
        else:
            made.inputs[name] = own.make(shape, random)
    return made

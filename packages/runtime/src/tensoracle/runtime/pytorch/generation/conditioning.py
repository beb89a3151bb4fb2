"""Chooses made-up tokens on which the model's logits are well conditioned, so that the check can be strict.

On most tokens SmolLM2 in fp16 is within 0.003 of itself in fp32. On a few, any rounding moves its logits by 0.3, as a
near tie does in an expert router. Such a token says nothing of an engine. The model alone shows which they are: it
runs again with noise on each submodule's result.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tensoracle.runtime.generation.check import Script, compared_part, least_limit, script_of
from tensoracle.runtime.generation.layout import Layout
from tensoracle.runtime.pytorch.generation.answers import answer_script

_MOST_DRAWS = 6
# Each seed is tried with both signs, since only one of them would tip a near tie.
_TRIALS = ((0, 1), (0, -1), (1, 1), (1, -1))


@dataclass(frozen=True)
class Reference:
    draw: int
    script: Script
    logits: NDArray[np.float32]
    """Their compared part."""


def _noise(size: float, seed: int) -> Callable[..., Any]:
    """A forward hook that multiplies each element by 1 + x, with x uniform between -size and size."""
    sources: dict[torch.device, torch.Generator] = {}

    def hook(module: object, arguments: object, result: Any) -> Any:
        if not isinstance(result, torch.Tensor) or not result.is_floating_point():
            return None
        if result.device not in sources:
            sources[result.device] = torch.Generator(result.device).manual_seed(seed)
        return torch.addcmul(
            result,
            result,
            torch.empty_like(result).uniform_(-1, 1, generator=sources[result.device]),
            value=size,
        )

    return hook


def steady_reference(model: Any, layout: Layout, index: int, limit: float) -> Reference:
    """The first draw of this script that passes the check in spite of the noise, or else the one that comes nearest.

    The noise is about three times the error of rounding to the engine's type.
    """
    size, best, least = torch.finfo(getattr(torch, layout.dtype)).eps, None, math.inf
    for draw in range(_MOST_DRAWS):
        script, error = script_of(layout, index, draw), 0.0
        exact = compared_part(answer_script(model, layout, script))
        for seed, sign in _TRIALS if layout.dtype != "float32" else ():
            noisy = compared_part(answer_script(model, layout, script, _noise(sign * size, seed)))
            error = max(error, least_limit(noisy, exact))
            if error >= least:
                break
        if best is None or error < least:
            best, least = Reference(draw, script, exact), error
        if least <= limit:
            break
    assert best is not None
    return best

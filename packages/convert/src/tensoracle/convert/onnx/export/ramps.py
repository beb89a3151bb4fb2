"""Stand-ins for functions that make a tensor from a number of steps, and take only a fixed one."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from tensoracle.convert.onnx.export.standing_in import StandIn, stands_in, varies


def _shares(steps: Any, parts: Any, device: Any) -> Any:
    return torch.arange(steps, device=device) / torch.full((), parts, device=device).clamp(min=1)


@stands_in("linspace")
def _linspace(start: Any, end: Any, steps: Any, *, dtype: Any = None, device: Any = None, **_: Any) -> Any:
    """As PyTorch does, it counts the second half from the end, so that both ends are exact."""
    if not varies(start, end, steps):
        return NotImplemented
    places = torch.arange(steps, device=device)
    step = torch.full((), end - start, dtype=torch.float32, device=device) / torch.full(
        (), steps - 1, device=device
    ).clamp(min=1)
    values = torch.where(places * 2 < steps, places * step + start, (places - (steps - 1)) * step + end)
    return values.to(dtype or torch.get_default_dtype())


@stands_in("logspace")
def _logspace(start: Any, end: Any, steps: Any, base: float = 10.0, *, dtype: Any = None, **more: Any) -> Any:
    powers = _linspace(start, end, steps, **more)
    return powers if powers is NotImplemented else (base**powers).to(dtype or powers.dtype)


def _cosine_window(*usual: float) -> StandIn:
    def window(window_length: Any, periodic: bool = True, *given: float, **more: Any) -> Any:
        named = [more[name] for name in ("alpha", "beta") if name in more]
        if named or (more.get("dtype") == torch.float64 and not varies(window_length)):
            return NotImplemented
        weights: Sequence[float] = (*given, *usual[len(given) :])
        angles = 2 * math.pi * _shares(window_length, window_length - int(not periodic), more.get("device"))
        values = sum(
            (-1) ** order * weight * torch.cos(order * angles) for order, weight in enumerate(weights)
        )
        is_single = torch.full((), window_length, device=angles.device) == 1
        return torch.where(is_single, 1, values).to(more.get("dtype") or torch.get_default_dtype())

    return window


stands_in("hann_window")(_cosine_window(0.5, 0.5))
stands_in("hamming_window")(_cosine_window(0.54, 0.46))
stands_in("blackman_window")(_cosine_window(0.42, 0.5, 0.08))


@stands_in("fft_rfftfreq")
def _real_frequencies(n: Any, d: float = 1.0, *, dtype: Any = None, device: Any = None, **_: Any) -> Any:
    return (_shares(n // 2 + 1, n, device) / d).to(dtype or torch.get_default_dtype())


@stands_in("fft_fftfreq")
def _frequencies(n: Any, d: float = 1.0, *, dtype: Any = None, device: Any = None, **_: Any) -> Any:
    places = torch.arange(n, device=device)
    signed = torch.where(places * 2 < n, places, places - n)
    return (signed / torch.full((), n, device=device) / d).to(dtype or torch.get_default_dtype())

"""Outputs allocated for the next call while the GPU works on this one, since torch takes microseconds for each."""

import contextlib
from collections.abc import Callable, Hashable
from typing import Any

import torch

from tensoracle.core import _native
from tensoracle.runtime.running.engine import Engine

# Larger outputs come from calls so long that an allocation does not show.
MAX_BYTES = 4 << 20
_NONE: tuple[dict[str, Any], int] = ({}, 0)


class SpareOutputs:
    """Calls an engine on torch tensors. Once a kind of call repeats, it holds one unused set of outputs."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._last: Hashable = None
        # The outputs and their stream, by whether inference mode, which marks a tensor for good, was on.
        self._spare: dict[bool, tuple[dict[str, Any], int]] = {}

    def run(self, inputs: dict[str, Any], meanwhile: Callable[[], None] | None = None) -> dict[str, Any]:
        """`meanwhile` is called once the GPU is at work."""
        mode = torch.is_inference_mode_enabled()
        # Of several threads, only one can pop them.
        spares, made_on = self._spare.pop(mode, _NONE)

        def while_the_gpu_works(outputs: dict[str, Any]) -> None:
            self._make_spares(outputs, mode)
            if meanwhile is not None:
                meanwhile()

        execution = self._engine._execution_for_thread()
        return execution._native.run_module(inputs, spares, made_on, while_the_gpu_works)

    def _make_spares(self, outputs: dict[str, Any], mode: bool) -> None:
        stream = _native.current_stream_of(next(iter(outputs.values())))
        kind = (stream, mode, *[one.shape for one in outputs.values()])
        if (
            stream is not None
            and kind == self._last
            and sum(one.nbytes for one in outputs.values()) <= MAX_BYTES
        ):
            with contextlib.suppress(torch.OutOfMemoryError):
                self._spare = {mode: ({name: torch.empty_like(one) for name, one in outputs.items()}, stream)}
        self._last = kind

    def clear(self) -> None:
        self._spare = {}

"""Outputs allocated for the next call while the GPU works on this one, since torch takes microseconds for each."""

import contextlib
from collections.abc import Hashable
from typing import Any

import torch

from tensoracle.core import _native
from tensoracle.runtime.engine import Engine

# Larger outputs come from calls so long that an allocation does not show.
MAX_BYTES = 4 << 20


class SpareOutputs:
    """Calls an engine on torch tensors. Once a kind of call repeats, it holds one unused set of outputs."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        # With a shape tensor, the inputs' shapes do not decide the outputs'.
        self._predictable = not engine.shape_inputs
        self._last: Hashable = None
        self._spare: dict[Hashable, dict[str, Any]] = {}

    def run(self, inputs: dict[str, Any]) -> dict[str, Any]:
        first = next(iter(inputs.values()))
        stream = _native.current_stream_of(first) if self._predictable and first.is_cuda else None
        if stream is None:
            return self._engine(inputs)
        # A tensor's memory belongs to the stream that it was made on, and inference mode marks it for good.
        kind = (stream, torch.is_inference_mode_enabled(), *inputs, *[one.shape for one in inputs.values()])
        # Of several threads, only one can pop them.
        outputs = self._engine._execution_for_thread().run(inputs, out=self._spare.pop(kind, None))
        if kind == self._last and sum(one.nbytes for one in outputs.values()) <= MAX_BYTES:
            with contextlib.suppress(torch.OutOfMemoryError):
                self._spare = {kind: {name: torch.empty_like(one) for name, one in outputs.items()}}
        self._last = kind
        return outputs

    def clear(self) -> None:
        self._spare = {}

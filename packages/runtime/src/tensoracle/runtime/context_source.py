"""The contexts of one execution: which kind each use gets."""

import json
from typing import Literal

from tensoracle.core import ArgumentError, _native
from tensoracle.runtime.backend.context import Context, Strategy
from tensoracle.runtime.backend.loaded_engine import LoadedEngine

Specialization = Literal["auto", "eager", "never"]

# The strategies for: shapes that are new to `run`, shapes that recur in `run`, and the raw level.
# "NONE" is the cheapest for a shape that may never return: the others keep up to twice the host memory for it.
_STRATEGIES: dict[str, tuple[Strategy, Strategy, Strategy]] = {
    "auto": ("NONE", "EAGER", "LAZY"),
    "eager": ("EAGER", "EAGER", "EAGER"),
    "never": ("NONE", "NONE", "NONE"),
}


class ContextSource:
    """Create and use it with the engine's device current. Raises SignatureError for an engine that cannot be run."""

    def __init__(self, loaded: LoadedEngine, specialization: Specialization) -> None:
        if specialization not in _STRATEGIES:
            raise ArgumentError(f"specialization is {specialization!r}; use 'auto', 'eager' or 'never'")
        self._loaded = loaded
        matters = loaded.backend.is_rtx and loaded.ranged
        self._general, self._recurring, self._raw = (
            _STRATEGIES[specialization] if matters else ("LAZY", "LAZY", "LAZY")
        )
        self.specializes = self._general != self._recurring
        # TensorRT-RTX keeps about 20 KB for each change of shape, so this bounds a context at about 20 MB.
        self.max_shape_changes = 1024 if loaded.backend.is_rtx else 0
        loaded.entry.check_runnable()
        self.signature = _native.Signature(json.dumps(loaded.description))
        # The first context is made now, so that compiling kernels, and any failure, happen here and not in a call.
        self._spare: Context | None = Context(loaded, self._general)
        self._refuse_data_dependent_outputs(self._spare)

    def _refuse_data_dependent_outputs(self, context: Context) -> None:
        description = self._loaded.description
        shapes = context.set_shapes(
            {name: bounds["opt"] for name, bounds in description["profiles"][0].items()}
        )
        if unknown := {name for name, shape in shapes.items() if -1 in shape}:
            tensors = [
                tensor | {"data_dependent": tensor["name"] in unknown} for tensor in description["tensors"]
            ]
            _native.Signature(json.dumps(description | {"tensors": tensors}))

    def _take(self, strategy: Strategy, profile: int, workspace: int, stream: int) -> Context:
        if self._spare is not None and self._spare.strategy == strategy:
            context, self._spare = self._spare, None
        else:
            context = Context(self._loaded, strategy)
        context.attach(profile, workspace, stream)
        return context

    def for_runner(self, profile: int, specialized: bool, workspace: int, stream: int) -> Context:
        return self._take(self._recurring if specialized else self._general, profile, workspace, stream)

    def for_raw_level(self, profile: int, workspace: int, stream: int) -> Context:
        context = self._take(self._raw, profile, workspace, stream)
        if profile:
            _native.stream_synchronize(stream)
        return context

    def close(self) -> None:
        self._spare = None
        del self._loaded

"""A model whose `generate` the run has called. Its token loop is compiled as a whole."""

import functools
import logging
from collections.abc import Sequence
from typing import Any

import torch

from tensoracle.runtime.backend.progress import show_step
from tensoracle.runtime.pytorch import timing
from tensoracle.runtime.pytorch.call_forms import Arguments
from tensoracle.runtime.pytorch.decisions import Decisions
from tensoracle.runtime.pytorch.pipeline.choosing import LEAST_GAIN
from tensoracle.runtime.pytorch.pipeline.options import GENERATION_SIZES, PipelineOptions
from tensoracle.runtime.pytorch.refusals import is_lasting, reason_for
from tensoracle.runtime.pytorch.serving import Tally

_log = logging.getLogger("tensoracle")


class GeneratingModule:
    def __init__(
        self, module: torch.nn.Module, path: str, calls: Sequence[Arguments], options: PipelineOptions
    ) -> None:
        self._module, self._path, self._calls, self._options = module, path, calls, options
        self.tally = Tally(f"{options.label_of(path)}.generate")
        self.compiled: Any = None
        self.gain: float | None = None
        self.reason = ""
        self._is_timing = False

    def _note(self, reason: str | None) -> None:
        if self._is_timing:
            return
        if reason is None:
            self.tally.note_engine()
        else:
            self.tally.note_pytorch(reason)

    def _seconds(self, warm_ups: int) -> float | None:
        """None if the first call cannot be repeated, since it continues a cache."""
        args, kwargs = self._calls[0]
        if any(kwargs.get(name) is not None for name in ("past_key_values", "cache")):
            return None
        quiet = {name: value for name, value in kwargs.items() if name != "streamer"}
        self._is_timing = True
        try:
            call = functools.partial(self._module.generate, *args, **quiet)
            return timing.seconds_of(lambda: call, self._options.device, warm_ups=warm_ups, most=3)
        finally:
            self._is_timing = False

    def gpu_bytes(self) -> int:
        """Beside the engines' own: the KV cache, and the token loop's other tensors."""
        return 0 if self.compiled is None else int(self.compiled.buffer_bytes)

    def sizes(self) -> str:
        """What the engines take, in words."""
        return "" if self.compiled is None else str(self.compiled.describe())

    def _compile(self) -> Any:
        # It imports transformers, which only a program with such a model has.
        from tensoracle.runtime.pytorch.generation.compiled import CompiledGeneration

        options, dims = self._options, self._options.dims_of(self._path)
        given = {
            name: value for name, value in options.settings.rewrites.declared().items() if name != "outputs"
        }
        return CompiledGeneration(
            self._module,
            list(self._calls),
            dims={name: dims[name] for name in ("batch", *GENERATION_SIZES) if name in dims},
            options={**options.settings.options, **given, "device": options.device},
            note=self._note,
        )

    def decide(self, decisions: Decisions) -> None:
        """Raises only with `strict`."""
        name = f"{self._path} generate"
        decision = decisions.known.get(name)
        try:
            if self.compiled is not None:
                self.compiled.update()
                return
            if decision is None:
                show_step(f"trying {self.tally.label}")
                before = self._seconds(0)
                self.compiled = self._compile()
                after = self._seconds(2)
                gain = round(before / after, 2) if before and after else None
                is_slower = gain is not None and gain < LEAST_GAIN and not self._options.strict
                decision = {"gain": gain, "reason": "its engines are no faster" if is_slower else ""}
            elif not decision["reason"]:
                self.compiled = self._compile()
            decisions.known[name] = decision
        # An exporter, or the caller's model, may raise anything.
        except Exception as error:
            if self._options.strict:
                error.add_note(f"compile_pipeline(strict=True) could not give {self.tally.label} its engines")
                raise
            _log.info("%s is left to PyTorch: %s", self.tally.label, error)
            decision = {"gain": None, "reason": reason_for(error)}
            if is_lasting(error):
                decisions.known[name] = decision
        self.gain, self.reason = decision["gain"], decision["reason"]
        if self.reason:
            self.close()

    def close(self) -> None:
        if self.compiled is not None:
            self.compiled.undo()
        self.compiled = None

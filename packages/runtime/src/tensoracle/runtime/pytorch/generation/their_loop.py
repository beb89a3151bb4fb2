"""The steps as the `forward` of transformers' own loops, for beam search and any logits processor."""

from collections.abc import Callable
from typing import Any

import torch
from transformers import DynamicCache
from transformers.modeling_outputs import CausalLMOutputWithPast

from tensoracle.runtime.generation.steps import Steps
from tensoracle.runtime.pytorch.generation.buffers import Buffers
from tensoracle.runtime.pytorch.generation.calling import cache_keyword, decoder_keyword
from tensoracle.runtime.pytorch.generation.job import Unserved, prompt_in, refuse_other_arguments


class HeldCache(DynamicCache):  # type: ignore[misc]
    """What transformers' loop sees of the cache that the steps hold."""

    is_croppable = False

    def __init__(self, buffers: Buffers, length: int) -> None:
        super().__init__()
        self._buffers, self.length = buffers, length

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.length

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        self._buffers.reorder(beam_idx, self.length)


class StepForward:
    """If a call cannot be served, PyTorch takes over there, with a copy of the cache."""

    def __init__(
        self, model: Any, steps: Steps, buffers: Buffers, cached: int, leave: Callable[[str, int], Any]
    ) -> None:
        """`leave(why, length)` returns transformers' own cache, filled to that length."""
        self._model, self._steps, self._buffers, self._leave = model, steps, buffers, leave
        self.cache = HeldCache(buffers, cached)
        self.has_left = self._has_started = False

    def __call__(self, **arguments: Any) -> Any:
        keyword = str(cache_keyword(self._model))
        if not self.has_left:
            try:
                if arguments.get(keyword) is not self.cache:
                    raise Unserved("the model's generate has replaced its cache")
                return CausalLMOutputWithPast(logits=self._logits(arguments), **{keyword: self.cache})
            except Unserved as why:
                self.has_left, filled = True, self._leave(str(why), self.cache.length)
                arguments |= {keyword: filled} if arguments.get(keyword) is self.cache else {}
        return self._model(**arguments)

    def _logits(self, arguments: dict[str, Any]) -> torch.Tensor:
        steps, buffers, start = self._steps, self._buffers, self.cache.length
        name = decoder_keyword(self._model, "input_ids")
        refuse_other_arguments(self._model, arguments, name)
        ids, positions = arguments[name], arguments.get(decoder_keyword(self._model, "position_ids"))
        rows, length = ids.shape
        if start + length > steps.layout.sizes.capacity:
            raise Unserved(f"its tokens are past the capacity of {steps.layout.sizes.capacity}")
        if self._has_started and length == 1:
            # The loop has only added a visible token to the mask. The rows beyond it keep valid inputs.
            buffers.ids[:rows] = ids[:, 0]
            buffers.positions[:rows] = start if positions is None else positions[:, -1]
            buffers.start.fill_(start)
            buffers.last.zero_()
            steps.run(start)
        else:
            prompt = prompt_in(self._model, arguments, start, steps.layout.vocabulary)
            steps.set_mask(prompt.mask)
            steps.feed(prompt.ids, prompt.positions, start)
        logits = buffers.logits[:rows, None].to(ids.device, copy=True)
        if not logits.max() < float("inf"):
            raise Unserved(f"a logit is not finite in {steps.layout.dtype}")
        self._has_started, self.cache.length = True, start + length
        return logits

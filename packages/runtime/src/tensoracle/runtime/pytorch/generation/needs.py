"""The sizes that a model's calls of `generate` need, and the `dims` that leave room beyond them."""

from collections.abc import Mapping
from typing import Any

import torch

from tensoracle.runtime.declaring.options import Buckets
from tensoracle.runtime.pytorch.generation.study import USUAL_SOURCE_LENGTHS, USUAL_TOKENS, position_limit

_LEAST_BATCH = 4


def _power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


class Needs:
    """It keeps no tensor of the calls."""

    def __init__(self, model: Any) -> None:
        self._model, self._rows, self._tokens, self._source = model, 1, 0, 0
        self.example: torch.Tensor | None = None
        """It has the shape of an encoder's features, and no values."""

    def add_call(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        model = self._model
        configs = [kwargs.get("generation_config"), *args[1:2], model.generation_config]

        def setting(name: str) -> int:
            values = (kwargs.get(name), *(getattr(config, name, None) for config in configs))
            return next((int(value) for value in values if value is not None), 0)

        candidates = (*args[:1], kwargs.get("inputs"), kwargs.get(model.main_input_name))
        given = next((own for own in candidates if isinstance(own, torch.Tensor) and own.ndim > 1), None)
        rows, length = (1, 1) if given is None else given.shape[:2]
        if model.config.is_encoder_decoder and given is not None:
            if model.main_input_name == "input_ids":
                self._source = max(self._source, length)
            elif self.example is None and model.config.model_type != "whisper":
                self.example = torch.empty(given.shape, device="meta")
            length = getattr(kwargs.get("decoder_input_ids"), "shape", (1,))[-1]
        new = setting("max_new_tokens")
        self._tokens = max(self._tokens, length + new if new else max(setting("max_length"), length + 20))
        self._rows = max(self._rows, rows * max(setting("num_beams"), setting("num_return_sequences"), 1))

    def dims(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """`given` are the caller's. A capacity is cut to the model's positions, since one may stand for many models."""
        model, most = self._model, max(_power_of_two(self._rows), _LEAST_BATCH)
        batches = {1, most, *([_LEAST_BATCH] if most > 2 * _LEAST_BATCH else [])}
        dims = {
            "batch": Buckets(*batches),
            "tokens": max(_power_of_two(2 * self._tokens), USUAL_TOKENS),
            **given,
        }
        limit = position_limit(model.config.get_text_config(decoder=True))
        if limit and isinstance(dims["tokens"], int):
            dims["tokens"] = min(dims["tokens"], limit)
        if self._source > USUAL_SOURCE_LENGTHS[-1] and "source" not in given:
            longest = _power_of_two(self._source)
            limit = position_limit(getattr(model.get_encoder(), "config", model.config))
            dims["source"] = Buckets(USUAL_SOURCE_LENGTHS[0], min(longest, limit or longest))
        return dims

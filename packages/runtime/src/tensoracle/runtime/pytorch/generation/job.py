"""One token loop of transformers' `generate`, and whether the steps can serve it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from tensoracle.runtime.generation.decoding import Prompt
from tensoracle.runtime.generation.layout import Layout
from tensoracle.runtime.generation.steps import Ints
from tensoracle.runtime.pytorch.generation.calling import cache_keyword, decoder_keyword, own_part
from tensoracle.runtime.pytorch.generation.processors import sort_criteria
from tensoracle.runtime.pytorch.generation.study import has_plain_layers

_HARMLESS = {"use_cache", "logits_to_keep", "return_dict", "cache_position", "streamer", "synced_gpus"}


class Unserved(Exception):
    """Its text says why PyTorch must answer."""


def is_given(value: object) -> bool:
    return value is not None and value is not False


def refuse_other_arguments(model: Any, arguments: Any, *also: str) -> None:
    """Raises Unserved for an argument of `forward` that the steps were not built for."""
    by_row = {
        "attention_mask",
        *(decoder_keyword(model, name) for name in ("attention_mask", "position_ids")),
    }
    known = {*_HARMLESS, *by_row, *also, "encoder_outputs", cache_keyword(model)}
    if unknown := [name for name, value in arguments.items() if name not in known and is_given(value)]:
        raise Unserved(f"the call gives {unknown[0]}, which the steps do not take")
    for name in sorted(by_row):
        if is_given(value := arguments.get(name)) and getattr(value, "ndim", None) != 2:
            raise Unserved(f"its {name} is not one row for each sequence")


def on_host(tensor: torch.Tensor) -> Ints:
    array: Ints = tensor.detach().cpu().long().numpy()
    return array


def prompt_in(model: Any, arguments: Any, start: int, vocabulary: int) -> Prompt:
    """That of a call of `forward` that follows `start` earlier tokens. Raises Unserved."""
    names = [decoder_keyword(model, name) for name in ("input_ids", "attention_mask", "position_ids")]
    refuse_other_arguments(model, arguments, names[0])
    ids, mask, positions = map(arguments.get, names)
    return prompt_from(ids, mask, positions, start, vocabulary)


def prompt_from(ids: torch.Tensor, mask: Any, positions: Any, start: int, vocabulary: int) -> Prompt:
    """`ids` follow `start` earlier tokens, and only the mask covers those too. Raises Unserved."""
    tokens, end = on_host(ids), start + ids.shape[1]
    if not tokens.size or tokens.min() < 0 or tokens.max() >= vocabulary:
        raise Unserved("the prompt is empty, or has an id outside the vocabulary")
    if mask is not None and tuple(mask.shape) != (len(tokens), end):
        raise Unserved("the attention mask does not have the prompt's shape")
    if positions is not None and (positions.shape[1] != ids.shape[1] or len(positions) not in (1, len(ids))):
        raise Unserved("position_ids does not have the prompt's shape")
    visible = np.ones((len(tokens), end), np.int32) if mask is None else on_host(mask != 0)
    places = np.arange(start, end) if positions is None else on_host(positions)
    return Prompt(tokens, visible, np.broadcast_to(places, tokens.shape))


@dataclass(frozen=True)
class Job:
    """The arguments of `_sample` or `_beam_search`."""

    ids: torch.Tensor
    processors: Any
    criteria: Any
    config: Any
    arguments: dict[str, Any]
    """Those for `forward`, and the streamer."""
    cache: Any

    @property
    def cached(self) -> int:
        return 0 if self.cache is None else int(self.cache.get_seq_length())

    @property
    def returns_cache(self) -> bool:
        """Whether the caller will see it afterwards."""
        wanted = self.config.return_dict_in_generate or getattr(self.cache, "_is_user_defined", False)
        return self.cache is not None and bool(wanted)

    def repeats_cached(self, model: Any) -> bool:
        """Whether `ids` is the whole sequence. Otherwise it is only what follows the cache."""
        mask = self.arguments.get(decoder_keyword(model, "attention_mask"))
        length = getattr(self.config, "_mask_length", -1) if mask is None else mask.shape[1]
        return not self.cached or length == self.ids.shape[1]

    def refuse_unless_served(self, model: Any, layout: Layout) -> None:
        """Raises Unserved."""
        config, sizes, cache = self.config, layout.sizes, own_part(self.cache)
        refuse_other_arguments(model, self.arguments)
        if self.arguments.get("synced_gpus") or config.is_assistant:
            raise Unserved("it generates in step with another model or other processes")
        if config.return_dict_in_generate and (config.output_attentions or config.output_hidden_states):
            raise Unserved("it asks for attentions or hidden states, which the steps do not return")
        if len(self.ids) > sizes.batches[-1]:
            raise Unserved(f"its batch, with any beams, is past the largest bucket of {sizes.batches[-1]}")
        longest = sort_criteria(self.criteria)[0]
        earlier = 0 if self.repeats_cached(model) else self.cached
        if longest is None or earlier + max(longest, self.ids.shape[1] + 1) > sizes.capacity:
            raise Unserved(f"its prompt and new tokens are past the capacity of {sizes.capacity}")
        is_plain = type(cache).__name__ == "DynamicCache" and has_plain_layers(cache) and not cache.offloading
        if (self.returns_cache or self.cached) and not is_plain:
            raise Unserved(
                f"it gives or returns a {type(cache).__name__}, and only a DynamicCache can be copied"
            )
        if self.cached and (layout.source or len(cache.layers[0].keys) != len(self.ids)):
            raise Unserved("it continues the cache of an encoder-decoder, or of another batch")

"""How a transformers model is called with a cache, in every release that is supported."""

import copy
import inspect
from collections.abc import Mapping
from typing import Any

import torch

from tensoracle.runtime.generation.layout import Heads
from tensoracle.runtime.graphs.torch.replica import replicate

_CACHE_KEYWORDS = ("cache", "past_key_values")


def parameters_of(model: Any) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(model.forward).parameters


def cache_keyword(model: Any) -> str | None:
    """None for a model that takes no cache of keys and values."""
    return next((name for name in _CACHE_KEYWORDS if name in parameters_of(model)), None)


def decoder_keyword(model: Any, name: str) -> str:
    """What `forward` calls the decoder's "input_ids", "attention_mask" or "position_ids"."""
    return f"decoder_{name}" if model.config.is_encoder_decoder else name


def new_cache(model: Any) -> Any:
    """The one that `generate` starts with."""
    from transformers import DynamicCache, EncoderDecoderCache

    own = DynamicCache(config=model.config.get_text_config(decoder=True))
    return EncoderDecoderCache(own, DynamicCache()) if model.config.is_encoder_decoder else own


def own_part(cache: Any) -> Any:
    """That of self-attention."""
    return getattr(cache, "self_attention_cache", cache)


def replicate_model(model: Any, *, for_answers: bool = False) -> Any:
    """As `replicate`, with configurations of its own. FlashAttention has no fp32 and no export, so it has none."""
    from transformers import PreTrainedConfig

    replica, copies = replicate(model, for_answers=for_answers), {}  # type: ignore[var-annotated]
    for child in replica.modules():
        if isinstance(config := vars(child).get("config"), PreTrainedConfig):
            child.config = copy.deepcopy(config, copies)
    set_attention(replica, lambda part: "sdpa" if part.config._attn_implementation == "sdpa" else "eager")
    return replica


def set_attention(replica: Any, choose: Any) -> None:
    """`choose(part)` names the implementation for each pretrained model in it."""
    from transformers import PreTrainedModel

    for part in replica.modules():
        if isinstance(part, PreTrainedModel):
            part.config._attn_implementation_internal = choose(part)


def run_encoder(model: Any, source: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
    masks = {} if mask is None else {"attention_mask": mask}
    return model.get_encoder()(**{model.main_input_name: source}, **masks, return_dict=True)[0]


def run_decoder(
    model: Any,
    cache: Any,
    ids: torch.Tensor,
    mask: torch.Tensor | None,
    positions: torch.Tensor | None = None,
    hidden: torch.Tensor | None = None,
    source_mask: torch.Tensor | None = None,
) -> torch.Tensor:
    """The logits of one call, made as `generate` makes it. `hidden` is the encoder's result."""
    from transformers.modeling_outputs import BaseModelOutput

    known, given = parameters_of(model), {decoder_keyword(model, "input_ids"): ids}
    optional = {
        decoder_keyword(model, "attention_mask"): mask,
        decoder_keyword(model, "position_ids"): positions,
    }
    if hidden is not None:
        given["encoder_outputs"] = BaseModelOutput(last_hidden_state=hidden)
        optional["attention_mask"] = source_mask
    given |= {name: value for name, value in optional.items() if name in known and value is not None}
    return model(**given, **{str(cache_keyword(model)): cache}, use_cache=True, return_dict=True).logits


def held(cache: Any, heads: Heads) -> torch.Tensor:
    return getattr(cache.layers[heads.layer], heads.kind)


def cross_attention_of(model: Any, hidden: torch.Tensor) -> Any:
    """The cache of its keys and values, which the decoder fills on its first call."""
    cache = new_cache(model)
    first = torch.zeros((hidden.shape[0], 1), dtype=torch.long, device=hidden.device)
    run_decoder(model, cache, first, None, hidden=hidden)
    return cache.cross_attention_cache

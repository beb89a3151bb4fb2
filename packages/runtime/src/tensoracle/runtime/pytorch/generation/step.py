"""The model's own code as two functions of tensors alone: a step over a cache of fixed size, and an encoder."""

from collections.abc import Mapping
from typing import Any

import torch
from transformers import Cache, DynamicCache, EncoderDecoderCache
from transformers.cache_utils import DynamicLayer

from tensoracle.runtime.generation.layout import Layout
from tensoracle.runtime.pytorch.generation import attention
from tensoracle.runtime.pytorch.generation.calling import (
    cross_attention_of,
    held,
    new_cache,
    own_part,
    replicate_model,
    run_decoder,
    run_encoder,
    set_attention,
)
from tensoracle.runtime.pytorch.generation.position_tables import fix_position_tables

Tensors = Mapping[str, torch.Tensor]


class _FixedLayer(DynamicLayer):  # type: ignore[misc]
    """It keeps every position, so a sliding window is only a mask."""

    is_compileable = True

    def __init__(
        self, inputs: Tensors, index: int, is_sliding: bool, span: int, new: dict[str, torch.Tensor]
    ):
        super().__init__()
        self.is_sliding, self.is_initialized = is_sliding, True
        self._inputs, self._index, self._span, self._new = inputs, index, span, new

    def update(self, keys: torch.Tensor, values: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        whole = []
        for kind, states in (("keys", keys), ("values", values)):
            past = self._inputs[f"past.{self._index}.{kind}"]
            new = self._new[f"new.{self._index}.{kind}"] = states.to(past.dtype)
            # In an export, `update_cache_in_place` adds the write afterwards.
            if not torch.compiler.is_exporting():
                start = int(self.get_seq_length())
                past[:, :, start : start + new.shape[2]] = new
            whole.append(past.narrow(2, 0, self._span).to(states.dtype))
        self.keys, self.values = whole
        return self.keys, self.values

    def get_seq_length(self) -> Any:
        return self._inputs["start"][0].long()

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self._span, 0

    def get_max_length(self) -> int:
        return self._span


def step_model(model: Any, layout: Layout, *, splits_attention: bool, for_answers: bool = False) -> Any:
    """A replica to give `run_step`. Where a part has attention code of its own, that reads the whole cache."""
    replica = replicate_model(model, for_answers=for_answers)
    fix_position_tables(replica, layout.sizes.capacity)
    set_attention(
        replica,
        lambda part: attention.NAME if splits_attention and part._can_set_attn_implementation() else "eager",
    )
    return replica


def _cache_over(model: Any, layout: Layout, inputs: Tensors, new: dict[str, torch.Tensor]) -> Any:
    usual = own_part(new_cache(model)).is_sliding
    count = max(len(usual), layout.heads[-1].layer + 1)
    sliding = [*usual, *[False] * (count - len(usual))]
    own = Cache(
        layers=[
            _FixedLayer(inputs, index, sliding[index], inputs["mask"].shape[0] * layout.part, new)
            for index in range(count)
        ]
    )
    if layout.source is None:
        return own
    cross = DynamicCache()
    cross.layers = [DynamicLayer() for _ in range(layout.source.heads[-1].layer + 1)]
    for heads in layout.source.heads:
        cross.layers[heads.layer].is_initialized = True
        whole = inputs[f"cross.{heads.name}"].to(model.dtype)
        setattr(cross.layers[heads.layer], heads.kind, attention.beginning_of(whole, layout.source.positions))
    return EncoderDecoderCache(own, cross)


def run_step(model: Any, layout: Layout, inputs: Tensors) -> dict[str, torch.Tensor]:
    """The `logits` after the token `last`, and each layer's `new` keys and values."""
    new: dict[str, torch.Tensor] = {}
    # The ids are known to be valid. Saying so spares the lookup its guards.
    ids, last, hidden, picked = inputs["ids"].clamp(0, layout.vocabulary - 1).long(), inputs["last"], None, []
    mask = inputs["mask"].transpose(0, 1).flatten(1)

    def at_last(tensor: torch.Tensor) -> torch.Tensor:
        is_last = torch.arange(tensor.shape[1], dtype=last.dtype, device=last.device) == last
        return torch.where(is_last[:, None], tensor, 0).sum(1, keepdim=True)

    if source := layout.source:
        # With its keys and values known, cross-attention looks only at its shape.
        hidden = torch.zeros(
            (ids.shape[0], source.positions, source.width), dtype=model.dtype, device=ids.device
        )

    def pick_last(head: torch.nn.Module, arguments: tuple[torch.Tensor, ...]) -> Any:
        if not arguments or arguments[0].ndim != 3:
            return None
        picked.append(True)
        return (at_last(arguments[0]), *arguments[1:])

    head = model.get_output_embeddings()
    hook = None if head is None else head.register_forward_pre_hook(pick_last)
    try:
        cache = _cache_over(model, layout, inputs, new)
        positions = inputs["positions"].long() if "positions" in inputs else None
        logits = run_decoder(model, cache, ids, mask, positions, hidden, inputs.get("cross_mask"))
    finally:
        if hook is not None:
            hook.remove()
    return {"logits": (logits if picked else at_last(logits))[:, 0].float()} | new


def run_source(model: Any, layout: Layout, inputs: Tensors) -> dict[str, torch.Tensor]:
    """The encoder's result, and what the steps take of it. An export drops the rest of the decoder's call."""
    source, mask = layout.source, inputs.get("source_mask")
    assert source is not None
    hidden = run_encoder(model, inputs["source"].to(model.dtype if source.shape else torch.long), mask)
    cross, outputs = cross_attention_of(model, hidden), {}

    def padded(tensor: torch.Tensor, axis: int, size: int = source.positions) -> torch.Tensor:
        missing = (0, 0) * (tensor.ndim - 1 - axis) + (0, size - tensor.shape[axis])
        return torch.nn.functional.pad(tensor, missing)

    for heads in source.heads:
        outputs[f"cross.{heads.name}"] = padded(
            held(cross, heads).to(getattr(torch, layout.dtype)), 2, source.slots
        )
    return (
        outputs
        | {"hidden": padded(hidden.float(), 1)}
        | ({} if mask is None else {"cross_mask": padded(mask, 1)})
    )

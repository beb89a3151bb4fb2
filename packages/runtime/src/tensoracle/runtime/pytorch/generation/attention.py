"""The attention that a step is exported with, through transformers' own registry of implementations.

In an export it is one node, which the converter writes out with the positions split into parts.
"""

from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import sdpa_mask

from tensoracle.runtime.generation.layout import PART

NAME = "tensoracle_split"
_HIDDEN = -1e30
# Attributes of tensors.
_WHOLE, _BY_GROUP = "_tensoracle_whole", "_tensoracle_by_group"


def beginning_of(whole: torch.Tensor, positions: int) -> torch.Tensor:
    """The first positions of keys or values. If the model passes them on as they are, attention reads `whole`."""
    if whole.shape[2] == positions:
        return whole
    setattr(beginning := whole[:, :, :positions], _WHOLE, whole)
    return beginning


def _mask(*, attention_mask: torch.Tensor | None = None, **given: Any) -> torch.Tensor:
    """[B, 1, T, C], and true where a query sees a key. The padding needs no lookup by index."""
    skips = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    visible = sdpa_mask(**given | skips)
    return visible if attention_mask is None else visible & attention_mask.bool()[:, None, None, :]


def _by_group(tensor: torch.Tensor, groups: int, given: Any, positions: Any) -> torch.Tensor:
    """From [B, H or 1, T, given] to [B, G or 1, H / G or 1, T, positions]. The layers share their masks and biases."""
    if tensor.shape[1] == 1 and hasattr(tensor, _BY_GROUP):
        return getattr(tensor, _BY_GROUP)
    padded = (
        tensor
        if given is positions
        else torch.nn.functional.pad(tensor.expand(-1, -1, -1, given), (0, positions - given))
    )
    setattr(
        tensor, _BY_GROUP, padded.unflatten(1, (groups, -1)) if tensor.shape[1] > 1 else padded[:, :, None]
    )
    return getattr(tensor, _BY_GROUP)


def _in_torch(operands: list[Any], scale: float, softcap: float) -> torch.Tensor:
    """What the node stands for."""
    query, key, value, visible, bias, sinks = operands
    scores = query.float().unflatten(1, (key.shape[1], -1)) @ key.float()[:, :, None].mT * scale
    scores = (scores / softcap).tanh() * softcap if softcap else scores
    scores = scores if bias is None else scores + bias.float().clamp(min=_HIDDEN)
    scores = scores if visible is None else torch.where(visible, scores, _HIDDEN)
    if sinks is not None:
        scores = torch.cat([scores, sinks.view(key.shape[1], -1, 1, 1).expand(*scores.shape[:-1], 1)], -1)
    return (scores.softmax(-1)[..., : key.shape[2]].to(value.dtype) @ value[:, :, None]).flatten(1, 2)


def _attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    scaling: float | None = None,
    softcap: float | None = None,
    position_bias: torch.Tensor | None = None,
    s_aux: torch.Tensor | None = None,
    **ignored: Any,
) -> tuple[torch.Tensor, None]:
    """`query` is [B, H, T, D], and the others [B, G, C, D]. `s_aux` has the logit of each head's attention sink."""
    groups, visible, bias = key.shape[1], None, None
    positions = given = key.shape[2]
    if hasattr(key, _WHOLE) and hasattr(value, _WHOLE):
        key, value = getattr(key, _WHOLE), getattr(value, _WHOLE)
        positions = key.shape[2]
        visible = torch.arange(positions, device=key.device) < given
    for term in (
        _by_group(own, groups, given, positions) for own in (attention_mask, position_bias) if own is not None
    ):
        if term.dtype == torch.bool:
            # Its padding is false too.
            visible = term
        else:
            bias = term if bias is None else bias + term
    operands = [query, key, value, visible, bias, s_aux]
    numbers = {
        "scale": float(query.shape[3] ** -0.5 if scaling is None else scaling),
        "softcap": float(softcap or 0),
    }
    if not torch.compiler.is_exporting():
        return _in_torch(operands, **numbers).transpose(1, 2), None
    sizes = {
        "heads": query.shape[1],
        "groups": groups,
        "key_width": key.shape[3],
        "value_width": value.shape[3],
    }
    sizes["part"] = PART if positions % PART == 0 else positions
    result = torch.onnx.ops.symbolic(
        "tensoracle_step::SplitAttention",
        operands,
        numbers | {name: int(size) for name, size in sizes.items()},
        dtype=query.dtype,
        shape=(*query.shape[:3], value.shape[3]),
        version=1,
    )
    # The node's result is traced as if it were on the CPU.
    return result.to(query.device).transpose(1, 2), None


AttentionInterface.register(NAME, _attend)
AttentionMaskInterface.register(NAME, _mask)

"""Gives a replica the answers that torch's own modules have in inference, where those differ from what is traced."""

import functools
from typing import Any

import torch

_Encoder = torch.nn.TransformerEncoder


class _ZeroingEncoder(_Encoder):  # type: ignore[misc,valid-type]
    """Without gradients, nn.TransformerEncoder leaves out the padding of rows that are padded on the right, and gives
    zeros there. It does not when it is traced, so this does that with a mask.
    """

    def forward(
        self, src: Any, mask: Any = None, src_key_padding_mask: Any = None, is_causal: bool | None = None
    ) -> Any:
        padding = src_key_padding_mask
        is_fast = getattr(self, "use_nested_tensor", False) and torch.backends.mha.get_fastpath_enabled()
        if not is_fast or padding is None or mask is not None or src.ndim != 3:
            return super().forward(src, mask, padding, is_causal)
        left_out = padding.bool().cumsum(1) > 0
        if getattr(self, "mask_check", True):
            # One row with a token behind its padding sends the whole batch the slow way.
            left_out = left_out & ((left_out != padding.bool()).sum() == 0)
        padding = (
            padding.masked_fill(left_out, -torch.inf) if padding.is_floating_point() else padding | left_out
        )
        for layer in self.layers:
            src = layer(src, src_key_padding_mask=padding, is_causal=bool(is_causal))
        src = src.masked_fill(left_out[..., None], 0)
        return src if self.norm is None else self.norm(src)


@functools.cache
def _zeroing(kind: type) -> type:
    """A subclass's own forward comes first, and its `super().forward` is the one above."""
    return type(kind.__name__, (_ZeroingEncoder,) if kind is _Encoder else (kind, _ZeroingEncoder), {})


def answer_as_in_inference(replica: torch.nn.Module) -> None:
    """Changes one module of a replica."""
    if isinstance(replica, _Encoder) and not isinstance(replica, _ZeroingEncoder):
        kind: type = type(replica)
        replica.__class__ = _zeroing(kind)
    elif isinstance(replica, torch.nn.DataParallel):
        # With no devices it only calls its module. An engine runs on one GPU.
        replica.device_ids = []

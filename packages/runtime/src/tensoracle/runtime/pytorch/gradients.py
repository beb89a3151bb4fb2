"""An engine computes no gradients. Without this, `backward` would take its outputs for constants and succeed."""

from typing import Any

import torch
from torch.autograd import forward_ad

from tensoracle.core import StateError


class _NoGradient(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, outputs: list[torch.Tensor], *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(outputs)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> None:
        raise StateError(
            "backward reached a compiled module, whose engine computes no gradients. Call the PyTorch module for "
            "that; or, if no gradient should pass through it, call the compiled one under torch.no_grad().",
            kind="no_gradients",
        )


def is_in_forward_mode() -> bool:
    """Whether a `dual_level` is open, in which any input or weight may carry a tangent."""
    return bool(forward_ad._current_level >= 0)


def forbid_gradients(inputs: dict[str, torch.Tensor], outputs: dict[str, torch.Tensor]) -> None:
    """Makes `backward` through the floating outputs raise StateError, if any input needs a gradient.

    Raises StateError at once if an input has a tangent.
    """
    for name, tensor in inputs.items() if is_in_forward_mode() else ():
        if forward_ad.unpack_dual(tensor).tangent is not None:
            raise StateError(
                f"the input {name!r} has a tangent, but a compiled module's engine computes no gradients. Call the "
                "PyTorch module for forward-mode differentiation.",
                kind="no_gradients",
            )
    if torch.is_grad_enabled() and (
        needing := [tensor for tensor in inputs.values() if tensor.requires_grad]
    ):
        names = [name for name, tensor in outputs.items() if tensor.is_floating_point()]
        outputs.update(
            zip(names, _NoGradient.apply([outputs[name] for name in names], *needing), strict=True)
        )

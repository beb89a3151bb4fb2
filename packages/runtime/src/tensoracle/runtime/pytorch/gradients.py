"""An engine computes no gradients. Without this, `backward` would take its outputs for constants and succeed."""

from typing import Any

import torch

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


def forbid_backward(inputs: dict[str, torch.Tensor], outputs: dict[str, torch.Tensor]) -> None:
    """Makes `backward` through the floating outputs raise StateError, if any input needs a gradient."""
    if torch.is_grad_enabled() and (
        needing := [tensor for tensor in inputs.values() if tensor.requires_grad]
    ):
        names = [name for name, tensor in outputs.items() if tensor.is_floating_point()]
        outputs.update(
            zip(names, _NoGradient.apply([outputs[name] for name in names], *needing), strict=True)
        )

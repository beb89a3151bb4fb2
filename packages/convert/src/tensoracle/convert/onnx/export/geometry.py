"""Stand-ins for distances between points, and for the sampling grid of an affine map."""

from typing import Any

import torch

from tensoracle.convert.onnx.export.standing_in import stands_in, varies

# For more points than this, PyTorch too computes Euclidean distances with a matrix product.
_MOST_SUBTRACTED = 25


@stands_in("cdist")
def _distances(x1: Any, x2: Any, p: float = 2.0, compute_mode: Any = None) -> Any:
    counts = [own.shape[-2] for own in (x1, x2) if not varies(own.shape[-2])]
    is_exact = compute_mode in ("donot_use_mm_for_euclid_dist", 2)
    if p == 2 and not is_exact and max(counts, default=0) > _MOST_SUBTRACTED:
        left, right = x1.float(), x2.float()
        squares = left.square().sum(-1)[..., :, None] + right.square().sum(-1)[..., None, :]
        return (squares - 2 * left @ right.mT).clamp(min=0).sqrt().to(x1.dtype)
    return torch.linalg.vector_norm(x1[..., :, None, :] - x2[..., None, :, :], p, dim=-1)


@stands_in("affine_grid", "affine_grid_generator")
def _affine_grid(theta: Any, size: Any, align_corners: bool | None = None) -> Any:
    """torch takes only fixed sizes. `theta` is [batch, axes, axes + 1], with the last axis of `size` first."""
    if not varies(*size):
        return NotImplemented
    axes = len(size) - 2
    spread = (slice(None), *[None] * axes)
    grid = theta[..., axes].float()[spread]
    for column, count in enumerate(reversed(size[2:])):
        places = torch.arange(count, device=theta.device, dtype=torch.float32)
        width = (torch.zeros_like(places) + (count - 1 if align_corners else count)).clamp(min=1)
        line = (2 * places - (count - 1)) / width
        grid = grid + line[(..., *[None] * (column + 1))] * theta[..., column].float()[spread]
    return grid.to(theta.dtype)

"""Operators of PyTorch, written with others. Each takes its operator's arguments, under their names."""

from collections.abc import Callable
from typing import Any

import torch

aten = torch.ops.aten


def sum_pool(axes: int) -> Callable[..., Any]:
    """An average pool with a divisor_override, which the translation ignores."""

    def pool(self: Any, kernel_size: Any, stride: Any, padding: Any, ceil_mode: bool, **others: Any) -> Any:
        kernel, stride, padding = (
            (list(own) * axes)[:axes] for own in (kernel_size, stride or kernel_size, padding)
        )
        pads: list[int] = []
        for size, step, pad in zip(kernel, stride, padding, strict=True):
            # With ceil_mode a window may end beyond the padding, but may not start in it.
            pads[:0] = pad, min(pad + step - 1, size - 1) if ceil_mode else pad
        means = getattr(aten, f"avg_pool{axes}d")(aten.constant_pad_nd(self, pads), kernel, stride)
        return means * (torch.Size(kernel).numel() / others["divisor_override"])

    return pool


def scatter_reduce(self: Any, dim: int, index: Any, src: Any, reduce: str, include_self: bool) -> Any:
    """The translation keeps one of the values in place of their mean. Without include_self, it keeps a NaN that it
    should replace, and takes no infinity for a bound.
    """
    zeros = torch.zeros_like(self)
    counts = zeros.scatter_add(dim, index, torch.ones_like(src))
    if reduce != "mean":
        neutral = {"sum": 0, "prod": 1, "amax": -torch.inf, "amin": torch.inf}[reduce]
        return self.masked_fill(counts > 0, neutral).scatter_reduce(dim, index, src, reduce)
    sums = (self if include_self else zeros).scatter_add(dim, index, src)
    mode = None if self.is_floating_point() else "floor"
    means = torch.div(sums, (counts + int(include_self)).clamp(min=1), rounding_mode=mode)
    return torch.where(counts > 0, means, self)


def is_close(self: Any, other: Any, rtol: float, atol: float, equal_nan: bool) -> Any:
    """Some releases' translations ignore equal_nan, and take two equal infinities to differ."""
    distance = (self - other).abs()
    distance = distance if distance.is_floating_point() else distance.float()
    close = (self == other) | (distance.isfinite() & (distance <= atol + rtol * other.abs()))
    return close | (self.isnan() & other.isnan()) if equal_nan and self.is_floating_point() else close


def multi_margin_loss(
    input: Any,
    target: Any,
    p: int = 1,
    margin: float = 1.0,
    weight: Any = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Any:
    """That of torch.nn.functional. Its kernel skips a term that is NaN, and what torch.export traces does not."""
    if size_average is not None or reduce is not None:
        reduction = "none" if reduce is False else "sum" if size_average is False else "mean"
    scores, labels = torch.atleast_2d(input), target.reshape(-1, 1)
    excess = margin - scores.gather(1, labels) + scores
    counted = (excess > 0) & (torch.arange(scores.shape[1], device=labels.device) != labels)
    terms = excess**p if weight is None else excess**p * weight[labels]
    losses = torch.where(counted, terms, 0).mean(1)
    if reduction == "none":
        return losses.reshape(target.shape)
    return losses.mean() if reduction == "mean" else losses.sum()


def multilabel_margin_loss(self: Any, target: Any, reduction: int) -> Any:
    """It skips NaN in the same way. A row's labels end at its first -1."""
    scores, labels = torch.atleast_2d(self), torch.atleast_2d(target)
    listed = (labels < 0).int().cumsum(1) == 0
    classes = torch.arange(scores.shape[1], device=labels.device)
    is_label = ((labels[:, :, None] == classes) & listed[:, :, None]).any(1)
    excess = 1 - scores.gather(1, labels.clamp(min=0))[:, :, None] + scores[:, None]
    counted = (excess > 0) & listed[:, :, None] & ~is_label[:, None]
    losses = torch.where(counted, excess, 0).sum(1).mean(1)
    return (losses.reshape(self.shape[:-1]), losses.mean(), losses.sum())[reduction]


def softmax_gradient(grad_output: Any, output: Any, dim: int, input_dtype: torch.dtype) -> Any:
    """In the order of PyTorch's kernel. Its decomposition subtracts two products, which may both be infinite."""
    return (output * (grad_output - (grad_output * output).sum(dim, keepdim=True))).to(input_dtype)


def log_softmax(self: Any, dim: int, dtype: torch.dtype | None) -> Any:
    """The translation converts the result to `dtype`, where PyTorch converts the operand."""
    return aten._log_softmax(self.to(dtype or self.dtype), dim, False)

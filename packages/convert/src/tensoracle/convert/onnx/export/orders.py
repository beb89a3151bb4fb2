"""Translations and stand-ins of functions that rest on the order of values, which torch.onnx lacks."""

from typing import Any

import onnx_ir as ir
import torch
from onnxscript.function_libs.torch_lib.ops.core import aten_sort

from tensoracle.convert.onnx.export.standing_in import stands_in
from tensoracle.convert.onnx.export.translating import translates


@translates("sort.stable")
def _sort(value: ir.Value, *, stable: bool | None = None, dim: int = -1, descending: bool = False) -> Any:
    """ONNX's TopK keeps equal elements in their order anyway."""
    return aten_sort(value, dim, descending)


def _at_rank(x: Any, dim: int, rank: Any, keepdim: bool) -> tuple[Any, Any]:
    """The values that a rising sort puts at `rank`, and their places. `rank` has the shape of `x`, with 1 at `dim`."""
    values, places = (own.gather(dim, rank) for own in x.sort(dim=dim, stable=True))
    return (values, places) if keepdim else (values.squeeze(dim), places.squeeze(dim))


def _filled(x: Any, dim: int, number: Any) -> Any:
    return torch.zeros_like(x.narrow(dim, 0, 1), dtype=torch.int64) + number


@stands_in("kthvalue")
def _kth_value(input: Any, k: Any, dim: int = -1, keepdim: bool = False) -> Any:
    if not input.ndim:
        return NotImplemented
    return torch.return_types.kthvalue(_at_rank(input, dim, _filled(input, dim, k - 1), keepdim))


@stands_in("median")
def _median(input: Any, dim: int | None = None, keepdim: bool = False) -> Any:
    """The lower of the two middle values. It is NaN if any value is."""
    if dim is None:
        return _median(input.flatten(), 0).values
    if not input.ndim:
        return NotImplemented
    missing = input.isnan()
    rank = _filled(input, dim, (input.shape[dim] - 1) // 2)
    values, places = _at_rank(torch.where(missing, 0, input), dim, rank, keepdim)
    has_nan = missing.int().amax(dim, keepdim).bool()
    places = torch.where(has_nan, missing.float().argmax(dim, keepdim), places)
    return torch.return_types.median(
        (values.masked_fill(has_nan, torch.nan) if input.is_floating_point() else values, places)
    )


@stands_in("quantile")
def _quantile(
    input: Any, q: Any, dim: int | None = None, keepdim: bool = False, *, interpolation: str = "linear"
) -> Any:
    if isinstance(q, torch.Tensor) or interpolation != "linear" or not input.ndim:
        return NotImplemented
    if dim is None:
        return _quantile(input.flatten(), q, 0).reshape([1] * input.ndim * keepdim)
    missing = input.isnan()
    ordered, last = (
        torch.where(missing, 0, input).sort(dim=dim).values,
        _filled(input, dim, input.shape[dim] - 1),
    )
    rank = last.to(input.dtype) * q
    below, above = (ordered.gather(dim, own.long()) for own in (rank.floor(), rank.ceil()))
    result = below.lerp(above, rank - rank.floor()).masked_fill(
        missing.int().amax(dim, True).bool(), torch.nan
    )
    return result if keepdim else result.squeeze(dim)


@stands_in("searchsorted")
def _search_sorted(
    sorted_sequence: Any,
    input: Any,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Any = None,
) -> Any:
    """It compares each value with the whole sequence, whose order therefore does not matter. NaN goes to the end."""
    if not isinstance(input, torch.Tensor):
        return NotImplemented
    bounds = sorted_sequence if sorted_sequence.ndim == 1 else sorted_sequence[..., None, :]
    later = bounds > input[..., None] if right or side == "right" else bounds >= input[..., None]
    return (bounds.shape[-1] - later.sum(-1)).to(torch.int32 if out_int32 else torch.int64)

"""Stand-ins for poolings whose windows depend on a size. PyTorch's decompositions build in the example's windows."""

import math
from typing import Any

import torch

from tensoracle.convert.onnx.export.standing_in import StandIn, stands_in, varies


def _listed(sizes: Any, count: int) -> list[Any]:
    return (list(sizes) * count)[:count] if isinstance(sizes, list | tuple) else [sizes] * count


def _windows(x: Any, axis: int, count: Any) -> tuple[Any, Any]:
    """The places [count, most] of each window's elements along `axis`, and which of them repeat its last one."""
    size, results = x.shape[axis], torch.arange(count, device=x.device)[:, None]
    starts, lasts = results * size // count, ((results + 1) * size + (count - 1)) // count - 1
    places = starts + torch.arange(size // count + 2, device=x.device)
    return torch.minimum(places, lasts), places > lasts


def _spread(x: Any, axis: int, places: Any) -> Any:
    """`axis`, which counts from the end, becomes those of `places`."""
    return x[(..., places, *[slice(None)] * (-1 - axis))]


def _trailing(x: Any, axis: int) -> Any:
    return x[(..., *[None] * (-1 - axis))]


def _wanted(x: Any, output_size: Any, count: int) -> dict[int, Any]:
    """By axis, from the last."""
    pairs = zip(range(-count, 0), _listed(output_size, count), strict=True)
    return {axis: x.shape[axis] if size is None else size for axis, size in reversed(list(pairs))}


def _is_one(size: Any) -> bool:
    return not varies(size) and bool(size == 1)


def _adaptive_average(count: int) -> StandIn:
    def pool(input: Any, output_size: Any) -> Any:
        x, wanted = input, _wanted(input, output_size, count)
        if not varies(*x.shape[-count:], *wanted.values()):
            return NotImplemented
        if all(map(_is_one, wanted.values())):
            return x.mean(list(wanted), keepdim=True)
        for axis, size in wanted.items():
            places, repeats = _windows(x, axis, size)
            sums = torch.where(_trailing(repeats, axis), 0, _spread(x, axis, places)).sum(
                axis, dtype=_wide(x)
            )
            x = sums / _trailing((~repeats).sum(1), axis)
        return x.to(input.dtype)

    return pool


def _wide(x: Any) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def _adaptive_maximum(count: int) -> StandIn:
    """Of equal values the first one's place is given, and of NaNs the last one's.

    The operator always gives the places, and torch.nn.functional always says whether it wants them.
    """

    def pool(input: Any, output_size: Any, return_indices: bool = True) -> Any:
        x, shape = input, input.shape[-count:]
        found = torch.arange(math.prod(shape), device=x.device)
        found = found.view(shape).expand_as(x)
        for axis, size in _wanted(x, output_size, count).items():
            if _is_one(size):
                windows, places = x.unsqueeze(axis - 1), found.unsqueeze(axis - 1)
            else:
                windows, places = (_spread(own, axis, _windows(x, axis, size)[0]) for own in (x, found))
            x = windows.amax(axis)
            first = torch.where(windows == x.unsqueeze(axis), places, math.prod(shape)).amin(axis)
            found = torch.where(x.isnan(), torch.where(windows.isnan(), places, 0).amax(axis), first)
        return (x, found) if return_indices else x

    return pool


def _over_whole_axes(count: int, reduction: str) -> StandIn:
    """As in `avg_pool2d(x, x.shape[2:])`. Such a pooling takes only a fixed window."""

    def pool(
        input: Any, kernel_size: Any, stride: Any = None, padding: Any = 0, *others: Any, **more: Any
    ) -> Any:
        window = _listed(kernel_size, count)
        is_plain = not any(_listed(padding, count)) and not more.get("divisor_override") and len(others) < 3
        if not (
            varies(*window) and is_plain and list(map(str, window)) == list(map(str, input.shape[-count:]))
        ):
            return NotImplemented
        return getattr(input, reduction)(list(range(-count, 0)), keepdim=True)

    return pool


@stands_in("interpolate")
def _interpolate(
    input: Any, size: Any = None, scale_factor: Any = None, mode: str = "nearest", **_: Any
) -> Any:
    if mode != "area":
        return NotImplemented
    count = input.ndim - 2
    if size is None:
        pairs = zip(input.shape[2:], _listed(scale_factor, count), strict=True)
        size = [torch.sym_int(own * factor) for own, factor in pairs]
    return _adaptive_average(count)(input, size)


for _count in (1, 2, 3):
    stands_in(f"adaptive_avg_pool{_count}d", f"_adaptive_avg_pool{_count}d")(_adaptive_average(_count))
    stands_in(f"adaptive_max_pool{_count}d", f"adaptive_max_pool{_count}d_with_indices")(
        _adaptive_maximum(_count)
    )
    stands_in(f"avg_pool{_count}d")(_over_whole_axes(_count, "mean"))
    stands_in(f"max_pool{_count}d")(_over_whole_axes(_count, "amax"))

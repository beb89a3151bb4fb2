"""Stand-ins for poolings whose windows depend on a size, which PyTorch would build in, or that give places."""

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


def _greatest(windows: Any, places: Any, axis: int, beyond: Any) -> tuple[Any, Any]:
    """Each window's maximum and its place. `beyond` is greater than every place."""
    x = windows.amax(axis)
    first = torch.where(windows == x.unsqueeze(axis), places, beyond).amin(axis)
    return x, torch.where(x.isnan(), torch.where(windows.isnan(), places, 0).amax(axis), first)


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
            x, found = _greatest(windows, places, axis, math.prod(shape))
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


def _maximum_with_places(count: int) -> StandIn:
    """TensorRT's pooling gives no places. Of equal values the first one's is given, and of NaNs the last one's."""

    def pool(
        input: Any,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        dilation: Any = 1,
        ceil_mode: bool = False,
        return_indices: bool = True,
    ) -> Any:
        x, shape = input, input.shape[-count:]
        found = torch.arange(math.prod(shape), device=x.device).view(shape).expand_as(x)
        settings = (_listed(own, count) for own in (kernel_size, stride or kernel_size, padding, dilation))
        for axis, window, step, pad, gap in reversed(list(zip(range(-count, 0), *settings, strict=True))):
            size = x.shape[axis]
            results = (size + 2 * pad - gap * (window - 1) - 1 + (step - 1) * ceil_mode) // step + 1
            # The last window must start before the padding on the right.
            results = torch.sym_min(results, (size + pad + step - 1) // step) if ceil_mode else results
            starts = torch.arange(results, device=x.device)[:, None] * step - pad
            # A place in the padding repeats the window's first or last element.
            first, last = (
                starts + (-starts).clamp(min=0).add(gap - 1) // gap * gap,
                size - 1 - (size - 1 - starts) % gap,
            )
            within = (starts + gap * torch.arange(window, device=x.device)).maximum(first).minimum(last)
            x, found = _greatest(
                _spread(x, axis, within), _spread(found, axis, within), axis, math.prod(shape)
            )
        return x, found

    return pool


def _unpool(count: int) -> StandIn:
    """For the function of torch.nn.functional, which names `output_size`. The operator has other arguments."""

    def spread(
        input: Any,
        indices: Any,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        output_size: Any = None,
    ) -> Any:
        settings = (_listed(own, count) for own in (kernel_size, stride or kernel_size, padding))
        axes = zip(input.shape[-count:], *settings, strict=True)
        usual = [(size - 1) * step - 2 * pad + window for size, window, step, pad in axes]
        sizes, leading = list(output_size or usual)[-count:], input.shape[:-count]
        flat = input.new_zeros(*leading, math.prod(sizes))
        return flat.scatter(-1, indices.flatten(-count), input.flatten(-count)).unflatten(-1, sizes)

    def unpool(*args: Any, **kwargs: Any) -> Any:
        return spread(*args, **kwargs) if "output_size" in kwargs else NotImplemented

    return unpool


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
    stands_in(f"max_pool{_count}d_with_indices")(_maximum_with_places(_count))
    stands_in(f"max_unpool{_count}d")(_unpool(_count))
    stands_in(f"avg_pool{_count}d")(_over_whole_axes(_count, "mean"))
    stands_in(f"max_pool{_count}d")(_over_whole_axes(_count, "amax"))

"""The product and norm operators in NumPy, as their declarations describe them."""

import numpy as np


def _activate(name, x, slope=0, bend=0, twist=0):
    square = np.minimum(x * x, 49)
    smooth = x / (1 + np.exp(-x * (slope + square * (bend + square * twist))))
    return smooth if "smooth" in name else np.maximum(x, 0) if "relu" in name else x


def _convolve(x, weights, place, settings):
    axes = "zyx"[-(x.ndim - 2) :]
    taps, strides, before, after = (
        np.array([settings[f"{own}_{axis}"] for axis in axes])
        for own in ("taps", "stride", "pad", "pad_after")
    )
    padded = np.pad(x, [(0, 0), *zip(before - place, after + place, strict=True), (0, -x.shape[-1] % 64)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, taps, range(1, x.ndim - 1))
    windows = windows[(slice(None), *(slice(None, None, own) for own in strides))]
    windows = np.moveaxis(windows, x.ndim - 1, -1)
    return windows.reshape(*windows.shape[: x.ndim - 1], -1) @ weights.T


def product(name, x, weights, bias, addend=0, *, columns, slope=0, bend=0, twist=0, **settings):
    x, weights = x.astype(np.float64), weights.reshape(-1, 4, 4, 2, weights.shape[1]).swapaxes(1, 2)
    weights = weights.reshape(-1, len(bias), weights.shape[-1])
    if name.startswith("linear"):
        y = x @ weights[0, :, : x.shape[-1]].T
    elif name.startswith("conv"):
        y = _convolve(x, weights[0], 0, settings)
    else:
        y = np.zeros((len(x), 2 * x.shape[1], 2 * x.shape[2], len(bias)))
        for own, place in zip(weights, np.ndindex(2, 2), strict=True):
            y[:, place[0] :: 2, place[1] :: 2] = _convolve(x, own, np.array(place), settings)
    y, weighed = y + bias, 1
    if "gated" in name:
        y, weighed = np.moveaxis(y.reshape(*y.shape[:-1], -1, 2, 32), -2, 0).reshape(2, *y.shape[:-1], -1)[
            ..., :columns
        ]
    if "shift" in name:
        addend = np.expand_dims(addend, tuple(range(1, x.ndim - 1)))
    return ((_activate(name, y[..., :columns] + addend, slope, bend, twist) * weighed).astype(np.float32),)


def row_norm(name, x, gain, shift, *, epsilon):
    x = x - x.mean(-1, keepdims=True) * name.startswith("layer")
    return ((x / np.sqrt((x * x).mean(-1, keepdims=True) + epsilon) * gain + shift).astype(np.float32),)


def group_sums(_, x, *, groups):
    return (np.zeros((groups, 132 + len(x), 2), np.float32),)


def group_norm(_, x, sums, gain, shift, *, epsilon, slope):
    grouped = x.reshape(len(x), -1, len(sums), x.shape[-1] // len(sums))
    mean, variance = grouped.mean((1, 3), keepdims=True), grouped.var((1, 3), keepdims=True)
    y = ((grouped - mean) / np.sqrt(variance + epsilon)).reshape(x.shape) * gain + shift
    return (_activate("smooth" if slope else "", y, slope).astype(np.float32),)


BY_PREFIX = dict.fromkeys(("linear", "conv", "upconv"), product) | dict.fromkeys(("layer_", "rms_"), row_norm)
BY_PREFIX |= {"group_sums": group_sums, "group_norm": group_norm}

"""A picture of the errors: how large they are, and where they lie."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from tensoracle.compare.named import NamedComparison, Verdict
from tensoracle.core import ArgumentError
from tensoracle.core.paths import user_path
from tensoracle.core.terminal import printable

MOST_TENSORS = 8
_CELLS = 128
_CHUNK = 1 << 18
_BINS_PER_DECADE, _LOWEST_DECADE, _DECADES = 8, -324, 633


@dataclass(frozen=True)
class ErrorProfile:
    """`histogram[i]` counts the errors from `edge(i)` to `edge(i + 1)`; exact elements are not in it.

    `cells` tiles the tensor, seen as `rows` by `columns`, with the largest error of each tile, so that one wrong
    element stays visible. It is infinite where a NaN or infinity has no match.
    """

    histogram: NDArray[np.int64]
    cells: NDArray[np.float64]
    rows: int
    columns: int

    @staticmethod
    def edge(index: NDArray[np.intp]) -> NDArray[np.float64]:
        return np.asarray(10.0 ** np.clip(index / _BINS_PER_DECADE + _LOWEST_DECADE, -323, 308))


def _errors(candidate: NDArray[Any], reference: NDArray[Any], accept_matching: bool) -> NDArray[np.float64]:
    # Extended precision tells apart any two 64-bit integers.
    wide: type[np.floating[Any]] = np.longdouble if reference.dtype.kind in "iu" else np.float64
    with np.errstate(all="ignore"):
        left, right = candidate.astype(wide), reference.astype(wide)
        errors: NDArray[np.float64] = np.abs(left - right).astype(np.float64)
    errors[np.isnan(errors)] = np.inf
    if accept_matching:
        errors[(left == right) | (np.isnan(left) & np.isnan(right))] = 0
    return errors


def profile_errors(candidate: NDArray[Any], reference: NDArray[Any], accept_matching: bool) -> ErrorProfile:
    columns = next((length for length in reversed(reference.shape) if length > 1), 1)
    rows = reference.size // columns
    cells = np.zeros((min(rows, _CELLS), min(columns, _CELLS)))
    histogram = np.zeros(_DECADES * _BINS_PER_DECADE, np.int64)
    sides = [side.reshape(-1) if side.flags.c_contiguous else side.flat for side in (candidate, reference)]
    for start in range(0, reference.size, _CHUNK):
        errors = _errors(sides[0][start : start + _CHUNK], sides[1][start : start + _CHUNK], accept_matching)
        row, column = np.divmod(np.arange(start, start + errors.size), columns)
        height, width = cells.shape
        np.maximum.at(cells.reshape(-1), row * height // rows * width + column * width // columns, errors)
        decades = np.log10(errors[(errors > 0) & (errors < np.inf)]) - _LOWEST_DECADE
        histogram += np.bincount((decades * _BINS_PER_DECADE).astype(np.intp), minlength=histogram.size)
    return ErrorProfile(histogram, cells, rows, columns)


def _draw_histogram(axes: Axes, profile: ErrorProfile, verdict: Verdict) -> None:
    axes.set(xlabel="absolute error", ylabel="elements")
    used = np.flatnonzero(profile.histogram)
    if not used.size:
        axes.text(0.5, 0.5, "no finite element differs", ha="center", transform=axes.transAxes)
        axes.set(xticks=[], yticks=[])
        return
    bins = np.arange(used[0], used[-1] + 2)
    axes.set(xscale="log", yscale="log")
    axes.stairs(profile.histogram[bins[:-1]], profile.edge(bins), fill=True, baseline=0.5)
    if verdict.tolerance.atol:
        axes.axvline(verdict.tolerance.atol, color="black", linestyle="--", label="atol")
        axes.legend()


def _draw_map(figure: Figure, axes: Axes, profile: ErrorProfile) -> None:
    finite = np.ma.masked_invalid(profile.cells)
    extent = (-0.5, profile.columns - 0.5, profile.rows - 0.5, -0.5)
    top = float(finite.filled(0).max()) or 1.0
    image = axes.imshow(finite, aspect="auto", interpolation="nearest", extent=extent, vmin=0, vmax=top)
    image.set_cmap(image.get_cmap().with_extremes(bad="red"))
    figure.colorbar(image, ax=axes)
    axes.set(xlabel="last axis", ylabel="leading axes, flattened")
    axes.set_title("largest error in each region" + ("; red: NaN or infinity" if finite.mask.any() else ""))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))


def worst_names(result: NamedComparison) -> list[str]:
    """The tensors to draw: failures first, then by relative error."""
    ranks = {}
    for name, verdict in result.outputs.items():
        if measured := verdict.comparison:
            error = measured.relative_l2_error or measured.mismatch_fraction or 0
            ranks[name] = (verdict.passed, -math.inf if measured.first_nonfinite else -error)
    return sorted(ranks, key=ranks.__getitem__)[:MOST_TENSORS]


def plot_errors(
    path: str | os.PathLike[str],
    candidate: Mapping[str, NDArray[Any]],
    reference: Mapping[str, NDArray[Any]],
    result: NamedComparison,
) -> list[str]:
    """Draws the worst tensors of `result` into an image file, and returns their names.

    With nothing to draw it writes nothing. Raises ArgumentError for a suffix that is not an image format.
    """
    if not (names := worst_names(result)):
        return names
    figure = Figure(figsize=(12, 3.4 * len(names)), layout="constrained")
    for name, (left, right) in zip(names, figure.subplots(len(names), 2, squeeze=False), strict=True):
        verdict = result.outputs[name]
        assert verdict.comparison
        accept_matching = verdict.comparison.matching_nonfinite_count > 0
        profile = profile_errors(candidate[name], reference[name], accept_matching)
        title = f"{printable(name)[-60:]} {verdict.comparison.shape}{'' if verdict.passed else ': FAIL'}"
        left.set_title(title, parse_math=False)
        _draw_histogram(left, profile, verdict)
        _draw_map(figure, right, profile)
    try:
        figure.savefig(user_path(path))
    except ValueError as error:
        raise ArgumentError(f"cannot draw {os.fspath(path)!r}: {error}") from error
    return names

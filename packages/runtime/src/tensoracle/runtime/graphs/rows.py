"""Finds the axes along which a model computes each row alone, as most do along the batch.

With no source at hand, the core checks a new size of such an axis against the stored rows. And only along such an
axis may a Batcher or Triton join the requests of several callers.
"""

from collections.abc import Callable, Sequence

import numpy as np

from tensoracle.runtime.graphs.references import SAME_ANSWER, Arrays, Reference, Rows, distance, shapes_of
from tensoracle.runtime.graphs.varying import VaryingSizes

RowAxes = dict[str, int]
"""For each input and output that has the rows, their axis."""

_LARGER = 64


def _picked_rows(count: int, least: int) -> list[list[int]]:
    """The first row and the last without their neighbours, and rows out of their order. Each has another count."""

    def other_count(wanted: int) -> int:
        return wanted + (wanted == count)

    alone, shuffled = other_count(max(least, 1)), [count - 1, 0, count // 2]
    return [
        [0] * alone,
        [count - 1] * alone,
        [shuffled[row % 3] for row in range(other_count(max(least, 3)))],
    ]


def _row_axes(
    run: Callable[[Arrays], Arrays], sample: Reference, inputs: RowAxes, picked: list[int]
) -> RowAxes | None:
    """Those of the outputs, if the picked rows of the inputs give the same rows of the outputs."""
    found = run(
        {
            name: np.take(array, picked, inputs[name]) if name in inputs else array
            for name, array in sample.inputs.items()
        }
    )
    axes: RowAxes = {}
    count = next(sample.inputs[name].shape[axis] for name, axis in inputs.items())
    for name, expected in sample.outputs.items():
        sizes = list(zip(expected.shape, found[name].shape, strict=True))
        if (count, len(picked)) in sizes:
            axes[name] = sizes.index((count, len(picked)))
            expected = np.take(expected, picked, axes[name])
        if distance(found[name], expected) > SAME_ANSWER:
            return None
    return axes


def _ignores_large_rows(run: Callable[[Arrays], Arrays], sample: Reference, axes: RowAxes) -> bool:
    """Some mixing shows only between rows of very different sizes, such as a clamp to 30 below the batch's maximum."""
    inputs = dict(sample.inputs)
    for name, array in sample.inputs.items():
        if name in axes and "float" in array.dtype.name and "mask" not in name.lower():
            inputs[name] = array.copy()
            with np.errstate(over="ignore"):
                np.moveaxis(inputs[name], axes[name], 0)[1:] *= _LARGER
    found = run(inputs)
    return all(
        distance(*(np.take(own[name], 0, axes[name]) for own in (found, sample.outputs))) <= SAME_ANSWER
        for name in sample.outputs
        if name in axes
    )


def examine_rows(run: Callable[[Arrays], Arrays], sizes: VaryingSizes, samples: Sequence[Reference]) -> Rows:
    """`run` gives the source's outputs for inputs such as those of `samples`."""
    rows = Rows()
    for label, places in sizes.places.items():
        inputs, least = dict(places), sizes.declared(label)[0]
        sample = max(samples, key=lambda own: sizes.size_in(shapes_of(own.inputs), label))
        count = sizes.size_in(shapes_of(sample.inputs), label)
        if count < 2 or len(inputs) < len(places):
            continue
        try:
            first, *others = (_row_axes(run, sample, inputs, picked) for picked in _picked_rows(count, least))
            is_steady = first is not None and all(other == first for other in others)
            if not is_steady or not _ignores_large_rows(run, sample, inputs | (first or {})):
                rows.mixed.extend(places)
            elif first:
                rows.independent[label] = inputs | first
        # The source is the caller's code, and need not take those rows apart. Nothing is known then.
        except Exception:
            continue
    return rows

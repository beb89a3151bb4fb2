"""Finds the axes along which a model computes each row alone, as most do along the batch.

With no source at hand, the core checks a new size of such an axis against the stored rows.
"""

from collections.abc import Callable, Sequence

import numpy as np

from tensoracle.runtime.graphs.references import SAME_ANSWER, Arrays, Reference, distance, shapes_of
from tensoracle.runtime.graphs.varying import VaryingSizes

RowAxes = dict[str, int]
"""For each input and output that has the rows, their axis."""


def _picked_rows(count: int, least: int) -> list[list[int]]:
    """Rows out of their order and without their neighbours, and as few as the model takes."""
    shuffled = [count - 1, 0, count // 2]
    counts = {max(least, 1), next(size for size in range(max(least, 3), count + 5) if size != count)}
    return [[shuffled[row % 3] for row in range(size)] for size in sorted(counts - {count})]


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


def independent_rows(
    run: Callable[[Arrays], Arrays], sizes: VaryingSizes, samples: Sequence[Reference]
) -> dict[str, RowAxes]:
    """By the size's name. `run` gives the source's outputs for inputs such as those of `samples`."""
    proved = {}
    for label, places in sizes.places.items():
        inputs = dict(places)
        sample = max(samples, key=lambda own: sizes.size_in(shapes_of(own.inputs), label))
        count = sizes.size_in(shapes_of(sample.inputs), label)
        if count < 2 or len(inputs) < len(places):
            continue
        try:
            first, *others = (
                _row_axes(run, sample, inputs, picked)
                for picked in _picked_rows(count, sizes.declared(label)[0])
            )
        # The source is the caller's code, and need not take those rows apart.
        except Exception:
            continue
        if first and all(other == first for other in others):
            proved[label] = inputs | first
    return proved

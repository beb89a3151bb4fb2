"""Made-up values for a module's inputs that are like its example's, and do not reveal them.

All that they take from the example is each input's kind of values, and its magnitude to the nearest power of two.
"""

import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensoracle.core import BuildError
from tensoracle.runtime.declaring.options import Shape
from tensoracle.runtime.graphs.made_up import Values, make_up
from tensoracle.runtime.graphs.references import Arrays, shapes_of

# An additive mask hides a position with this, or less.
_HIDDEN = -1e4
_MOST_LOOKED_AT = 1 << 16


def _power_of_two(value: float) -> float:
    return 2.0 ** round(math.log2(value)) if value > 0 else 1.0


def _mask(dtype: np.dtype[Any], seen: float, hidden: float) -> Values:
    """Every other row ends in a quarter of padding."""

    def make(shape: Shape, random: "np.random.Generator") -> NDArray[Any]:
        mask = np.full(shape, seen, dtype)
        if len(shape) > 1:
            mask[1::2, ..., shape[-1] - shape[-1] // 4 :] = hidden
        return mask

    return Values(make)


def _constant(dtype: np.dtype[Any], value: float) -> Values:
    return Values(lambda shape, _: np.full(shape, value, dtype))


def _uniform(dtype: np.dtype[Any], low: float, high: float) -> Values:
    return Values(lambda shape, random: np.asarray(random.uniform(low, high, shape)).astype(dtype))


def _integers(dtype: np.dtype[Any], low: int, high: int) -> Values:
    return Values(lambda shape, random: np.asarray(random.integers(low, high, shape)).astype(dtype))


def _counting(dtype: np.dtype[Any]) -> Values:
    """0, 1, 2 and so on along the last axis, as positions and offsets are."""
    return Values(
        lambda shape, _: np.broadcast_to(np.arange(shape[-1]) if shape else 0, shape).astype(dtype),
        ordered=True,
    )


def _seen_value(name: str, mask: NDArray[Any]) -> int:
    """The value of a position that is not hidden. Every row has one, although most of a batch may be padding."""
    rows = mask.reshape(-1, mask.shape[-1]) != 0 if mask.ndim and mask.size else np.zeros((1, 1), bool)
    in_every_row = [value for value in (0, 1) if (rows == value).any(axis=1).all()]
    if len(in_every_row) == 1:
        return in_every_row[0]
    return 1 if "attention_mask" in name.lower() else int(rows.mean() >= 0.5)


def _as_mask(name: str, example: NDArray[Any], values: NDArray[Any]) -> list[Values]:
    dtype = example.dtype
    if "float" in dtype.name and values.min() <= _HIDDEN and ((values == 0) | (values <= _HIDDEN)).all():
        hidden = values.min() if values.min() < -1e30 else max(-_power_of_two(-values.min()), -32768)
        return [_mask(dtype, 0, hidden), _constant(dtype, 0)]
    is_named = "mask" in name.lower() or "padding" in name.lower()
    if not np.isin(values, (0, 1)).all():
        return []
    # Zeros that are not known for a mask are an example that says nothing, and so are floating ones.
    if dtype != np.bool_ and not is_named and ("float" in dtype.name or not values.any()):
        return []
    # Zeros in a floating mask are added to the scores.
    if "float" in dtype.name and not values.any():
        return [_constant(dtype, 0)]
    usual = _seen_value(name, example)
    return [_mask(dtype, usual, 1 - usual), _mask(dtype, 1 - usual, usual), _constant(dtype, usual)]


def candidates(name: str, example: NDArray[Any], must_differ: bool = False) -> list[Values]:
    """The ways to make up this input, from the one that is most like the example.

    `must_differ` says that equal integers in it could leave the module's answer undefined.
    """
    dtype = example.dtype
    values = example.reshape(-1)[:: example.size // _MOST_LOOKED_AT + 1].astype(np.float64)
    values = values if values.size else np.zeros(1)
    plain = [_constant(dtype, 1), _constant(dtype, 0)]
    # A position of 0 or 1 looks like a mask.
    if (masks := _as_mask(name, example, values)) and not (must_differ and "mask" not in name.lower()):
        return masks + plain
    values = np.nan_to_num(values, nan=0, posinf=0, neginf=0)
    if "float" in dtype.name:
        top = min(_power_of_two(values.max()), 32768 if dtype == np.float16 else math.inf)
        # Not the mean square, which one placeholder would decide.
        spread = _power_of_two(1.5 * float(np.median(np.abs(values))))
        normal = Values(
            lambda shape, random: np.asarray(spread * random.standard_normal(shape)).astype(dtype)
        )
        like = [_uniform(dtype, 0, top)] if values.min() >= 0 else [normal]
        return [*like, _uniform(dtype, 0, 1), _uniform(dtype, 0.5, 1), *plain]
    # No greater than the example's greatest, so that a table which has that row has these.
    high = max(1 << (int(max(values.max(), 0)) + 1).bit_length() - 1, 2)
    low = -high if values.min() < 0 else int(values.min() > 0)
    drawn = [_integers(dtype, low, high), _integers(dtype, 0, 2)]
    return [_counting(dtype), *drawn, *plain] if must_differ else [*drawn, _counting(dtype), *plain]


def _all_finite(outputs: Arrays) -> bool:
    return all(np.isfinite(array).all() for array in outputs.values())


def choose_values(
    run: Callable[[Arrays], Arrays], example: Arrays, answer: Arrays, write_indices: Collection[str]
) -> dict[str, Values] | None:
    """For each input, the first way to make it up that the module takes. `answer` is the module's to the example.

    Ways that give a finite answer are preferred, if the example's is one. None if there is no way.
    """
    shapes, wants_finite = shapes_of(example), _all_finite(answer)

    def grade(values: Mapping[str, Values]) -> int:
        try:
            outputs = run({**example, **make_up(values, shapes, seed=0).inputs})
        except BuildError:
            raise
        # The module is the caller's code.
        except Exception:
            return 0
        return 2 if _all_finite(outputs) or not wants_finite else 1

    ways = {
        name: candidates(name, array, name in write_indices and array.dtype.kind in "iu")
        for name, array in example.items()
    }
    chosen = {name: own[0] for name, own in ways.items()}
    if grade(chosen) == 2:
        return chosen
    # One input after another, with the example's values in the rest.
    chosen = {}
    for name, own in ways.items():
        best = 0
        for way in own:
            if (found := grade(chosen | {name: way})) > best:
                best, best_way = found, way
            if best == 2:
                break
        if not best:
            return None
        chosen[name] = best_way
    return chosen

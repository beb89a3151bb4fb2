"""Refuses an export that has taken one side of a branch on a size.

torch.export follows the side that its example takes, and notes the condition as a guard, which ONNX then forgets. It
also assumes that no size is 0 or 1. Most guards are harmless, such as those about strides or a shortcut for one
token. So wherever the declared sizes break an assumption, the traced program is compared with the module.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from tensoracle.core import BuildError
from tensoracle.runtime.graphs.references import SAME_ANSWER, Arrays, distance, resized
from tensoracle.runtime.graphs.varying import Shapes, VaryingSizes, at_bound, clamped, elements_in

# A remainder is seen within so many sizes in a row.
_RUN_OF_SIZES = 4
# A limit on values, such as a clamp's, shows only for large ones.
_LOUD = 64
# No order of sums explains so large a difference in fp32.
_ANOTHER_PATH = 0.1
_BY_VALUES = (
    "for some values of its inputs, found at the shapes {}, the module computes something else than it does while it "
    "is exported. So its code takes another path for them unless it is traced, as some of transformers' models do "
    "for a mask with no padding. Make both paths agree: for such a model, try attn_implementation='eager'."
)


class Guard(Protocol):
    """As the converter gives them."""

    @property
    def numbers(self) -> frozenset[int]: ...
    @property
    def place(self) -> str: ...
    def is_broken_at(self, shapes: Shapes) -> bool: ...


@dataclass(frozen=True)
class Suspect:
    shapes: Shapes
    place: str
    """That of the guard which the shapes break, if it is known."""


def _nearby(sizes: VaryingSizes, base: Shapes, numbers: Iterable[int]) -> list[Shapes]:
    """Declared shapes at which a guard with these constants may change its value, the smallest first."""
    at_base = {label: sizes.size_in(base, label) for label in sizes.places}
    marks = {*numbers, *at_base.values()}
    # A bound on a product or a sum of two sizes.
    marks |= {
        mark for number in numbers for size in at_base.values() for mark in (number // size, number - size)
    }
    near = {mark + step for mark in marks for step in range(-1, _RUN_OF_SIZES)}
    found = [
        sizes.changed(base, {label: size})
        for label in sizes.places
        for size in sorted(near.union(sizes.declared(label)))
        if size >= 2
    ]
    found += [sizes.changed(base, dict.fromkeys(sizes.places, size)) for size in sorted(near) if size >= 2]
    found += [at_bound(profile, base, bound) for profile in sizes.profiles for bound in ("opt", "max")]
    return sorted(filter(sizes.accepts, found), key=elements_in)


def suspects_of(guards: Iterable[Guard], sizes: VaryingSizes, traced: Shapes) -> list[Suspect]:
    """For each guard, the smallest declared shapes found to break it; and the shapes with a size below 2."""
    found: list[Suspect] = []
    guards = list(guards)
    bases = [traced] if sizes.accepts(traced) else [clamped(profile, traced) for profile in sizes.profiles]
    for guard in guards:
        nearby = (shapes for base in bases for shapes in _nearby(sizes, base, guard.numbers))
        shapes = next(filter(guard.is_broken_at, nearby), None)
        if shapes is not None and all(shapes != suspect.shapes for suspect in found):
            found.append(Suspect(shapes, guard.place))
    # The other side may branch again, further on.
    ends = (
        sizes.changed(base, {label: sizes.declared(label)[-1]}) for base in bases for label in sizes.places
    )
    for shapes in filter(sizes.accepts, ends):
        broken = next((guard for guard in guards if guard.is_broken_at(shapes)), None)
        if broken is not None and all(shapes != suspect.shapes for suspect in found):
            found.append(Suspect(shapes, broken.place))
    small = [
        sizes.changed(base, {label: size})
        for base, label, size in itertools.product(bases, sizes.places, (0, 1))
    ]
    small += [at_bound(profile, traced, "min") for profile in sizes.profiles[:1]]
    for shapes in filter(sizes.accepts, small):
        if any(sizes.size_in(shapes, label) < 2 for label in sizes.places):
            found += [Suspect(shapes, "")] * all(shapes != suspect.shapes for suspect in found)
    return found


def _scaled(inputs: Arrays, factor: int) -> Arrays:
    with np.errstate(over="ignore"):
        return {
            name: np.asarray(array * factor, array.dtype) if "float" in array.dtype.name else array
            for name, array in inputs.items()
        }


def first_baked_in(
    suspects: Sequence[Suspect],
    traced: Shapes,
    make_inputs: Callable[[Shapes], Arrays],
    module: Callable[[Arrays], Arrays],
    program: Callable[[Arrays], Arrays],
    *,
    makes_choices: bool,
) -> Suspect | None:
    """The first suspect at which the program does not compute what the module does.

    Raises BuildError if the same values show that at the traced sizes too. With `makes_choices`, as by a top-k, a
    last digit may change the module's answer entirely.
    """

    def gap(inputs: Arrays) -> float | None:
        try:
            expected, found = module(inputs), program(inputs)
        # The module need not take these inputs. Nor need the program, which has fixed the example's strides, and
        # then the engine's own check decides.
        except Exception:
            return None
        return max(distance(found[name], array) for name, array in expected.items())

    if not suspects:
        return None
    has_floats = any("float" in array.dtype.name for array in make_inputs(traced).values())
    for factor in (1, _LOUD) if has_floats else (1,):
        # Code may compute the same thing in another way while it is traced.
        usual = gap(_scaled(make_inputs(traced), factor))
        if factor == 1 and not makes_choices and (usual or 0) > _ANOTHER_PATH:
            raise BuildError(_BY_VALUES.format(dict(traced)), kind="export")
        if usual is None or usual > SAME_ANSWER:
            continue
        limit = 10 * max(usual, SAME_ANSWER if factor > 1 else SAME_ANSWER / 10)
        for suspect in suspects:
            inputs = _scaled(make_inputs(suspect.shapes), factor)
            if (gap(inputs) or 0) <= limit:
                continue
            if (gap({name: resized(array, traced[name]) for name, array in inputs.items()}) or 0) > limit:
                raise BuildError(_BY_VALUES.format(dict(suspect.shapes)), kind="export")
            return suspect
    return None

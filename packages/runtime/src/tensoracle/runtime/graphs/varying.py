"""The sizes that vary in a model's inputs, and the shapes that follow from them."""

import math
from collections.abc import Mapping, Sequence

from tensoracle.runtime.declaring.dims import Axes, size_of, terms_of
from tensoracle.runtime.declaring.options import Profile, Shape
from tensoracle.runtime.declaring.ports import is_placeholder

Shapes = Mapping[str, Shape]
Place = tuple[str, int]
"""An input, and one of its axes."""


def holds(profile: Profile, shapes: Shapes) -> bool:
    return clamped(profile, shapes) == shapes


def clamped(profile: Profile, shapes: Shapes, growth: int = 0) -> dict[str, Shape]:
    """The shapes within `profile` that are nearest to `shapes` with each size raised by `growth`."""
    result = dict(shapes)
    for name, bounds in profile.items():
        sizes = zip(bounds.min, shapes[name], bounds.max, strict=True)
        result[name] = tuple(min(max(low, size + growth), high) for low, size, high in sizes)
    return result


def at_bound(profile: Profile, shapes: Shapes, bound: str) -> dict[str, Shape]:
    return dict(shapes) | {name: getattr(bounds, bound) for name, bounds in profile.items()}


def elements_in(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes.values()))


def with_formulas(axes: Axes, shapes: Shapes) -> dict[str, Shape]:
    """`shapes`, with each axis that is named by a formula at the size that its terms have there."""
    pairs = {name: list(zip(axes[name], shape, strict=True)) for name, shape in shapes.items()}
    sizes = {label: size for own in pairs.values() for label, size in own if isinstance(label, str)}
    terms = {label: size for label, size in sizes.items() if terms_of(label) == [label]}

    def size_at(label: int | str, size: int) -> int:
        derived = size_of(label, terms) if isinstance(label, str) and label not in terms else None
        return size if derived is None else derived

    return {name: tuple(size_at(*pair) for pair in own) for name, own in pairs.items()}


class VaryingSizes:
    """Each size that can change alone, such as the batch or the length.

    Axes of one name have one size. So do unnamed axes that have the same bounds in every profile.
    """

    def __init__(self, axes: Axes, profiles: Sequence[Profile]) -> None:
        self.axes, self.profiles = axes, profiles
        self.places: dict[str, list[Place]] = {}
        """For each size, the axes that have it. An axis that follows from these by a formula is in none."""
        unnamed: dict[tuple[tuple[int, int, int], ...], str] = {}
        for name in profiles[0]:
            for axis, label in enumerate(axes[name]):
                bounds = self._bounds((name, axis))
                if len({size for own in bounds for size in own}) == 1:
                    continue
                if not isinstance(label, str) or is_placeholder(label):
                    label = unnamed.setdefault(bounds, f"{name}:{axis}")
                self.places.setdefault(label, []).append((name, axis))
        named = {label for own in axes.values() for label in own}
        for label in list(self.places):
            if terms_of(label) != [label] and named.issuperset(terms_of(label)):
                del self.places[label]

    def _bounds(self, place: Place) -> tuple[tuple[int, int, int], ...]:
        ranges = [profile[place[0]] for profile in self.profiles]
        return tuple((own.min[place[1]], own.opt[place[1]], own.max[place[1]]) for own in ranges)

    def declared(self, label: str) -> list[int]:
        """Each min, opt and max that a profile gives the size, in order."""
        return sorted({size for bounds in self._bounds(self.places[label][0]) for size in bounds})

    def size_in(self, shapes: Shapes, label: str) -> int:
        name, axis = self.places[label][0]
        return shapes[name][axis]

    def changed(self, shapes: Shapes, sizes: Mapping[str, int]) -> dict[str, Shape]:
        result = {name: list(shape) for name, shape in shapes.items()}
        for label, size in sizes.items():
            for name, axis in self.places[label]:
                result[name][axis] = size
        return with_formulas(self.axes, {name: tuple(shape) for name, shape in result.items()})

    def accepts(self, shapes: Shapes) -> bool:
        return any(holds(profile, shapes) for profile in self.profiles)

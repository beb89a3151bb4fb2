"""Which axes of a module's inputs vary, and under which names."""

from collections.abc import Mapping, Sequence
from typing import Any

from tensoracle.core import ArgumentError
from tensoracle.runtime.declaring.dims import BATCH, Axes, size_of
from tensoracle.runtime.declaring.options import Profile, Shape
from tensoracle.runtime.declaring.patterns import by_pattern, unmatched
from tensoracle.runtime.declaring.ports import is_placeholder
from tensoracle.runtime.graphs.varying import Shapes

NamedAxes = Mapping[str, Mapping[int, str] | Sequence[str | None]]


def _own_axes(name: str, shape: Shape, given: Any, *, by_wildcard: bool) -> list[int | str]:
    pairs = (
        enumerate(given)
        if isinstance(given, list | tuple)
        else given.items()
        if hasattr(given, "items")
        else None
    )
    axes: list[int | str] = list(shape)
    for axis, label in [(None, "")] if pairs is None else pairs:
        if label is None:
            continue
        if type(axis) is not int or not isinstance(label, str) or is_placeholder(label):
            raise ArgumentError(
                f"axes gives {name!r} {given!r}; name its axes as in {{0: 'batch', 1: 'length'}}"
            )
        if -len(shape) <= axis < len(shape):
            axes[axis] = label
        elif not by_wildcard:
            raise ArgumentError(
                f"axes names the axis {axis} of {name!r}, whose shape in the example is {shape}"
            )
    return axes


def _check_sizes(axes: Axes, shapes: Shapes, advice: str) -> None:
    places = [
        (label, size, f"axis {axis} of {name!r} has {size}")
        for name, own in axes.items()
        for axis, (label, size) in enumerate(zip(own, shapes[name], strict=True))
        if isinstance(label, str)
    ]
    first = {label: (size, place) for label, size, place in reversed(places)}
    sizes = {label: size for label, (size, _) in first.items()}
    for label, size, place in places:
        if size != sizes[label]:
            raise ArgumentError(
                f"in the example, {first[label][1]} and {place}, but both are {label!r}; {advice}"
            )
        derived = size_of(label, {name: size for name, size in sizes.items() if name != label})
        if derived not in (None, size):
            raise ArgumentError(f"in the example, {place}, but {label!r} is {derived}; {advice}")


def parse_axes(given: object, shapes: Shapes) -> Axes:
    """Each input's axes, with the names that `axes=` gives. Raises ArgumentError."""
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise ArgumentError(
            f"axes is {given!r}; it maps input names to their axes, as in {{'x': {{0: 'batch'}}}}"
        )
    if unknown := unmatched(given, shapes):
        raise ArgumentError(
            f"axes names {unknown[0]!r}, but the example's tensors are {', '.join(map(repr, shapes))}"
        )
    axes = {
        name: _own_axes(name, shape, by_pattern(given, name) or {}, by_wildcard=name not in given)
        for name, shape in shapes.items()
    }
    _check_sizes(axes, shapes, "give axes of different sizes different names")
    return axes


def complete_axes(named: Axes | None, shapes: Shapes, inputs: Sequence[Profile], *, has_batch: bool) -> Axes:
    """With no `axes=`, the batch is each input's first axis. An axis that `inputs=` resizes varies too."""
    axes = {name: list(shape if named is None else named[name]) for name, shape in shapes.items()}
    if named is None and has_batch:
        for own in filter(None, axes.values()):
            own[0] = BATCH
        _check_sizes(axes, shapes, "say with axes= which inputs have a batch")
    for name, own in axes.items():
        for bounds in filter(None, (by_pattern(profile, name) for profile in inputs)):
            if not len(bounds.min) == len(bounds.opt) == len(bounds.max) == len(own):
                raise ArgumentError(
                    f"inputs gives {name!r} {bounds}, but its shape in the example is {shapes[name]}"
                )
            for axis, size in enumerate(own):
                if isinstance(size, int) and not bounds.min[axis] == bounds.max[axis] == size:
                    own[axis] = ""
    return axes

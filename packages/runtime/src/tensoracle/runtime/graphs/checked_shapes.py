"""The shapes at which an entry stores its source's answers."""

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from tensoracle.core import BuildError
from tensoracle.runtime.declaring.options import Profile
from tensoracle.runtime.graphs.varying import (
    Shapes,
    VaryingSizes,
    at_bound,
    clamped,
    elements_in,
    holds,
    with_formulas,
)

Choice = Sequence[Shapes]
"""Shapes that serve one purpose. The first that the source takes is checked."""

USUAL_SAMPLES = 8
"""Beyond one for each profile, an entry has about so many."""

_log = logging.getLogger("tensoracle")
_Answer = TypeVar("_Answer")
# What the sample beyond opt may cost: its elements against those at opt, and in all.
_MOST_GROWTH, _MOST_ELEMENTS = 4, 1 << 22
# In the errors of torch and onnxruntime, which have no common class for it.
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "failed to allocate", "bad_alloc")


def _beyond_opt(profile: Profile, shapes: Shapes) -> list[Shapes]:
    """Shapes on the way from max to opt, without those that would cost too much."""

    def at_share(share: float) -> Shapes:
        return dict(shapes) | {
            name: tuple(
                low + math.ceil(share * (high - low)) for low, high in zip(own.opt, own.max, strict=True)
            )
            for name, own in profile.items()
        }

    most = min(_MOST_GROWTH * elements_in(at_share(0)), _MOST_ELEMENTS)
    return [own for own in (at_share(0.5**halvings) for halvings in range(8)) if elements_in(own) <= most]


def _each_size_alone(sizes: VaryingSizes, profile: Profile, first: Shapes) -> Iterator[Choice]:
    """At 1 and at both ends of its range. At the upper end the other sizes are small, if the source allows."""
    usual, lowest, highest = (
        clamped(profile, first),
        *(at_bound(profile, first, end) for end in ("min", "max")),
    )
    twos = clamped(profile, sizes.changed(usual, dict.fromkeys(sizes.places, 2)))
    for label in sizes.places:
        low, high = (sizes.size_in(end, label) for end in (lowest, highest))
        if low < high:
            yield from ([sizes.changed(usual, {label: size})] for size in {low, max(low, 1)})
            yield [sizes.changed(others, {label: high}) for others in (twos, usual)]


def plan_shapes(sizes: VaryingSizes, first: Shapes, suspects: Iterable[Shapes] = ()) -> list[Choice]:
    """What to check after `first`. An export can take its example's sizes for constants, a model can branch on a
    size, long sequences lose digits, and TensorRT picks other kernels for large shapes.
    """
    home = next(profile for profile in sizes.profiles if holds(profile, first))
    larger = [clamped(home, first, 1), at_bound(home, first, "opt"), at_bound(home, first, "max")]
    choices: list[Choice] = [[at_bound(profile, first, "min")] for profile in sizes.profiles]
    choices += [[shapes for shapes in larger if shapes != first], _beyond_opt(home, first)]
    # The profiles that buckets add lie within the first one.
    outer = [
        profile
        for index, profile in enumerate(sizes.profiles)
        if not any(
            all(holds(earlier, at_bound(profile, first, end)) for end in ("min", "max"))
            for earlier in sizes.profiles[:index]
        )
    ]
    choices += [choice for profile in outer for choice in _each_size_alone(sizes, profile, first)]
    choices += ([shapes] for shapes in suspects)
    completed = ([with_formulas(sizes.axes, shapes) for shapes in choice] for choice in choices)
    return [list(filter(sizes.accepts, choice)) for choice in completed]


def answer_each(
    answer: Callable[[Shapes], _Answer], choices: Iterable[Choice], done: Iterable[Shapes]
) -> Iterator[_Answer]:
    """One answer for each choice that `done` does not cover. A range may hold sizes that the source refuses.

    Raises BuildError for shapes that do not fit in memory, and any that `answer` raises for another cause than
    the source's own failure.
    """
    seen, refused = list(done), list[Shapes]()
    for choice in choices:
        failure = None
        for shapes in (shapes for shapes in choice if shapes not in refused):
            if shapes in seen:
                break
            try:
                found = answer(shapes)
            # The source is the caller's code.
            except Exception as error:
                _refuse_if_fatal(error, shapes)
                refused.append(shapes)
                failure = shapes, str(error)
                continue
            seen.append(shapes)
            yield found
            break
        else:
            if failure:
                _log.warning("the model itself fails at %s, which is within the declared sizes: %s", *failure)


def _refuse_if_fatal(error: Exception, shapes: Shapes) -> None:
    if isinstance(error, MemoryError) or any(words in str(error).lower() for words in _OUT_OF_MEMORY):
        raise BuildError(
            f"the engine must be checked at the shapes {dict(shapes)}, which are within the declared sizes, but the "
            "model runs out of memory there. Declare smaller sizes, or build on a machine with more memory.",
            kind="too_large",
        ) from None
    if isinstance(error, BuildError) and error.kind != "reference":
        raise error

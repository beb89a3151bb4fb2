"""From the shapes that a module was called with, to the sizes that its engine should take."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tensoracle.core import ArgumentError
from tensoracle.runtime.declaring.dims import BATCH, Bounds, parse_dims, size_of, terms_of
from tensoracle.runtime.declaring.options import Buckets, Shape

LENGTH, HEIGHT, WIDTH = "length", "height", "width"
NAMED_AXES = (BATCH, LENGTH, HEIGHT, WIDTH)
MOST_FIXED = 4
"""So many of the commonest shapes get a profile, or an engine, of their own."""

# Text comes in batches of up to 32 by default, and of up to 128 tokens, whatever one run has seen.
_USUAL_TEXT = {BATCH: 32, LENGTH: 128}
_BATCH_BUCKETS, _LEAST_LENGTH_BUCKET = (1, 8, 32), 32
# Elements in a call's inputs and outputs. Below these, more room than twice the seen sizes costs little memory.
_CHEAP_TEXT, _CHEAP = 1 << 25, 1 << 20
_MOST_BATCH_GROWTH = 8
# Tokens times weights. Up to this a call's time is mostly that of starting its kernels, so shorter text gains nothing
# from a bucket of its own, and each bucket takes seconds to build.
_LATENCY_BOUND = 4e10

CallShapes = tuple[Shape, ...]
"""Those of one call's tensors, in order."""
Place = tuple[int, int]
"""An input's number, and one of its axes."""


def check_dims(dims: Any, names: Sequence[str]) -> dict[str, Any]:
    """Raises ArgumentError unless it gives sizes to some of these axes."""
    if not isinstance(dims, Mapping):
        raise ArgumentError(
            f"dims is {dims!r}; it maps the axes' names to sizes, as in {{'batch': (1, 8, 32)}}"
        )
    parse_dims(dims)
    if unknown := dims.keys() - set(names):
        raise ArgumentError(
            f"dims gives {min(unknown)!r}, but the axes here are {', '.join(map(repr, names))}"
        )
    return dict(dims)


@dataclass(frozen=True)
class Declaration:
    """The sizes of one engine, as plain JSON."""

    shapes: Sequence[Sequence[int | str]]
    """For each input, each axis's size, or its name if it varies."""
    profiles: Sequence[Mapping[str, Sequence[int]]]
    """Each has the min, opt and max of every name."""
    pad: Mapping[str, float] | None = None

    def takes(self, shapes: CallShapes) -> bool:
        sizes: dict[str, int] = {}
        pairs = [pair for own in zip(self.shapes, shapes, strict=True) for pair in zip(*own, strict=True)]
        for axis, size in pairs:
            if size != (sizes.setdefault(axis, size) if isinstance(axis, str) else axis):
                return False
        return not sizes or any(
            all(low <= sizes[name] <= high for name, (low, _, high) in profile.items())
            and all(size_of(name, {term: sizes[term] for term in profile}) == sizes[name] for name in sizes)
            for profile in self.profiles
        )

    def shapes_at(self, sizes: Mapping[str, int]) -> CallShapes:
        return tuple(
            tuple(size_of(axis, sizes) or 0 if isinstance(axis, str) else axis for axis in shape)
            for shape in self.shapes
        )

    def describe(self) -> str:
        """Such as `batch 1 to 64, length 1 to 256`."""
        widest = max(self.shapes, key=len)
        names = self.profiles[0] if self.profiles else ()
        spans = [
            f"{name} {min(own[name][0] for own in self.profiles)} to {max(own[name][2] for own in self.profiles)}"
            for name in names
        ]
        return ", ".join(spans) or "x".join(map(str, widest))


def fixed_at(shapes: CallShapes) -> Declaration:
    return Declaration([list(shape) for shape in shapes], [])


@dataclass(frozen=True)
class Seen:
    names: Sequence[str]
    is_floating: Sequence[bool]
    shapes: "Counter[CallShapes]"
    outer_lengths: Collection[int] = ()
    """The lengths of text that the calling modules were given."""
    output_elements: int = 0
    """Those of the first call."""
    given: Mapping[str, Any] = field(default_factory=dict)
    """The caller's `dims`."""
    weights: int = 0
    """The module's number of them."""

    def sizes_at(self, place: Place) -> tuple[int, ...]:
        return tuple(shapes[place[0]][place[1]] for shapes in self.shapes)

    @property
    def first(self) -> CallShapes:
        return next(iter(self.shapes))

    def token_axes(self) -> list[Place]:
        """Ids and masks are integers of (batch, length)."""
        return [
            (own, 1) for own, shape in enumerate(self.first) if len(shape) == 2 and not self.is_floating[own]
        ]

    def lengths(self) -> set[int]:
        return {*self.outer_lengths, *(size for place in self.token_axes() for size in self.sizes_at(place))}


def _role(seen: Seen, place: Place, main: int) -> str | None:
    """What an axis is, if it may vary."""
    shape, sizes, axis = seen.first[place[0]], seen.sizes_at(place), place[1]
    varies = len(set(sizes)) > 1
    # A detector takes a list of images, each of (channels, height, width).
    if (
        len(shape) == 3
        and shape[0] == 3
        and seen.is_floating[place[0]]
        and re.search(r"\.\d+$", seen.names[place[0]])
    ):
        return (None, HEIGHT, WIDTH)[axis] if varies else None
    if axis == 0 and sizes == seen.sizes_at((main, 0)):
        return BATCH
    # A width of features is never a length, but the keys of an attention mask are.
    may_be_length = axis < len(shape) - 1 or len(shape) == 4 or not seen.is_floating[place[0]]
    if axis and may_be_length and set(sizes) <= seen.lengths() and max(sizes) > 1:
        return LENGTH
    if seen.is_floating[place[0]] and len(shape) >= 4 and axis >= len(shape) - 2:
        role = WIDTH if axis == len(shape) - 1 else HEIGHT
        return role if varies or (role in seen.given and shape[-2:] == seen.first[main][-2:]) else None
    if varies:
        return LENGTH
    is_sound = len(shape) == 3 and shape[1] <= 2
    is_asked_for = LENGTH in seen.given and not seen.lengths() and place[0] == main and len(shape) in (2, 3)
    return LENGTH if is_asked_for and axis == (2 if is_sound else 1) else None


def name_axes(seen: Seen) -> dict[str, list[Place]]:
    """The axes that may vary. Those of one role that were always equal share a name."""
    main = max(range(len(seen.first)), key=lambda own: min(len(seen.first[own]), 2))
    groups: dict[tuple[str, tuple[int, ...]], list[Place]] = {}
    for own, shape in enumerate(seen.first):
        for place in ((own, axis) for axis in range(len(shape))):
            if 0 not in seen.sizes_at(place) and (role := _role(seen, place, main)):
                groups.setdefault((role, seen.sizes_at(place)), []).append(place)
    counts: Counter[str] = Counter()
    named = {}
    for (role, _), places in groups.items():
        counts[role] += 1
        named[role if counts[role] == 1 else f"{role}_{counts[role]}"] = places
    return named


def _power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def _filling(name: str, is_floating: bool) -> float:
    """What hides a position. The engine proves it, or does not pad."""
    own = name.rpartition(".")[2].lower()
    return 1 if "padding_mask" in own and "key" in own else -1e4 if "mask" in own and is_floating else 0


class Declarer:
    def __init__(
        self,
        seen: Seen,
        axes: Mapping[str, Sequence[Place]],
        answers: Callable[[CallShapes], bool],
        formulas: Mapping[Place, str] | None = None,
    ) -> None:
        """`answers` says whether the module takes some shapes. `formulas` has the axes that follow from others."""
        self._formulas = formulas or {}
        self._seen, self._axes, self._answers = seen, axes, answers
        self._sizes = {name: seen.sizes_at(places[0]) for name, places in axes.items()}
        self._common = [shapes for shapes, _ in seen.shapes.most_common(MOST_FIXED)]

    def _declare(self, dims: Sequence[Mapping[str, Any]], *, pads: bool = False) -> Declaration:
        profiles = [{name: list(bounds) for name, bounds in own.items()} for own in parse_dims(list(dims))]
        varying = [name for name in self._axes if len({size for own in profiles for size in own[name]}) > 1]
        names = {place: name for name in varying for place in self._axes[name]}
        fixed = {place: profiles[0][name][0] for name, places in self._axes.items() for place in places}
        steady = {name: str(profiles[0][name][0]) for name in self._axes if name not in varying}
        for place, formula in self._formulas.items():
            text = re.sub(r"[a-z]\w*", lambda term: steady.get(term[0], term[0]), formula)
            if terms_of(text):
                names[place] = text
            else:
                fixed[place] = size_of(text, {}) or 0
        shapes = [
            [names.get((own, axis)) or fixed.get((own, axis), size) for axis, size in enumerate(shape)]
            for own, shape in enumerate(self._seen.first)
        ]
        profiles = [{name: own[name] for name in varying} for own in profiles]
        distinct = [own for number, own in enumerate(profiles) if own and own not in profiles[:number]]
        fillings = map(_filling, self._seen.names, self._seen.is_floating)
        pad = dict(zip(self._seen.names, fillings, strict=True)) if pads and varying else None
        return Declaration(shapes, distinct, pad)

    def _sizes_in(self, shapes: CallShapes) -> dict[str, int]:
        return {name: shapes[own][axis] for name, ((own, axis), *_) in self._axes.items()}

    def as_seen(self) -> Declaration:
        usual = self._sizes_in(self._common[0])
        return self._declare([{name: (min(own), usual[name], max(own)) for name, own in self._sizes.items()}])

    def _longest(self, wanted: int) -> int:
        """The greatest length up to `wanted` that the module takes: a table of positions has an end."""
        least = {name: min(sizes) for name, sizes in self._sizes.items()}
        template = self._declare([{name: (size, size, size + 1) for name, size in least.items()}])
        known = max(self._sizes[LENGTH])
        while wanted > known and not self._answers(template.shapes_at(least | {LENGTH: wanted})):
            wanted = _power_of_two(wanted) // 2
        return max(wanted, known)

    def _tops(self, is_text: bool) -> dict[str, int]:
        """The greatest size of each axis: beyond what was seen, and well beyond where that is cheap."""
        greatest = {name: max(sizes) for name, sizes in self._sizes.items()}
        is_image = any(name.startswith(HEIGHT) for name in greatest)
        tops = {
            name: math.ceil(1.5 * size) if is_image and name != BATCH else 2 * size
            for name, size in greatest.items()
        }
        if is_text:
            tops |= {name: _power_of_two(tops[name]) for name in tops.keys() & {BATCH}}
            tops[LENGTH] = _power_of_two(greatest[LENGTH] * 5 // 4 + 1)
        elements = self._seen.output_elements + sum(map(math.prod, self._seen.first))
        per_position = max(elements, 1) / math.prod(self._sizes_in(self._seen.first).values())
        usual = _USUAL_TEXT if is_text else {BATCH: _MOST_BATCH_GROWTH * greatest.get(BATCH, 1)}
        for name in (LENGTH, BATCH):
            while name in tops and tops[name] < usual.get(name, 0):
                if 2 * math.prod(tops.values()) * per_position > (_CHEAP_TEXT if is_text else _CHEAP):
                    break
                tops[name] *= 2
        if is_text and LENGTH not in self._seen.given:
            tops[LENGTH] = self._longest(tops[LENGTH])
        return tops

    def _range(self, is_text: bool) -> dict[str, Bounds]:
        """That of each axis. The caller's `dims` come first."""
        tops, usual = self._tops(is_text), self._sizes_in(self._common[0])
        whole = {}
        for name, sizes in self._sizes.items():
            starts_at_one = name == BATCH or (is_text and name == LENGTH)
            whole[name] = (1 if starts_at_one else math.ceil(min(sizes) / 2), usual[name], tops[name])
        return (
            whole | parse_dims({name: self._seen.given[name] for name in whole.keys() & self._seen.given})[0]
        )

    def _buckets(self, name: str, bounds: Bounds) -> Sequence[int]:
        """Batches beyond the last run in the range, since they are not expected."""
        given, (low, _, top) = self._seen.given.get(name), bounds
        if isinstance(given, Buckets):
            return given.sizes
        if name == LENGTH:
            sizes = [
                size for power in range(top.bit_length()) if (size := 1 << power) >= _LEAST_LENGTH_BUCKET
            ]
        else:
            sizes = [size for size in _BATCH_BUCKETS if size <= top]
            sizes += [max(self._sizes[name])] * (max(self._sizes[name]) > sizes[-1])
        ends = [top] if name == LENGTH or given is not None else []
        return sorted({size for size in (*sizes, *ends) if low <= size <= top})

    def _padded(self, whole: Mapping[str, Bounds], names: Sequence[str]) -> Declaration:
        """With a bucket for each combination of the sizes of `names`."""
        steady = {
            name: sizes[0]
            for name, sizes in self._sizes.items()
            if len(set(sizes)) == 1 and name not in self._seen.given
        }
        buckets = [self._buckets(name, whole[name]) for name in names]
        combinations = [dict(zip(names, sizes, strict=True)) for sizes in itertools.product(*buckets)]
        if LENGTH in names and not isinstance(self._seen.given.get(LENGTH), Buckets):
            combinations = [
                own
                for own in combinations
                if own[LENGTH] == whole[LENGTH][2]
                or 2 * math.prod(own.values()) * self._seen.weights > _LATENCY_BOUND
            ]
        return self._declare([whole, *({**whole, **steady, **own} for own in combinations)], pads=True)

    def with_room(self) -> Declaration:
        """A range beyond what was seen, and within it buckets, or else the commonest shapes."""
        given, is_text = self._seen.given, LENGTH in self._axes and bool(self._seen.lengths())
        whole = self._range(is_text)
        # Text that always fills the model's positions has been padded by its tokenizer.
        if is_text and set(self._sizes[LENGTH]) == {whole[LENGTH][2]} and LENGTH not in given:
            is_text, whole = False, self._range(False) | {LENGTH: (whole[LENGTH][2],) * 3}
        others_vary = any(name != BATCH and len(set(sizes)) > 1 for name, sizes in self._sizes.items())
        has_many_batches = len(self._seen.shapes) > MOST_FIXED and not others_vary
        chosen = (BATCH, LENGTH) if is_text else (BATCH,) if has_many_batches else ()
        if names := [name for name in whole if name in chosen or isinstance(given.get(name), Buckets)]:
            return self._padded(whole, names)
        common = filter(self._declare([whole]).takes, self._common)
        return self._declare([whole, *map(self._sizes_in, common)])

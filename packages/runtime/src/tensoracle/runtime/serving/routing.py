"""Which requests can share a batch, and the shapes that it is padded to. It needs only an engine's description."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensoracle.core import ArgumentError, SignatureError, _native
from tensoracle.runtime.arrays import lossless
from tensoracle.runtime.declaring.options import Profile, Range, Shape, TensorSpec
from tensoracle.runtime.declaring.patterns import by_pattern, unmatched

Place = tuple[str, int]
"""An input, and one of its axes."""
Shapes = Mapping[str, Shape]
# Below this, a shorter length saves next to nothing, and is one more shape to compile.
_SHORTEST = 16


@dataclass(frozen=True, slots=True)
class Route:
    """What becomes of a request with these shapes."""

    shapes: Shapes
    rows: int
    padded: Shapes
    """Of one row of each batched input."""
    group: tuple[Shape, ...]
    """Requests that agree in it can share a batch."""
    sizes: tuple[int, ...]
    """The numbers of rows that such a batch is padded to, ascending."""
    capacity: int
    places: Mapping[str, tuple[slice, ...]]
    """Where one row lies in a padded one."""
    is_padded: bool
    elements: int
    padded_row_elements: int

    def size_for(self, rows: int) -> int:
        return next(size for size in self.sizes if size >= rows)

    def fills(self, size: int) -> bool:
        """Whether the request is a batch of that size as it stands."""
        return self.rows == size and not self.is_padded


def _step(size: int, low: int, high: int) -> int:
    """The next power of two, within a range. TensorRT-RTX compiles for each shape, so there must be few."""
    return min(max(1 << max(size - 1, 0).bit_length(), low), high)


def _format(bounds: Range) -> str:
    return str(bounds.min) if bounds.min == bounds.max else f"{bounds.min} to {bounds.max}"


class Router:
    """Raises SignatureError for an engine whose rows cannot be told, and ArgumentError for a wrong `pad`."""

    def __init__(
        self,
        inputs: Mapping[str, TensorSpec],
        outputs: Mapping[str, TensorSpec],
        profiles: Sequence[Profile],
        pad: Mapping[str, Any],
        max_batch: int | None,
    ) -> None:
        declared: dict[str, Any] = {name: spec.shape for name, spec in inputs.items()}
        fixed = {name: Range(shape, shape, shape) for name, shape in declared.items()}
        self._profiles = [{**fixed, **profile} for profile in profiles or [{}]]
        self._max_batch = max_batch
        self.batched = self._find_batched(declared, outputs)
        self.shared = [name for name in inputs if name not in self.batched]
        self.outputs_vary = any(-1 in (spec.shape or ())[1:] for spec in outputs.values())
        self.pad = self._pad_values(inputs, pad)
        self._axes = self._padded_axes(declared)
        self.joins_rows = True
        """If not, a batch is one request, with no row added."""

    def _bounds(self, place: Place) -> tuple[tuple[int, int], ...]:
        name, axis = place
        return tuple((profile[name].min[axis], profile[name].max[axis]) for profile in self._profiles)

    def _find_batched(self, inputs: Shapes, outputs: Mapping[str, TensorSpec]) -> list[str]:
        """The inputs whose first axis varies; or in an engine of one batch size, those that start with it."""
        firsts = [shape[0] for shape in inputs.values() if shape]
        if not firsts:
            raise SignatureError("a Batcher joins requests along the first axis, and no input has one")
        first = -1 if -1 in firsts else firsts[0]
        batched = [name for name, shape in inputs.items() if shape[:1] == (first,)]
        for name in batched:
            if self._bounds((name, 0)) != self._bounds((batched[0], 0)):
                raise SignatureError(
                    f"a Batcher joins requests along the first axis, but those of {batched[0]!r} and {name!r} "
                    "have different ranges"
                )
        for name, spec in outputs.items():
            if not spec.shape or spec.shape[0] not in (first, -1):
                raise SignatureError(
                    f"a Batcher gives each request its rows of every output, but {name!r} has the shape "
                    f"{spec.shape}, whose first axis is not that of input {batched[0]!r}"
                )
        return batched

    def _pad_values(self, inputs: Mapping[str, TensorSpec], pad: Mapping[str, Any]) -> dict[str, Any]:
        if not all(isinstance(name, str) for name in pad):
            raise ArgumentError(
                f"pad is {pad!r}; it maps input names to numbers, as in {{'ids': 0, 'mask': 0}}"
            )
        if unknown := unmatched(pad, inputs):
            raise ArgumentError(
                f"pad names {unknown[0]!r}, but the inputs are {', '.join(map(repr, inputs))}"
            )
        values = {}
        for name in self.batched:
            if (value := by_pattern(pad, name)) is None:
                continue
            if np.ndim(value):
                raise ArgumentError(f"pad gives {name!r} {value!r}; give one number")
            values[name] = lossless.convert(
                np.asarray(value), np.dtype(inputs[name].dtype), f"pad for {name!r}"
            )
        return values

    def _padded_axes(self, inputs: Shapes) -> list[list[Place]]:
        """Axes that have the same bounds in every profile are taken for one size."""
        tied: dict[object, list[Place]] = {}
        for name in self.batched:
            for axis in range(1, len(inputs[name])):
                if inputs[name][axis] < 0:
                    tied.setdefault(self._bounds((name, axis)), []).append((name, axis))
        axes = [places for places in tied.values() if any(name in self.pad for name, _ in places)]
        if missing := [name for places in axes for name, _ in places if name not in self.pad]:
            raise ArgumentError(f"pad has no value for {missing[0]!r}, which has an axis that is padded")
        return axes

    def _holds(self, profile: Profile, shapes: Shapes) -> bool:
        """But for the number of rows."""
        for name, shape in shapes.items():
            bounds, start = profile[name], name in self.batched
            if len(shape) != len(bounds.min):
                return False
            sizes = zip(bounds.min[start:], shape[start:], bounds.max[start:], strict=True)
            if not all(low <= size <= high for low, size, high in sizes):
                return False
        return True

    def _rows_of(self, profile: Profile) -> tuple[int, int]:
        bounds = profile[self.batched[0]]
        return bounds.min[0], bounds.max[0]

    def rows_to_probe(self, shapes: Shapes) -> int | None:
        """A number of rows with which the engine takes these shapes unpadded."""
        holding = (profile for profile in self._profiles if self._holds(profile, shapes))
        return next((self._rows_of(profile)[1] for profile in holding), None)

    def _raise(self, shapes: Shapes, rows: int) -> Shapes | None:
        """The smallest bucket that holds them, or else a step of a range."""
        # Sizes that should agree and do not are left for the engine to judge.
        axes = [places for places in self._axes if len({shapes[name][axis] for name, axis in places}) == 1]
        options, spans = [], []
        for profile in self._profiles:
            raised = {name: list(shape) for name, shape in shapes.items()}
            for name, axis in (place for places in axes for place in places):
                size, low, high = shapes[name][axis], profile[name].min[axis], profile[name].max[axis]
                raised[name][axis] = max(size, _step(size, max(low, _SHORTEST), high))
            option = {name: tuple(shape) for name, shape in raised.items()}
            if self._holds(profile, option) and rows <= self._rows_of(profile)[1]:
                options.append(option)
                spans.append(
                    [(profile[name].min[axis], profile[name].max[axis]) for (name, axis), *_ in axes]
                )
        chosen = _native.choose_bucket(spans, [shapes[name][axis] for (name, axis), *_ in axes])
        return None if chosen is None else options[chosen]

    def _batch_sizes(self, shapes: Shapes) -> list[int]:
        """The buckets' sizes, and past them the steps of the ranges."""
        spans = [self._rows_of(profile) for profile in self._profiles if self._holds(profile, shapes)]
        buckets = {low for low, high in spans if low == high}
        most = self._max_batch or max(high for _, high in spans)
        steps = {
            _step(1 << power, low, max(low, min(high, most)))
            for low, high in spans
            for power in range(high.bit_length() + 1)
        }
        return sorted(buckets | {size for size in steps if size > max(buckets, default=0)})

    def _refusal(self, shapes: Shapes) -> ArgumentError:
        widest = max(self._profiles, key=lambda profile: sum(math.prod(one.max) for one in profile.values()))
        listed = "; ".join(
            f"input {name!r} has shape {shape}, and the engine accepts {_format(widest[name])}"
            for name, shape in shapes.items()
        )
        return ArgumentError(f"this request cannot be run: {listed}. Its first axis is its rows.")

    def route(self, shapes: Shapes) -> Route:
        """Raises ArgumentError for shapes that no batch can hold."""
        if any(len(shape) != len(self._profiles[0][name].min) for name, shape in shapes.items()):
            raise self._refusal(shapes)
        rows = shapes[self.batched[0]][0]
        if not rows or any(shapes[name][0] != rows for name in self.batched):
            counts = ", ".join(f"{name!r} has {shapes[name][0]}" for name in self.batched)
            raise ArgumentError(f"a request has the same number of rows, 1 or more, in each input; {counts}")
        raised = self._raise(shapes, rows)
        # Only the engine can tell such a request's own output shapes.
        if raised is None or (self.outputs_vary and self.rows_to_probe(shapes) is None):
            raise self._refusal(shapes)
        if self._max_batch is not None and rows > self._max_batch:
            raise ArgumentError(f"this request has {rows} rows, and max_batch is {self._max_batch}; split it")
        sizes = self._batch_sizes(raised) if self.joins_rows else [rows]
        holding = [self._rows_of(profile) for profile in self._profiles if self._holds(profile, raised)]
        if not self.joins_rows and not any(low <= rows <= high for low, high in holding):
            raise ArgumentError(
                f"this request has {rows} rows, which the engine does not take. The engine mixes its rows, so none "
                "can be added."
            )
        padded = {name: raised[name][1:] for name in self.batched}
        return Route(
            shapes=shapes,
            rows=rows,
            padded=padded,
            group=(
                *padded.values(),
                *(shapes[name] for name in self.shared),
                tuple(sizes) * (not self.joins_rows),
            ),
            sizes=tuple(sizes),
            capacity=min(sizes[-1], self._max_batch or sizes[-1]),
            places={name: tuple(map(slice, shapes[name][1:])) for name in self.batched},
            is_padded=raised != shapes,
            elements=sum(math.prod(shapes[name]) for name in self.batched),
            padded_row_elements=sum(map(math.prod, padded.values())),
        )

"""Python integers in a module's result that follow from its inputs' sizes, as the length that a KV cache has seen.

An engine returns only tensors. So such a number is stored as a formula, and a call of a compiled module computes it.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tensoracle.runtime.graphs.torch.structure import Branch, Constant, Structure
from tensoracle.runtime.graphs.varying import Shapes, VaryingSizes


@dataclass(frozen=True)
class Counter:
    offset: int
    terms: Sequence[Sequence[Any]]
    """Each is a factor, an input's name and an axis."""

    def at(self, inputs: Mapping[str, Any]) -> int:
        return self.offset + sum(int(factor * inputs[name].shape[axis]) for factor, name, axis in self.terms)


def _mapped(structure: Structure, path: str, change: Callable[[str, Constant], Constant]) -> Structure:
    if not isinstance(structure, Branch):
        return change(path, structure) if isinstance(structure, Constant) else structure
    items, attributes = (
        tuple((key, _mapped(child, f"{path}.{key}", change)) for key, child in children)
        for children in (structure.items, structure.attributes)
    )
    return replace(structure, items=items, attributes=attributes)


def with_formulas(
    structure: Structure, counters: Mapping[str, Counter], inputs: Mapping[str, Any]
) -> Structure:
    """Each number that its counter foretells is replaced by that. Any other stays, and so shows as a difference."""

    def change(path: str, constant: Constant) -> Constant:
        is_foretold = (
            path in counters and type(constant.value) is int and constant.value == counters[path].at(inputs)
        )
        return (
            Constant("a number that follows from the inputs' sizes", counters[path])
            if is_foretold
            else constant
        )

    return _mapped(structure, "", change) if counters else structure


def with_numbers(structure: Structure, inputs: Mapping[str, Any]) -> Structure:
    """The reverse of `with_formulas`."""

    def change(_: str, constant: Constant) -> Constant:
        return (
            replace(constant, value=constant.value.at(inputs))
            if isinstance(constant.value, Counter)
            else constant
        )

    return _mapped(structure, "", change)


def _integers(structure: Structure, path: str = "") -> Iterator[tuple[str, int]]:
    if isinstance(structure, Branch):
        for key, child in structure.items + structure.attributes:
            yield from _integers(child, f"{path}.{key}")
    elif isinstance(structure, Constant) and type(structure.value) is int:
        yield path, structure.value


def find_counters(
    result: Structure, shapes: Shapes, sizes: VaryingSizes, result_at: Callable[[Shapes], Structure]
) -> dict[str, Counter]:
    """By their paths in `result`, which the module gave at `shapes`. Each size is changed once, to see what follows."""
    numbers, counters = dict(_integers(result)), dict[str, Counter]()
    for label, ((name, axis), *_) in sizes.places.items() if numbers else ():
        size = sizes.size_in(shapes, label)
        tried = (
            sizes.changed(shapes, {label: own}) for own in (size + 1, *sizes.declared(label)) if own != size
        )
        # The module need not take every declared size.
        with contextlib.suppress(Exception):
            other = next(filter(sizes.accepts, tried))
            for path, number in _integers(result_at(other)):
                if factor := (number - numbers.get(path, number)) // (sizes.size_in(other, label) - size):
                    known = counters.get(path, Counter(numbers[path], []))
                    counters[path] = Counter(
                        known.offset - factor * size, [*known.terms, [factor, name, axis]]
                    )
    return counters

"""From sizes by axis name, and patterns of input names, to a Range for each input."""

import ast
import itertools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tensoracle.core import ArgumentError, SignatureError
from tensoracle.runtime.declaring.options import Buckets, Profile, Range, as_shape
from tensoracle.runtime.declaring.patterns import by_pattern, unmatched
from tensoracle.runtime.declaring.ports import is_placeholder

Bounds = tuple[int, int, int]
Axes = Mapping[str, Sequence[int | str]]
"""For each input its axes: a size, or for one that varies its name, which may be empty."""

BATCH = "batch"
MAX_BUCKETS = 64
_OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
}


def axis_name(axes: Sequence[int | str], index: int) -> str | None:
    """The name by which `dims` knows an axis that varies. A first axis that has none is the batch."""
    name = str(axes[index])
    return name if not is_placeholder(name) else None if index else BATCH


def _bounds(name: str, given: Any) -> Bounds:
    try:
        sizes = as_shape(given if isinstance(given, Sequence) else (given,) * 3, "")
    except ArgumentError:
        sizes = ()
    if len(sizes) != 3 or not 0 <= sizes[0] <= sizes[1] <= sizes[2]:
        raise ArgumentError(
            f"dims gives {name!r} {given!r}; give Buckets, one size, or (min, opt, max) with 0 <= min <= opt <= max"
        )
    return sizes[0], sizes[1], sizes[2]


def _profiles_of(dims: Mapping[str, Any]) -> list[dict[str, Bounds]]:
    """A range over all sizes, and then each combination of buckets."""
    buckets = {name: given.sizes for name, given in dims.items() if isinstance(given, Buckets)}
    if (count := math.prod(map(len, buckets.values()))) > MAX_BUCKETS:
        raise ArgumentError(
            f"dims gives {count} combinations of buckets; the most is {MAX_BUCKETS}, since each has kernels and a "
            "context of its own. Use fewer sizes, with pad."
        )
    whole = {
        name: (given.min, given.sizes[len(given.sizes) // 2], given.sizes[-1])
        if name in buckets
        else _bounds(name, given)
        for name, given in dims.items()
    }
    names = sorted(buckets)
    combinations = itertools.product(*(buckets[name] for name in names))
    fixed = [
        whole | {name: (size,) * 3 for name, size in zip(names, sizes, strict=True)} for sizes in combinations
    ]
    return [whole, *(profile for profile in fixed if profile != whole)]


def parse_dims(dims: Any) -> list[dict[str, Bounds]]:
    """The bounds of each named axis, for each profile. Raises ArgumentError."""
    listed = [{}] if dims is None else dims if isinstance(dims, list | tuple) else [dims]
    if not all(
        isinstance(sizes, Mapping) and all(isinstance(name, str) for name in sizes) for sizes in listed
    ):
        raise ArgumentError(
            f"dims is {dims!r}; it maps the axes' names to sizes, as in {{'batch': (1, 8, 32)}}"
        )
    return [profile for sizes in listed for profile in _profiles_of(sizes)] or [{}]


def _formula(name: str) -> ast.expr | None:
    """For a name such as `past + 1`."""
    try:
        tree = ast.parse(name.strip(), mode="eval").body
    except (SyntaxError, ValueError, RecursionError):
        return None
    parts = list(ast.walk(tree))
    if any(isinstance(part, ast.Constant) and type(part.value) is not int for part in parts):
        return None
    plain = all(
        isinstance(part, (ast.BinOp, ast.Name, ast.Load, ast.Constant, *_OPERATORS)) for part in parts
    )
    # `batch-size` is one name.
    return tree if plain and isinstance(tree, ast.BinOp) and not name.replace("-", "").isalpha() else None


def terms_of(name: str) -> list[str]:
    """The names that `dims` must give for an axis."""
    formula = _formula(name)
    return (
        [name] if formula is None else [part.id for part in ast.walk(formula) if isinstance(part, ast.Name)]
    )


def _evaluate(formula: ast.expr, sizes: Mapping[str, int]) -> int:
    if isinstance(formula, ast.BinOp):
        return _OPERATORS[type(formula.op)](_evaluate(formula.left, sizes), _evaluate(formula.right, sizes))
    return sizes[formula.id] if isinstance(formula, ast.Name) else int(ast.literal_eval(formula))


def size_of(name: str, sizes: Mapping[str, int]) -> int | None:
    """That of the axis `name`, if `sizes` has it or all of its terms."""
    formula = _formula(name)
    if name in sizes or formula is None:
        return sizes.get(name)
    try:
        return _evaluate(formula, sizes)
    except (KeyError, ZeroDivisionError):
        return None


def axis_names(axes: Axes) -> list[str]:
    """Those of the axes that vary, in order of first use."""
    varying = (
        (own, index) for own in axes.values() for index, size in enumerate(own) if isinstance(size, str)
    )
    return list(dict.fromkeys(filter(None, (axis_name(own, index) for own, index in varying))))


def format_axes(axes: Sequence[int | str]) -> str:
    return f"({', '.join(str(size) or '-1' for size in axes)})"


def _range_from(axes: Sequence[int | str], dims: Mapping[str, Bounds]) -> Range | None:
    shapes = []
    for bound in range(3):
        sizes = {name: bounds[bound] for name, bounds in dims.items()}
        shape = [
            size if isinstance(size, int) else size_of(axis_name(axes, index) or "", sizes)
            for index, size in enumerate(axes)
        ]
        if None in shape:
            return None
        shapes.append(tuple(size or 0 for size in shape))
    return Range(*shapes)


def _missing(axes: Axes, dims: Mapping[str, Bounds]) -> SignatureError:
    names = [term for name in axis_names(axes) if name not in dims for term in terms_of(name)]
    names = [name for name in dict.fromkeys(names) if name not in dims]
    unnamed = [
        name
        for name, own in axes.items()
        if any(isinstance(size, str) and axis_name(own, index) is None for index, size in enumerate(own))
    ]
    first, *others = axes
    message = f"the network's input {first!r} has the shape {format_axes(axes[first])}"
    message += "".join(f", {name!r} has {format_axes(axes[name])}" for name in others)
    message += f"; give {'each its' if others else 'its'} Range in inputs"
    if names:
        message += f", or give dims={{{', '.join(f'{name!r}: (min, opt, max)' for name in names)}}}"
    if names and unnamed:
        message += f" and a Range for {', '.join(map(repr, unnamed))}, where an axis has no name"
    return SignatureError(message, kind="missing_sizes")


def _resolve(axes: Axes, inputs: Profile, dims: Mapping[str, Bounds]) -> Profile:
    known = dict.fromkeys(term for name in axis_names(axes) for term in (*terms_of(name), name))
    if unknown := [name for name in dims if name not in known]:
        have = (
            f"the axes that vary are {', '.join(map(repr, known))}"
            if known
            else "no axis of that name varies"
        )
        listed = ", ".join(f"{name!r} {format_axes(own)}" for name, own in axes.items())
        raise SignatureError(f"dims gives {unknown[0]!r}, but {have}; the inputs are {listed}")
    if unused := unmatched(inputs, axes):
        raise SignatureError(
            f"inputs declares {unused[0]!r}, but the network's inputs are {', '.join(map(repr, axes))}"
        )
    profile, missing = {name: bounds for name, bounds in inputs.items() if name in axes}, {}
    for name, own in axes.items():
        if name in profile or all(isinstance(size, int) for size in own):
            continue
        if bounds := by_pattern(inputs, name) or _range_from(own, dims):
            profile[name] = bounds
        else:
            missing[name] = own
    if missing:
        raise _missing(missing, dims)
    return profile


def resolve_profiles(
    axes: Axes, inputs: Sequence[Profile], dims: Sequence[Mapping[str, Bounds]]
) -> list[Profile]:
    """Each input takes its own entry in `inputs`, else a pattern's, else the sizes in `dims`.

    Raises SignatureError for a name that the inputs lack, or with every size that is missing.
    """
    count = max(len(inputs), len(dims))
    if {len(inputs), len(dims)} - {1, count}:
        raise ArgumentError(
            f"inputs has {len(inputs)} profiles and dims has {len(dims)}; give as many, or one. Buckets count as one "
            "for each combination, and one for their range."
        )
    return [_resolve(axes, inputs[index % len(inputs)], dims[index % len(dims)]) for index in range(count)]

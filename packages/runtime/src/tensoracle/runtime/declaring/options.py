"""What a caller declares about an engine. The core validates the values."""

import numbers
import operator
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Required, TypedDict

from numpy.typing import ArrayLike, DTypeLike

from tensoracle.core import ArgumentError, _native
from tensoracle.core.weights import PathLike

Shape = tuple[int, ...]


def as_shape(shape: Any, what: str) -> Shape:
    try:
        sizes = tuple(operator.index(size) for size in shape)
    except TypeError:
        raise ArgumentError(f"{what} is {shape!r}; a shape is a tuple of integers") from None
    if any(abs(size) >> 63 for size in sizes):
        raise ArgumentError(f"{what} is {sizes}, which is too large")
    return sizes


@dataclass(frozen=True)
class Range:
    """The shapes that an input may take: from `min` to `max` on each axis. TensorRT tunes for `opt`."""

    min: Shape
    opt: Shape
    max: Shape

    def __post_init__(self) -> None:
        for bound in ("min", "opt", "max"):
            object.__setattr__(self, bound, as_shape(getattr(self, bound), f"a Range's {bound}"))


@dataclass(frozen=True, init=False)
class Buckets:
    """Sizes of one axis, for `dims`. The engine runs each combination of them as fast as a fixed shape.

    It also takes every size from `min` to the largest: padded to the next bucket if the execution has `pad`, and
    otherwise as a range does.
    """

    sizes: tuple[int, ...]
    min: int

    def __init__(self, *sizes: int, min: int = 1) -> None:
        try:
            lowest, *ordered = as_shape((min, *sorted(set(sizes))), "")
        except (ArgumentError, TypeError):
            lowest, ordered = 0, []
        if not ordered or not 0 <= lowest <= ordered[0] or not ordered[0]:
            raise ArgumentError(
                f"Buckets has the sizes {sizes!r} and min={min!r}; give positive integers, none below min, as in "
                "Buckets(1, 8, 32)"
            )
        object.__setattr__(self, "sizes", tuple(ordered))
        object.__setattr__(self, "min", lowest)


@dataclass(frozen=True)
class TensorSpec:
    """An input's or output's type and shape. In `io=`, None leaves either open, and -1 or None one size."""

    dtype: DTypeLike | None = None
    shape: Sequence[int | None] | None = None


@dataclass(frozen=True)
class Sample:
    """Inputs, and the outputs that they must give: `abs(found - expected) <= atol + rtol * abs(expected)`."""

    inputs: Mapping[str, ArrayLike]
    outputs: Mapping[str, ArrayLike]
    atol: float = 0.0
    rtol: float = 0.0


Inputs = Mapping[str, Range | Sequence[int]]
Dims = Mapping[str, int | tuple[int, int, int] | Buckets]
Profile = Mapping[str, Range]
DeclaredIo = Mapping[str, TensorSpec | tuple[DTypeLike, Sequence[int | None]] | DTypeLike]


class EngineOptions(TypedDict, total=False):
    """The keyword arguments of `open_engine` and `build_engine`. docs/python-api.md describes each."""

    name: Required[str]
    graph_version: str | None
    params: Mapping[str, object] | None
    weights: PathLike | Iterable[PathLike] | None
    graph_files: PathLike | Iterable[PathLike] | None
    plugins: PathLike | Iterable[PathLike] | None
    kernels: PathLike | Iterable[PathLike] | None
    inputs: Inputs | Sequence[Inputs] | None
    dims: Dims | Sequence[Dims] | None
    io: DeclaredIo | None
    samples: Sequence[Sample] | None
    verify: bool | Mapping[str, ArrayLike] | Sequence[Mapping[str, ArrayLike]] | None
    tolerance: float | Mapping[str, float] | None
    tune: bool | str | None
    workspace_limit: int | None
    optimization_level: int | None
    tf32: bool
    compute_capabilities: Sequence[int] | None
    refittable: bool
    version_compatible: bool
    exclude_lean_runtime: bool
    hardware_compatibility: Literal["ampere_plus", "same_compute_capability"] | None
    device: int | None
    cache_dir: PathLike | None
    cache_layers: PathLike | Iterable[PathLike] | None
    force_rebuild: bool
    no_build: bool | None
    check_graph: bool | None
    lock_timeout: float | None
    remote: PathLike | Literal[False] | None
    push: bool | None


# The options that reach the core as they are.
PLAIN_OPTIONS: dict[str, tuple[type, str]] = {
    **dict.fromkeys(("name", "graph_version", "hardware_compatibility"), (str, "a string")),
    **dict.fromkeys(
        (
            "tf32",
            "refittable",
            "version_compatible",
            "exclude_lean_runtime",
            "force_rebuild",
            "no_build",
            "check_graph",
        ),
        (bool, "True or False"),
    ),
    **dict.fromkeys(("workspace_limit", "optimization_level", "device"), (numbers.Integral, "an integer")),
    "lock_timeout": (numbers.Real, "a number of seconds"),
    "compute_capabilities": (Sequence, "a list of integers such as [86, 89]"),
}


def plain_option(name: str, value: Any) -> Any:
    kind, description = PLAIN_OPTIONS[name]
    if value is not None and not isinstance(value, kind):
        raise ArgumentError(f"{name} is {value!r}; it must be {description}")
    return None if value == float("inf") else value


def is_on(options: Mapping[str, Any], name: str) -> bool:
    """For a flag that an environment variable sets where the caller does not."""
    variable, given = f"TENSORACLE_{name.upper()}", options.get(name)
    return bool(_native.read_flag(variable, os.environ.get(variable) or "0") if given is None else given)


def named(mapping: object, what: str) -> Mapping[str, Any]:
    if not isinstance(mapping, Mapping) or not all(isinstance(name, str) for name in mapping):
        raise ArgumentError(
            f"{what} must be a mapping with tensor names as keys, not {type(mapping).__name__}"
        )
    return mapping


def _range(name: str, shapes: object) -> Range:
    if isinstance(shapes, Range):
        return shapes
    shape = as_shape(shapes, f"input {name!r}, which is not a Range,")
    return Range(shape, shape, shape)


def parse_profiles(inputs: object) -> list[Profile]:
    """`inputs=` as one or more profiles."""
    listed = inputs if inputs and isinstance(inputs, list | tuple) else [inputs or {}]
    return [{name: _range(name, shapes) for name, shapes in named(own, "inputs").items()} for own in listed]


def check_keywords(given: Mapping[str, Any]) -> None:
    """Raises TypeError for an unknown or missing keyword, as a function with these parameters would."""
    if unknown := given.keys() - EngineOptions.__annotations__.keys():
        raise TypeError(
            f"unexpected keyword argument {min(unknown)!r}; the options are {', '.join(EngineOptions.__annotations__)}"
        )
    if "name" not in given:
        raise TypeError("missing the keyword argument 'name'")

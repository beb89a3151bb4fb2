"""Values for the inputs of an ONNX model, where the caller gives none to check it on."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from tensoracle.core.dtypes import numpy_dtype
from tensoracle.runtime.declaring.options import Shape
from tensoracle.runtime.declaring.ports import Port
from tensoracle.runtime.graphs.made_up import Values

# What each further attempt tries, for a model that refuses the first: the bounds of its floats and of its integers.
_FURTHER_BOUNDS = (((0.1, 0.9), (0, 1)), ((0.1, 0.9), (1, 1)), ((1, 2), (0, 0)), ((1, 2), (2, 16)))
ATTEMPTS = 1 + len(_FURTHER_BOUNDS)


class Role(Protocol):
    """What the model does with an input. The converter finds it."""

    @property
    def is_positive(self) -> bool: ...
    @property
    def table_size(self) -> int | None: ...
    @property
    def is_written_to(self) -> bool: ...


@dataclass(frozen=True)
class MadeUpPort:
    """How one input's values are made."""

    dtype: str
    distribution: Literal["normal", "uniform", "distinct", "fixed"]
    """Integers that are "distinct" differ along every axis, as far as the bounds allow."""
    numbers: tuple[float, ...] = ()
    """The least and the greatest value; for "fixed", the values themselves, which repeat."""


def _make_up(port: MadeUpPort, shape: Shape, random: "np.random.Generator") -> NDArray[Any]:
    dtype = numpy_dtype(port.dtype)
    if port.distribution == "fixed":
        return np.resize(np.array(port.numbers, dtype), shape)
    if port.distribution == "normal":
        return np.asarray(random.standard_normal(shape, np.float32), dtype)
    low, high = port.numbers
    if "float" in port.dtype:
        # By way of float32, which is what an engine sees of a float64 input.
        return np.asarray(low + (high - low) * random.random(shape, np.float32), np.float32).astype(dtype)
    low, count = int(low), int(high - low) + 1
    if port.distribution == "distinct":
        return np.asarray(low + (sum(np.indices(shape, sparse=True)) + random.integers(count)) % count, dtype)
    return np.asarray(random.integers(low, low + count, shape), dtype)


def values_of(port: MadeUpPort) -> Values:
    is_ordered = port.distribution == "distinct" or (port.distribution == "fixed" and len(port.numbers) > 1)
    return Values(functools.partial(_make_up, port), is_ordered)


def _first_choice(port: Port, role: Role | None) -> MadeUpPort:
    is_positive = role is not None and role.is_positive
    if "float" in port.dtype:
        return (
            MadeUpPort(port.dtype, "uniform", (0.5, 1.5)) if is_positive else MadeUpPort(port.dtype, "normal")
        )
    if role is not None and role.table_size and port.dtype in ("int32", "int64"):
        return MadeUpPort(
            port.dtype, "distinct" if role.is_written_to else "uniform", (0, role.table_size - 1)
        )
    # Bytes are pixels. Most tables have the rows 0 and 1.
    return MadeUpPort(port.dtype, "uniform", (is_positive, 255 if port.dtype == "uint8" else 1 + is_positive))


def choose(port: Port, roles: Mapping[str, Role], attempt: int) -> MadeUpPort:
    """The values to try on one of the ATTEMPTS, which count from 0."""
    if "mask" in port.name.lower():
        return MadeUpPort(port.dtype, "fixed", (1,))
    role = roles.get(port.name)
    if not attempt or port.dtype in ("bool", "uint8"):
        return _first_choice(port, role)
    floats, integers = _FURTHER_BOUNDS[attempt - 1]
    # A division of integers by zero would end the process.
    least = int(role is not None and role.is_positive)
    return MadeUpPort(
        port.dtype, "uniform", floats if "float" in port.dtype else tuple(max(least, one) for one in integers)
    )

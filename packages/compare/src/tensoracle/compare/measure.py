"""The measurements of one pair of arrays."""

import math
from dataclasses import dataclass
from typing import Any

from tensoracle.compare.operand import Operand, borrow
from tensoracle.core import ArgumentError, _native


@dataclass(frozen=True)
class Element:
    """One position, and the exact value that each side has there."""

    index: tuple[int, ...]
    candidate: float | int | bool
    reference: float | int | bool

    def __str__(self) -> str:
        return f"{list(self.index)}: {self.candidate!r}, reference {self.reference!r}"


@dataclass(frozen=True, kw_only=True)
class OutputComparison:
    """How far a candidate is from a reference. A field that does not apply, or is undefined, is None."""

    shape: tuple[int, ...]
    candidate_dtype: str
    reference_dtype: str
    element_count: int
    candidate_nonfinite_count: int = 0
    reference_nonfinite_count: int = 0
    matching_nonfinite_count: int = 0
    """The pairs that `allow_matching_nonfinite` accepted."""
    max_absolute_error: float | None = None
    relative_l2_error: float | None = None
    cosine_similarity: float | None = None
    outside_tolerance_count: int | None = None
    outside_tolerance_fraction: float | None = None
    mismatch_count: int | None = None
    mismatch_fraction: float | None = None
    worst: Element | None = None
    """The first element with the largest absolute error; None if that is zero."""
    first_mismatch: Element | None = None
    """The first element outside the tolerance, or the first integer or boolean that differs."""
    first_nonfinite: Element | None = None
    """The first NaN or infinity that was not accepted."""


def checked_limit(value: Any, name: str, lowest: float = 0, highest: float = math.inf) -> float:
    """`value` as a float. Raises ArgumentError unless it is a finite number within the bounds."""
    try:
        number = math.nan if isinstance(value, str | bytes | bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not (math.isfinite(number) and lowest <= number <= highest):
        bounds = "and not negative" if highest == math.inf else f"from {lowest} to {highest}"
        raise ArgumentError(f"{name} is {value!r}; it must be a finite number, {bounds}")
    return number


def checked_tolerance(atol: float | None, rtol: float | None) -> tuple[float, float] | None:
    """Both tolerances or neither. Raises ArgumentError otherwise."""
    if atol is None and rtol is None:
        return None
    if atol is None or rtol is None:
        given, missing = ("rtol", "atol") if atol is None else ("atol", "rtol")
        raise ArgumentError(f"{given} was given without {missing}; give both (one may be 0) or neither")
    return checked_limit(atol, "atol"), checked_limit(rtol, "rtol")


def checked_threads(threads: int | None) -> int:
    """The core's spelling of a number of threads. Raises ArgumentError unless it is None or positive."""
    if threads is None:
        return 0
    if not isinstance(threads, int) or not 0 < threads < 2**31:
        raise ArgumentError(f"threads is {threads!r}; it must be a positive integer")
    return threads


def compare_outputs(
    candidate: Any,
    reference: Any,
    *,
    atol: float | None = None,
    rtol: float | None = None,
    allow_matching_nonfinite: bool = False,
    threads: int | None = None,
) -> OutputComparison:
    """Measures how far `candidate` is from `reference`, in float64 or, for integers, exactly.

    Each is a NumPy array, or any DLPack array on the host or a GPU. An element is within tolerance if
    `abs(c - r) <= atol + rtol * abs(r)`. A NaN or infinity makes the measurements None, unless
    `allow_matching_nonfinite` is set and the other side has the same one there.

    Raises ArgumentError, a ValueError, unless both have one non-empty shape and one kind (floating, integer
    or boolean), and the tolerances are both None or both finite and not negative.
    """
    tolerance = checked_tolerance(atol, rtol)
    pair = borrow(candidate, "candidate"), borrow(reference, "reference")
    return measure(*pair, tolerance, allow_matching_nonfinite, checked_threads(threads))


def measure(
    candidate: Operand,
    reference: Operand,
    tolerance: tuple[float, float] | None,
    allow_matching_nonfinite: bool,
    threads: int,
) -> OutputComparison:
    if candidate.shape != reference.shape:
        raise ArgumentError(
            f"the candidate has shape {candidate.shape} and the reference {reference.shape}; "
            "they must be the same, since nothing is broadcast"
        )
    raw = _native.compare_arrays(
        candidate.array, reference.array, tolerance, bool(allow_matching_nonfinite), threads
    )
    floating = "float" in reference.dtype
    count = raw.mismatch_count if raw.mismatch_count >= 0 else None
    fraction = None if count is None else count / raw.element_count
    return OutputComparison(
        shape=reference.shape,
        candidate_dtype=candidate.dtype,
        reference_dtype=reference.dtype,
        element_count=raw.element_count,
        candidate_nonfinite_count=raw.candidate_nonfinite_count,
        reference_nonfinite_count=raw.reference_nonfinite_count,
        matching_nonfinite_count=raw.matching_nonfinite_count,
        max_absolute_error=_defined(raw.max_absolute_error),
        relative_l2_error=_defined(raw.relative_l2_error),
        cosine_similarity=_defined(raw.cosine_similarity),
        outside_tolerance_count=count if floating else None,
        outside_tolerance_fraction=fraction if floating else None,
        mismatch_count=None if floating else count,
        mismatch_fraction=None if floating else fraction,
        worst=_element(raw.worst, candidate, reference),
        first_mismatch=_element(raw.first_mismatch, candidate, reference),
        first_nonfinite=_element(raw.first_nonfinite, candidate, reference),
    )


def _defined(value: float) -> float | None:
    return None if math.isnan(value) else value


def _element(raw: _native.ComparedElement, candidate: Operand, reference: Operand) -> Element | None:
    if (rest := raw.index) < 0:
        return None
    index = []
    for length in reversed(reference.shape):
        rest, position = divmod(rest, length)
        index.append(position)
    return Element(
        tuple(reversed(index)),
        _value(candidate.dtype, raw.candidate, raw.candidate_integer),
        _value(reference.dtype, raw.reference, raw.reference_integer),
    )


def _value(dtype: str, real: float, integer: int) -> float | int | bool:
    if "float" in dtype:
        return real
    return bool(integer) if dtype == "bool" else integer % 2**64 if dtype == "uint64" else integer

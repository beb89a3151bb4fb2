"""Mappings of named outputs, each judged by its own tolerance."""

from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from tensoracle.compare.measure import OutputComparison, checked_threads, checked_tolerance, measure
from tensoracle.compare.operand import borrow
from tensoracle.compare.tolerance import Tolerance, failures
from tensoracle.compare.unread import UnreadFile
from tensoracle.core import ArgumentError


@dataclass(frozen=True)
class Verdict:
    """One output's result. `comparison` is None if the pair is empty, or cannot be compared."""

    comparison: OutputComparison | None
    tolerance: Tolerance
    failures: tuple[str, ...]

    @property
    def passed(self) -> bool:
        return not self.failures


@dataclass(frozen=True)
class NamedComparison:
    """The verdicts for the names on both sides, in the reference's order, and the other names."""

    outputs: Mapping[str, Verdict]
    only_in_candidate: tuple[str, ...]
    only_in_reference: tuple[str, ...]
    allow_missing: bool = False
    unread: tuple[UnreadFile, ...] = ()
    """The files in compared folders that were not read."""
    allow_unread: bool = False

    @property
    def doubts(self) -> tuple[UnreadFile, ...]:
        """The unread files that prevent a pass."""
        return tuple(
            one for one in self.unread if not self.allow_unread and one.prevents_pass(self.allow_missing)
        )

    @property
    def passed(self) -> bool:
        """Whether something was compared, all of it passed, and nothing is missing or in doubt unless allowed."""
        if self.doubts:
            return False
        if not self.allow_missing and (self.only_in_candidate or self.only_in_reference):
            return False
        return bool(self.outputs) and all(verdict.passed for verdict in self.outputs.values())

    def __bool__(self) -> bool:
        # Otherwise `assert compare_named_outputs(...)` could never fail.
        return self.passed


def judge(
    candidate: Any, reference: Any, limits: Tolerance, allow_matching_nonfinite: bool, threads: int
) -> Verdict:
    """Measures a pair and applies the limits. A pair that cannot be compared fails, with the reason."""
    try:
        first, second = borrow(candidate, "candidate"), borrow(reference, "reference")
        # An output such as a list of detections may rightly be empty on both sides.
        if first.shape == second.shape and 0 in first.shape:
            return Verdict(None, limits, ())
        tolerance = checked_tolerance(limits.atol, limits.rtol)
        measured = measure(first, second, tolerance, allow_matching_nonfinite, threads)
    except ArgumentError as error:
        return Verdict(None, limits, (str(error),))
    return Verdict(measured, limits, tuple(failures(measured, limits)))


def choose_tolerances(
    names: list[str], default: Tolerance, tolerances: Mapping[str, Tolerance]
) -> dict[str, Tolerance]:
    """For each name its own entry, else the first pattern that matches it, else the default."""
    for pattern, tolerance in tolerances.items():
        if not isinstance(tolerance, Tolerance):
            raise ArgumentError(f"the tolerance for {pattern!r} is {tolerance!r}; pass Tolerance(atol, rtol)")
        if pattern not in names and not any(fnmatchcase(str(name), pattern) for name in names):
            known = ", ".join(map(repr, names[:8])) + (", ..." if len(names) > 8 else "")
            raise ArgumentError(f"there is a tolerance for {pattern!r}, but no such output among {known}")
    return {
        name: tolerances.get(name)
        or next(
            (limits for pattern, limits in tolerances.items() if fnmatchcase(str(name), pattern)), default
        )
        for name in names
    }


def default_tolerance(atol: float | None, rtol: float | None, tolerance: Tolerance | None) -> Tolerance:
    if tolerance is None:
        return Tolerance(atol, rtol)
    if atol is not None or rtol is not None:
        raise ArgumentError("give either atol and rtol, or tolerance=Tolerance(atol, rtol, ...), not both")
    if not isinstance(tolerance, Tolerance):
        raise ArgumentError(f"tolerance is {tolerance!r}; pass a Tolerance, or a mapping as tolerances=")
    return tolerance


def compare_named_outputs(
    candidate: Mapping[str, Any],
    reference: Mapping[str, Any],
    *,
    atol: float | None = None,
    rtol: float | None = None,
    tolerance: Tolerance | None = None,
    tolerances: Mapping[str, Tolerance] | None = None,
    allow_matching_nonfinite: bool = False,
    allow_missing: bool = False,
    threads: int | None = None,
) -> NamedComparison:
    """Compares the arrays of two mappings, one pair at a time.

    `tolerances` maps a name, or a pattern such as "hidden.*", to its limits. The other outputs get `atol` and
    `rtol`, or `tolerance`. Different shapes or kinds fail that output and do not stop the rest.

    Raises ArgumentError for bad limits, and for an entry of `tolerances` that matches no name.
    """
    for side, outputs in (("candidate", candidate), ("reference", reference)):
        if not isinstance(outputs, Mapping):
            raise ArgumentError(f"the {side} is a {type(outputs).__name__}; pass a mapping of name to array")
    # Names are listed once: asking a lazy mapping whether it has one may read the array.
    left, right = dict.fromkeys(candidate), dict.fromkeys(reference)
    limits = choose_tolerances(list(right | left), default_tolerance(atol, rtol, tolerance), tolerances or {})
    workers = checked_threads(threads)
    return NamedComparison(
        {
            name: judge(candidate[name], reference[name], limits[name], allow_matching_nonfinite, workers)
            for name in right
            if name in left
        },
        only_in_candidate=tuple(name for name in left if name not in right),
        only_in_reference=tuple(name for name in right if name not in left),
        allow_missing=allow_missing,
    )

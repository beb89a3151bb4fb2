"""An assertion for tests."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tensoracle.compare.named import compare_named_outputs, default_tolerance, judge
from tensoracle.compare.report import explain, problems
from tensoracle.compare.tolerance import Tolerance
from tensoracle.core import ArgumentError


def _exact_unless_limited(tolerance: Tolerance) -> Tolerance:
    if isinstance(tolerance, Tolerance) and not tolerance.limits_floats:
        return replace(tolerance, atol=0, rtol=0)
    return tolerance


def assert_outputs_close(
    candidate: Any,
    reference: Any,
    *,
    atol: float | None = None,
    rtol: float | None = None,
    tolerance: Tolerance | None = None,
    tolerances: Mapping[str, Tolerance] | None = None,
    allow_matching_nonfinite: bool = False,
    allow_missing: bool = False,
) -> None:
    """Raises AssertionError unless two arrays, or two mappings of them, agree within the limits.

    The arguments are those of `compare_named_outputs`. An output with no limits must be equal.
    """
    __tracebackhide__ = True
    default = _exact_unless_limited(default_tolerance(atol, rtol, tolerance))
    if isinstance(candidate, Mapping) or isinstance(reference, Mapping):
        result = compare_named_outputs(
            candidate,
            reference,
            tolerance=default,
            tolerances={name: _exact_unless_limited(limits) for name, limits in (tolerances or {}).items()},
            allow_matching_nonfinite=allow_matching_nonfinite,
            allow_missing=allow_missing,
        )
        if not result.passed:
            raise AssertionError("\n".join(["the outputs are not close", *problems(result)]))
    elif tolerances:
        raise ArgumentError("tolerances= is for mappings of named outputs; pass tolerance= for two arrays")
    elif not (verdict := judge(candidate, reference, default, allow_matching_nonfinite, 0)).passed:
        raise AssertionError("\n".join(["the output is not close", *explain(verdict)]))

"""The limits that a caller sets, and whether a measurement meets them."""

from dataclasses import KW_ONLY, dataclass

from tensoracle.compare.measure import OutputComparison, checked_limit, checked_tolerance


@dataclass(frozen=True)
class Tolerance:
    """Limits for one output. Whatever they are, a NaN or infinity that was not accepted fails.

    `atol` and `rtol` come together. `max_outside_fraction` is the share of elements that may lie outside
    them or, for integers and booleans, differ. Raises ArgumentError for a value out of range.
    """

    atol: float | None = None
    rtol: float | None = None
    _: KW_ONLY
    max_outside_fraction: float = 0.0
    max_relative_l2: float | None = None
    min_cosine: float | None = None

    def __post_init__(self) -> None:
        atol, rtol = checked_tolerance(self.atol, self.rtol) or (None, None)
        fraction = checked_limit(self.max_outside_fraction, "max_outside_fraction", 0, 1)
        numbers = {"atol": atol, "rtol": rtol, "max_outside_fraction": fraction}
        if self.max_relative_l2 is not None:
            numbers["max_relative_l2"] = checked_limit(self.max_relative_l2, "max_relative_l2")
        if self.min_cosine is not None:
            numbers["min_cosine"] = checked_limit(self.min_cosine, "min_cosine", -1, 1)
        for name, number in numbers.items():
            object.__setattr__(self, name, number)

    @property
    def limits_floats(self) -> bool:
        """False if any finite floating values would pass."""
        return (self.atol, self.max_relative_l2, self.min_cosine) != (None, None, None)


def failures(measured: OutputComparison, limits: Tolerance) -> list[str]:
    """A sentence for each limit that is not met. `measured` must come from the limits' atol and rtol."""
    if measured.first_nonfinite:
        accepted = measured.matching_nonfinite_count
        return [
            f"NaN or infinity: {measured.candidate_nonfinite_count - accepted:,} in the candidate, "
            f"{measured.reference_nonfinite_count - accepted:,} in the reference; "
            f"the first at {measured.first_nonfinite}"
        ]
    found = []
    exact = measured.mismatch_count is not None
    count = measured.mismatch_count or measured.outside_tolerance_count or 0
    if (fraction := count / measured.element_count) > limits.max_outside_fraction:
        fault = "differ" if exact else f"are outside atol={limits.atol:g}, rtol={limits.rtol:g}"
        allowed = f", {100 * limits.max_outside_fraction:.3g}% allowed" if limits.max_outside_fraction else ""
        found.append(
            f"{count:,} of {measured.element_count:,} elements ({100 * fraction:.3g}%{allowed}) {fault}; "
            f"the first at {measured.first_mismatch}"
        )
    # Equal tensors meet any limit, even all-zero ones, whose ratios are undefined.
    if exact or measured.max_absolute_error == 0:
        return found
    if limits.max_relative_l2 is not None:
        if measured.relative_l2_error is None:
            found.append("the reference is all zeros and the candidate is not, so no relative error is small")
        elif measured.relative_l2_error > limits.max_relative_l2:
            found.append(
                f"relative L2 error {measured.relative_l2_error:.6g} is above {limits.max_relative_l2}"
            )
    if limits.min_cosine is not None:
        if measured.cosine_similarity is None:
            found.append("one side is all zeros and the other is not, so they have no cosine similarity")
        elif measured.cosine_similarity < limits.min_cosine:
            found.append(f"cosine similarity {measured.cosine_similarity:.10g} is below {limits.min_cosine}")
    return found

"""Results as text and as JSON."""

import math
from dataclasses import asdict
from typing import Any

from tensoracle.compare.named import NamedComparison, Verdict
from tensoracle.core import text_table
from tensoracle.core.terminal import printable


def _number(value: float | None, spec: str = ".3g") -> str:
    return "-" if value is None else format(value, spec)


def explain(verdict: Verdict) -> list[str]:
    """Indented lines: why an output failed, and what was measured."""
    lines = list(verdict.failures)
    if measured := verdict.comparison:
        if measured.worst:
            lines.append(f"the largest error is at {measured.worst}")
        facts = f"{measured.candidate_dtype} against {measured.reference_dtype}, shape {measured.shape}"
        if measured.max_absolute_error is not None:
            facts += (
                f": max error {measured.max_absolute_error:.3g}, "
                f"relative L2 {_number(measured.relative_l2_error)}, "
                f"cosine {_number(measured.cosine_similarity, '.8f')}"
            )
        lines.append(facts)
    return [f"  {printable(line)}" for line in lines]


def problems(result: NamedComparison) -> list[str]:
    """Lines for each output that failed, and for the names on one side only."""
    lines = []
    for name, verdict in result.outputs.items():
        if not verdict.passed:
            lines += [f"{printable(str(name))}:", *explain(verdict)]
    for side, names in (("candidate", result.only_in_candidate), ("reference", result.only_in_reference)):
        if names:
            lines.append(printable(f"only in the {side}: {', '.join(map(str, names))}"))
    lines += [printable(f"not read: {one.name} ({one.state}): {one.reason}") for one in result.unread]
    if not result.outputs:
        lines.append("no name is on both sides, so nothing was compared")
    return lines


def _outcome(verdict: Verdict) -> str:
    if not verdict.passed:
        return "FAIL"
    if verdict.comparison is None:
        return "empty"
    if verdict.comparison.worst is None:
        return "equal"
    return "ok" if verdict.tolerance.limits_floats or verdict.comparison.mismatch_count else "no limit"


def _row(name: str, verdict: Verdict) -> list[str]:
    if (measured := verdict.comparison) is None:
        return [printable(name), *"------", _outcome(verdict)]
    outside = measured.outside_tolerance_count if measured.mismatch_count is None else measured.mismatch_count
    return [
        printable(name),
        "x".join(map(str, measured.shape)) or "scalar",
        "/".join(dict.fromkeys([measured.candidate_dtype, measured.reference_dtype])),
        _number(measured.max_absolute_error),
        _number(measured.relative_l2_error),
        _number(measured.cosine_similarity, ".8f"),
        _number(outside, ","),
        _outcome(verdict),
    ]


def as_text(result: NamedComparison) -> str:
    """A table with a row for each tensor, the reasons for each failure, and a last line that sums up."""
    rows = [["tensor", "shape", "dtype", "max error", "relative L2", "cosine", "outside", "result"]]
    rows += [_row(name, verdict) for name, verdict in result.outputs.items()]
    table = text_table.table("<<<>>>><", rows)
    outcomes = [row[-1] for row in rows[1:]]
    summary = (
        f"{'PASS' if result.passed else 'FAIL'}: {len(outcomes)} compared, {outcomes.count('FAIL')} failed"
    )
    if missing := len(result.only_in_candidate) + len(result.only_in_reference):
        summary += f", {missing} on one side only"
    if result.unread:
        summary += f", {len(result.unread)} file{'s' * (len(result.unread) > 1)} not read"
        if doubts := len(result.doubts):
            summary += f" ({doubts} not the same on both sides; --allow-unread accepts that)"
    if unjudged := outcomes.count("no limit"):
        summary += f", {unjudged} only measured (set limits with --atol and --rtol)"
    sections = ["\n".join(line.rstrip() for line in table) if outcomes else "", "\n".join(problems(result))]
    return "\n\n".join(filter(None, [*sections, summary]))


def _plain(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become the strings that `float` reads."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def as_json(result: NamedComparison) -> dict[str, Any]:
    return {
        "passed": result.passed,
        "outputs": {
            name: {"passed": verdict.passed, **_plain(asdict(verdict))}
            for name, verdict in result.outputs.items()
        },
        "only_in_candidate": result.only_in_candidate,
        "only_in_reference": result.only_in_reference,
        "unread": [asdict(one) for one in result.unread],
    }

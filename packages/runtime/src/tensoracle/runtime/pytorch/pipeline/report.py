"""The table that printing a compiled pipeline gives."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from tensoracle.core.terminal import format_size, printable
from tensoracle.core.text_table import table
from tensoracle.runtime.running.engine import Engine

if TYPE_CHECKING:
    from tensoracle.runtime.pytorch.serving import Tally


@dataclass(frozen=True)
class ModuleReport:
    """What became of one module."""

    path: str
    """From the target; for the target itself, the pipeline's name."""
    engines: tuple[Engine, ...]
    """Empty if PyTorch runs it."""
    reason: str
    """Why it has no engine; or the sizes that its engines take."""
    gain: float | None
    """PyTorch's time over the engine's, on the first recorded call."""
    engine_calls: int = 0
    pytorch_calls: int = 0
    fallbacks: Mapping[str, int] = field(default_factory=dict)
    """Why calls went to PyTorch although it has an engine, with their numbers."""
    gpu_bytes: int = 0
    """Its engines' weights, and their activation memory for one thread."""


def report_of(
    tally: "Tally", engines: tuple[Engine, ...], reason: str, gain: float | None, counted: set[int]
) -> ModuleReport:
    """`counted` has the shared activation memory that earlier modules have accounted for, and gains that of these."""
    total = 0
    for engine in engines:
        memory = id(engine._activations or engine)
        total += engine.entry.weight_bytes + engine.activation_bytes * (memory not in counted)
        counted.add(memory)
    calls = tally.by_engine, tally.by_pytorch, dict(tally.reasons)
    return ModuleReport(tally.label, engines, reason, gain, *calls, total)


def _joined(reports: Sequence[ModuleReport]) -> list[ModuleReport]:
    """Like blocks with one outcome are one row, such as `layers.* (12)`."""
    groups: dict[object, list[ModuleReport]] = {}
    for report in reports:
        pattern = re.sub(r"(?<![^.])\d+(?![^.])", "*", report.path)
        groups.setdefault((pattern, bool(report.engines), report.reason, report.gain), []).append(report)
    rows = []
    for first, *others in groups.values():
        group = [first, *others]
        places = zip(*(report.path.split(".") for report in group), strict=True)
        path = ".".join(parts[0] if len(set(parts)) == 1 else "*" for parts in places)
        sums: dict[str, Any] = {
            name: sum(getattr(one, name) for one in group)
            for name in ("engine_calls", "pytorch_calls", "gpu_bytes")
        }
        rows.append(replace(first, path=f"{path} ({len(group)})", **sums) if others else first)
    return rows


def format_reports(reports: Sequence[ModuleReport]) -> str:
    rows = [("module", "runs on", "gain", "engine calls", "PyTorch calls", "GPU memory", "why, or sizes")]
    rows += [
        (
            printable(report.path),
            "engine" if report.engines else "PyTorch",
            "" if report.gain is None else f"{report.gain:.1f}x",
            str(report.engine_calls) if report.engines or report.engine_calls else "",
            str(report.pytorch_calls),
            format_size(report.gpu_bytes) if report.engines else "",
            printable(report.reason),
        )
        for report in _joined(reports)
    ]
    notes = [
        f"{printable(report.path)}: PyTorch answered {count} call{'s' * (count > 1)}, since {printable(reason)}"
        for report in reports
        for reason, count in report.fallbacks.items()
    ]
    return "\n".join([*table("<<>>>><", rows), *notes])

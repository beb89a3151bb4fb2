"""The result of `debug`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tensoracle.core.paths import PathLike
from tensoracle.runtime.debugging.findings import Findings
from tensoracle.runtime.debugging.report import report_lines
from tensoracle.runtime.declaring.extras import needs_extra


def _without_infinities(value: Any) -> Any:
    if hasattr(value, "__dataclass_fields__"):
        return _without_infinities(vars(value))
    if isinstance(value, Mapping):
        return {name: _without_infinities(item) for name, item in value.items()}
    if isinstance(value, tuple):
        return list(map(_without_infinities, value))
    if isinstance(value, Path):
        return str(value)
    return None if isinstance(value, float) and not math.isfinite(value) else value


@dataclass(frozen=True)
class Diagnosis(Findings):
    """From `debug`. Printing it gives the report of `tensoracle debug`."""

    def to_dict(self) -> dict[str, Any]:
        """For JSON, so an infinite error is None."""
        return dict(_without_infinities(self))

    def plot(self, path: PathLike) -> None:
        """Draws the error and the largest magnitude along the graph into an image file. It needs matplotlib."""
        with needs_extra("plot", "a plot"):
            from tensoracle.runtime.debugging.plot import plot_diagnosis
        plot_diagnosis(self, path)

    def __str__(self) -> str:
        return "\n".join(report_lines(self))

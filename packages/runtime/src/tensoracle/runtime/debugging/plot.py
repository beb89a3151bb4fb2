"""A picture of a diagnosis: the error and the largest magnitude along the graph."""

import math
import os

from matplotlib.figure import Figure

from tensoracle.core import ArgumentError
from tensoracle.core.paths import PathLike, user_path
from tensoracle.core.terminal import printable
from tensoracle.runtime.debugging.findings import FLOAT16_MAX, Findings

_FLOOR = 1e-8


def plot_diagnosis(diagnosis: Findings, path: PathLike) -> None:
    """Raises ArgumentError for a suffix that is not an image format."""
    figure = Figure(figsize=(11, 6), layout="constrained")
    errors, sizes = figure.subplots(2, sharex=True)
    readings, limit = diagnosis.readings, min(output.limit for output in diagnosis.outputs.values())
    finite = [one for one in readings if one.error < math.inf]
    errors.plot(
        [one.position for one in finite], [max(one.error, _FLOOR) for one in finite], ".-", linewidth=0.6
    )
    if broken := [one.position for one in readings if one.error == math.inf]:
        at_top = errors.get_xaxis_transform()
        errors.plot(broken, [0.97] * len(broken), "x", color="red", transform=at_top, label="not finite")
    errors.axhline(min(max(limit, _FLOOR), 1e8), color="black", linestyle="--", label="the outputs' limit")
    errors.set(yscale="log", ylabel="relative error")
    errors.set_title(f"{diagnosis.precision} against {diagnosis.reference}")
    sizes.plot(
        [one.position for one in readings],
        [max(one.largest, _FLOOR) for one in readings],
        ".-",
        linewidth=0.6,
    )
    sizes.axhline(FLOAT16_MAX, color="black", linestyle=":", label="the end of float16")
    sizes.set(yscale="log", ylabel="largest magnitude in the reference", xlabel="node")
    for fault in diagnosis.faults:
        label = printable(f"{fault.kind}: {(fault.module or fault.node)[-60:]}").replace("$", r"\$")
        errors.axvline(fault.position, color="red", linewidth=0.8, label=label)
        sizes.axvline(fault.position, color="red", linewidth=0.8)
    errors.legend()
    sizes.legend()
    try:
        figure.savefig(user_path(path))
    except ValueError as error:
        raise ArgumentError(f"cannot draw {os.fspath(path)!r}: {error}") from error

"""Draws the --json of bench_runtime.py or bench_rivals.py: `bench_chart.py figures.json chart.svg`."""

import json
import sys
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

COLOURS = {"floor": "#9aa5b1", "tensoracle": "#1f7a4d", "usual code": "#d9822b", "Polygraphy": "#8a5cc2"}
RIVALS = {
    "compile_module": "#1f7a4d",
    "Torch-TensorRT": "#8a5cc2",
    "torch.compile": "#d9822b",
    "eager": "#9aa5b1",
}
MEASURED_AS = {
    "floor": "floor",
    "tensoracle": "same buffers",
    "usual code": "usual",
    "Polygraphy": "Polygraphy",
}


def _panel(axes: Any, title: str, values: dict[str, float]) -> None:
    bars = axes.barh(list(values), list(values.values()), color=[(COLOURS | RIVALS)[name] for name in values])
    axes.bar_label(bars, fmt="{:,.0f}", padding=3)
    axes.set_title(title, loc="left", fontsize=10)
    axes.yaxis.set_inverted(True)
    axes.margins(x=0.22)
    axes.set_xticks([])
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def _rivals(results: dict[str, Any]) -> Figure:
    figure = Figure(figsize=(11, 3.4), layout="constrained")
    for axes, (case, own) in zip(
        figure.subplots(2, 5, sharey=True).flat, results["rivals"].items(), strict=False
    ):
        times = {name: own[name]["microseconds"] for name in RIVALS if name in own}
        _panel(axes, case.replace(":", ", batch "), times)
    return figure


def _runtime(results: dict[str, Any]) -> Figure:
    figure = Figure(figsize=(10, 4.2), layout="constrained")
    panels = iter(figure.subplots(2, 3).flat)
    start = results["startup"]["initialised"]
    milliseconds = {name: 1000 * start[name.split()[0]] for name in ("floor", "tensoracle", "usual code")}
    _panel(next(panels), "bert-base, first result, ms", milliseconds)
    for case in (case for case in results["inference"] if case["batch"] == 1 or case["model"] == "bert-base"):
        values = {name: case["latency"][key] for name, key in MEASURED_AS.items()}
        _panel(next(panels), f"{case['model']}, batch {case['batch']}, µs", values)
    return figure


def main(figures: str, chart: str) -> None:
    results = json.loads(Path(figures).read_text())
    figure = _rivals(results) if "rivals" in results else _runtime(results)
    unit = ": µs for one call in fp16" if "rivals" in results else ""
    figure.suptitle(f"{results['hardware']}{unit} (shorter is better)", fontsize=10)
    matplotlib.rcParams["svg.fonttype"] = "none"
    figure.savefig(chart, metadata={"Date": None})


if __name__ == "__main__":
    main(*sys.argv[1:])

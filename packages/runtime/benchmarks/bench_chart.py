"""Draws the figures of `bench_rivals.py --json`: `bench_chart.py figures.json chart.svg`. Needs matplotlib."""

import json
import sys
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

COLOURS = {"compile_module": "#1f7a4d", "torch.compile": "#d9822b", "Torch-TensorRT": "#8a5cc2"}


def main(figures: str, chart: str) -> None:
    results = json.loads(Path(figures).read_text())
    figure = Figure(figsize=(11, 6), layout="constrained")
    panels = figure.subplots(4, 5, sharey=True).flat
    for axes, (case, own) in zip(panels, results["rivals"].items(), strict=False):
        times = {name: own[name]["microseconds"] for name in COLOURS if name in own}
        bars = axes.barh(list(times), list(times.values()), color=[COLOURS[name] for name in times])
        axes.bar_label(bars, fmt="{:,.0f}", padding=3)
        axes.set_title(case.replace(":", ", "), loc="left", fontsize=10)
        axes.yaxis.set_inverted(True)
        axes.margins(x=0.3)
        axes.set_xticks([])
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.suptitle(
        f"{results['hardware']}, fp16: µs for one call, by model and batch (shorter is better)", fontsize=10
    )
    matplotlib.rcParams["svg.fonttype"] = "none"
    figure.savefig(chart, metadata={"Date": None})


if __name__ == "__main__":
    main(*sys.argv[1:])

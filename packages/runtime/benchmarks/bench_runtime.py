"""Measures the runtime beside the floor, usual TensorRT code and Polygraphy, and prints Markdown tables.

It needs tensoracle-runtime with a backend, the MiniLM example, safetensors, and on a GPU also torch, cuda-bindings
and Polygraphy. With no GPU it measures hashing alone.
"""

import argparse
import json
import os
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import bench_models
from bench_hashing import measure_hashing

from tensoracle.core import NoGpuError, describe_gpu
from tensoracle.runtime import active_backend

PARTS = ["hashing", "startup", "memory", "inference"]


def _table(title: str, header: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    names = list(header)
    print(f"\n### {title}\n")
    for row in [names, ["---"] * len(names), *rows]:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


def _beside(values: dict[str, float], floor: str, digits: int) -> list[str]:
    return [
        f"{value:,.{digits}f}" + ("" if name == floor else f" ({value / values[floor]:.2f}x)")
        for name, value in values.items()
    ]


def _measure(part: str, folder: Path, minilm: str) -> Any:
    if part == "hashing":
        rates = measure_hashing(folder)
        _table("Hashing 1 GiB, GB/s", rates, [_beside(rates, "hashlib", 2)])
        return rates
    from bench_inference import measure_inference
    from bench_startup import measure_startup

    if part == "startup":
        runs = {
            "initialised": {"floor": 7, "tensoracle": 7, "no version": 7, "usual": 1},
            "process": {"floor": 3, "tensoracle": 3, "no version": 3, "usual": 1},
        }
        times = measure_startup("bert", folder, runs)
        rows = [
            [label, *_beside(times[mode], "floor", 3)]
            for mode, label in (("initialised", "CUDA initialised"), ("process", "process launch"))
        ]
        _table(
            f"First result of BERT-base ({times['sizes']['plan'] / 1e6:.0f} MB plan), seconds",
            ["From", *runs["process"]],
            rows,
        )
        return times
    if part == "memory":
        found = measure_startup(
            "gibibyte_table", folder, {"memory": {"floor": 1, "tensoracle": 1, "usual": 1}}
        )
        title = f"Peak anonymous memory added by a plan of {found['sizes']['plan'] / 2**20:.0f} MiB, MiB"
        _table(title, found["memory"], [[f"{size / 2**20:.0f}" for size in found["memory"].values()]])
        return found
    models = [
        bench_models.bert(folder),
        bench_models.minilm(minilm),
        bench_models.resnet(folder),
        bench_models.one_layer(),
    ]
    cases = [case for model in models for case in measure_inference(model, folder)]
    for kind, title, floor in (
        ("latency", "One inference with synchronisation", "floor"),
        ("host", "Host time of one call", "usual"),
    ):
        lines = [[case["model"], case["batch"], *_beside(case[kind], floor, 1)] for case in cases]
        _table(f"{title}, microseconds", ["Model", "Batch", *cases[0][kind]], lines)
    return cases


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument(
        "--minilm", default="sentence-transformers/all-MiniLM-L6-v2", help="a name or a folder"
    )
    parser.add_argument("--json", type=Path, help="also write the figures here")
    arguments = parser.parse_args()
    results: dict[str, Any] = {}
    try:
        results["hardware"] = (
            f"{describe_gpu()['kind']['name']}, {active_backend().name} {active_backend().version}"
        )
        print(results["hardware"])
    except NoGpuError as error:
        print(f"Only hashing is measured: {error}", file=sys.stderr)
        arguments.only = ["hashing"]
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TENSORACLE_CACHE_DIR"] = f"{folder}/cache"
        for part in arguments.only:
            results[part] = _measure(part, Path(folder), arguments.minilm)
            if arguments.json:
                arguments.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()

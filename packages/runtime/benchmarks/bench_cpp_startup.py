"""Measures a new C++ process's time to BERT-base's first result, beside plain TensorRT, as a Markdown table.

Python builds the engine, and C++ finds it in the shared cache. It needs a GPU, CMake, and the headers of the active
backend: TENSORRT_RTX_INCLUDE_DIR or TENSORRT_INCLUDE_DIR.
"""

import json
import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import bench_models
import numpy as np
from bench_plain import write_bare_plan

from tensoracle.core import _native, describe_gpu
from tensoracle.runtime import EngineOptions, active_backend, build_engine

WAYS = ("floor", "run", "enqueue")
MODES = {"initialised": ("CUDA initialised", 7), "process": ("process launch", 3)}


def compile_program(folder: Path) -> Path:
    options = [f"-DCMAKE_PREFIX_PATH={Path(_native.__file__).parent}", "-DCMAKE_BUILD_TYPE=Release"]
    if active_backend().is_rtx and (headers := os.environ.get("TENSORRT_RTX_INCLUDE_DIR")):
        options.append(f"-DTENSORRT_INCLUDE_DIR={headers}")
    for step in (
        ["-S", str(Path(__file__).with_name("cpp")), "-B", str(folder), *options],
        ["--build", str(folder)],
    ):
        subprocess.run(["cmake", *step], check=True, stdout=2)
    return folder / "startup"


def save_engine(folder: Path) -> None:
    model = bench_models.bert(folder)
    options: EngineOptions = {**model.options, "graph_version": "1"}
    write_bare_plan(build_engine(model.graph, **options).path, folder / "bert.plan")


def main() -> None:
    print(f"{describe_gpu()['kind']['name']}, {active_backend().name} {active_backend().version}")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ["TENSORACLE_CACHE_DIR"] = str(folder / "cache")
        save_engine(folder)
        program = compile_program(folder / "build")

        def launch(way: str, mode: str) -> tuple[float, list[float]]:
            launched = time.monotonic()
            found = json.loads(subprocess.check_output([program, way, mode, name]))
            return found["end"] - (launched if mode == "process" else found["start"]), found["result"]

        expected = launch("prepare", "process")[1]
        launch("run", "process")

        def seconds(way: str, mode: str) -> float:
            elapsed, result = launch(way, mode)
            if not np.linalg.norm(np.subtract(result, expected)) < 1e-2 * np.linalg.norm(expected):
                raise RuntimeError(f"{way} gave another result")
            return elapsed

        size = (folder / "bert.plan").stat().st_size
        print(f"\n### First result of BERT-base in C++ ({size / 1e6:.0f} MB plan), seconds\n")
        print("| From | floor | tensoracle, `run` | tensoracle, `enqueue` |\n| --- | --- | --- | --- |")
        for mode, (label, runs) in MODES.items():
            turns = [[seconds(way, mode) for way in WAYS] for _ in range(runs)]
            floor, *ours = map(statistics.median, zip(*turns, strict=True))
            cells = [f"{value:.3f} ({value / floor:.2f}x)" for value in ours]
            print(f"| {label} | {floor:.3f} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()

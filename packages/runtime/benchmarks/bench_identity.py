"""What having no version adds to a hit of BERT-base, in a new process. It needs no GPU with TensorRT-RTX."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import bench_models

from tensoracle.core import Weights
from tensoracle.runtime import active_backend, build_engine

RUNS = 9


def _open(folder: Path, weights: str, version: str) -> tuple[float, float]:
    """Seconds by the clock, and of the CPU."""
    model = bench_models.bert(folder)
    active_backend()
    start = time.perf_counter(), time.process_time()
    build_engine(
        model.graph, **model.options | {"weights": folder / weights, "graph_version": version or None}
    )
    return time.perf_counter() - start[0], time.process_time() - start[1]


def _medians(folder: Path, weights: str, version: str) -> list[float]:
    _open(folder, weights, version)
    command = [sys.executable, __file__, str(folder), weights, version]
    runs = [json.loads(subprocess.check_output(command)) for _ in range(RUNS)]
    return [1000 * statistics.median(column) for column in zip(*runs, strict=True)]


def main() -> None:
    from safetensors.numpy import save_file

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ["TENSORACLE_CACHE_DIR"] = f"{name}/cache"
        bench_models.bert(folder)
        stored = Weights(folder / "bert.safetensors")
        save_file(
            {tensor: values.astype("float32") for tensor, values in stored.items()},
            folder / "fp32.safetensors",
        )
        for label, weights in (
            ("as stored", "bert.safetensors"),
            ("converted from fp32", "fp32.safetensors"),
        ):
            (wall, cpu), (no_version, its_cpu) = (_medians(folder, weights, version) for version in ("1", ""))
            added = f"{no_version - wall:.0f} ms ({its_cpu - cpu:.0f} ms of CPU time)"
            print(f"weights {label}: {wall:.0f} ms with a version; having none adds {added}")


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps(_open(Path(sys.argv[1]), *sys.argv[2:4])))
    else:
        main()

"""How listing, planning a prune and a hit depend on the size of the cache. Needs TensorRT-RTX, and no GPU."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from tensoracle.cache import Cache
from tensoracle.core import Weights, _native
from tensoracle.runtime import Entry, Range, build_engine, trt


def graph(network: Any, weights: Weights) -> None:
    x = network.add_input("x", trt.float32, (-1, 64))
    network.mark_output(network.add_activation(x, trt.ActivationType.RELU).get_output(0))


def request_probe(folder: Path) -> Entry:
    inputs = {"x": Range((1, 64), (8, 64), (64, 64))}
    return build_engine(graph, name="probe", graph_version="1", inputs=inputs, cache_dir=folder)


def fill(folder: Path, count: int) -> None:
    """One built entry, and its plan saved again under other names: building each would take minutes."""
    probe = request_probe(folder)
    plan = _native.open_entry(json.dumps({"path": str(probe.path)})).plan()
    network = json.dumps({"tensors": Cache(folder).show(probe.key).io})
    declared = {
        "graph_version": "1",
        "backend": probe.identity["backend"],
        "profiles": [probe.identity["inputs"]],
    }

    def deliver(request: _native.Request, weights: object, define_only: bool) -> None:
        request.set_network(network)
        request.set_plan(plan)

    for index in range(1, count):
        named = {"name": f"model-{index}", "cache_dir": str(folder), "force_rebuild": True}
        request = _native.Request(json.dumps(declared | named))
        request.resolve(partial(deliver, request), None)


def command(*words: str, folder: Path) -> None:
    line = [sys.executable, "-m", "tensoracle.cache", *words, "--cache-dir", str(folder)]
    # An installed package has its bytecode. Here the first run writes it, whatever the environment says.
    environment = os.environ | {
        "PYTHONDONTWRITEBYTECODE": "",
        "PYTHONPYCACHEPREFIX": str(folder.parent / "pyc"),
    }
    subprocess.run(line, stdout=subprocess.DEVNULL, check=True, env=environment)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    rounds = parser.parse_args().rounds
    cases: dict[str, tuple[Callable[..., object], int]] = {
        "`tensoracle-cache list`, whole process": (partial(command, "list"), 1),
        "`tensoracle-cache list --json`, whole process": (partial(command, "list", "--json"), 1),
        "`Cache.entries()`": (lambda folder: Cache(folder).entries(), 1),
        "`Cache.plan_prune(max_size=0)`": (lambda folder: Cache(folder).plan_prune(max_size=0), 1),
        "a hit of `build_engine`": (request_probe, 100),
    }
    with tempfile.TemporaryDirectory() as root:
        folders = {count: Path(root, str(count)) for count in (1, 1_000, 10_000)}
        for count, folder in folders.items():
            fill(folder, count)
            assert len(Cache(folder).entries()) == count
            assert not request_probe(folder).built
        print("| Fastest run | 1 entry | 1,000 | 10,000 | 10,000 against 1,000 |\n|---|---|---|---|---|")
        for label, (action, repeats) in cases.items():
            best = dict.fromkeys(folders, float("inf"))
            for count, folder in list(folders.items()) * rounds * repeats:
                start = time.perf_counter()
                action(folder=folder)
                best[count] = min(best[count], time.perf_counter() - start)
            cells = " | ".join(f"{seconds * 1000:,.2f} ms" for seconds in best.values())
            print(f"| {label} | {cells} | {best[10_000] / best[1_000]:.1f}x |")


if __name__ == "__main__":
    main()

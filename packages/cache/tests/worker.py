"""The engines that the tests build, and the other processes that they start: `worker.py ROLE ARGUMENT...`."""

import ctypes
import json
import sys
import time

import numpy as np


def scale(network, weights):
    from tensoracle.runtime import trt

    x = network.add_input("x", trt.float32, (-1, 4))
    factor = weights["factor"] if "factor" in weights else np.full((1, 4), 2, np.float32)
    constant = network.add_constant((1, 4), factor).get_output(0)
    y = network.add_elementwise(x, constant, trt.ElementWiseOperation.PROD).get_output(0)
    y.name = "y"
    network.mark_output(y)


def declaration(name, batch=8, **options):
    from tensoracle.runtime import Range

    return {"name": name, "graph_version": "1", "inputs": {"x": Range((1, 4), (2, 4), (batch, 4))}} | options


def build(name, graph=scale, **options):
    from tensoracle.runtime import build_engine

    return build_engine(graph, **declaration(name, **options))


def build_and_report(name):
    entry = build(name)
    print(json.dumps({"key": entry.key, "built": entry.built, "reason": entry.reason}))


def serve(name):
    """What production does: it has only the name."""
    from tensoracle.runtime import load_engine
    from tensoracle.runtime.backend.loaded_engine import LoadedEngine

    accepted, import_kernels = [], LoadedEngine.import_kernels

    def observed(self, saved):
        accepted.append(import_kernels(self, saved))
        return accepted[-1]

    LoadedEngine.import_kernels = observed
    with load_engine(name=name) as engine, engine.create_execution() as execution:
        y = execution.run({"x": np.arange(8, dtype=np.float32).reshape(2, 4)})["y"]
    print(json.dumps({"y": y.tolist(), "had_kernels": accepted == [True]}))


def hold(name):
    """Stays in the middle of a build until a line arrives."""

    def paused(network, weights):
        print("building", flush=True)
        sys.stdin.readline()
        scale(network, weights)

    build(name, paused, force_rebuild=True)


def write(file):
    """Stays in the middle of a write."""
    from tensoracle.core import _native

    staged = _native.StagedFile(json.loads(_native.locate_cache(None))["path"], file)
    staged.write(b"half of a file")
    print("writing", flush=True)
    sys.stdin.readline()


def churn():
    """Asks for the same few engines again and again, until it has had to build often."""
    built, deadline = [], time.monotonic() + 60
    while built.count(True) < 12 and time.monotonic() < deadline:
        built.append(build(f"model-{len(built) // 3 % 3}").built)
    print(json.dumps(built))


def unprivileged(*arguments):
    """Runs the command with no capabilities, so that permissions hold for root too."""
    from tensoracle.cache.command import main

    version_3 = 0x20080522
    assert ctypes.CDLL(None).capset((ctypes.c_uint32 * 2)(version_3, 0), (ctypes.c_uint32 * 6)()) == 0
    sys.exit(main(arguments))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])

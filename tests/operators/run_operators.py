"""Runs the onnx package's own operator tests through tensoracle, and lists those that are not right, by cause.

Each case runs in a process of its own, since TensorRT ends the process on some. With no GPU it only builds.
"""

import argparse
import collections
import json
import logging
import multiprocessing
import multiprocessing.connection
import os
import re
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases

from tensoracle.core import NoGpuError, TensoracleError
from tensoracle.runtime import build_engine, from_onnx, load_engine, trt

TARGET = 570
SECONDS_FOR_ONE = 90
# Enough calls for the last to be a replay, where the engine allows one.
CALLS = 4


def as_arrays(values):
    return [
        onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value
        for value in values
    ]


def build(path, inputs):
    """Every size is fixed at the case's own, and so are the values of each input that proves to be a shape tensor."""
    declared = {}
    while True:
        try:
            return build_engine(from_onnx(path), name="case", inputs=declared)
        except TensoracleError as error:
            wanting = re.match(r"the network's input '(.*?)' (is a shape tensor|has the shape)", str(error))
            if not wanting or wanting[1] in declared or wanting[1] not in inputs:
                raise
            array = inputs[wanting[1]]
            if wanting[2] == "has the shape":
                declared[wanting[1]] = array.shape
            elif array.dtype.kind in "iu":
                declared[wanting[1]] = tuple(array.ravel().tolist())
            else:
                raise


def difference(found, expected):
    if found.shape != expected.shape:
        return f"shape {found.shape} instead of {expected.shape}"
    # TensorRT-RTX multiplies fp32 in TF32, and has no fp64.
    tolerance = (
        {"float16": 1e-2, "bfloat16": 3e-2}.get(expected.dtype.name, 3e-3)
        if "float" in expected.dtype.name
        else 0
    )
    found, expected = found.astype(np.float64), expected.astype(np.float64)
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    right = np.isclose(found, expected, rtol=tolerance, atol=tolerance * min(scale, 1), equal_nan=True)
    return "" if right.all() else f"{np.count_nonzero(~right)} of {right.size} elements"


def judge(case, folder, report):
    """Reports (outcome, detail) for each step reached, so that a crash is put down to the right one."""
    given, expected = map(as_arrays, case.data_sets[0])
    if not all(isinstance(value, np.ndarray | np.generic) for value in [*given, *expected]):
        return report("not built", "sequences and optional values")
    inputs = {
        tensor.name: np.asarray(value) for tensor, value in zip(case.model.graph.input, given, strict=False)
    }
    onnx.save(case.model, path := Path(folder, f"{case.name}.onnx"))
    report("not built", "TensorRT ended the process")
    try:
        entry = build(path, inputs)
    except TensoracleError as error:
        return report("not built", str(error))
    report("crashed", "TensorRT ended the process")
    try:
        engine = load_engine(entry.path)
        for _ in range(CALLS):
            outputs = engine({name: inputs[name] for name in engine.inputs}, cast=True)
            for tensor, value in zip(case.model.graph.output, expected, strict=False):
                if why := difference(outputs[tensor.name], np.asarray(value)):
                    return report("wrong", f"{tensor.name}: {why}")
    except NoGpuError:
        return report("built", "")
    except TensoracleError as error:
        return report("refused", f"{type(error).__name__}: {error}")
    return report("right", "")


def in_child(case, folder, pipe):
    os.environ["TENSORACLE_CACHE_DIR"] = f"{folder}/{case.name}"
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    try:
        judge(case, folder, lambda *outcome: pipe.send(outcome))
    except Exception as error:
        pipe.send(("crashed", repr(error)))
    os._exit(0)


def run_all(cases, jobs):
    outcomes, running, waiting = {}, {}, collections.deque(cases)
    with tempfile.TemporaryDirectory() as folder:
        while waiting or running:
            while waiting and len(running) < jobs:
                case, (reading, writing) = waiting.popleft(), multiprocessing.Pipe(duplex=False)
                child = multiprocessing.get_context("fork").Process(
                    target=in_child, args=(case, folder, writing)
                )
                child.start()
                writing.close()
                running[reading] = case.name, child, time.monotonic()
            for pipe in multiprocessing.connection.wait(list(running), timeout=1):
                try:
                    outcomes[running[pipe][0]] = pipe.recv()
                except EOFError:
                    running.pop(pipe)[1].join()
            for _, child, start in running.values():
                if time.monotonic() - start > SECONDS_FOR_ONE:
                    child.kill()
    return outcomes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names", nargs="*", help="the cases to run; by default all, and then the target must be met"
    )
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--json", type=Path, help="also write each case's outcome here")
    arguments = parser.parse_args()
    logging.disable(logging.CRITICAL)
    warnings.simplefilter("ignore")
    cases = [case for case in collect_testcases(None) if not arguments.names or case.name in arguments.names]
    # Imported once, before the forks. It does not start CUDA.
    version = trt.__version__
    outcomes = run_all(cases, arguments.jobs)
    if arguments.json:
        arguments.json.write_text(json.dumps(outcomes, indent=0))
    counts = collections.Counter(outcome for outcome, _ in outcomes.values())
    for name, (outcome, detail) in sorted(outcomes.items(), key=lambda item: (item[1][0], item[0])):
        if outcome not in ("right", "built"):
            print(f"{outcome}: {name}: {' '.join(detail.split())[:200]}")
    print(f"onnx {onnx.__version__}, TensorRT {version}, {len(cases)} cases: {dict(counts)}")
    return 0 if counts["right"] >= (len(cases) if arguments.names else TARGET) else 1


if __name__ == "__main__":
    sys.exit(main())

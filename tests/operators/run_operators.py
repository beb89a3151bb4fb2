"""Runs the onnx package's own operator tests through tensoracle, and lists those that are not right, by cause.

Workers build every case, and others then run them. One is replaced when TensorRT ends it. With no GPU it only builds.
The engines are not checked against their models, so that it is the repairs that are tested, unless --verify is given.
"""

import argparse
import collections
import contextlib
import importlib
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

from tensoracle.core import ArgumentError, NoGpuError, SampleCheckError, SignatureError, TensoracleError
from tensoracle.runtime import active_backend, build_engine, from_onnx, load_engine, trt

# Of the cases that are not an "expanded" copy of another, which spells its operator out in simpler ones.
TARGET = 630
SECONDS_FOR_ONE = 45
# Enough calls for the last to be a replay, where the engine allows one.
CALLS = 4
REFUSED_BY_CHECK = "refused by the check"
ENDED = "TensorRT ended the process, or hung"


def as_arrays(values):
    return [
        onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value
        for value in values
    ]


def build(name, graph, inputs, verify):
    """Every size is fixed at the case's own, and so are the values of each input that proves to be a shape tensor."""
    declared = {}
    while True:
        try:
            return build_engine(graph, name=name, inputs=declared, verify=None if verify else False)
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


def arrays_of(case):
    given, expected = map(as_arrays, case.data_sets[0])
    if not all(isinstance(value, np.ndarray | np.generic) for value in [*given, *expected]):
        raise ArgumentError("TensorRT has no sequences or optional values")
    return [
        {tensor.name: np.asarray(value) for tensor, value in zip(tensors, values, strict=False)}
        for tensors, values in ((case.model.graph.input, given), (case.model.graph.output, expected))
    ]


def build_case(case, verify):
    if active_backend().is_rtx:
        # It needs none, and starting CUDA in every worker takes longer than the builds.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    onnx.save(case.model, path := f"{case.name}.onnx")
    try:
        inputs, expected = arrays_of(case)
        has_doubles = any(array.dtype == np.float64 for array in (*inputs.values(), *expected.values()))
        graph = from_onnx(path, dtype="float32" if has_doubles else None)
        return "built", str(build(case.name, graph, inputs, verify).path)
    except TensoracleError as error:
        outcome = REFUSED_BY_CHECK if error.kind == "reference" else "not built"
        return outcome, re.sub(r".* cannot import '.*?':\s*", "", str(error))


def run_case(case, path):
    inputs, expected = arrays_of(case)
    try:
        with load_engine(path) as engine:
            for _ in range(CALLS):
                outputs = engine({name: inputs[name] for name in engine.inputs}, cast=True)
                for name, value in expected.items():
                    if why := difference(outputs[name], value):
                        return "wrong", f"{name}: {why}"
    except NoGpuError:
        return "built", ""
    except SampleCheckError as error:
        return REFUSED_BY_CHECK, str(error)
    except (ArgumentError, SignatureError) as error:
        return "refused", str(error)
    return "right", ""


def serve(pipe, work):
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    try:
        while name := pipe.recv():
            pipe.send(work(name))
    except Exception as error:
        # A CUDA error spoils the process for every later case.
        pipe.send(("failed", repr(error)))
    os._exit(0)


def in_workers(names, work, jobs, when_ended):
    """`work(name)` for each name, or `when_ended` if it takes its process down or hangs."""
    outcomes, busy, waiting = {}, {}, collections.deque(names)

    def assign(pipe, worker):
        name = waiting.popleft() if waiting else None
        pipe.send(name)
        if name:
            busy[pipe] = worker, name, time.monotonic()

    while waiting or busy:
        while waiting and len(busy) < jobs:
            pipe, theirs = multiprocessing.Pipe()
            worker = multiprocessing.get_context("fork").Process(target=serve, args=(theirs, work))
            worker.start()
            theirs.close()
            assign(pipe, worker)
        for pipe in multiprocessing.connection.wait(list(busy), timeout=1):
            worker, name, _ = busy.pop(pipe)
            try:
                outcomes[name] = pipe.recv()
            except (EOFError, ConnectionError):
                outcomes[name] = when_ended
            if outcomes[name] is not when_ended and outcomes[name][0] != "failed":
                assign(pipe, worker)
            if len(outcomes) % 200 == 0:
                print(f"{len(outcomes)} of {len(names)}", file=sys.stderr, flush=True)
        for worker, _, start in busy.values():
            if time.monotonic() - start > SECONDS_FOR_ONE:
                worker.kill()
    return outcomes


def run_all(cases, jobs, verify):
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        os.environ["TENSORACLE_CACHE_DIR"] = folder
        outcomes = in_workers(cases, lambda name: build_case(cases[name], verify), jobs, ("failed", ENDED))
        built = {name: path for name, (outcome, path) in outcomes.items() if outcome == "built"}
        return outcomes | in_workers(
            built, lambda name: run_case(cases[name], built[name]), jobs, ("failed", ENDED)
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names", nargs="*", help="the cases to run; by default all, and then the target must be met"
    )
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--json", type=Path, help="also write each case's outcome here")
    parser.add_argument(
        "--verify",
        action="store_true",
        help="check each engine as by default, and list those that the check refuses",
    )
    arguments = parser.parse_args()
    logging.disable(logging.CRITICAL)
    warnings.simplefilter("ignore")
    cases = {
        case.name: case
        for case in collect_testcases(None)
        if not arguments.names or case.name in arguments.names
    }
    # Imported once, before the forks. They do not start CUDA.
    version = trt.__version__
    for module in (
        "tensoracle.convert.onnx",
        *(("onnx.reference.ops", "onnxruntime") if arguments.verify else ()),
    ):
        importlib.import_module(module)
    outcomes = run_all(cases, arguments.jobs, arguments.verify)
    if arguments.json:
        arguments.json.write_text(json.dumps(outcomes, indent=0))
    counts = collections.Counter(
        outcome for name, (outcome, _) in outcomes.items() if "_expanded" not in name
    )
    expanded = collections.Counter(outcome for outcome, _ in outcomes.values()) - counts
    for name, (outcome, detail) in sorted(outcomes.items(), key=lambda item: (item[1][0], item[0])):
        if outcome not in ("right", "built"):
            print(f"{outcome}: {name}: {' '.join(detail.split())[:200]}")
    print(
        f"onnx {onnx.__version__}, TensorRT {version}: {dict(counts)}; their expanded copies: {dict(expanded)}"
    )
    if arguments.names:
        return 0 if all(outcomes.get(name, [""])[0] == "right" for name in arguments.names) else 1
    is_sound = not any(outcome in ("wrong", "failed") for outcome, _ in outcomes.values())
    return 0 if is_sound and counts["right"] >= TARGET else 1


if __name__ == "__main__":
    sys.exit(main())

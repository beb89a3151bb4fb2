"""Runs PyTorch's own operator tests (op_db) through tensoracle, and lists the cases that are wrong or fail.

The samples of one operator share an engine, which also gets large, tiny, zero and non-finite values of their shapes.
A case is right, refused (by the build or the check), wrong, failed (a raw exception, a dead process) or not run.
With no GPU, onnxruntime runs the graph that TensorRT was given, which shows the export's faults but not TensorRT's.
"""

import argparse
import collections
import contextlib
import copy
import functools
import gc
import json
import logging
import os
import random
import re
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path
from unittest import mock

import onnx
import torch
from engine_runner import Runner, has_gpu
from run_operators import in_workers
from torch.onnx._internal.exporter._registration import ONNXRegistry
from torch_cases import choose_cases, operators, variants
from torch_verdicts import expected_answer, fault

import tensoracle.convert.onnx as convert
from tensoracle.core import TensoracleError
from tensoracle.runtime import build_engine, from_torch, trt

ENDED = ("failed", "the build ended the process, or hung")
MOST_IN_ONE_ENGINE = 12
RUNNER = Runner()


class Call(torch.nn.Module):
    def __init__(self, case):
        super().__init__()
        self.call = case.__call__

    def forward(self, tensors):
        return self.call(tensors)


class Group(torch.nn.Module):
    """Each case is a submodule, so that a refusal names it. `anchor` is an input even if no case has one."""

    def __init__(self, cases):
        super().__init__()
        for index, case in enumerate(cases):
            self.add_module(f"case{index}", Call(case))

    def forward(self, anchor, tensors):
        answers = {"anchor": -anchor}
        for (name, call), own in zip(self.named_children(), tensors, strict=True):
            answers |= {f"{name}_{index}": result for index, result in enumerate(call(own))}
        return answers


def build(cases):
    """The entry's path, the names of its inputs, and the ONNX model that TensorRT was given."""
    saved, save = [], convert.save_model

    def keeping(model, folder):
        path = save(model, folder)
        saved.append(onnx.load(path).SerializeToString())
        return path

    graph = from_torch(Group(cases).eval(), (torch.ones(1), [case.tensors for case in cases]))
    # Some releases of onnxscript print what they have rewritten.
    with mock.patch.object(convert, "save_model", keeping), contextlib.redirect_stdout(None):
        entry = build_engine(graph, name="operator", cache_dir=tempfile.mkdtemp())
    return str(entry.path), graph.input_names, saved[-1]


def trials(case):
    """(tensors, PyTorch's answer) by variant. The first with an answer stands in for those with none."""
    found = {name: (tensors, expected_answer(case, tensors)) for name, tensors in variants(case).items()}
    usual = next((pair for pair in found.values() if pair[1] is not None), (case.tensors, []))
    return {name: usual if pair[1] is None else pair for name, pair in found.items()}


def faults_of(case, prefix, own, answers):
    """By variant."""
    found = {
        name: fault(case, tensors, [answer[f"{prefix}_{index}"] for index in range(len(expected))], expected)
        for (name, (tensors, expected)), answer in zip(own.items(), answers, strict=True)
    }
    return {name: words for name, words in found.items() if words}


def verdict(faults):
    details = " | ".join(f"{name}: {words}" for name, words in faults.items())
    return ("wrong", f"{len(faults)} variants; {details}") if faults else ("right", "")


def try_together(cases):
    """("ran", each case's outcome and detail), or the outcome of the engine as a whole and its cause."""
    try:
        path, names, graph = build(cases)
    except TensoracleError as error:
        return "refused", str(error)
    except Exception:
        return "failed", traceback.format_exc(limit=-3)
    tried = [trials(case) for case in cases]
    feeds = [[torch.ones(1), *(one for own in tried for one in own[name][0])] for name in tried[0]]
    arrays = [{name: one.numpy().copy() for name, one in zip(names, feed, strict=True)} for feed in feeds]
    faults = None
    # onnxruntime has faults and gaps of its own, so with no GPU a graph is wrong only if NumPy finds so too.
    for second_opinion in [False] if has_gpu() else [False, True]:
        outcome, answers = RUNNER.run(path, graph, arrays, second_opinion=second_opinion)
        if outcome == "ran":
            found = [
                faults_of(case, f"case{index}", tried[index], answers) for index, case in enumerate(cases)
            ]
            pairs = zip(faults or found, found, strict=True)
            faults = [{name: first[name] for name in first if name in second} for first, second in pairs]
            if not any(faults):
                break
    return (outcome, answers) if faults is None else ("ran", list(map(verdict, faults)))


def try_cases(cases, deadline):
    """Each case's outcome. An engine that is refused is built again without the cases that it names, or in halves."""
    outcomes = dict.fromkeys(cases, ("not run", "the time was up"))
    waiting = [
        cases[start : start + MOST_IN_ONE_ENGINE] for start in range(0, len(cases), MOST_IN_ONE_ENGINE)
    ]
    while waiting and time.monotonic() < deadline:
        group = waiting.pop(0)
        outcome, detail = try_together(group)
        if outcome == "ran":
            outcomes.update(zip(group, detail, strict=True))
            continue
        numbers = {int(number) for number in re.findall(r"\bcase(\d+)", detail)}
        named = [case for index, case in enumerate(group) if index in numbers or len(group) == 1]
        outcomes.update(dict.fromkeys(named, (outcome, detail)))
        rest = [case for case in group if case not in named]
        if cases[0] in named and re.search("No ONNX function|has no |data-dependent", detail):
            untried = [*rest, *(case for later in waiting for case in later)]
            return outcomes | dict.fromkeys(untried, ("not run", "the operator itself is refused"))
        half = len(rest) // 2
        waiting += filter(None, [rest] if named else [rest[:half], rest[half:]])
    return outcomes


def run_operator(name, arguments, deadline):
    """`name` may end in `#` and a position among the operator's cases."""
    operator, _, position = name.partition("#")
    if time.monotonic() > deadline:
        return "done", {operator: ("not run", "the time was up")}
    RUNNER.start()
    cases = choose_cases(*known_operators()[operator], arguments.samples)
    cases = cases[int(position) :][:1] if position else cases
    outcomes = {f"{case.number} {case}": own for case, own in try_cases(cases, deadline).items()}
    for case, (outcome, detail) in outcomes.items():
        if outcome in ("wrong", "failed"):
            print(f"{outcome}: {name}: {case[:200]}: {' '.join(detail.split())[:500]}", flush=True)
            break
    return "done", outcomes


def keep_exporters_registry():
    """torch.onnx makes its table of translations anew for each export, which takes half of a small build's time."""
    make = functools.cache(ONNXRegistry.from_torchlib)

    def copy_of_registry(opset_version):
        registry = copy.copy(make(opset_version))
        registry.functions = {target: list(own) for target, own in registry.functions.items()}
        return registry

    ONNXRegistry.from_torchlib = staticmethod(copy_of_registry)


@functools.cache
def known_operators():
    """For workers only. The import can start CUDA, which a process that is forked afterwards cannot use."""
    torch.cuda.is_available = lambda: False
    torch.set_num_threads(1)
    from torch.testing._internal.common_methods_invocations import op_db

    # That import forbids changes to torch.backends, which an export may make.
    vars(torch.backends.m)["__allow_nonbracketed_mutation_flag"] = True
    keep_exporters_registry()
    # The collector would walk these objects again and again.
    gc.freeze()
    return operators(op_db)


def ask_a_worker(question):
    outcome, answer = in_workers(["question"], lambda _: ("done", question()), 1, ENDED)["question"]
    if outcome != "done":
        sys.exit(f"op_db cannot be read: {answer}")
    return answer


def run_all(names, arguments, deadline):
    """By operator, and then by case."""

    def work(name):
        return run_operator(name, arguments, deadline)

    ran = in_workers(names, work, arguments.jobs, ENDED)
    # One case at a time, to tell which of them ended the process.
    ended = [name for name in names if ran[name] == ENDED]
    count = ended and ask_a_worker(
        lambda: {name: len(choose_cases(*known_operators()[name], arguments.samples)) for name in ended}
    )
    alone = [f"{name}#{position}" for name in ended for position in range(count[name])]
    ran = {name: own for name, own in ran.items() if name not in ended}
    outcomes = collections.defaultdict(dict)
    for name, (outcome, detail) in (ran | in_workers(alone, work, arguments.jobs, ENDED)).items():
        outcomes[name.partition("#")[0]] |= detail if outcome == "done" else {name: (outcome, detail)}
        if outcome != "done":
            print(f"{outcome}: {name}: {detail}")
    return dict(sorted(outcomes.items()))


def report(outcomes, on_gpu):
    """Returns whether no case is wrong or has failed."""
    every = [(name, *own) for name, cases in outcomes.items() for own in cases.values()]
    for label in ("wrong", "failed"):
        if names := sorted({name for name, outcome, _ in every if outcome == label}):
            print(f"{label}: {' '.join(names)}")
    if late := sorted({name for name, _, detail in every if detail == "the time was up"}):
        print(f"not run, or not wholly, for lack of time: {' '.join(late)}")
    counts = collections.Counter(outcome for _, outcome, _ in every)
    served = {name for name, outcome, _ in every if outcome in ("right", "wrong")}
    where = "on the GPU" if on_gpu else "NO GPU RUN: built by TensorRT, but run by onnxruntime"
    print(f"torch {torch.__version__}, TensorRT {trt.__version__}, {where}")
    print(f"{len(outcomes)} operators, of which {len(served)} have an engine; their cases: {dict(counts)}")
    return not counts["wrong"] and not counts["failed"]


def main():
    start = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names", nargs="*", help="operators, as `log1p` or `div.floor_rounding:int64`; by default all"
    )
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--json", type=Path, help="also write each case's outcome here, with all its faults")
    parser.add_argument("--samples", type=int, default=6, help="the most for one operator; 0 for no limit")
    parser.add_argument(
        "--limit", type=float, default=float("inf"), help="start no build after these seconds"
    )
    arguments = parser.parse_args()
    logging.disable(logging.CRITICAL)
    warnings.simplefilter("ignore")
    on_gpu, known = has_gpu(), ask_a_worker(lambda: list(known_operators()))
    if unknown := [name for name in arguments.names if name not in known]:
        parser.error(f"op_db has no operator {unknown}")
    # op_db keeps its slowest operators together.
    names = arguments.names or random.Random(0).sample(known, len(known))
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(tempfile, "tempdir", folder):
        outcomes = run_all(names, arguments, start + arguments.limit)
    if arguments.json:
        arguments.json.write_text(json.dumps(outcomes, indent=1))
    return 0 if report(outcomes, on_gpu) else 1


if __name__ == "__main__":
    sys.exit(main())

"""Takes a tiny model of every type that transformers and timm list through `from_torch`, and lists those that fail.

The batch varies, and so does the length of a text. Each engine is compared with its module at two sizes other than the
example's. A type is right, refused (by the build or the check), wrong, failed (a raw exception, a dead process, or no
hit afterwards), or not made, if no tiny model of it runs in PyTorch. One with near ties differs only where a top-k or
its like decides. With no GPU, onnxruntime runs the graph that TensorRT was given.
"""

import argparse
import collections
import contextlib
import gc
import importlib
import json
import logging
import os
import random
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path
from unittest import mock

# The workers and the runner of the operators' tests, and an import of torchvision that works beside any torch.
sys.path += [str(Path(__file__).parents[2] / own) for own in ("tests/operators", "packages/runtime/tests")]
os.environ.setdefault("HF_HUB_OFFLINE", "1")

import onnx
import run_operators
import torch
import torch_models  # noqa: F401
from engine_runner import Runner, has_gpu
from run_torch_operators import keep_exporters_registry

import tensoracle.convert.onnx as convert
from tensoracle.core import TensoracleError, _native
from tensoracle.runtime import build_engine, from_torch, trt
from tensoracle.runtime.graphs.references import distance
from tensoracle.runtime.graphs.torch.call import flatten_result

# The runner's process is the only one that starts CUDA, which these libraries' imports could do.
torch.cuda.is_available = lambda: False
LIBRARIES = {name: importlib.import_module(f"tiny_{name}") for name in ("transformers", "timm")}
DIMS = {"batch": (1, 2, 4), "length": (4, 8, 24)}
EXAMPLE, OTHER_SIZES = (2, 8), [(1, 5), (3, 19)]
LIMIT, SECONDS_FOR_ONE = 1e-2, 600
ENDED = ("failed", "the build ended the process, or hung")
RUNNER = Runner()


def gist(error):
    return " ".join(f"{type(error).__name__}: {error}".split())[:900]


def make(name):
    """A model, its axes, and inputs and answers at each size. Raises the first reason that there is none."""
    library, kind = name.split("/")
    torch.manual_seed(0)
    failures = []
    try:
        for model, make_inputs, axes in LIBRARIES[library].candidates(kind):
            # Many residual branches start out scaled to nothing, and would go unchecked.
            for weight in model.parameters():
                if weight.is_floating_point() and weight.numel() and weight.abs().max() < 1e-4:
                    weight.data.normal_(0, 0.1)
            try:
                calls = [make_inputs(*sizes) for sizes in (EXAMPLE, *OTHER_SIZES)]
                with torch.no_grad():
                    return model, axes, [(own, dict(flatten_result(model(**own), own)[1])) for own in calls]
            except Exception as error:
                failures.append(error)
    except Exception as error:
        failures.append(error)
    raise failures[0]


def build(model, axes, example):
    """The entry, and the graph that TensorRT was given."""
    graphs, save = [], convert.save_model

    def keep(graph, folder):
        path = save(graph, folder)
        graphs.append(None if has_gpu() else onnx.load(path).SerializeToString())
        return path

    dims = {name: DIMS[name] for own in axes.values() for name in own}
    with mock.patch.object(convert, "save_model", keep):
        entry, again = (
            build_engine(from_torch(model, example, axes=axes), name="m", dims=dims) for _ in range(2)
        )
    assert not again.built, f"it is built twice: {again.reason}"
    return entry, graphs[-1]


def outputs_with_near_ties(entry):
    """The check has widened their limits, since noise in the last digits changes the module's own answer."""
    header = json.loads(
        _native.open_entry(json.dumps({"path": str(entry.path), "will_load": False})).describe()
    )
    rules = (sample["rule"]["outputs"] for sample in header["samples"])
    return {name for rule in rules for name, own in rule.items() if own["limit"] > 10 * LIMIT}


def try_model(name):
    try:
        model, axes, ((example, _), *others) = make(name)
    except Exception as error:
        return "not made", gist(error)
    try:
        entry, graph = build(model, axes, example)
    except TensoracleError as error:
        return "refused", gist(error)
    except Exception as error:
        return "failed", f"{gist(error)} {traceback.format_tb(error.__traceback__)[-1]}"
    feeds = [{key: tensor.numpy() for key, tensor in inputs.items()} for inputs, _ in others]
    outcome, answers = RUNNER.run(entry.path, graph, feeds)
    unsteady = outputs_with_near_ties(entry)
    entry.path.unlink()
    if outcome != "ran":
        return outcome, answers
    for sizes, found, (_, expected) in zip(OTHER_SIZES, answers, others, strict=True):
        for key, tensor in expected.items():
            if (error := distance(found[key], tensor.numpy())) > LIMIT:
                return (
                    "near ties" if key in unsteady else "wrong",
                    f"{key!r} is off by {error:.2g} at the sizes {sizes}",
                )
    return "right", ", ".join(example)


def run_all(names, jobs, deadline):
    def work(name):
        if (start := time.monotonic()) > deadline:
            return "not run", "the time was up"
        RUNNER.start()
        with contextlib.redirect_stdout(None):
            outcome, detail = try_model(name)
        print(f"{outcome}: {name} ({time.monotonic() - start:.0f} s): {' '.join(detail.split())}", flush=True)
        return outcome, detail

    torch.set_num_threads(1)
    run_operators.SECONDS_FOR_ONE = SECONDS_FOR_ONE
    keep_exporters_registry()
    # The workers inherit the exporter, which takes seconds to import.
    convert.export_module  # noqa: B018
    gc.freeze()
    return dict(sorted(run_operators.in_workers(names, work, jobs, ENDED).items()))


def report(outcomes):
    """Returns whether no model is wrong or has failed."""
    for name in (name for name, own in outcomes.items() if own == ENDED):
        print(f"failed: {name}: {ENDED[1]}")
    where = "on the GPU" if has_gpu() else "NO GPU RUN: built by TensorRT, but run by onnxruntime"
    print(f"torch {torch.__version__}, TensorRT {trt.__version__}, {where}")
    for library in LIBRARIES:
        counts = collections.Counter(own[0] for name, own in outcomes.items() if name.startswith(library))
        print(f"{library} {sys.modules[library].__version__}: {counts.total()} types: {dict(counts)}")
    return not any(outcome in ("wrong", "failed") for outcome, _ in outcomes.values())


def main():
    start = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="as `transformers/bert` or `timm/resnet`; by default all")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--json", type=Path, help="also write each type's outcome here")
    parser.add_argument(
        "--limit", type=float, default=float("inf"), help="start no build after these seconds"
    )
    arguments = parser.parse_args()
    logging.disable(logging.CRITICAL)
    warnings.simplefilter("ignore")
    known = [f"{library}/{kind}" for library, own in LIBRARIES.items() for kind in own.model_types()]
    if unknown := [name for name in arguments.names if name not in known]:
        parser.error(f"there is no model type {unknown}")
    names = arguments.names or random.Random(0).sample(known, len(known))
    has_gpu()
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(tempfile, "tempdir", folder):
        os.environ["TENSORACLE_CACHE_DIR"] = folder
        outcomes = run_all(names, arguments.jobs, start + arguments.limit)
    if arguments.json:
        arguments.json.write_text(json.dumps(outcomes, indent=1))
    return 0 if report(outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())

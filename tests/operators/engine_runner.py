"""A process that runs engines for one that builds them, since a CUDA error spoils a process for good.

With no GPU it runs the graph that TensorRT was given, in onnxruntime.
"""

import functools
import os
import pickle
import subprocess
import sys

import numpy as np

from tensoracle.core import CudaError, ExecutionError, NoGpuError, TensoracleError, describe_gpu
from tensoracle.runtime import load_engine


class Runner:
    """Its process ends when this one does."""

    def __init__(self):
        self._process = None

    def start(self):
        if self._process is None:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            self._process = subprocess.Popen([sys.executable, __file__], **pipes)

    def run(self, engine_path, graph, feeds, *, second_opinion=False):
        """("ran", the outputs for each of `feeds`), or another outcome and its cause.

        With no GPU, a `second_opinion` is that of onnx's reference evaluator.
        """
        self.start()
        try:
            pickle.dump((engine_path, graph, feeds, second_opinion), self._process.stdin)
            self._process.stdin.flush()
            outcome, detail = pickle.load(self._process.stdout)
        except (EOFError, BrokenPipeError):
            outcome, detail = (
                "failed",
                f"the engine ended its process, with the status {self._process.wait()}",
            )
        if outcome == "failed":
            # A CUDA error spoils the process for every later engine.
            self._process.kill()
            self._process = None
        return outcome, detail


@functools.cache
def has_gpu():
    return subprocess.run([sys.executable, __file__, "--find-gpu"]).returncode == 0


def _on_gpu(engine_path, feeds):
    with load_engine(engine_path) as engine:
        answers = (engine({name: feed[name] for name in engine.inputs}) for feed in feeds)
        return "ran", [{name: np.array(array) for name, array in answer.items()} for answer in answers]


def _on_cpu(graph, feeds, second_opinion):
    import onnx.reference
    import onnxruntime

    model = onnx.load_from_string(graph)
    inputs, outputs = ([one.name for one in ports] for ports in (model.graph.input, model.graph.output))
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        if second_opinion:
            session = onnx.reference.ReferenceEvaluator(model)
        else:
            session = onnxruntime.InferenceSession(graph, options)
        answers = [session.run(None, {name: feed[name] for name in inputs}) for feed in feeds]
    except Exception as error:
        return "not run", f"the CPU cannot run the graph: {error}"
    return "ran", [dict(zip(outputs, map(np.asarray, answer), strict=True)) for answer in answers]


def _serve(on_gpu):
    # A library that prints must not write into the replies.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    while sys.stdin.buffer.peek(1):
        engine_path, graph, feeds, second_opinion = pickle.load(sys.stdin.buffer)
        try:
            reply = _on_gpu(engine_path, feeds) if on_gpu else _on_cpu(graph, feeds, second_opinion)
        except (CudaError, ExecutionError) as error:
            reply = "failed", repr(error)
        except TensoracleError as error:
            reply = "refused", str(error)
        except Exception as error:
            reply = "failed", repr(error)
        pickle.dump(reply, replies)
        replies.flush()


def _finds_gpu():
    try:
        describe_gpu()
    except NoGpuError:
        return False
    return True


if __name__ == "__main__":
    if "--find-gpu" in sys.argv:
        sys.exit(not _finds_gpu())
    _serve(_finds_gpu())

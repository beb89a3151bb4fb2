"""A process that runs engines for one that has imported torch, and so must not start CUDA before it forks.

With no GPU it runs the graph that TensorRT was given, in onnxruntime.
"""

import os
import pickle
import subprocess
import sys

import numpy as np

from tensoracle.core import CudaError, ExecutionError, NoGpuError, TensoracleError, describe_gpu
from tensoracle.runtime import load_engine

# As it is before the importer hides the GPU from itself.
_ENVIRONMENT = dict(os.environ)


class Runner:
    """Its process ends when this one does."""

    def __init__(self):
        self._process = None

    def start(self):
        if self._process is None:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            self._process = subprocess.Popen([sys.executable, __file__], env=_ENVIRONMENT, **pipes)

    def run(self, engine_path, graph, feeds):
        """("ran", the outputs for each of `feeds`), or another outcome and its cause."""
        self.start()
        try:
            pickle.dump((engine_path, graph, feeds), self._process.stdin)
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


def has_gpu():
    return subprocess.run([sys.executable, __file__, "--find-gpu"], env=_ENVIRONMENT).returncode == 0


def _on_gpu(engine_path, feeds):
    with load_engine(engine_path) as engine:
        answers = (engine({name: feed[name] for name in engine.inputs}) for feed in feeds)
        return "ran", [{name: np.array(array) for name, array in answer.items()} for answer in answers]


def _on_cpu(graph, feeds):
    import onnx.reference
    import onnxruntime

    model = onnx.load_from_string(graph)
    inputs, outputs = ([one.name for one in ports] for ports in (model.graph.input, model.graph.output))
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    causes = []
    for open_session in (
        lambda: onnxruntime.InferenceSession(graph, options),
        lambda: onnx.reference.ReferenceEvaluator(model),
    ):
        try:
            session = open_session()
            answers = [session.run(None, {name: feed[name] for name in inputs}) for feed in feeds]
            return "ran", [dict(zip(outputs, map(np.asarray, answer), strict=True)) for answer in answers]
        except Exception as error:
            causes.append(str(error))
    return "not run", f"onnxruntime cannot run the graph: {causes[0]}"


def _serve(on_gpu):
    # A library that prints must not write into the replies.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    while sys.stdin.buffer.peek(1):
        engine_path, graph, feeds = pickle.load(sys.stdin.buffer)
        try:
            reply = _on_gpu(engine_path, feeds) if on_gpu else _on_cpu(graph, feeds)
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

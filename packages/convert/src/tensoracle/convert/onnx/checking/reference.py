"""A model's own answers, on the CPU."""

import contextlib
import functools
import re
import textwrap
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from tensoracle.convert.onnx.checking.input_roles import input_roles
from tensoracle.convert.onnx.checking.near_ties import NearTies
from tensoracle.convert.onnx.graph.element_types import BFLOAT16, FLOAT, FLOAT16, infer_types, main_float_type
from tensoracle.convert.onnx.graph.files import save_model
from tensoracle.convert.onnx.precision.retyping import change_precision
from tensoracle.convert.onnx.programs.torch_reference import torch_operators
from tensoracle.convert.onnx.repairs.onnxruntime import DOMAIN, write_out_onnxruntime_operators
from tensoracle.core import BuildError, FileError
from tensoracle.core.scratch import scratch_folder

Arrays = Mapping[str, NDArray[Any]]
Run = Callable[[Arrays], Any]
_FATAL_ONLY = 4
_MOST_QUOTED = 500
_BAD_INDEX = re.compile(r"out of (data )?(range|bounds)|invalid ind(ex|ice)", re.IGNORECASE)


def widen(model: ir.Model) -> None:
    """Makes an fp32 model of a 16-bit one. The CPU has few 16-bit kernels, and NumPy's arrays cannot be bfloat16."""
    infer_types(model)
    if main_float_type(model) != FLOAT:
        change_precision(model, FLOAT, ())
    for value in model.graph.inputs:
        if value.dtype in (FLOAT16, BFLOAT16) and all(use.node.op_type == "Cast" for use in value.uses()):
            value.type = ir.TensorType(FLOAT)
    for value in model.graph.outputs:
        cast = value.producer()
        if value.dtype in (FLOAT16, BFLOAT16) and cast and cast.op_type == "Cast" and not value.uses():
            value.type, cast.attributes["to"] = ir.TensorType(FLOAT), ir.AttrInt64("to", int(FLOAT))


def import_onnxruntime() -> Any:
    """Raises ModuleNotFoundError. Without onnxruntime, a session would fall back to the far slower evaluator."""
    import onnxruntime

    return onnxruntime


def _in_onnxruntime(model: ir.Model, folder: Path) -> Run:
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    # The model as it is written is the reference, not a fused or requantised one.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    # In the file's order, and freeing as it goes, so that the memory is that of the tensors in use.
    options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
    options.enable_mem_pattern = options.enable_cpu_mem_arena = False
    session = onnxruntime.InferenceSession(save_model(model, folder), options, ["CPUExecutionProvider"])
    return functools.partial(session.run, None)


def _in_onnx_operators(model: ir.Model) -> ir.Model:
    """The model itself, or a copy without onnxruntime's own operators. Some of those have a kernel only for a GPU."""
    if DOMAIN not in model.opset_imports:
        return model
    copy = model.clone()
    with contextlib.suppress(BuildError):
        write_out_onnxruntime_operators(copy, {})
    return copy


def _in_evaluator(model: ir.Model) -> Run:
    from onnx.reference import ReferenceEvaluator

    proto = ir.to_proto(_in_onnx_operators(model))
    return functools.partial(ReferenceEvaluator(proto, new_ops=torch_operators(model)).run, None)


def _gist(error: Exception) -> str:
    return textwrap.shorten(str(error) or type(error).__name__, _MOST_QUOTED)


class Session:
    """A model's own answers: from onnxruntime, or where that cannot give them from onnx's slower evaluator.

    Neither has a common base for its errors, so each of theirs becomes a BuildError of the kind "reference".
    """

    def __init__(self, model: ir.Model, folder: Path, jitter: float) -> None:
        widen(model)
        for node in (node for node in model.graph.all_nodes() if node.domain == DOMAIN):
            # It only allows onnxruntime to round a product's operands to int8.
            node.attributes.pop("accuracy_level", None)
        self.roles = input_roles(_in_onnx_operators(model))
        self._model, self._jitter = model, jitter
        self._ties = NearTies(model) if jitter else None
        self._types = {
            value.name: value.dtype.numpy() for value in model.graph.inputs if value.dtype is not None
        }
        self._may_change = True
        self.source = "the model in onnxruntime"
        """What gives the answers."""
        try:
            self._run = _in_onnxruntime(model, folder)
        except FileError:
            raise
        except Exception as error:
            try:
                self._use(_in_evaluator(model))
            except Exception as other:
                raise BuildError(
                    "the check needs the model's own answers, but neither onnxruntime nor onnx's reference evaluator "
                    "can load it. Give samples with the expected outputs; or give verify=False (--no-verify), and go "
                    f"unchecked.\n  onnxruntime: {_gist(error)}\n  the evaluator: {_gist(other)}",
                    kind="reference",
                ) from None

    def _use(self, evaluator: Run) -> None:
        self._run, self._may_change, self.source = evaluator, False, "the model in onnx's reference evaluator"

    def _results(self, feed: Arrays) -> Any:
        try:
            results = self._run(feed)
        except Exception as error:
            failure = BuildError(f"{self.source} fails: {_gist(error)}", kind="reference")
            # The evaluator would wrap some bad indices around, and give an answer that no engine has.
            if not self._may_change or _BAD_INDEX.search(str(error)):
                raise failure from None
            try:
                evaluator = _in_evaluator(self._model)
                results = evaluator(feed)
            except Exception:
                raise failure from None
            self._use(evaluator)
        self._may_change = False
        return results

    def _answer(self, inputs: Arrays, jitter: float) -> Arrays:
        feed = {name: np.asarray(inputs[name], self._types[name]) for name in inputs}
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            results = self._results(feed | (self._ties.inputs_for(jitter) if self._ties else {}))
        outputs = self._model.graph.outputs
        return {str(output.name): np.asarray(result) for output, result in zip(outputs, results, strict=True)}

    def __call__(self, inputs: Arrays) -> Arrays:
        return self._answer(inputs, 0)

    def slack(self, inputs: Arrays, outputs: Arrays) -> dict[str, float]:
        """For each output that near ties make unsteady at these inputs, what to add to its limit."""
        return self._ties.slack(lambda: self._answer(inputs, self._jitter), outputs) if self._ties else {}


@contextlib.contextmanager
def reference_session(model: ir.Model, jitter: float = 0) -> Iterator[Session]:
    """It uses up `model`. `jitter` is the relative error that `Session.slack` allows for in an engine's inner tensors.

    Raises BuildError.
    """
    with scratch_folder() as folder:
        yield Session(model, folder, jitter)

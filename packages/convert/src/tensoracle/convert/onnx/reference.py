"""A model's answers in onnxruntime, on the CPU."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from tensoracle.convert.onnx.element_types import BFLOAT16, FLOAT, FLOAT16, infer_types, main_float_type
from tensoracle.convert.onnx.files import save_model
from tensoracle.convert.onnx.precision import change_precision
from tensoracle.core import BuildError

Arrays = Mapping[str, NDArray[Any]]
_FATAL_ONLY = 4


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


@contextlib.contextmanager
def reference_session(model: ir.Model) -> Iterator[Callable[[Arrays], Arrays]]:
    """A function from inputs to outputs. It uses up `model`. Both raise BuildError with onnxruntime's words."""
    import onnxruntime

    widen(model)
    types = {value.name: value.dtype.numpy() for value in model.graph.inputs if value.dtype is not None}
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    # The model as it is written is the reference, not a fused or requantised one.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    # In the file's order, and freeing as it goes, so that the memory is that of the tensors in use.
    options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
    options.enable_mem_pattern = options.enable_cpu_mem_arena = False

    def run(inputs: Arrays) -> Arrays:
        try:
            results = session.run(None, {name: np.asarray(inputs[name], types[name]) for name in inputs})
        # Its errors have no common base.
        except Exception as error:
            raise BuildError(f"onnxruntime cannot run the model: {error}", kind="reference") from None
        return {output.name: result for output, result in zip(session.get_outputs(), results, strict=True)}

    with tempfile.TemporaryDirectory(prefix="tensoracle-") as folder:
        path = save_model(model, Path(folder))
        try:
            session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        except Exception as error:
            raise BuildError(
                f"verify needs the model's answers, but onnxruntime cannot load it: {error}\n"
                "Leave verify out, and give samples with the expected outputs.",
                kind="reference",
            ) from None
        yield run

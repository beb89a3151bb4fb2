"""Repairs and rewrites of an ONNX model, and its own answers. It needs the `onnx` extra.

This is the part of `from_onnx` and `from_torch` that runs only on a miss. Those are the public interface.
"""

import os

from tensoracle.convert.onnx.checking.reference import reference_session
from tensoracle.convert.onnx.forms import reform
from tensoracle.convert.onnx.graph.cutting import cut_at
from tensoracle.convert.onnx.graph.element_types import coarsest_type
from tensoracle.convert.onnx.graph.files import copy_model, load_model, save_model
from tensoracle.convert.onnx.graph.origins import take_origins
from tensoracle.convert.onnx.rewriting import rewrite

# onnxruntime reports on the models that it loads to its makers, unless this is set before it is first imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__all__ = [
    "coarsest_type",
    "copy_model",
    "cut_at",
    "load_model",
    "reference_session",
    "reform",
    "rewrite",
    "save_model",
    "take_origins",
]

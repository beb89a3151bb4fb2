"""Repairs and rewrites of an ONNX model, its own answers, and the export of a module. It needs the `onnx` extra.

This is the part of `from_onnx` and `from_torch` that runs only on a miss. Those are the public interface, and the
names here are all that the runtime uses of this package.
"""

import importlib
import os
from typing import TYPE_CHECKING

from onnx_ir import Model

from tensoracle.convert.onnx.checking.debugged_model import DebuggedModel, Excerpt
from tensoracle.convert.onnx.checking.reference import import_onnxruntime, reference_session
from tensoracle.convert.onnx.forms import reform
from tensoracle.convert.onnx.graph.cutting import cut_at
from tensoracle.convert.onnx.graph.element_types import coarsest_type, half_type
from tensoracle.convert.onnx.graph.files import copy_model, load_model, save_model
from tensoracle.convert.onnx.graph.origins import take_origins
from tensoracle.convert.onnx.graph.target import Target
from tensoracle.convert.onnx.programs import (
    Lowered,
    lower_operators,
    needs_program,
    operators_in,
    type_operators,
)
from tensoracle.convert.onnx.rewriting import RewriteOptions, rewrite

# onnxruntime reports on the models that it loads to its makers, unless this is set before it is first imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__all__ = [
    "DebuggedModel",
    "Excerpt",
    "Lowered",
    "Model",
    "RewriteOptions",
    "Target",
    "coarsest_type",
    "copy_model",
    "cut_at",
    "half_type",
    "import_onnxruntime",
    "load_model",
    "lower_operators",
    "needs_program",
    "operators_in",
    "reference_session",
    "reform",
    "rewrite",
    "save_model",
    "take_origins",
    "type_operators",
]

# These need torch and onnxscript, which an ONNX file's build does without. So each is imported on its first use.
if TYPE_CHECKING:
    from tensoracle.convert.onnx.export.guards import guards_of as guards_of
    from tensoracle.convert.onnx.export.guards import run_program as run_program
    from tensoracle.convert.onnx.export.modules import Export as Export
    from tensoracle.convert.onnx.export.modules import export_module as export_module
    from tensoracle.convert.onnx.export.steps import finish_step as finish_step
else:
    _IN_EXPORT = {
        "guards_of": "guards",
        "run_program": "guards",
        "finish_step": "steps",
        "Export": "modules",
        "export_module": "modules",
    }

    def __getattr__(name: str) -> object:
        if name not in _IN_EXPORT:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.export.{_IN_EXPORT[name]}"), name)

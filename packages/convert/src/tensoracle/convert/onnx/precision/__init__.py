"""Passes that make a model compute in 16 bits where that is safe. Its inputs and outputs keep their types.

A change to what one of them does needs a new version in tensoracle.runtime.graphs.onnx.rewrites, or old engines stay
hits.
"""

from collections.abc import Sequence
from functools import partial

import onnx_ir as ir

from tensoracle.convert.onnx.graph.element_types import FLOAT, FLOATS
from tensoracle.convert.onnx.graph.passes import Pass, run_passes
from tensoracle.convert.onnx.graph.selection import select_nodes
from tensoracle.convert.onnx.precision.attention import protect_attention
from tensoracle.convert.onnx.precision.retyping import change_precision


def compute_in(model: ir.Model, dtype: str | None, keep_fp32: Sequence[str]) -> list[str]:
    """None is the model's own type. Returns the passes that changed it.

    Raises ArgumentError for a pattern in `keep_fp32` that matches nothing.
    """
    kept, target = select_nodes(model, keep_fp32), FLOATS[dtype] if dtype else None
    passes: list[Pass] = [partial(change_precision, target=target, kept=kept)]
    if target is not None and target != FLOAT:
        passes.insert(0, partial(protect_attention, target=target, kept=kept))
    return run_passes(model, passes)

"""The rewrites that ONNX files and PyTorch modules share, in their order.

A change to what one of them does needs a new version in tensoracle.runtime.graphs.onnx.rewrites, or old engines
stay hits.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import TypedDict

import onnx_ir as ir
from onnx_ir.passes import common

from tensoracle.convert.onnx.graph.cutting import cut_at
from tensoracle.convert.onnx.graph.element_types import infer_types
from tensoracle.convert.onnx.graph.passes import run_passes
from tensoracle.convert.onnx.precision import compute_in
from tensoracle.convert.onnx.programs.boxes import keep_boxes_in_fp32
from tensoracle.convert.onnx.repairs import repair, repair_at_precision
from tensoracle.convert.onnx.repairs.fourier import hide_false_dft_shapes


class RewriteOptions(TypedDict):
    """The keywords of `rewrite` that the caller of `from_onnx` or `from_torch` decides."""

    dtype: str | None
    keep_fp32: Sequence[str]
    outputs: Sequence[str]


def prepare(
    model: ir.Model,
    *,
    outputs: Sequence[str] = (),
    origins: Mapping[str, str] | None = None,
    may_round_doubles: bool = False,
) -> list[str]:
    """The first half of `rewrite`: it cuts and repairs. Returns the passes that changed the model."""
    hide_false_dft_shapes(model)
    infer_types(model)
    cuts = run_passes(model, [partial(cut_at, outputs=outputs)]) if outputs else []
    common.RemoveUnusedNodesPass()(model)
    repairs = repair(model, origins or {}, may_round_doubles=may_round_doubles)
    if repairs:
        common.RemoveUnusedNodesPass()(model)
        infer_types(model)
    return cuts + repairs


def set_precision(model: ir.Model, *, dtype: str | None = None, keep_fp32: Sequence[str] = ()) -> list[str]:
    """The second half of `rewrite`. Returns the passes that changed the model."""
    if dtype:
        keep_boxes_in_fp32(model)
    changes = compute_in(model, dtype, keep_fp32) if dtype or keep_fp32 else []
    changes += repair_at_precision(model)
    common.RemoveUnusedNodesPass()(model)
    return changes


def rewrite(
    model: ir.Model,
    *,
    dtype: str | None = None,
    keep_fp32: Sequence[str] = (),
    outputs: Sequence[str] = (),
    default_dtype: str | None = None,
    origins: Mapping[str, str] | None = None,
) -> list[str]:
    """Changes `model` as `from_onnx` describes. Returns the names of the passes that changed it, in order.

    `default_dtype` stands in for a `dtype` that the caller did not give, and unlike that does not allow rounding
    float64. `origins` has the nodes' places in a module.

    Raises ArgumentError for a name that the model lacks, and BuildError for what cannot be repaired.
    """
    changes = prepare(model, outputs=outputs, origins=origins, may_round_doubles=dtype is not None)
    return changes + set_precision(model, dtype=dtype or default_dtype, keep_fp32=keep_fp32)

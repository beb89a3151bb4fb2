"""The rewrites that ONNX files and PyTorch modules share, in their order.

A change to what one of them does needs a new version in tensoracle.runtime.graphs.onnx.rewrites, or old engines
stay hits.
"""

from collections.abc import Mapping, Sequence

import onnx_ir as ir
from onnx_ir.passes import common

from tensoracle.convert.onnx.graph.cutting import cut_at
from tensoracle.convert.onnx.graph.element_types import FLOAT, FLOATS, infer_types
from tensoracle.convert.onnx.graph.selection import select_nodes
from tensoracle.convert.onnx.precision.accumulation import accumulate_in_fp32
from tensoracle.convert.onnx.precision.attention import protect_attention
from tensoracle.convert.onnx.precision.retyping import change_precision
from tensoracle.convert.onnx.repairs import repair
from tensoracle.convert.onnx.repairs.attention_forms import write_out_fp32_attention
from tensoracle.convert.onnx.repairs.stable_functions import stabilise_functions


def prepare(
    model: ir.Model,
    *,
    outputs: Sequence[str] = (),
    origins: Mapping[str, str] | None = None,
    may_round_doubles: bool = False,
) -> bool:
    """The first half of `rewrite`: it cuts and repairs. Returns whether there was anything to repair."""
    infer_types(model)
    if outputs:
        cut_at(model, outputs)
    common.RemoveUnusedNodesPass()(model)
    repaired = repair(model, origins or {}, may_round_doubles=may_round_doubles)
    if repaired:
        common.RemoveUnusedNodesPass()(model)
        infer_types(model)
    return repaired


def set_precision(
    model: ir.Model, *, dtype: str | None = None, keep_fp32: Sequence[str] = (), accumulate: str | None = None
) -> bool:
    """The second half of `rewrite`. Returns whether there was anything to repair at this precision."""
    if dtype or keep_fp32:
        kept, target = select_nodes(model, keep_fp32), FLOATS[dtype] if dtype else None
        if target not in (None, FLOAT):
            kept |= protect_attention(model, FLOATS[str(dtype)])
        change_precision(model, target, kept)
    repaired = write_out_fp32_attention(model)
    repaired |= stabilise_functions(model)
    if accumulate:
        accumulate_in_fp32(model)
    common.RemoveUnusedNodesPass()(model)
    return repaired


def rewrite(
    model: ir.Model,
    *,
    dtype: str | None = None,
    keep_fp32: Sequence[str] = (),
    accumulate: str | None = None,
    outputs: Sequence[str] = (),
    default_dtype: str | None = None,
    origins: Mapping[str, str] | None = None,
) -> bool:
    """Changes `model` as `from_onnx` describes. Returns whether there was anything to repair.

    `default_dtype` stands in for a `dtype` that the caller did not give, and unlike that does not allow rounding
    float64. `origins` has the nodes' places in a module.

    Raises ArgumentError for a name that the model lacks, and BuildError for what cannot be repaired.
    """
    repaired = prepare(model, outputs=outputs, origins=origins, may_round_doubles=dtype is not None)
    repaired |= set_precision(model, dtype=dtype or default_dtype, keep_fp32=keep_fp32, accumulate=accumulate)
    return repaired

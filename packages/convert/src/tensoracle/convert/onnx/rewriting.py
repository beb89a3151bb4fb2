"""The rewrites that ONNX files and PyTorch modules share, in their order.

A change to what one of them does needs a new version in tensoracle.runtime.graphs.rewrites, or old engines stay hits.
"""

from collections.abc import Sequence

import onnx_ir as ir
from onnx_ir.passes import common

from tensoracle.convert.onnx.accumulation import accumulate_in_fp32
from tensoracle.convert.onnx.attention import guard_fp32_attention
from tensoracle.convert.onnx.attention_precision import protect_attention
from tensoracle.convert.onnx.cutting import cut_at
from tensoracle.convert.onnx.element_types import FLOAT, FLOATS, infer_types
from tensoracle.convert.onnx.precision import change_precision
from tensoracle.convert.onnx.repairs.stable_functions import stabilise_functions
from tensoracle.convert.onnx.selection import select_nodes


def rewrite(
    model: ir.Model,
    *,
    dtype: str | None = None,
    keep_fp32: Sequence[str] = (),
    accumulate: str | None = None,
    outputs: Sequence[str] = (),
) -> None:
    """Changes `model` as `from_onnx` describes. Raises ArgumentError for a name that the model lacks."""
    infer_types(model)
    if outputs:
        cut_at(model, outputs)
    if dtype or keep_fp32:
        kept, target = select_nodes(model, keep_fp32), FLOATS[dtype] if dtype else None
        if target not in (None, FLOAT):
            kept |= protect_attention(model, FLOATS[str(dtype)])
        change_precision(model, target, kept)
        guard_fp32_attention(model)
    stabilise_functions(model)
    if accumulate:
        accumulate_in_fp32(model)
    common.RemoveUnusedNodesPass()(model)

"""Equivalent forms of a 16-bit graph, for which TensorRT makes fewer or faster kernels."""

import onnx_ir as ir
from onnx_ir.passes import common

from tensoracle.convert.onnx.attention import write_out_attention
from tensoracle.convert.onnx.linear import drop_empty_pads, flatten_products, unflatten_products
from tensoracle.convert.onnx.projections import project_in_place
from tensoracle.convert.onnx.token_order import keep_tokens_first


def reform(model: ir.Model, tokens_first: bool) -> None:
    steps = [
        drop_empty_pads,
        unflatten_products,
        write_out_attention,
        lambda m: project_in_place(m, tokens_first=tokens_first),
    ]
    for step in [*steps, *([keep_tokens_first] if tokens_first else []), flatten_products]:
        step(model)
        common.RemoveUnusedNodesPass()(model)

"""A linear layer that was exported as a Gemm on flattened tokens, as GPT-2's are, becomes a MatMul.

    before:  Reshape(Gemm(Reshape(x, [B * T, C]), W, bias), [B, T, M])
    after:   x [B, T, C] @ W + bias

That gains nothing in itself. The later passes look for linear layers that are written in this way.
"""

import onnx_ir as ir

from tensoracle.convert.onnx.graph.editing import Editor
from tensoracle.convert.onnx.graph.matching import (
    is_constant,
    made_by,
    nodes_of,
    only_reader,
    operands,
    rank,
    same_leading_axes,
    size,
)


def gemms_to_matmuls(model: ir.Model) -> bool:
    editor = Editor(model)
    for node in nodes_of(model, "Gemm"):
        flat, weights, *bias = operands(node)
        before, after = made_by(flat, "Reshape"), only_reader(node.outputs[0], "Reshape")
        plain = all(
            own.value == (1 if name in ("alpha", "beta") else 0) for name, own in node.attributes.items()
        )
        if not (before and after and plain and is_constant(weights) and all(rank(one) == 1 for one in bias)):
            continue
        source, result = operands(before)[0], after.outputs[0]
        leading = (rank(result) or 1) - 1
        if (
            not leading
            or size(result, -1) != size(weights, 1)
            or not same_leading_axes(source, result, leading)
        ):
            continue
        if rank(source) != rank(result):
            source = editor.apply(node, "Reshape", source, [0] * leading + [size(weights, 0)])
            source.shape = ir.Shape([*(result.shape or ())[:-1], size(weights, 0)])
        product = editor.apply(node, "MatMul", source, weights)
        product.shape = result.shape
        editor.replace(result, editor.apply(node, "Add", product, *bias) if bias else product)
    return editor.has_added

"""Matrix products that sum nothing, such as a rotary embedding's frequencies times its positions."""

import onnx_ir as ir


def multiply_outer_products(model: ir.Model) -> None:
    """Makes each an elementwise product, which TF32 does not round to 10 bits."""
    for node in model.graph.all_nodes():
        if node.op_type != "MatMul" or node.domain:
            continue
        left, right = (value.shape if value else None for value in node.inputs)
        if (
            left is not None
            and right is not None
            and min(len(left), len(right)) > 1
            and left[-1] == right[-2] == 1
        ):
            node.op_type = "Mul"

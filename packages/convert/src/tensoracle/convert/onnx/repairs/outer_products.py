"""An outer product, such as a rotary embedding's frequencies times its positions, becomes a broadcast multiplication.

    before:  MatMul(a [..., M, 1], b [..., 1, N])
    after:   Mul(a, b)                                                     [..., M, N]

TensorRT may run an fp32 MatMul in TF32, which rounds its operands to 10 bits. Angles need all of their digits.
It runs on the export of a module.
"""

import onnx_ir as ir

from tensoracle.convert.onnx.graph.matching import all_nodes_of, operands, rank, size


def _sums_nothing(product: ir.Node) -> bool:
    left, right = operands(product)
    return min(rank(left) or 0, rank(right) or 0) > 1 and size(left, -1) == size(right, -2) == 1


def multiply_outer_products(model: ir.Model) -> bool:
    products = list(filter(_sums_nothing, all_nodes_of(model, "MatMul")))
    for node in products:
        node.op_type = "Mul"
    return bool(products)

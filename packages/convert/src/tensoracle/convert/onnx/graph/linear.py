"""Linear layers: a product with constant weights, and a constant bias."""

from dataclasses import dataclass

import onnx_ir as ir

from tensoracle.convert.onnx.graph.matching import (
    is_constant,
    made_by,
    only_reader,
    operands,
    rank,
    size,
)


@dataclass(frozen=True)
class Linear:
    product: ir.Node
    source: ir.Value
    weights: ir.Value
    bias: ir.Value | None
    result: ir.Value


def linear_of(product: ir.Node | None) -> Linear | None:
    """The layer that starts with this MatMul."""
    if product is None:
        return None
    source, weights = operands(product)
    if not is_constant(weights) or rank(weights) != 2:
        return None
    addition = only_reader(product.outputs[0], "Add")
    for bias in operands(addition) if addition else ():
        if addition and is_constant(bias) and rank(bias) == 1 and size(bias, 0) == size(weights, 1):
            return Linear(product, source, weights, bias, addition.outputs[0])
    return Linear(product, source, weights, None, product.outputs[0])


def linear_before(value: ir.Value) -> Linear | None:
    """The layer that ends in `value`."""
    addition = made_by(value, "Add")
    layers = (linear_of(made_by(one, "MatMul")) for one in (operands(addition) if addition else [value]))
    return next((layer for layer in layers if layer and layer.result is value), None)

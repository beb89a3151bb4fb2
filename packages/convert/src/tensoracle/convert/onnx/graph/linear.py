"""Linear layers: a product with constant weights, and a constant bias."""

from dataclasses import dataclass

import onnx_ir as ir

from tensoracle.convert.onnx.graph.editing import Editor
from tensoracle.convert.onnx.graph.matching import (
    constant,
    is_constant,
    made_by,
    nodes_of,
    only_reader,
    operands,
    rank,
    same_leading_axes,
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


def unflatten_products(model: ir.Model) -> None:
    """Makes a MatMul of each Gemm that stands between two Reshapes, so that linear layers have one form."""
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


def drop_empty_pads(model: ir.Model) -> None:
    for node in nodes_of(model, "Pad"):
        source, *others = operands(node)
        pads = constant(others[0]) if others else None
        if pads is not None and not pads.any() and not node.outputs[0].is_graph_output():
            node.outputs[0].replace_all_uses_with(source)

"""A GELU behind a linear layer. TensorRT joins it to the product, in a kernel that is slower than the two apart."""

import numpy as np
import onnx_ir as ir

from tensoracle.convert.onnx.graph.editing import Editor
from tensoracle.convert.onnx.graph.element_types import FLOAT16
from tensoracle.convert.onnx.graph.linear import Linear, linear_of
from tensoracle.convert.onnx.graph.matching import constant, nodes_of, only_reader, operands, rank, size

_GROUPS = 8
# GELU is x * sigmoid(x * (a + b * x^2 + c * x^4)). For the exact one these are the fp16 numbers with about the least
# largest error, 5e-5: less than fp16 loses in 1 + erf. The usual form with tanh is off by ten times that.
_EXACT = (1.595703125, 0.07354736328125, -0.0006427764892578125)
# The polynomial turns beyond this square, where the sigmoid is 0 or 1 already.
_LARGEST_SQUARE = 49


def _part(editor: Editor, layer: Linear, node: ir.Node, width: int) -> None:
    """TensorRT joins nothing across a Reshape that splits the last axis."""
    split = [_GROUPS, width // _GROUPS]
    product = editor.apply(node, "Reshape", layer.product.outputs[0], [0, 0, *split])
    if layer.bias:
        product = editor.apply(node, "Add", product, np.asarray(constant(layer.bias)).reshape(split))
    node.replace_input_with(0, product)
    result = node.outputs[0]
    editor.follow(node, editor.apply(node, "Reshape", result, [0, 0, width]))
    result.shape = None


def _without_erf(editor: Editor, node: ir.Node) -> None:
    """That function takes longer than reading and writing the tensor."""
    (x,), (a, b, c) = operands(node), _EXACT
    square = editor.apply(node, "Min", editor.apply(node, "Mul", x, x), _LARGEST_SQUARE)
    inner = editor.apply(node, "Add", editor.apply(node, "Mul", square, c), b)
    gain = editor.apply(node, "Add", editor.apply(node, "Mul", square, inner), a)
    share = editor.apply(node, "Sigmoid", editor.apply(node, "Mul", x, gain))
    editor.replace(node.outputs[0], editor.apply(node, "Mul", x, share))


def unfuse_gelus(model: ir.Model) -> bool:
    editor = Editor(model)
    for layer in filter(None, map(linear_of, nodes_of(model, "MatMul"))):
        node, width = only_reader(layer.result, "Gelu"), size(layer.weights, 1) or 0
        if node is None or width % _GROUPS or rank(layer.result) not in (3, 4):
            continue
        # With four axes, TensorRT keeps the two apart by itself.
        if rank(layer.result) == 3:
            _part(editor, layer, node, width)
        if node.outputs[0].dtype == FLOAT16 and node.attributes.get_string("approximate", "none") == "none":
            _without_erf(editor, node)
    return editor.has_added

"""A GELU behind a linear layer. TensorRT joins it to the product, in a kernel that is slower than the two apart.

The form with tanh would be faster still, but it raised a real model's error by 15%.
"""

import numpy as np
import onnx_ir as ir

from tensoracle.convert.onnx.editing import Editor
from tensoracle.convert.onnx.linear import linear_of
from tensoracle.convert.onnx.matching import constant, nodes_of, only_reader, rank, size

_GROUPS = 8


def part_activations(model: ir.Model) -> None:
    """TensorRT joins nothing across a Reshape that splits the last axis."""
    editor = Editor(model)
    for layer in filter(None, map(linear_of, nodes_of(model, "MatMul"))):
        node, width = only_reader(layer.result, "Gelu"), size(layer.weights, 1) or 0
        if node is None or width % _GROUPS or rank(layer.result) != 3:
            continue
        split = [_GROUPS, width // _GROUPS]
        product = editor.apply(node, "Reshape", layer.product.outputs[0], [0, 0, *split])
        if layer.bias:
            product = editor.apply(node, "Add", product, np.asarray(constant(layer.bias)).reshape(split))
        node.replace_input_with(0, product)
        result = node.outputs[0]
        editor.follow(node, editor.apply(node, "Reshape", result, [0, 0, width]))
        result.shape = None

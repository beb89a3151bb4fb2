"""What follows a linear layer. TensorRT joins it to the product, in a kernel that can be slower than the two apart."""

import numpy as np
import onnx_ir as ir

from tensoracle.convert.onnx.editing import Editor
from tensoracle.convert.onnx.linear import Linear, linear_before, linear_of
from tensoracle.convert.onnx.matching import constant, nodes_of, only_reader, operands, rank, size

_GROUPS = 8


def approximate_gelu(model: ir.Model) -> None:
    """The form with tanh differs by at most 5e-4, which is less than fp16's rounding of the values there."""
    for node in nodes_of(model, "Gelu"):
        if linear_before(operands(node)[0]):
            node.attributes["approximate"] = ir.AttrString("approximate", "tanh")


def _part(editor: Editor, layer: Linear, node: ir.Node) -> None:
    """TensorRT joins nothing across a Reshape that splits the last axis."""
    width = size(layer.weights, 1) or 0
    if width % _GROUPS or any(rank(value) != 3 or size(value, 2) != width for value in operands(node)):
        return
    split = [0, 0, _GROUPS, width // _GROUPS]
    product = editor.apply(node, "Reshape", layer.product.outputs[0], split)
    if layer.bias:
        product = editor.apply(node, "Add", product, np.reshape(np.asarray(constant(layer.bias)), split[2:]))
    for index, value in enumerate(operands(node)):
        node.replace_input_with(
            index, product if value is layer.result else editor.apply(node, "Reshape", value, split)
        )
    result = node.outputs[0]
    editor.follow(node, editor.apply(node, "Reshape", result, [0, 0, width]))
    result.shape = None


def part_epilogues(model: ir.Model, ops: tuple[str, ...] = ("Gelu", "Add")) -> None:
    editor = Editor(model)
    for layer in filter(None, map(linear_of, nodes_of(model, "MatMul"))):
        if node := only_reader(layer.result, *ops):
            _part(editor, layer, node)

"""A GELU behind a linear layer gets a kernel of its own, and in fp16 a sigmoid approximation.

    before:  Gelu(x @ W + bias)                                            [B, T, C]
    after:   h = Reshape(x @ W, [B, T, 8, C / 8]) + bias
             Reshape(h * Sigmoid(h * (a + b * h^2 + c * h^4)), [B, T, C])

TensorRT would fuse the GELU into the product, in a kernel that is slower than the two apart. It fuses nothing across a
Reshape that splits the last axis. On its own, an exact GELU spends more time on erf than on reading and writing the
tensor; the approximation does not, and is within 5e-5 of it.

A small layer stays fused. The next product then starts while that kernel still runs, which it cannot do behind one of
TensorRT's elementwise kernels.
"""

import math

import numpy as np
import onnx_ir as ir

from tensoracle.convert.onnx.graph.editing import Editor
from tensoracle.convert.onnx.graph.element_types import FLOAT16
from tensoracle.convert.onnx.graph.linear import Linear, linear_of
from tensoracle.convert.onnx.graph.matching import constant, nodes_of, only_reader, operands, rank, size
from tensoracle.convert.onnx.graph.target import Target
from tensoracle.convert.onnx.graph.usual_sizes import UsualSizes

_GROUPS = 8
# From a sweep on an H100 of 1 to 1,024 rows and 1,536 to 8,192 columns. Below both of these, staying fused saves about
# a microsecond. With more columns or up to twice the results it loses as often as it wins, and beyond that mostly.
_MANY_RESULTS, _MANY_COLUMNS = 450_000, 4096
# a, b and c: the fp16 numbers that give about the least maximum error against the exact GELU. That error is less than
# fp16 loses in 1 + erf. The usual approximation with tanh is off by ten times as much.
EXACT_GELU = (1.595703125, 0.07354736328125, -0.0006427764892578125)
# h^2 is clamped to this. Further out the polynomial would fall again, and the sigmoid is 0 or 1 there already.
LARGEST_SQUARE = 49


def _unfuse(editor: Editor, layer: Linear, node: ir.Node, width: int) -> None:
    split = [_GROUPS, width // _GROUPS]
    product = editor.apply(node, "Reshape", layer.product.outputs[0], [0, 0, *split])
    if layer.bias:
        product = editor.apply(node, "Add", product, np.asarray(constant(layer.bias)).reshape(split))
    node.replace_input_with(0, product)
    result = node.outputs[0]
    editor.follow(node, editor.apply(node, "Reshape", result, [0, 0, width]))
    result.shape = None


def _without_erf(editor: Editor, node: ir.Node) -> None:
    (x,), (a, b, c) = operands(node), EXACT_GELU
    square = editor.apply(node, "Min", editor.apply(node, "Mul", x, x), LARGEST_SQUARE)
    inner = editor.apply(node, "Add", editor.apply(node, "Mul", square, c), b)
    gain = editor.apply(node, "Add", editor.apply(node, "Mul", square, inner), a)
    share = editor.apply(node, "Sigmoid", editor.apply(node, "Mul", x, gain))
    editor.replace(node.outputs[0], editor.apply(node, "Mul", x, share))


def _is_small(shape: tuple[int, ...] | None) -> bool:
    return shape is not None and math.prod(shape) < _MANY_RESULTS and shape[-1] < _MANY_COLUMNS


def unfuse_gelus(model: ir.Model, target: Target) -> bool:
    editor, sizes = Editor(model), UsualSizes(model, target)
    for layer in filter(None, map(linear_of, nodes_of(model, "MatMul"))):
        node, width = only_reader(layer.result, "Gelu"), size(layer.weights, 1) or 0
        if node is None or width % _GROUPS or rank(layer.result) not in (3, 4):
            continue
        # With four axes, TensorRT keeps the two apart by itself.
        if rank(layer.result) == 3:
            if _is_small(sizes.shape(layer.result)):
                continue
            _unfuse(editor, layer, node, width)
        if node.outputs[0].dtype == FLOAT16 and node.attributes.get_string("approximate", "none") == "none":
            _without_erf(editor, node)
    return editor.has_added

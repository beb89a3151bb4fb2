"""A linear layer sums in fp32 where that takes less than 3% longer. accumulation.py has the graph.

From a sweep on an H200, that holds for two kinds. A product of few rows waits for its weights and not for its sums. A
long sum with few results has little to write for its work. Others take 5 to 15% longer, and a GeForce GPU may take
twice as long for any.
"""

import math

import onnx_ir as ir

from tensoracle.convert.onnx.forms.split_k_matmuls import is_long
from tensoracle.convert.onnx.graph.editing import Editor
from tensoracle.convert.onnx.graph.linear import linear_of
from tensoracle.convert.onnx.graph.matching import is_constant, is_op, nodes_of, operands, readers
from tensoracle.convert.onnx.graph.target import Target
from tensoracle.convert.onnx.graph.usual_sizes import UsualSizes
from tensoracle.convert.onnx.precision.accumulation import sum_in_fp32

_FEW_ROWS = 256


def accumulate_where_cheap(model: ir.Model, target: Target) -> bool:
    if not target.is_measured:
        return False
    editor, sizes = Editor(model), UsualSizes(model, target)
    for node in nodes_of(model, "MatMul"):
        result, layer = node.outputs[0], linear_of(node)
        # TensorRT may take one with two axes, or at the end of the model, for a product of fp32 numbers.
        if len(shape := sizes.shape(result) or ()) < 3 or any(is_op(own, "Cast") for own in readers(result)):
            continue
        # The parts of a split sum are a batch of products.
        rows = math.prod(shape[:-1]) if layer else shape[-2]
        if is_constant(operands(node)[1]) and (rows <= _FEW_ROWS or (layer and is_long(layer))):
            sum_in_fp32(editor, node)
    return editor.has_added

"""Behind a pooler or a classifier, the rows that have a bad index get their NaN by a multiplication.

    before:  Where(bad [B, 1], NaN, Tanh(x [B, C] @ W + bias))
    after:   Tanh(x @ W + bias) * Where(bad, NaN, 1)

TensorRT fuses the multiplication into the product. With the Where, all that follows the product moves into the slow
kernel that reduces `bad`, which takes 3 microseconds longer on an H100. repairs/indices/marks.py adds such a Where.
"""

import numpy as np
import onnx_ir as ir

from tensoracle.convert.onnx.graph.editing import Editor
from tensoracle.convert.onnx.graph.element_types import FLOAT16
from tensoracle.convert.onnx.graph.matching import constant, made_by, nodes_of, operands, rank


def _ends_a_linear_layer(value: ir.Value) -> bool:
    for kinds in (["Tanh", "Sigmoid", "Relu"], ["Add"]):
        value = operands(node)[0] if (node := made_by(value, *kinds)) else value
    return made_by(value, "Gemm", "MatMul") is not None


def mark_by_multiplying(model: ir.Model) -> bool:
    editor = Editor(model)
    for node in nodes_of(model, "Where"):
        bad, mark, rows = operands(node)
        if rows.dtype != FLOAT16 or rank(rows) != 2 or not _ends_a_linear_layer(rows):
            continue
        if (numbers := constant(mark)) is not None and np.isnan(numbers).all():
            one = editor.constant(ir.tensor(np.ones((), np.float16)), "one")
            factors = editor.add(node, "Where", [bad, mark, one], FLOAT16)
            editor.replace(node.outputs[0], editor.apply(node, "Mul", rows, factors))
    return editor.has_added

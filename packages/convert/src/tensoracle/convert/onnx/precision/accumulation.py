"""fp32 accumulation: the products of fp16 matrices are summed in fp32.

    before:  MatMul(a [M, K], b [K, N])                                    all in fp16
    after:   Cast<fp16>(MatMul(Cast<fp32>(a), Cast<fp32>(b)))

TensorRT reads these casts as a request for fp32 sums, and still multiplies fp16 operands. Long sums then keep their
digits. Convolutions are left alone, since it nearly doubles their time. Products of bfloat16 are always summed in fp32.
"""

import onnx_ir as ir

from tensoracle.convert.onnx.graph.editing import Editor
from tensoracle.convert.onnx.graph.element_types import FLOAT, FLOAT16


def accumulate_in_fp32(model: ir.Model) -> bool:
    editor = Editor(model)
    for node in list(model.graph.all_nodes()):
        if node.op_type not in ("MatMul", "Gemm") or node.domain or node.outputs[0].dtype != FLOAT16:
            continue
        # Casts would part a quantised product from its DequantizeLinear, with which it is fused.
        if any(before.op_type == "DequantizeLinear" for before in node.predecessors()):
            continue
        for index, value in enumerate(node.inputs):
            if value is not None:
                node.replace_input_with(index, editor.cast(node, value, FLOAT))
        node.outputs[0].type = ir.TensorType(FLOAT)
        editor.follow(node, editor.cast(node, node.outputs[0], FLOAT16))
    return editor.has_added

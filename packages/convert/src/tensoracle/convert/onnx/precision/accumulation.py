"""fp32 accumulation: the products of fp16 matrices are summed in fp32.

    before:  MatMul(a [M, K], b [K, N])                                    all in fp16
    after:   Cast<fp16>(MatMul(Cast<fp32>(a), Cast<fp32>(b)))

TensorRT reads these casts as a request for fp32 sums, and still multiplies fp16 operands. Long sums then keep their
digits. Convolutions are left alone, since it nearly doubles their time. Products of bfloat16 are always summed in fp32.

Full TensorRT fuses no attention whose two products are cast apart. From release 11.3 it takes casts around the whole
attention for the same request. Before that it has no such kernel, so there an attention keeps its fp16 sums.
"""

import onnx_ir as ir

from tensoracle.convert.onnx.graph.editing import Editor
from tensoracle.convert.onnx.graph.element_types import FLOAT, FLOAT16
from tensoracle.convert.onnx.graph.matching import (
    all_nodes_of,
    is_op,
    made_by,
    only_reader,
    operands,
    readers,
)
from tensoracle.convert.onnx.graph.target import RTX, Target
from tensoracle.convert.onnx.precision.scores import find_scorings

_FUSES_FP32_SUMS = (11, 3)


def _attentions(model: ir.Model) -> list[list[ir.Node]]:
    """The nodes of each, in order, from the product of its queries and keys to that with its values."""
    found = [[node] for node in all_nodes_of(model, "Attention")]
    for scoring in find_scorings(model):
        nodes = [*(step.node for step in reversed(scoring.steps)), scoring.softmax]
        first = made_by(operands(nodes[0])[scoring.steps[-1].index if scoring.steps else 0], "MatMul")
        while following := only_reader(nodes[-1].outputs[0], "Cast", "Identity"):
            nodes.append(following)
        if first and (last := only_reader(nodes[-1].outputs[0], "MatMul")):
            found.append([first, *nodes, last])
    return [nodes for nodes in found if nodes[-1].outputs[0].dtype == FLOAT16]


def _cast_around(editor: Editor, nodes: list[ir.Node]) -> None:
    """Each of them computes in fp32. What else reads one of their results gets it in fp16 as before."""
    inner: dict[ir.Value, ir.Value] = {}
    for node in nodes:
        for index, value in enumerate(node.inputs):
            if value is not None and value.dtype == FLOAT16:
                node.replace_input_with(index, inner.get(value) or editor.cast(node, value, FLOAT))
        if (result := node.outputs[0]).dtype == FLOAT16:
            result.type = ir.TensorType(FLOAT)
            if is_op(node, "Cast"):
                node.attributes["to"] = ir.AttrInt64("to", int(FLOAT))
            editor.follow(node, narrow := editor.cast(node, result, FLOAT16))
            inner[narrow] = result


def _skip_round_trips(editor: Editor, wide: ir.Value) -> None:
    """TensorRT-RTX gives garbage for an output that is Cast<fp32>(Cast<fp16>(the product))."""
    for narrowing in readers(wide):
        for widening in readers(narrowing.outputs[0]):
            if is_op(widening, "Cast") and widening.outputs[0].dtype == FLOAT:
                editor.replace(widening.outputs[0], editor.apply(widening, "Identity", wide))


def sum_in_fp32(editor: Editor, node: ir.Node) -> None:
    """For a MatMul or a Gemm."""
    # Casts would part a quantised product from its DequantizeLinear, with which it is fused.
    is_quantised = any(before.op_type == "DequantizeLinear" for before in node.predecessors())
    if node.outputs[0].dtype == FLOAT16 and not is_quantised:
        _cast_around(editor, [node])
        _skip_round_trips(editor, node.outputs[0])


def accumulate_in_fp32(model: ir.Model, target: Target = RTX) -> bool:
    editor, attentions = Editor(model), [] if target.is_rtx else _attentions(model)
    for nodes in attentions if target.version >= _FUSES_FP32_SUMS else ():
        _cast_around(editor, nodes)
    attending = {node for nodes in attentions for node in nodes}
    for node in all_nodes_of(model, "MatMul", "Gemm"):
        if node not in attending:
            sum_in_fp32(editor, node)
    return editor.has_added

"""The Attention nodes of a PyTorch export."""

import numpy as np
import onnx_ir as ir

from tensoracle.convert.onnx.editing import Editor

_BOOL, _INT32 = ir.DataType.BOOL, ir.DataType.INT32


def has_fp32_attention(model: ir.Model) -> bool:
    nodes = model.graph.all_nodes()
    return any(node.op_type == "Attention" and node.outputs[0].dtype == ir.DataType.FLOAT for node in nodes)


def zero_masked_rows(model: ir.Model) -> None:
    """Gives zeros to a query that may see no key, such as the padding of a left-padded batch, as PyTorch does.

    A softmax of nothing is NaN, which the next layer would spread.
    """
    editor = Editor(model)
    sees_any: dict[tuple[ir.Value, ir.Graph | None], ir.Value] = {}
    for node in list(model.graph.all_nodes()):
        mask = node.inputs[3] if node.op_type == "Attention" and len(node.inputs) > 3 else None
        dtype = node.outputs[0].dtype
        if mask is None or mask.dtype is None or dtype is None:
            continue
        key = (mask, node.graph)
        if key not in sees_any:
            allowed = mask
            if mask.dtype != _BOOL:
                allowed = editor.add(node, "Not", [editor.add(node, "IsInf", [mask], _BOOL)], _BOOL)
            keys = editor.constant(ir.tensor(np.array([-1])), "key_axis")
            most = editor.add(node, "ReduceMax", [editor.cast(node, allowed, _INT32), keys], _INT32)
            sees_any[key] = editor.add(node, "Cast", [most], _BOOL, to=int(_BOOL))
        zero = editor.constant(ir.tensor(np.zeros((), dtype.numpy())), "zero")
        editor.follow(node, editor.add(node, "Where", [sees_any[key], node.outputs[0], zero], dtype))

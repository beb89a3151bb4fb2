"""The Attention nodes of a PyTorch export."""

import onnx_ir as ir


def has_fp32_attention(model: ir.Model) -> bool:
    nodes = model.graph.all_nodes()
    return any(node.op_type == "Attention" and node.outputs[0].dtype == ir.DataType.FLOAT for node in nodes)

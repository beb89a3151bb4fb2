"""A Trilu says which triangle it keeps.

    before:  Trilu(x [..., M, N], k)
    after:   Trilu<upper=1>(x, k)

ONNX's default is the upper triangle, and that of TensorRT's parser is the lower one.
"""

import onnx_ir as ir

from tensoracle.convert.onnx.graph.matching import all_nodes_of


def name_triangles(model: ir.Model) -> bool:
    nodes = [node for node in all_nodes_of(model, "Trilu") if "upper" not in node.attributes]
    for node in nodes:
        node.attributes["upper"] = ir.AttrInt64("upper", 1)
    return bool(nodes)

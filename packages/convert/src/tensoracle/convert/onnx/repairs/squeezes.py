"""A Squeeze says which axes it removes.

    before:  Squeeze(x [B, C, 1, 1])
    after:   Squeeze(x, axes=[2, 3])

With no axes it removes each of size 1, so TensorRT refuses it if any size varies. An axis that varies is kept, since an
engine's tensors have one rank.
"""

import onnx_ir as ir

from tensoracle.convert.onnx.graph.inferring import infer_shapes_anew, probed_shapes
from tensoracle.convert.onnx.graph.layout import squeeze
from tensoracle.convert.onnx.graph.matching import all_nodes_of, operand, operands
from tensoracle.convert.onnx.graph.replacing import Replacement, replace_each
from tensoracle.convert.onnx.graph.terms import Term


def name_squeezed_axes(model: ir.Model) -> bool:
    nodes = [
        node
        for node in all_nodes_of(model, "Squeeze")
        if not operand(node, 1) and "axes" not in node.attributes
        if (shape := operands(node)[0].shape) is None or not shape.is_static()
    ]
    if not nodes:
        return False
    probed = probed_shapes(model)
    shapes = {node: probed.get(operands(node)[0]) for node in nodes}

    def named(new: Replacement) -> Term | None:
        if (shape := shapes[new.old]) is None:
            return None
        return squeeze(new[0], *(axis for axis, size in enumerate(shape) if size == 1))

    if changed := replace_each(model, nodes, named):
        infer_shapes_anew(model)
    return changed

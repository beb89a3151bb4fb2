"""A ScatterElements that may have more indices along its axis than the data has elements becomes a ScatterND.

    before:  ScatterElements<axis=1>(data [B, 6, C], indices [B, T, C], updates [B, T, C])
    after:   Reshape(ScatterND(data as [B * 6 * C, 1], places as [B * T * C, 1], updates as [B * T * C, 1]))

ONNX allows that, and TensorRT-RTX fails on it in a call.
"""

import onnx_ir as ir

from tensoracle.convert.onnx.graph.layout import unsqueeze
from tensoracle.convert.onnx.graph.matching import all_nodes_of, operands, size
from tensoracle.convert.onnx.graph.replacing import Replacement, replace_each
from tensoracle.convert.onnx.graph.scatters import by_rows
from tensoracle.convert.onnx.graph.terms import Term


def _may_be_too_long(node: ir.Node) -> bool:
    room, count = (size(value, node.attributes.get_int("axis", 0)) for value in operands(node)[:2])
    is_plain = node.attributes.get_string("reduction", "none") == "none"
    return is_plain and room is not None and (count is None or count > room)


def _by_places(new: Replacement) -> Term | None:
    if (scatter := by_rows(new)) is None:
        return None
    flat = scatter.table.apply("ScatterND", unsqueeze(scatter.rows, 1), scatter.updates)
    return flat.apply("Reshape", new[0].shape())


def flatten_long_scatters(model: ir.Model) -> bool:
    return replace_each(
        model, list(filter(_may_be_too_long, all_nodes_of(model, "ScatterElements"))), _by_places
    )

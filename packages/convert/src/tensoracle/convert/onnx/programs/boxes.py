"""Keeps the boxes of an NMS in fp32, from the last product or convolution on.

Detectors add `class * 7680` to each box, so that one NMS serves all classes. In fp16 that overflows, and long before
that it rounds a box's width away.
"""

import onnx_ir as ir

from tensoracle.convert.onnx.graph.matching import all_nodes_of, reach
from tensoracle.convert.onnx.precision.rules import PART_OF_A_FORMULA

# The arithmetic that decodes and shifts boxes, and what moves them meanwhile.
_DECODING = (
    "Add",
    "Sub",
    "Mul",
    "Div",
    "Max",
    "Min",
    "Cast",
    "Concat",
    "Gather",
    "Slice",
    "Split",
    "Identity",
)
_SHAPING = ("Squeeze", "Unsqueeze", "Reshape", "Transpose", "Expand", "Where", "ReduceMax", "GatherND")


def keep_boxes_in_fp32(model: ir.Model) -> bool:
    """It only marks nodes, for the change of precision that follows."""

    def earlier(node: ir.Node) -> list[ir.Node]:
        given = node.inputs[:1] if node.op_type == "NonMaxSuppression" else node.inputs
        producers = (value.producer() for value in given if value is not None)
        return [one for one in producers if one is not None and one.op_type in _DECODING + _SHAPING]

    found = reach(all_nodes_of(model, "NonMaxSuppression"), earlier)
    for node in found:
        node.meta[PART_OF_A_FORMULA] = True
    return bool(found)

"""A Pad that adds nothing is removed.

    before:  Pad(x, [0, 0, ..., 0])
    after:   x

Swin pads its image to whole windows even where it has them. Such a node would hide the patterns of later passes.
"""

import onnx_ir as ir

from tensoracle.convert.onnx.graph.matching import (
    constant,
    nodes_of,
    operands,
)


def drop_empty_pads(model: ir.Model) -> bool:
    changed = False
    for node in nodes_of(model, "Pad"):
        source, *others = operands(node)
        pads = constant(others[0]) if others else None
        if pads is not None and not pads.any() and not node.outputs[0].is_graph_output():
            node.outputs[0].replace_all_uses_with(source)
            changed = True
    return changed

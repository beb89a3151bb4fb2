"""Convolutions whose kernel is one pixel."""

import numpy as np
import onnx_ir as ir

from tensoracle.convert.onnx.forms.convolution import Convolution, convolutions_of, sides_of
from tensoracle.convert.onnx.graph.editing import TO_THE_END, Editor
from tensoracle.convert.onnx.graph.matching import (
    nodes_of,
    only_reader,
    operands,
    rank,
    same_leading_axes,
    size,
)

_MANY_CHANNELS = 256


def _pixels_read(editor: Editor, node: ir.Node, part: Convolution) -> ir.Value:
    if part.strides == [1, 1]:
        return part.image
    return editor.apply(node, "Slice", part.image, [0, 0], [TO_THE_END] * 2, [2, 3], part.strides)


def fuse_shortcut_convolutions(model: ir.Model) -> bool:
    """Makes the sum of two one convolution of both images, where those are smaller than the result that it spares."""
    editor = Editor(model)
    pointwise = {one.result: one for one in convolutions_of(model) if one.is_pointwise}
    for node in nodes_of(model, "Add"):
        parts = [pointwise[one] for one in operands(node) if one in pointwise and only_reader(one, "Add")]
        if len(parts) < 2 or not same_leading_axes(parts[0].result, parts[1].result, 4):
            continue
        weights = np.concatenate([part.weights for part in parts], axis=1)
        if weights.shape[1] > len(weights):
            continue
        both = editor.apply(node, "Concat", *(_pixels_read(editor, node, part) for part in parts), axis=1)
        editor.replace(
            node.outputs[0], editor.apply(node, "Conv", both, weights, parts[0].bias + parts[1].bias)
        )
    return editor.has_added


def dilate_pointwise_convolutions(model: ir.Model) -> bool:
    """TensorRT makes a matrix product of a wide one, often in a slower kernel, unless it has a dilation."""
    changed = False
    for node in nodes_of(model, "Conv"):
        weights = operands(node)[1]
        if rank(weights) != 4 or sides_of(weights) != [1, 1] or (size(weights, 1) or 0) < _MANY_CHANNELS:
            continue
        if (
            sides_of(node.outputs[0]) != [1, 1]
            and node.attributes.get_string("auto_pad", "NOTSET") == "NOTSET"
        ):
            node.attributes["dilations"] = ir.AttrInt64s("dilations", [2, 2])
            changed = True
    return changed

"""Two passes for pointwise (1 x 1) convolutions.

**Shortcut fusion**, as at the end of a ResNet block whose shortcut has a projection:

    before:  Conv1x1(a [N, 64, 56, 56], Wa [256, 64]) + Conv1x1(b [N, 64, 56, 56], Wb [256, 64])
    after:   Conv1x1(Concat(a, b) [N, 128, 56, 56], Concat(Wa, Wb) [256, 128])

That saves writing and reading one result of 256 channels, at the price of copying the 128 input channels. So it is done
only where the inputs together have no more channels than the result.

**Keeping a wide convolution a convolution**:

    before:  Conv1x1(x [N, 1024, 14, 14], W)
    after:   Conv1x1<dilations=[2, 2]>(x, W)

A dilation changes nothing for a kernel of one pixel. But without one, TensorRT turns the convolution into a matrix
product, often with a slower kernel.
"""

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
    """With a stride of s, a 1 x 1 convolution reads only image[:, :, ::s, ::s]."""
    if part.strides == [1, 1]:
        return part.image
    return editor.apply(node, "Slice", part.image, [0, 0], [TO_THE_END] * 2, [2, 3], part.strides)


def fuse_shortcut_convolutions(model: ir.Model) -> bool:
    editor = Editor(model)
    pointwise = {one.result: one for one in convolutions_of(model) if one.is_pointwise}
    for node in nodes_of(model, "Add"):
        parts = [pointwise[one] for one in operands(node) if one in pointwise and only_reader(one, "Add")]
        if len(parts) < 2 or not same_leading_axes(parts[0].result, parts[1].result, 4):
            continue
        weights = np.concatenate([part.weights for part in parts], axis=1)
        result_channels, input_channels = weights.shape[:2]
        if input_channels > result_channels:
            continue
        both = editor.apply(node, "Concat", *(_pixels_read(editor, node, part) for part in parts), axis=1)
        editor.replace(
            node.outputs[0], editor.apply(node, "Conv", both, weights, parts[0].bias + parts[1].bias)
        )
    return editor.has_added


def dilate_pointwise_convolutions(model: ir.Model) -> bool:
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

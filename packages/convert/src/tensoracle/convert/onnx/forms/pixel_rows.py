"""A channels-last layer normalisation before a convolution, as in ConvNeXt, gets one row for each pixel.

    before:  Transpose(LayerNorm(x [N, 56, 56, C]))                                     [N, C, 56, 56]
    after:   Transpose(Reshape(LayerNorm(Reshape(x, [N * 56 * 56, C])), [N, 56, 56, C]))

With four axes, TensorRT's kernel for it walks the image in the wrong order, which is slower.
"""

import onnx_ir as ir

from tensoracle.convert.onnx.graph.editing import Editor
from tensoracle.convert.onnx.graph.matching import nodes_of, only_reader, operands, permutation, rank, size

_CHANNELS_FIRST = [0, 3, 1, 2]


def normalise_pixel_rows(model: ir.Model) -> bool:
    editor = Editor(model)
    for node in nodes_of(model, "LayerNormalization"):
        turn, (image, *others) = only_reader(node.outputs[0], "Transpose"), operands(node)
        if not turn or permutation(turn) != _CHANNELS_FIRST or len(node.outputs) > 1:
            continue
        sides = [size(image, axis) for axis in (1, 2, 3)]
        by_channel = node.attributes.get_int("axis", -1) in (-1, 3) and all(rank(one) == 1 for one in others)
        if not by_channel or not all(sides):
            continue
        node.replace_input_with(0, editor.apply(node, "Reshape", image, [-1, sides[-1]]))
        node.attributes["axis"] = ir.AttrInt64("axis", -1)
        rows = node.outputs[0]
        editor.follow(node, editor.apply(node, "Reshape", rows, [-1, *sides]))
        rows.shape = None
    return editor.has_added

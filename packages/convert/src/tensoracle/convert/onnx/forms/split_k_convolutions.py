"""Split-K for a convolution with many input channels on a small image, such as those at the end of a ResNet.

    before:  Conv(x [N, 512, 7, 7], W [512, 512, 3, 3])
    after:   p = Conv<group=4>(x, W as [4 * 512, 128, 3, 3])               [N, 4 * 512, 7, 7]
             the sum of the four Slices of p along its channels

A GPU works on the tiles of the result in parallel, and a small image has too few to fill it. Here each group sums over
a quarter of the input channels, which makes four times the tiles. The next kernel adds the parts.
"""

import functools
import math

import onnx_ir as ir

from tensoracle.convert.onnx.forms.convolution import Convolution, convolutions_of
from tensoracle.convert.onnx.forms.split_k_matmuls import FEW_TILES, count_tiles
from tensoracle.convert.onnx.graph.editing import Editor
from tensoracle.convert.onnx.graph.element_types import FLOAT16
from tensoracle.convert.onnx.graph.matching import is_op, only_reader, readers
from tensoracle.convert.onnx.graph.target import Target
from tensoracle.convert.onnx.graph.usual_sizes import UsualSizes

_PARTS = 4
# Groups of other sizes have slower kernels.
_GROUP, _ALIGNMENT = 64, 32
# From a sweep on an H200 of 49 to 3,136 pixels and 256 to 1,280 channels. Below these, adding the parts takes as long
# as the split saves.
_LEAST_TERMS, _LEAST_TERMS_BY_CHANNELS = 2048, 1 << 20
# With at most so many tiles, the first of those limits is enough: from a sweep on an H100 of 25 to 484 pixels.
_VERY_FEW_TILES = 6


def _feeds_convolutions(result: ir.Value) -> bool:
    """If anything else follows, such as a mean, TensorRT might add the parts in a slow kernel."""
    for kinds in (["Add"], ["Relu", "LeakyRelu", "Clip", "HardSwish"]):
        result = node.outputs[0] if (node := only_reader(result, *kinds)) else result
    return all(is_op(node, "Conv", "Concat", "Add") for node in readers(result))


def _gains(layer: Convolution, pixels: int) -> bool:
    """`pixels` are those of the whole batch."""
    (results, channels), terms = layer.weights.shape[:2], layer.weights[0].size
    if channels % (_PARTS * _GROUP) or results % _ALIGNMENT:
        return False
    most_tiles = FEW_TILES if terms * channels >= _LEAST_TERMS_BY_CHANNELS else _VERY_FEW_TILES
    return terms >= _LEAST_TERMS and count_tiles(pixels, results) <= most_tiles


def _split(editor: Editor, layer: Convolution, count: int) -> None:
    node, (results, _, *kernel) = layer.node, layer.weights.shape
    # [results, channels, ...] -> [parts * results, channels / parts, ...]: group g has each filter's g-th part.
    weights = layer.weights.reshape(results, count, -1).swapaxes(0, 1).reshape(count * results, -1, *kernel)
    groups = editor.apply(
        node, "Conv", layer.image, weights, group=count, strides=layer.strides, pads=layer.pads
    )
    starts = range(0, len(weights), results)
    parts = [editor.apply(node, "Slice", groups, [start], [start + results], [1]) for start in starts]
    total = functools.reduce(functools.partial(editor.apply, node, "Add"), parts)
    editor.replace(layer.result, editor.apply(node, "Add", total, layer.bias.reshape(-1, *[1] * len(kernel))))


def split_k_convolutions(model: ir.Model, target: Target) -> bool:
    """Convolutions in bfloat16 are left alone: they are summed in fp32, which the parts would round."""
    editor, sizes = Editor(model), UsualSizes(model, target)
    for layer in [*convolutions_of(model), *convolutions_of(model, axes=3)]:
        if layer.result.dtype != FLOAT16 or not _feeds_convolutions(layer.result):
            continue
        shape = sizes.shape(layer.result)
        if shape and (pixels := math.prod(shape[2:])) > 1 and _gains(layer, shape[0] * pixels):
            _split(editor, layer, _PARTS)
    return editor.has_added

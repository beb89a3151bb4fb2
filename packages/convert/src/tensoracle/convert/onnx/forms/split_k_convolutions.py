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

from tensoracle.convert.onnx.forms.convolution import Convolution, convolutions_of, sides_of
from tensoracle.convert.onnx.graph.editing import Editor
from tensoracle.convert.onnx.graph.element_types import FLOAT16
from tensoracle.convert.onnx.graph.matching import is_op, only_reader, readers, size

_PARTS, _LEAST_TERMS, _MOST_RESULTS = 4, 2048, 512
# With more pixels the split would slow a large batch down, and a batch that varies gets one graph for all its sizes.
_MOST_PIXELS = 64
_FEW_IMAGES = 8
# Groups of other sizes have slower kernels.
_GROUP, _ALIGNMENT = 128, 32


def _feeds_convolutions(result: ir.Value) -> bool:
    """If anything else follows, such as a mean, TensorRT might add the parts in a slow kernel."""
    activation = only_reader(result, "Relu", "LeakyRelu", "Clip", "HardSwish")
    return all(
        is_op(node, "Conv", "Concat") for node in readers(activation.outputs[0] if activation else result)
    )


def _gains(layer: Convolution) -> bool:
    results, channels = layer.weights.shape[:2]
    if layer.weights[0].size < _LEAST_TERMS or results > _MOST_RESULTS:
        return False
    if channels % (_PARTS * _GROUP) or results % _ALIGNMENT:
        return False
    return (
        1 < math.prod(sides_of(layer.result)) <= _MOST_PIXELS and (size(layer.result, 0) or 1) <= _FEW_IMAGES
    )


def _split(editor: Editor, layer: Convolution) -> None:
    node, (results, _, *kernel) = layer.node, layer.weights.shape
    # [results, channels, ...] -> [parts * results, channels / parts, ...]: group g has each filter's g-th quarter.
    weights = layer.weights.reshape(results, _PARTS, -1).swapaxes(0, 1).reshape(_PARTS * results, -1, *kernel)
    groups = editor.apply(
        node, "Conv", layer.image, weights, group=_PARTS, strides=layer.strides, pads=layer.pads
    )
    starts = range(0, len(weights), results)
    parts = [editor.apply(node, "Slice", groups, [start], [start + results], [1]) for start in starts]
    total = functools.reduce(functools.partial(editor.apply, node, "Add"), parts)
    editor.replace(layer.result, editor.apply(node, "Add", total, layer.bias.reshape(-1, 1, 1)))


def split_k_convolutions(model: ir.Model) -> bool:
    """Convolutions in bfloat16 are left alone: they are summed in fp32, which the parts would round."""
    editor = Editor(model)
    for layer in convolutions_of(model):
        if layer.result.dtype == FLOAT16 and _gains(layer) and _feeds_convolutions(layer.result):
            _split(editor, layer)
    return editor.has_added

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
from tensoracle.convert.onnx.graph.editing import Editor
from tensoracle.convert.onnx.graph.element_types import FLOAT16
from tensoracle.convert.onnx.graph.matching import is_op, only_reader, readers
from tensoracle.convert.onnx.graph.target import Target
from tensoracle.convert.onnx.graph.usual_sizes import UsualSizes

# Groups of other sizes have slower kernels.
_GROUP, _ALIGNMENT = 128, 32


def _feeds_convolutions(result: ir.Value) -> bool:
    """If anything else follows, such as a mean, TensorRT might add the parts in a slow kernel."""
    activation = only_reader(result, "Relu", "LeakyRelu", "Clip", "HardSwish")
    return all(
        is_op(node, "Conv", "Concat") for node in readers(activation.outputs[0] if activation else result)
    )


def _count_parts(layer: Convolution, pixels: int) -> int:
    """`pixels` are those of the whole batch. 1 means that no split pays."""
    results, channels = layer.weights.shape[:2]
    if layer.weights[0].size < 2048 or results > 512 or channels % (4 * _GROUP) or results % _ALIGNMENT:
        return 1
    return 4 if 1 < pixels <= 512 else 1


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
        if (
            shape
            and math.prod(shape[2:]) > 1
            and (count := _count_parts(layer, shape[0] * math.prod(shape[2:]))) > 1
        ):
            _split(editor, layer, count)
    return editor.has_added

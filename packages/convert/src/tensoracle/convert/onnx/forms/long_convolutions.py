"""A convolution with long sums on a small image. Its few tiles leave a GPU idle.

Cut along its input's channels it is a convolution in groups, whose results the next kernel adds.
"""

import functools
import math

import onnx_ir as ir

from tensoracle.convert.onnx.forms.convolution import Convolution, convolutions_of, sides_of
from tensoracle.convert.onnx.graph.editing import Editor
from tensoracle.convert.onnx.graph.element_types import FLOAT16
from tensoracle.convert.onnx.graph.matching import is_op, only_reader, readers, size

_PARTS, _LEAST_TERMS, _MOST_RESULTS = 4, 2048, 512
# With more, a large batch would lose, and a batch that varies has one form for all its buckets.
_MOST_PIXELS = 64
_FEW_IMAGES = 8
# Groups of other sizes have slower kernels.
_GROUP, _ALIGNMENT = 128, 32


def _feeds_convolutions(result: ir.Value) -> bool:
    """Before anything else, such as a mean, the parts might be added in a slow kernel."""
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
    weights = layer.weights.reshape(results, _PARTS, -1).swapaxes(0, 1).reshape(_PARTS * results, -1, *kernel)
    groups = editor.apply(
        node, "Conv", layer.image, weights, group=_PARTS, strides=layer.strides, pads=layer.pads
    )
    starts = range(0, len(weights), results)
    parts = [editor.apply(node, "Slice", groups, [start], [start + results], [1]) for start in starts]
    total = functools.reduce(functools.partial(editor.apply, node, "Add"), parts)
    editor.replace(layer.result, editor.apply(node, "Add", total, layer.bias.reshape(-1, 1, 1)))


def split_k_convolutions(model: ir.Model) -> bool:
    """Those of bfloat16 are left alone: they are summed in fp32, which the parts would round."""
    editor = Editor(model)
    for layer in convolutions_of(model):
        if layer.result.dtype == FLOAT16 and _gains(layer) and _feeds_convolutions(layer.result):
            _split(editor, layer)
    return editor.has_added

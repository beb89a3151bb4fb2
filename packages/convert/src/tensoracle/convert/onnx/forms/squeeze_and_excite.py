"""Two passes for squeeze-and-excite, as in EfficientNet, MobileNetV3 and RegNetY.

**The mean of an image** becomes a pooling:

    before:  ReduceMean(x [N, C, 56, 56], axes=[2, 3])
    after:   AveragePool<kernel_shape=[56, 56]>(x)

TensorRT keeps images with their channels last, which suits its pooling kernel and not its reduction. Both sum in fp32.

**The few channels between two 1 x 1 convolutions** are filled up with zeros:

    before:  Conv(Silu(Conv(x, Wa [10, 240, 1, 1])), Wb [240, 10, 1, 1])
    after:   Conv(Silu(Conv(x, Wa [16, 240, 1, 1])), Wb [240, 16, 1, 1])

Unless they are a multiple of 8, the second convolution gets a kernel that takes three times as long.
"""

import math
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from tensoracle.convert.onnx.forms.activations import activation_after
from tensoracle.convert.onnx.forms.convolution import convolutions_of, sides_of
from tensoracle.convert.onnx.graph.editing import Editor
from tensoracle.convert.onnx.graph.element_types import BFLOAT16, FLOAT, FLOAT16
from tensoracle.convert.onnx.graph.matching import (
    constant,
    is_op,
    made_by,
    only_reader,
    operands,
    rank,
    reach,
)
from tensoracle.convert.onnx.graph.target import Target
from tensoracle.convert.onnx.graph.usual_sizes import UsualSizes

_ALIGNMENT = 8
_LEAST_PIXELS = 100


def _is_mean_of_pixels(node: ir.Node) -> bool:
    if not is_op(node, "ReduceMean"):
        return is_op(node, "GlobalAveragePool")
    given = operands(node)[1:]
    axes = constant(given[0]) if given else np.array(node.attributes.get_ints("axes", ()))
    return axes is not None and sorted(axes % 4) == [2, 3]


def _pays(image: ir.Value, sizes: UsualSizes) -> bool:
    """Microseconds from a sweep on an H200. The pooling walks through each image alone, however few there are."""
    pixels, shape = math.prod(sides_of(image)), sizes.shape(image)
    if not shape or pixels < _LEAST_PIXELS or shape[1] % _ALIGNMENT:
        return False
    return 4 + pixels / 900 < 3.5e-6 * math.prod(shape)


def pool_image_means(model: ir.Model, target: Target) -> bool:
    editor, sizes = Editor(model), UsualSizes(model, replace(target, usual=target.least or target.usual))
    for node in list(filter(_is_mean_of_pixels, model.graph)):
        image, mean = operands(node)[0], node.outputs[0]
        # A mean in fp32 counts if it is between two casts.
        if (
            mean.dtype == FLOAT
            and (before := made_by(image, "Cast"))
            and (after := only_reader(mean, "Cast"))
        ):
            image, mean = operands(before)[0], after.outputs[0]
        if image.dtype not in (FLOAT16, BFLOAT16) or mean.dtype != image.dtype or rank(image) != 4:
            continue
        if _pays(image, sizes):
            pooled = editor.apply(node, "AveragePool", image, kernel_shape=sides_of(image))
            keeps_axes = node.attributes.get_int("keepdims", 1)
            editor.replace(mean, pooled if keeps_axes else editor.apply(node, "Squeeze", pooled, [2, 3]))
    return editor.has_added


def _nodes_between(first: ir.Node, end: ir.Node) -> set[ir.Node]:
    return reach([first], lambda node: (own for own in node.successors() if own is not end))


def align_bottlenecks(model: ir.Model) -> bool:
    editor, layers = (
        Editor(model),
        {layer.node: layer for layer in convolutions_of(model) if layer.is_pointwise},
    )
    for first in list(layers.values()):
        spare, activation = -len(first.weights) % _ALIGNMENT, activation_after(first.result)
        reader = only_reader(activation.result, "Conv") if activation and spare else None
        if not activation or not reader or not (second := layers.get(reader)) or first.node not in layers:
            continue
        between = _nodes_between(first.node, reader)
        if any(is_op(node, "Shape", "Size") for node in between):
            continue
        for node in between:
            node.outputs[0].shape = None
        given = [np.pad(first.weights, [(0, spare), (0, 0), (0, 0), (0, 0)]), np.pad(first.bias, (0, spare))]
        editor.replace(first.result, editor.repeat(first.node, first.node, [first.image, *given]))
        weights = np.pad(second.weights, [(0, 0), (0, spare), (0, 0), (0, 0)])
        editor.replace(second.result, editor.repeat(reader, reader, [second.image, weights, second.bias]))
        del layers[reader]
    return editor.has_added

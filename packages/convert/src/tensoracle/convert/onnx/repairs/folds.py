"""Col2Im, which is PyTorch's fold, becomes a lookup and a sum along each axis of the image.

    before:  Col2Im(blocks [N, C * kh * kw, Lh * Lw], image shape, block shape)      [N, C, H, W]
    after:   each pixel is the sum, over the offsets in a block, of the block that covers it at that offset

TensorRT's parser lacks the operator.
"""

import operator

import onnx_ir as ir

from tensoracle.convert.onnx.graph.layout import (
    Size,
    clamp,
    count_to,
    integers,
    reshape,
    transpose,
    unsqueeze,
)
from tensoracle.convert.onnx.graph.matching import all_nodes_of, constant, size
from tensoracle.convert.onnx.graph.replacing import Replacement, replace_each
from tensoracle.convert.onnx.graph.resampling import sum_taps
from tensoracle.convert.onnx.graph.terms import Term


def _sizes(shape: Term, count: int) -> list[Size]:
    known = constant(shape.value)
    return [shape.apply("Gather", axis) if known is None else int(known[axis]) for axis in range(count)]


def _fold(new: Replacement) -> Term | None:
    x, count = new[0], size(new[1].value, 0) or len(new.attribute("strides", ()))
    if not count:
        return None
    image, block = _sizes(new[1], count), _sizes(new[2], count)
    strides, dilations = (new.attribute(name, [1] * count) for name in ("strides", "dilations"))
    pads = new.attribute("pads", [0] * 2 * count)
    blocks: list[Size] = []
    for axis in range(count):
        room = image[axis] + ((block[axis] - 1) * -dilations[axis] + (pads[axis] + pads[axis + count] - 1))
        blocks.append((room // strides[axis] if isinstance(room, int) else room / strides[axis]) + 1)
    # Each axis of the image gets its offsets and its blocks, as one axis of [offset, block].
    pairs = [2 + axis + side for axis in range(count) for side in (0, count)]
    x = transpose(reshape(x, 0, -1, *block, *blocks), 0, 1, *pairs)
    x = reshape(x, 0, 0, *map(operator.mul, block, blocks))
    for axis in range(count):
        pixels, stride = unsqueeze(count_to(x, image[axis]), 1) + pads[axis], strides[axis]
        if dilations[axis] == 1:
            # Only every stride-th offset can meet a block.
            taps = block[axis] + (stride - 1)
            offsets = (
                pixels.apply("Mod", stride)
                + count_to(x, taps // stride if isinstance(taps, int) else taps / stride) * stride
            )
        else:
            offsets = count_to(x, block[axis])
        start = pixels - offsets * dilations[axis]
        which, offset = clamp(start / stride, 0, blocks[axis] - 1), offsets.apply("Min", block[axis] - 1)
        covers = (which * stride + offset * dilations[axis]).equals(pixels) & offset.equals(offsets)
        x = sum_taps(x, 2 + axis, 2 + count, offset * integers(x, blocks[axis]) + which, covers)
    return x


def write_out_folds(model: ir.Model) -> bool:
    return replace_each(model, all_nodes_of(model, "Col2Im"), _fold)

"""Space-to-depth for the stem, an image or video model's first convolution.

Its three input channels leave most of a tensor core idle. If it has a stride, each block of stride x stride pixels can
become the channels of one pixel. The sums stay the same, and run along more channels. There are three cases.

Patches that do not overlap, as in ViT, become a matrix product:

    before:  Conv<strides=16>(x [N, 3, 224, 224], W [768, 3, 16, 16])
    after:   MatMul(patches of x [N, 196, 3 * 16 * 16], W [3 * 16 * 16, 768])

A stride of 2 becomes a stride of 1. Zeros bring the 12 channels to 16, and the kernel to whole blocks:

    before:  Conv<strides=2>(x [N, 3, 224, 224], W [64, 3, 7, 7])
    after:   Conv(blocks of 2 x 2 [N, 16, 112, 112], W [64, 16, 4, 4])

Before a max pooling with a stride of 2, as in ResNet, it computes two neighbouring columns as twice the channels:

    before:  MaxPool<3 x 3, strides=2>(Relu(Conv<strides=2>(x [N, 3, 224, 224], W [64, 3, 7, 7])))
    after:   pairs = Relu(Conv(blocks of 2 x 4 [N, 32, 112, 56], W [128, 32, 4, 3]))      [N, 128, 112, 56]
             Max(nine Slices of pairs)                                                    [N, 64, 56, 56]

Putting the pairs back in order would take a copy. The pooling avoids that, since it reads them where they are. A
video's stem has the pairs with no pooling too, since it gains more than that copy takes.
"""

import dataclasses
import functools
import math
from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from tensoracle.convert.onnx.forms.convolution import Convolution, convolutions_of, sides_of, window_of
from tensoracle.convert.onnx.graph.editing import Editor
from tensoracle.convert.onnx.graph.matching import only_reader, operands, permutation, size

_FEW_CHANNELS = 4
_HALVING = [2, 2]


def _sides(image: ir.Value, stem: Convolution) -> list[int]:
    """With 0 for one that is not fixed."""
    return [size(image, axis + 2) or 0 for axis in range(len(stem.strides))]


def _interleaved(first: Iterable[int], second: Iterable[int]) -> list[int]:
    return [own for pair in zip(first, second, strict=True) for own in pair]


def _as_product(editor: Editor, stem: Convolution) -> None:
    """The first case: the kernel is as large as the stride, so each patch is one row of a matrix."""
    node, (count, channels, *kernel) = stem.node, stem.weights.shape
    grid, axes = (np.array(_sides(stem.image, stem)) // kernel).tolist(), len(kernel)
    patches = editor.apply(node, "Reshape", stem.image, [0, channels, *_interleaved(grid, kernel)])
    # To [N, rows, columns, channels, height, width], so that each patch is in the order of one filter's weights.
    order = [0, *range(2, 2 * axes + 2, 2), *range(1, 2 * axes + 2, 2)]
    patches = editor.apply(node, "Transpose", patches, perm=order)
    patches = editor.apply(node, "Reshape", patches, [0, math.prod(grid), stem.weights[0].size])
    tokens = editor.apply(node, "MatMul", patches, stem.weights.reshape(count, -1).T)
    tokens = editor.apply(node, "Add", tokens, stem.bias) if operands(node)[2:] else tokens

    # A transformer goes on to flatten and transpose the result, which gives `tokens` again.
    flat = only_reader(stem.result, "Reshape")
    back = only_reader(flat.outputs[0], "Transpose") if flat else None
    if (
        back
        and permutation(back) == [0, 2, 1]
        and [size(back.outputs[0], axis) for axis in (1, 2)] == [math.prod(grid), count]
    ):
        editor.replace(back.outputs[0], tokens)
    pixels = editor.apply(node, "Reshape", tokens, [0, *grid, count])
    editor.replace(
        stem.result, editor.apply(node, "Transpose", pixels, perm=[0, axes + 1, *range(1, axes + 1)])
    )


def _on_blocks(editor: Editor, stem: Convolution) -> ir.Value | None:
    """The same convolution with a stride of 1, on blocks of one stride each. None if the sizes do not allow it."""
    node, (count, channels, *kernel) = stem.node, stem.weights.shape
    sides, block, pads = (
        np.array(_sides(stem.image, stem)),
        np.array(stem.strides),
        np.reshape(stem.pads, (2, -1)),
    )
    # Each of these has a number for each side. -(-a // b) is a / b rounded up.
    # The leading padding grows to whole blocks, and the kernel gets as many zeros in front as that adds.
    starts = -(-pads[0] // block)
    before = starts * block - pads[0]
    # The sizes of the kernel and of the image, in blocks.
    spans, blocks = -(-(before + kernel) // block), sides // block
    # The trailing padding that keeps the number of results, so that
    # starts + blocks + ends - spans + 1 == (sides + pads - kernel) // block + 1.
    ends = (sides + pads.sum(axis=0) - kernel) // block + spans - blocks - starts
    if min(ends) < 0 or any(sides % block):
        return None
    weights = np.pad(
        stem.weights, [(0, 0), (0, 0), *zip(before, spans * block - before - kernel, strict=True)]
    )
    # In the weights and in the image alike, a new channel is (old channel, row in the block, column in the block).
    axes = len(kernel)
    order = [0, *range(1, 2 * axes + 2, 2), *range(2, 2 * axes + 2, 2)]
    weights = (
        weights.reshape(count, channels, *_interleaved(spans, block))
        .transpose(order)
        .reshape(count, -1, *spans)
    )
    # Channels of zeros, as if the image had four.
    spare = (_FEW_CHANNELS - channels) * block.prod()
    weights = np.pad(weights, [(0, 0), (0, spare), *[(0, 0)] * axes])
    image = editor.apply(node, "Reshape", stem.image, [0, channels, *_interleaved(blocks, block)])
    image = editor.apply(node, "Transpose", image, perm=order)
    image = editor.apply(node, "Reshape", image, [0, channels * block.prod(), *blocks])
    image = editor.apply(node, "Pad", image, [*[0] * (axes + 3), spare, *[0] * axes]) if spare else image
    return editor.apply(node, "Conv", image, weights, stem.bias, pads=[*starts.tolist(), *ends.tolist()])


def _in_pairs(stem: Convolution) -> Convolution:
    """A convolution whose result has the channels of an even column of `stem`'s, and then those of the next column."""
    # The next column's window is two pixels to the right. Both fit a kernel that is two wider, with zeros at one end.
    weights = [np.pad(stem.weights, [(0, 0)] * (stem.weights.ndim - 1) + [pads]) for pads in ((0, 2), (2, 0))]
    return dataclasses.replace(
        stem, weights=np.concatenate(weights), bias=np.tile(stem.bias, 2), strides=[*stem.strides[:-1], 4]
    )


def _with_pairs_parted(editor: Editor, stem: Convolution) -> bool:
    """The third case with no pooling. Returns False, with nothing changed, if the sizes do not allow it."""
    sides, relu = _sides(stem.result, stem), only_reader(stem.result, "Relu")
    if not all(sides) or sides[-1] % 2 or (pairs := _on_blocks(editor, _in_pairs(stem))) is None:
        return False
    node, axes = relu or stem.node, len(sides)
    pairs = editor.apply(node, "Relu", pairs) if relu else pairs
    # With the channels last, the pairs are in order.
    pixels = editor.apply(node, "Transpose", pairs, perm=[0, *range(2, axes + 2), 1])
    pixels = editor.apply(node, "Reshape", pixels, [0, *sides, len(stem.weights)])
    editor.replace(
        node.outputs[0], editor.apply(node, "Transpose", pixels, perm=[0, axes + 1, *range(1, axes + 1)])
    )
    return True


def _pool_pairs(editor: Editor, pool: ir.Node, pairs: ir.Value, pads: list[int]) -> ir.Value:
    """The result of `pool`, from its input with the columns in pairs: the Max of one Slice for each window place."""
    (height, width), (rows, columns) = pool.attributes.get_ints("kernel_shape", ()), sides_of(pool.outputs[0])
    # The padding at the left and the right is rounded up to whole pairs.
    count, before = size(pool.outputs[0], 1) or 0, -(-pads[1] // 2)
    padded = editor.apply(
        pool, "Pad", pairs, [0, 0, pads[0], before, 0, 0, pads[2], -(-pads[3] // 2)], -np.inf
    )
    taps = []
    for row, column in np.ndindex(height, width):
        # Result (i, j) reads row 2i + row, and column 2j + column - pads[1]. Behind `before` pairs of padding, that
        # column is in pair j + `pair`, and `half` says whether it is the first or the second half of the channels.
        pair, half = divmod(column - pads[1] + 2 * before, 2)
        starts, ends = [half * count, row, pair], [(half + 1) * count, row + 2 * rows - 1, pair + columns]
        taps.append(editor.apply(pool, "Slice", padded, starts, ends, [1, 2, 3], [1, 2, 1]))
    return functools.reduce(functools.partial(editor.apply, pool, "Max"), taps)


def _with_pooling(editor: Editor, stem: Convolution) -> bool:
    """The third case. Returns False, with nothing changed, unless such a pooling follows."""
    relu = only_reader(stem.result, "Relu")
    pool = only_reader(relu.outputs[0] if relu else stem.result, "MaxPool")
    if stem.strides != _HALVING or not pool or len(pool.outputs) > 1:
        return False
    if not (window := window_of(pool)) or window[0] != _HALVING:
        return False
    known = all(size(value, axis) for value in (stem.result, pool.outputs[0]) for axis in (1, 2, 3))
    sides, kernel = sides_of(stem.result), pool.attributes.get_ints("kernel_shape", ())
    if not known or sides[1] % 2 or max(kernel) > 3:
        return False
    # A window that is larger than its image has no result that runtimes agree on.
    if any(np.greater(kernel, sides)) or (pairs := _on_blocks(editor, _in_pairs(stem))) is None:
        return False
    pairs = editor.apply(relu, "Relu", pairs) if relu else pairs
    editor.replace(pool.outputs[0], _pool_pairs(editor, pool, pairs, window[1]))
    return True


def _halve(editor: Editor, stem: Convolution) -> None:
    if _with_pooling(editor, stem) or (len(stem.strides) > 2 and _with_pairs_parted(editor, stem)):
        return
    if wide := _on_blocks(editor, stem):
        editor.replace(stem.result, wide)


def space_to_depth_stems(model: ir.Model) -> bool:
    editor = Editor(model)
    for stem in [*convolutions_of(model), *convolutions_of(model, axes=3)]:
        sides = zip(_sides(stem.image, stem), stem.strides, strict=True)
        whole = all(side and side % stride == 0 for side, stride in sides)
        if not whole or max(stem.strides) == 1 or stem.weights.shape[1] > _FEW_CHANNELS:
            continue
        if list(stem.weights.shape[2:]) == stem.strides and not any(stem.pads):
            _as_product(editor, stem)
        elif stem.strides[-2:] == _HALVING and max(stem.strides) == 2:
            _halve(editor, stem)
    return editor.has_added

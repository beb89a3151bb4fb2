"""The first convolution of an image model, whose three channels leave most of a tensor core idle.

With a stride, each block of pixels can be the channels of one position. The sums are the same.
"""

from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from tensoracle.convert.onnx.editing import Editor
from tensoracle.convert.onnx.matching import (
    constant,
    is_constant,
    nodes_of,
    only_reader,
    operands,
    permutation,
    rank,
    size,
)

_FEW_CHANNELS = 4
_BLOCK, _BLOCK_CHANNELS = 2, 16


def _as_product(editor: Editor, node: ir.Node, weights: NDArray[Any], sides: list[int]) -> None:
    """For patches that do not overlap."""
    image, _, *bias = operands(node)
    count, channels, height, width = weights.shape
    rows, columns = sides[0] // height, sides[1] // width
    patches = editor.apply(node, "Reshape", image, [0, channels, rows, height, columns, width])
    patches = editor.apply(node, "Transpose", patches, perm=[0, 2, 4, 1, 3, 5])
    patches = editor.apply(node, "Reshape", patches, [0, rows * columns, weights[0].size])
    tokens = editor.apply(node, "MatMul", patches, weights.reshape(count, -1).T)
    tokens = editor.apply(node, "Add", tokens, *bias) if bias else tokens

    flat = only_reader(node.outputs[0], "Reshape")
    back = only_reader(flat.outputs[0], "Transpose") if flat else None
    if (
        back
        and permutation(back) == [0, 2, 1]
        and [size(back.outputs[0], axis) for axis in (1, 2)] == [rows * columns, count]
    ):
        editor.replace(back.outputs[0], tokens)
    grid = editor.apply(node, "Reshape", tokens, [0, rows, columns, count])
    editor.replace(node.outputs[0], editor.apply(node, "Transpose", grid, perm=[0, 3, 1, 2]))


def _on_blocks(
    editor: Editor, node: ir.Node, weights: NDArray[Any], sides: list[int], pads: list[int]
) -> None:
    """For a stride of 2. The kernel grows by zeros until it starts and ends at a block's edge."""
    image, _, *bias = operands(node)
    count, channels, *kernel = weights.shape
    before = [pad % _BLOCK for pad in pads[:2]]
    after = [-(own + extra) % _BLOCK for own, extra in zip(kernel, before, strict=True)]
    weights = np.pad(weights, [(0, 0), (0, 0), *zip(before, after, strict=True)])
    spans, blocks = [own // _BLOCK for own in weights.shape[2:]], [side // _BLOCK for side in sides]
    weights = weights.reshape(count, channels, spans[0], _BLOCK, spans[1], _BLOCK).transpose(0, 1, 3, 5, 2, 4)
    spare = _BLOCK_CHANNELS - channels * _BLOCK**2
    weights = np.pad(weights.reshape(count, -1, *spans), [(0, 0), (0, spare), (0, 0), (0, 0)])
    results = [(sides[axis] + pads[axis] + pads[axis + 2] - kernel[axis]) // _BLOCK + 1 for axis in (0, 1)]
    starts = [-(-pad // _BLOCK) for pad in pads[:2]]
    ends = [results[axis] + spans[axis] - 1 - blocks[axis] - starts[axis] for axis in (0, 1)]
    if min(ends) < 0:
        return
    image = editor.apply(node, "Reshape", image, [0, channels, blocks[0], _BLOCK, blocks[1], _BLOCK])
    image = editor.apply(node, "Transpose", image, perm=[0, 1, 3, 5, 2, 4])
    image = editor.apply(node, "Reshape", image, [0, channels * _BLOCK**2, *blocks])
    image = editor.apply(node, "Pad", image, [0, 0, 0, 0, 0, spare, 0, 0]) if spare else image
    editor.replace(node.outputs[0], editor.apply(node, "Conv", image, weights, *bias, pads=starts + ends))


def widen_stems(model: ir.Model) -> None:
    editor = Editor(model)
    for node in nodes_of(model, "Conv"):
        image, given = operands(node)[:2]
        settings = node.attributes
        if not is_constant(given) or rank(given) != 4 or (size(given, 1) or 0) > _FEW_CHANNELS:
            continue
        if settings.get_int("group", 1) != 1 or set(settings.get_ints("dilations", [1])) != {1}:
            continue
        strides, pads = list(settings.get_ints("strides", [1, 1])), list(settings.get_ints("pads", [0] * 4))
        sides = [size(image, 2) or 0, size(image, 3) or 0]
        whole = all(side and side % stride == 0 for side, stride in zip(sides, strides, strict=True))
        if (
            not whole
            or strides == [1, 1]
            or settings.get_string("auto_pad", "NOTSET") not in ("NOTSET", "VALID")
        ):
            continue
        weights = np.asarray(constant(given))
        if list(weights.shape[2:]) == strides and not any(pads):
            _as_product(editor, node, weights, sides)
        elif strides == [_BLOCK, _BLOCK]:
            _on_blocks(editor, node, weights, sides, pads)

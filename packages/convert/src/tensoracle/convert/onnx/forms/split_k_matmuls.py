"""Split-K for a linear layer with many inputs and few outputs, such as the second in a transformer's MLP.

    before:  x [B, T, 3072] @ W [3072, 768]
    after:   p = x as [2, B * T, 1536] @ W as [2, 1536, 768]
             p[0] + p[1]

A GPU works on the tiles of a product's result in parallel, and a small result has too few to fill it. Splitting the
summed axis, K, multiplies the tiles. The next kernel adds the parts. Shorter sums also lose fewer digits in fp16.
"""

import math

import numpy as np
import onnx_ir as ir

from tensoracle.convert.onnx.graph.editing import Editor
from tensoracle.convert.onnx.graph.element_types import FLOAT16
from tensoracle.convert.onnx.graph.linear import Linear, linear_of
from tensoracle.convert.onnx.graph.matching import constant, nodes_of, rank, size
from tensoracle.convert.onnx.graph.target import Target
from tensoracle.convert.onnx.graph.usual_sizes import UsualSizes

# For Reshape's allowzero, without which an empty batch would fail.
_MIN_OPSET = 14
# The kernels that use tensor cores read this many elements at a time.
_ALIGNMENT = 8
# From a sweep of 128 to 8,192 rows and 384 to 1,280 results on an H200. A split pays while the result has at most
# this many tiles of 128 x 128, which fill a quarter of the GPU, and while each part has at least so many terms.
FEW_TILES, _SHORT_SUM, _MOST_PARTS = 32, 512, 8


def count_tiles(rows: int, results: int) -> int:
    return max(1, -(-rows // 128) * -(-results // 128))


def is_long(layer: Linear) -> bool:
    """Whether its sums are long beside their number."""
    terms, results = size(layer.weights, 0) or 0, size(layer.weights, 1) or 0
    return terms >= 3 * _SHORT_SUM and terms > 2 * results


def _count_parts(layer: Linear, rows: int | None, target: Target) -> int:
    """Each part's length must be a multiple of the alignment. 1 means that no split pays."""
    terms, results = size(layer.weights, 0) or 0, size(layer.weights, 1) or 0
    tiles = math.inf if rows is None else count_tiles(rows, results)
    if tiles <= FEW_TILES:
        most = min(terms // _SHORT_SUM, _MOST_PARTS, int(4 * FEW_TILES // tiles))
    else:
        # Two parts cost no time and keep more digits. Where they are cheap, sums in fp32 keep more still.
        most = 1 if target.is_measured else 2
    return next((parts for parts in range(most, 1, -1) if not terms % (parts * _ALIGNMENT)), 1)


def _split(editor: Editor, layer: Linear, parts: int) -> None:
    node, weights = layer.product, np.asarray(constant(layer.weights))
    terms, results = len(weights) // parts, weights.shape[1]
    source = editor.apply(node, "Reshape", layer.source, [-1, parts, terms])
    source = editor.apply(node, "Transpose", source, perm=[1, 0, 2])
    products = editor.apply(node, "MatMul", source, weights.reshape(parts, terms, results))
    total, *others = (editor.apply(node, "Slice", products, [part], [part + 1], [0]) for part in range(parts))
    for other in others:
        total = editor.apply(node, "Add", total, other)
    leading = editor.apply(
        node, "Slice", editor.add(node, "Shape", [layer.source], ir.DataType.INT64), [0], [2]
    )
    shape = editor.apply(node, "Concat", leading, [results], axis=0)
    editor.replace(node.outputs[0], editor.apply(node, "Reshape", total, shape, allowzero=1))


def split_k_matmuls(model: ir.Model, target: Target) -> bool:
    """Products of bfloat16 are left alone: they are summed in fp32, which the parts would round."""
    if model.opset_imports.get("", 0) < _MIN_OPSET:
        return False
    editor, sizes = Editor(model), UsualSizes(model, target)
    for layer in filter(None, map(linear_of, nodes_of(model, "MatMul"))):
        if not is_long(layer) or layer.source.dtype != FLOAT16 or rank(layer.source) != 3:
            continue
        shape = sizes.shape(layer.source)
        if (parts := _count_parts(layer, math.prod(shape[:-1]) if shape else None, target)) > 1:
            _split(editor, layer, parts)
    return editor.has_added

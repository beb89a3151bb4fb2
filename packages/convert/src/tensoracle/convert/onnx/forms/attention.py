"""Attention decomposition: ONNX's Attention operator becomes its two products and its softmax.

    before:  Attention(q, k, v, mask)                                      q is [B, H, T, D]
    after:   Softmax((q * scale) @ k^T + additive mask) @ v

TensorRT makes one fused kernel of either. But only from the second can that kernel read and write the layout of the
projections around it, which projections.py then arranges. With grouped-query attention, k and v are repeated for each
query head. The layers that share a mask share its additive version too. A large causal attention with no mask stays as
it is.
"""

import numpy as np
import onnx_ir as ir

from tensoracle.convert.onnx.graph.editing import Editor
from tensoracle.convert.onnx.graph.linear import linear_of
from tensoracle.convert.onnx.graph.matching import (
    constant,
    is_constant,
    nodes_of,
    only_reader,
    operands,
    permutation,
    rank,
    same_leading_axes,
    size,
)
from tensoracle.convert.onnx.graph.padding_masks import unrepeated
from tensoracle.convert.onnx.graph.target import Target
from tensoracle.convert.onnx.graph.usual_sizes import UsualSizes
from tensoracle.convert.onnx.precision.masks import mask_bound
from tensoracle.convert.onnx.repairs.attention import is_plain, zeroing_of

# From (batch, token, head, width) to (batch, head, token, width), and back.
HEADS = [0, 2, 1, 3]
BOOL = ir.DataType.BOOL
# On an H200, the causal flag wins from here on. With fewer queries, the longest rows alone decide the time.
_MANY_TOKENS, _MANY_QUERIES = 512, 48 * 1024


def _additive(editor: Editor, node: ir.Node, mask: ir.Value, dtype: ir.DataType) -> ir.Value:
    """The mask as numbers to add to the scores. They are finite, so that a row that is wholly masked gives no NaN."""
    lowest, zero = (
        editor.constant(ir.tensor(np.array(number, dtype.numpy())), "mask_level")
        for number in (-mask_bound(dtype), 0)
    )
    if mask.dtype == BOOL:
        return editor.add(node, "Where", [mask, zero, lowest], dtype)
    return editor.apply(node, "Max", mask, lowest)


def _for_each_query_head(editor: Editor, node: ir.Node, shared: ir.Value, heads: int) -> ir.Value:
    """[B, G, T, D] -> [B, H, T, D], with each of the G heads repeated H / G times in a row."""
    own, width = size(shared, 1), size(shared, 3)
    if own is None or own == heads:
        return shared
    groups = editor.apply(
        node, "Expand", editor.apply(node, "Unsqueeze", shared, [2]), [1, 1, heads // own, 1, 1]
    )
    return editor.apply(node, "Reshape", groups, [0, heads, -1, width])


def _causal(editor: Editor, node: ir.Node, scores: ir.Value) -> ir.Value:
    """A mask of [queries, keys] that is true where query >= key."""
    shape = editor.add(node, "Shape", [scores], ir.DataType.INT64)
    zero, one = (editor.constant(ir.tensor(np.array(number)), "count") for number in (0, 1))
    rows, columns = (
        editor.apply(node, "Range", zero, editor.apply(node, "Gather", shape, axis), one) for axis in (2, 3)
    )
    rows = editor.apply(node, "Unsqueeze", rows, [1])
    return editor.add(node, "GreaterOrEqual", [rows, columns], BOOL)


def _lengths(node: ir.Node) -> object:
    """Equal for two nodes only if their queries' and their keys' lengths are."""
    shapes = [own.shape for own in operands(node)[:2] if own.shape and not own.shape.is_unknown_dim(2)]
    return tuple(shape[2] for shape in shapes) if len(shapes) == 2 else node


def _defer_zeroing(editor: Editor, result: ir.Value) -> None:
    """Moves the zeroing of queries that see no key behind the output's projection, into a kernel that runs anyway.

    merge_heads(Where(kept, result, 0)) @ W  ->  (merge_heads(result) @ W) * kept,  for `kept` of [B, 1, T, 1]
    """
    if (choice := zeroing_of(result)) is None:
        return
    kept, merged = operands(choice)[0], only_reader(choice.outputs[0], "Transpose")
    if merged and is_constant(kept) and np.all(constant(kept)):
        choice.outputs[0].replace_all_uses_with(result)
        return
    if (
        rank(kept) != 4
        or (size(kept, 1), size(kept, 3)) != (1, 1)
        or not merged
        or permutation(merged) != HEADS
    ):
        return
    joined = only_reader(merged.outputs[0], "Reshape")
    if (
        not joined
        or rank(joined.outputs[0]) != 3
        or not same_leading_axes(joined.outputs[0], merged.outputs[0], 2)
    ):
        return
    layer = linear_of(only_reader(joined.outputs[0], "MatMul"))
    if layer is None or result.dtype is None:
        return
    choice.outputs[0].replace_all_uses_with(result)
    product = layer.product
    factor = editor.cast(product, editor.apply(product, "Squeeze", kept, [1]), result.dtype)
    factor.shape = ir.Shape([own for axis, own in enumerate(kept.shape or ()) if axis != 1])
    editor.follow(product, editor.apply(product, "Mul", product.outputs[0], factor))


def _keeps_causal_flag(node: ir.Node, sizes: UsualSizes) -> bool:
    """With the flag and no mask, TensorRT skips the half of the scores that is hidden. That pays for the copies."""
    query, key, _, *given = operands(node)
    (batch, heads, queries, _), keys = sizes.shape(query) or (0,) * 4, (sizes.shape(key) or (0,) * 4)[2]
    is_large = min(queries, keys) >= _MANY_TOKENS and batch * heads * queries >= _MANY_QUERIES
    return bool(node.attributes.get_int("is_causal", 0)) and not given and is_large


def decompose_attention(model: ir.Model, target: Target) -> bool:
    """The repairs have already given zeros to each query that may see no key."""
    editor, sizes = Editor(model), UsualSizes(model, target)
    masks: dict[ir.Value, ir.Value] = {}
    causal: dict[object, ir.Value] = {}
    for node in nodes_of(model, "Attention"):
        query, key, value, *given = operands(node)
        dtype, heads, width = query.dtype, size(query, 1), size(query, 3)
        if not is_plain(node, editor.opset):
            continue
        if not (dtype and heads and width and all(size(own, 1) and size(own, 3) for own in (key, value))):
            continue
        if _keeps_causal_flag(node, sizes):
            continue
        key, value = (_for_each_query_head(editor, node, own, heads) for own in (key, value))
        turned = editor.apply(node, "Transpose", key, perm=[0, 1, 3, 2])
        turned.shape = key.shape and ir.Shape([key.shape[axis] for axis in (0, 1, 3, 2)])
        # Unscaled scores could overflow.
        if (scale := node.attributes.get_float("scale", width**-0.5)) != 1:
            query, query.shape = editor.apply(node, "Mul", query, scale), query.shape
        scores = editor.apply(node, "MatMul", query, turned)
        triangle = None
        if node.attributes.get_int("is_causal", 0):
            if (lengths := _lengths(node)) not in causal:
                causal[lengths] = _causal(editor, node, scores)
            triangle = causal[lengths]
        for mask in filter(None, [*given, triangle]):
            if mask not in masks:
                masks[mask] = _additive(editor, node, unrepeated(mask), dtype)
            scores = editor.apply(node, "Add", scores, masks[mask])
        result = editor.apply(node, "MatMul", editor.apply(node, "Softmax", scores, axis=-1), value)
        editor.replace(node.outputs[0], result)
        model.graph.remove(node, safe=True)
        _defer_zeroing(editor, result)
    return editor.has_added

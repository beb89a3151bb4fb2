"""Fused QKV: the projections of an attention, written so that TensorRT's attention kernel reads their results in place.

    before:  n = LayerNorm(x, gain, shift)                            [B, T, C]
             q, k, v = heads(n @ W + bias), however the model splits, reshapes and transposes them      [B, H, T, D]
             Softmax(q @ k^T * scale + mask) @ v
    after:   n = LayerNorm(x, 1, 0.25)                                [T, B, C]
             q, k, v = heads(n @ Wq), heads(n @ Wk), heads(n @ Wv)    [B * H, T, D]
             Softmax(q @ k^T + mask) @ v

TensorRT joins three products of one input into one. Its attention kernel reads that result directly only if they have
no bias and no scale; otherwise q, k and v are each copied first. So the scale goes into Wq, and the biases go into the
weights as bias_folding.py explains. An attention stays as it is if 16 bits would hold those weights badly.

The kernel takes the batch and the heads as one axis. That needs no copy if the tokens come first, as [T, B, H * D], so
they do unless the batch is 1. token_order.py keeps that order from one layer to the next. Full TensorRT
documents its fused attention for [B, H, T, D] only, so there the batch stays first.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from tensoracle.convert.onnx.forms.attention import HEADS
from tensoracle.convert.onnx.forms.bias_folding import Shifter, normalisation_before
from tensoracle.convert.onnx.forms.token_order import TOKENS_FIRST, keep_tokens_first
from tensoracle.convert.onnx.graph.editing import Editor
from tensoracle.convert.onnx.graph.matching import (
    constant,
    each_reader,
    is_constant,
    made_by,
    nodes_of,
    only_reader,
    operands,
    permutation,
    rank,
    readers,
    same_leading_axes,
    scaling,
    size,
)
from tensoracle.convert.onnx.graph.views import Heads, heads_of

# Between the product of the queries and keys, and the softmax.
_MAX_STEPS = 6


@dataclass(frozen=True)
class _Attention:
    scoring: ir.Node
    """The product of the queries and the keys."""
    softmax: ir.Node
    mixing: ir.Node
    """The product of the softmax's result and the values."""
    parts: Sequence[Heads]
    """The queries, the keys and the values."""


def _scoring(scores: ir.Value, steps: int) -> ir.Node | None:
    """The product of queries and keys, before the scales and masks that lead to `scores`."""
    if (product := made_by(scores, "MatMul")) and not any(map(is_constant, operands(product))):
        return product
    node = made_by(scores, "Add", "Mul", "Div", "Where", "Reshape") if steps else None
    sources = [one for one in operands(node) if all(own is node for own in each_reader(one))] if node else []
    return next(filter(None, (_scoring(one, steps - 1) for one in sources)), None)


def _attention_of(softmax: ir.Node) -> _Attention | None:
    """None unless its three operands are linear layers' results that serve nothing else."""
    scoring, mixing = _scoring(operands(softmax)[0], _MAX_STEPS), only_reader(softmax.outputs[0], "MatMul")
    if not scoring or not mixing or operands(mixing)[0] is not softmax.outputs[0]:
        return None
    query, key = operands(scoring)
    parts = list(filter(None, [heads_of(query), heads_of(key, turned=True), heads_of(operands(mixing)[1])]))
    nodes = {node for part in parts for value in part.path if (node := value.producer())}
    users = nodes | {scoring, mixing}
    results = (value for node in nodes for value in node.outputs)
    if len(parts) < 3 or any(one.is_graph_output() or not users.issuperset(readers(one)) for one in results):
        return None
    return _Attention(scoring, softmax, mixing, parts)


def _weights(part: Heads, factor: float, *, shifted: bool) -> NDArray[Any] | None:
    """The layer's columns that belong to `part`, times `factor`; with `shifted`, the bias is folded into them too.

    None if the bias cannot be folded, or if their type cannot hold them well.
    """
    layer, columns = part.layer, part.columns.ravel()
    given = np.asarray(constant(layer.weights))
    weights: Any = given.take(columns, axis=1).astype(np.float32) * factor
    if shifted:
        bias = (
            np.asarray(constant(layer.bias))[columns].astype(np.float32) * factor
            if layer.bias
            else np.zeros(1)
        )
        normalisation = normalisation_before(layer.source)
        weights = normalisation and normalisation.with_bias_inside(weights, bias)
    if weights is None:
        return None
    with np.errstate(over="ignore"):
        rounded: NDArray[Any] = weights.astype(given.dtype)
    # Ordinary rounding stays below this limit. Weights that overflow, or become subnormal, do not.
    error = np.linalg.norm(rounded.astype(np.float32) - weights)
    return rounded if error <= float(ml_dtypes.finfo(given.dtype).eps) / 3 * np.linalg.norm(weights) else None


def _products(editor: Editor, shifter: Shifter, attention: _Attention) -> list[ir.Value]:
    """The new q, k and v as [B, T, H * D], with the scale inside. Empty, with nothing changed, if there are none."""
    parts, scores = attention.parts, attention.scoring.outputs[0]
    scale = only_reader(scores, "Mul", "Div")
    scaled = scaling(scale) if scale and not scale.outputs[0].is_graph_output() else None
    factors = [parts[0].factor * (scaled[1] if scaled else 1), parts[1].factor, parts[2].factor]
    # Products that share their input must go on sharing it, or TensorRT would not join them.
    biased = {part.layer.source for part in parts if part.layer.bias}
    weights = [
        _weights(part, factor, shifted=part.layer.source in biased)
        for part, factor in zip(parts, factors, strict=True)
    ]
    if any(own is None for own in weights):
        return []
    if scale and scaled:
        scale.outputs[0].replace_all_uses_with(scores)
    products = []
    for part, own in zip(parts, weights, strict=True):
        source = shifter.shifted(part.layer.source) if part.layer.source in biased else part.layer.source
        products.append(editor.apply(part.layer.product, "MatMul", source, own))
        products[-1].shape = ir.Shape([*(part.layer.result.shape or ())[:2], part.columns.size])
    return products


def _attend_by_batch(editor: Editor, attention: _Attention, products: Sequence[ir.Value]) -> None:
    """Keeps the batch first. From [B, T, H, D], q and v become [B, H, T, D], and k becomes [B, H, D, T]."""
    places = [
        (attention.scoring, 0, HEADS),
        (attention.scoring, 1, [0, 2, 3, 1]),
        (attention.mixing, 1, HEADS),
    ]
    for product, part, (node, index, order) in zip(products, attention.parts, places, strict=True):
        heads = editor.apply(node, "Reshape", product, [0, 0, *part.columns.shape])
        node.replace_input_with(index, editor.apply(node, "Transpose", heads, perm=order))


def _joined_result(attention: _Attention, products: Sequence[ir.Value]) -> ir.Value | None:
    """The attention's result as [B, T, H * D], if it can have the tokens first and would gain by that."""
    merged = only_reader(attention.mixing.outputs[0], "Transpose")
    joined = only_reader(merged.outputs[0], "Reshape") if merged and permutation(merged) == HEADS else None
    if not joined or rank(result := joined.outputs[0]) != 3 or not same_leading_axes(result, products[0], 2):
        return None
    alike = all(same_leading_axes(result, one, 1) for one in products)
    alike = alike and len({len(part.columns) for part in attention.parts}) == 1
    by_key = attention.softmax.attributes.get_int("axis", -1) in (-1, 3)
    return result if alike and by_key and size(result, 0) != 1 else None


def _attend_by_token(
    editor: Editor, attention: _Attention, products: Sequence[ir.Value], result: ir.Value
) -> list[ir.Value]:
    """Puts the tokens first. Returns the Transposes between [B, T, ...] and [T, B, ...] that this adds."""
    scoring, mixing, parts = attention.scoring, attention.mixing, attention.parts
    turned = []

    def heads(node: ir.Node, index: int, order: list[int]) -> ir.Value:
        # [B, T, H * D] -> [T, B, H * D] -> [T, B * H, D], and then by `order` to [B * H, T, D] or [B * H, D, T].
        turned.append(editor.apply(node, "Transpose", products[index], perm=TOKENS_FIRST))
        flat = editor.apply(node, "Reshape", turned[-1], [0, -1, parts[index].columns.shape[1]])
        return editor.apply(node, "Transpose", flat, perm=order)

    scores = editor.apply(scoring, "MatMul", heads(scoring, 0, TOKENS_FIRST), heads(scoring, 1, [1, 2, 0]))
    # The model's own nodes add the mask to scores of [B, H, T, T], so the scores take that shape for them.
    shape = editor.add(scoring, "Shape", [scores], ir.DataType.INT64)
    leading = editor.constant(ir.tensor(np.array([-1, len(parts[0].columns)])), "batch_and_heads")
    by_head = editor.apply(
        scoring, "Concat", leading, editor.apply(scoring, "Slice", shape, [1], [3]), axis=0
    )
    editor.replace(scoring.outputs[0], editor.apply(scoring, "Reshape", scores, by_head))
    masked = editor.apply(mixing, "Reshape", operands(attention.softmax)[0], shape)
    shares = editor.apply(mixing, "Softmax", masked, axis=2)
    mixed = editor.apply(mixing, "MatMul", shares, heads(mixing, 2, TOKENS_FIRST))
    # [B * H, T, D] -> [T, B * H, D] -> [T, B, H * D]
    mixed = editor.apply(mixing, "Transpose", mixed, perm=TOKENS_FIRST)
    mixed = editor.apply(mixing, "Reshape", mixed, [0, -1, parts[2].columns.size])
    mixed.shape = result.shape and ir.Shape([result.shape[axis] for axis in TOKENS_FIRST])
    turned.append(editor.apply(mixing, "Transpose", mixed, perm=TOKENS_FIRST))
    editor.replace(result, turned[-1])
    return turned


def _with_shared_weights(model: ir.Model) -> set[ir.Node]:
    """Products as ALBERT's are. Each would fold its bias into a copy of its own, since their norms differ."""
    products = nodes_of(model, "MatMul")
    return {node for node in products if is_constant(own := operands(node)[1]) and len(own.uses()) > 1}


def fuse_qkv_projections(model: ir.Model, *, on_three_axes: bool = True) -> bool:
    editor = Editor(model)
    shifter, turned = Shifter(editor), []
    shared = _with_shared_weights(model)
    for attention in filter(None, map(_attention_of, nodes_of(model, "Softmax"))):
        if any(part.layer.bias and part.layer.product in shared for part in attention.parts):
            continue
        if not (products := _products(editor, shifter, attention)):
            continue
        if on_three_axes and (result := _joined_result(attention, products)):
            turned += _attend_by_token(editor, attention, products, result)
        else:
            _attend_by_batch(editor, attention, products)
    if turned:
        keep_tokens_first(model, turned)
    return editor.has_added

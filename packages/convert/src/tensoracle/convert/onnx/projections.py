"""The projections of an attention's queries, keys and values, in the form that its fused kernel reads in place.

That is three products with no bias and no scale. From any other, TensorRT first copies each of the three.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from tensoracle.convert.onnx.attention import HEADS
from tensoracle.convert.onnx.editing import Editor
from tensoracle.convert.onnx.matching import (
    constant,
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
)
from tensoracle.convert.onnx.normalised import Shifter, normalisation_before
from tensoracle.convert.onnx.views import Heads, heads_of

_MAX_STEPS = 6
_TOKENS_FIRST = [1, 0, 2]


@dataclass(frozen=True)
class _Attention:
    scoring: ir.Node
    softmax: ir.Node
    mixing: ir.Node


def _scoring(scores: ir.Value, steps: int) -> ir.Node | None:
    """The product of queries and keys, before the scales and masks that lead to `scores`."""
    if (product := made_by(scores, "MatMul")) and not any(map(is_constant, operands(product))):
        return product
    node = made_by(scores, "Add", "Mul", "Div", "Where", "Reshape") if steps else None
    sources = [one for one in operands(node) if len(readers(one)) == 1] if node else []
    return next(filter(None, (_scoring(one, steps - 1) for one in sources)), None)


def _attentions(model: ir.Model) -> list[_Attention]:
    found = []
    for softmax in nodes_of(model, "Softmax"):
        scoring, mixing = (
            _scoring(operands(softmax)[0], _MAX_STEPS),
            only_reader(softmax.outputs[0], "MatMul"),
        )
        if scoring and mixing and operands(mixing)[0] is softmax.outputs[0]:
            found.append(_Attention(scoring, softmax, mixing))
    return found


def _serve_nothing_else(parts: list[Heads], attention: _Attention) -> bool:
    values = {value for part in parts for value in part.path}
    nodes = {value.producer() for value in values} | {attention.scoring, attention.mixing}
    outputs = [one for value in values if (node := value.producer()) for one in node.outputs]
    return all(not value.is_graph_output() and nodes.issuperset(readers(value)) for value in outputs)


def _weights(part: Heads, factor: float) -> NDArray[Any] | None:
    """Those that give the heads with no bias: from the layer's input, or if it has a bias from that, shifted."""
    layer, columns = part.layer, part.columns.ravel()
    weights = np.asarray(constant(layer.weights))[:, columns].astype(np.float32) * factor
    bias = (
        np.asarray(constant(layer.bias))[columns].astype(np.float32) * factor if layer.bias else np.zeros(1)
    )
    normalisation = normalisation_before(layer.source)
    return normalisation.with_bias_inside(weights, bias) if normalisation else None if layer.bias else weights


def project_in_place(model: ir.Model, *, tokens_first: bool) -> None:
    editor = Editor(model)
    shifter = Shifter(editor)
    for attention in _attentions(model):
        scoring, mixing = attention.scoring, attention.mixing
        found = [
            heads_of(operands(scoring)[0]),
            heads_of(operands(scoring)[1], turned=True),
            heads_of(operands(mixing)[1]),
        ]
        parts = [part for part in found if part]
        if len(parts) < 3 or not _serve_nothing_else(parts, attention):
            continue
        scale = only_reader(scoring.outputs[0], "Mul", "Div")
        scaled = scaling(scale)
        factors = [parts[0].factor * (scaled[1] if scaled else 1), parts[1].factor, parts[2].factor]
        weights = [_weights(part, factor) for part, factor in zip(parts, factors, strict=True)]
        if any(own is None for own in weights):
            continue
        if scale and scaled:
            scale.outputs[0].replace_all_uses_with(scoring.outputs[0])
            model.graph.remove(scale, safe=True)
        products = []
        for part, own in zip(parts, weights, strict=True):
            source = part.layer.source
            source = shifter.shifted(source) if normalisation_before(source) else source
            products.append(editor.apply(part.layer.product, "MatMul", source, own))
            products[-1].shape = ir.Shape([*(part.layer.result.shape or ())[:2], part.columns.size])
        if tokens_first and _tokens_first(editor, attention, products, parts):
            continue
        places = [(scoring, 0, HEADS), (scoring, 1, [0, 2, 3, 1]), (mixing, 1, HEADS)]
        for product, part, (node, index, order) in zip(products, parts, places, strict=True):
            heads = editor.apply(node, "Reshape", product, [0, 0, *part.columns.shape])
            node.replace_input_with(index, editor.apply(node, "Transpose", heads, perm=order))


def _tokens_first(
    editor: Editor, attention: _Attention, products: list[ir.Value], parts: list[Heads]
) -> bool:
    """With the tokens before the batch, the batch and the heads are one axis, which is what the kernel takes."""
    scoring, softmax, mixing = attention.scoring, attention.softmax, attention.mixing
    merged = only_reader(mixing.outputs[0], "Transpose")
    joined = only_reader(merged.outputs[0], "Reshape") if merged and permutation(merged) == HEADS else None
    if not joined or rank(joined.outputs[0]) != 3 or not same_leading_axes(joined.outputs[0], products[0], 2):
        return False
    if (
        not all(same_leading_axes(products[0], one, 1) for one in products)
        or len({len(p.columns) for p in parts}) > 1
    ):
        return False
    if softmax.attributes.get_int("axis", -1) not in (-1, 3):
        return False

    def heads(node: ir.Node, index: int, order: list[int]) -> ir.Value:
        turned = editor.apply(node, "Transpose", products[index], perm=_TOKENS_FIRST)
        flat = editor.apply(node, "Reshape", turned, [0, -1, parts[index].columns.shape[1]])
        return editor.apply(node, "Transpose", flat, perm=order)

    scores = editor.apply(scoring, "MatMul", heads(scoring, 0, _TOKENS_FIRST), heads(scoring, 1, [1, 2, 0]))
    shape = editor.add(scoring, "Shape", [scores], ir.DataType.INT64)
    lengths = editor.apply(scoring, "Slice", shape, [1], [3])
    leading = editor.constant(ir.tensor(np.array([-1, len(parts[0].columns)])), "batch_and_heads")
    by_head = editor.apply(scoring, "Concat", leading, lengths, axis=0)
    editor.replace(scoring.outputs[0], editor.apply(scoring, "Reshape", scores, by_head))
    shares = editor.apply(
        mixing, "Softmax", editor.apply(mixing, "Reshape", operands(softmax)[0], shape), axis=2
    )
    mixed = editor.apply(mixing, "MatMul", shares, heads(mixing, 2, _TOKENS_FIRST))
    mixed = editor.apply(mixing, "Transpose", mixed, perm=_TOKENS_FIRST)
    mixed = editor.apply(mixing, "Reshape", mixed, [0, -1, parts[2].columns.size])
    editor.replace(joined.outputs[0], editor.apply(mixing, "Transpose", mixed, perm=_TOKENS_FIRST))
    return True

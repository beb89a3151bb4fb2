"""Fused QKV with rotary position embeddings (RoPE), as in Llama.

    before:  q = rope(heads(x @ Wq))                                       [B, Hq, T, D]
             k = rope(heads(x @ Wk)),  v = heads(x @ Wv)                   [B, Hkv, T, D]
    after:   all = heads(x @ Concat(Wq, Wk, Wv))                           [B, Hq + 2 * Hkv, T, D]
             q, k, v = Slices of Where(is a head of v, all, rope(all))

    rope(h) = h * cos + Concat(-h[..., D / 2:], h[..., :D / 2]) * sin

TensorRT gives each of q, k and v an elementwise kernel of its own. As the heads of one product, all three take one.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from tensoracle.convert.onnx.forms.attention import BOOL, HEADS
from tensoracle.convert.onnx.graph.editing import Editor
from tensoracle.convert.onnx.graph.matching import (
    constant,
    depends_on,
    made_by,
    nodes_of,
    only_reader,
    operands,
    rank,
    size,
)
from tensoracle.convert.onnx.graph.views import Heads, heads_of


@dataclass(frozen=True)
class _Rotation:
    node: ir.Node
    heads: Heads
    tables: tuple[ir.Value, ir.Value]
    """The cosines and the sines."""


def _cut_from(value: ir.Value, source: ir.Value) -> range | None:
    """If `value` is a Slice of the last of `source`'s four axes, the indices that it takes."""
    node = made_by(value, "Slice")
    if not node or operands(node)[0] is not source or len(operands(node)) != len(node.inputs):
        return None
    numbers = [
        own.item() if own is not None and own.size == 1 else None for own in map(constant, operands(node)[1:])
    ]
    # They are the start, the end, the axis, and perhaps the step.
    if None in numbers or numbers[2:3] not in ([3], [-1]):
        return None
    return range(size(source, 3) or 0)[slice(*numbers[:2], *numbers[3:])]


def _is_turned(value: ir.Value, source: ir.Value) -> bool:
    """Whether it is rotate_half(source): the negated second half, and then the first."""
    joined, width = made_by(value, "Concat"), size(source, 3) or 0
    if not joined or len(joined.inputs) != 2 or joined.attributes.get_int("axis", 0) not in (3, -1):
        return False
    negated, kept = made_by(operands(joined)[0], "Neg"), operands(joined)[1]
    halves = [_cut_from(kept, source), negated and _cut_from(operands(negated)[0], source)]
    return width > 0 and halves == [range(width // 2), range(width // 2, width)]


def _rotation_of(node: ir.Node) -> _Rotation | None:
    products = list(filter(None, (made_by(one, "Mul") for one in operands(node))))
    if len(products) < 2:
        return None
    (source, cosines), (turned, sines) = map(operands, products)
    for_all_heads = all(rank(one) in (1, 2) or size(one, -3) == 1 for one in (cosines, sines))
    if not for_all_heads or node.outputs[0].shape != source.shape or not _is_turned(turned, source):
        return None
    heads = heads_of(source)
    return _Rotation(node, heads, (cosines, sines)) if heads else None


def is_by_halves(value: ir.Value) -> bool:
    """Whether it is a rotation that this pass knows."""
    return (node := made_by(value, "Add")) is not None and _rotation_of(node) is not None


def _values_of(softmax: ir.Node) -> Heads | None:
    """The values that this softmax weighs, before they are repeated for the query heads that share them."""
    mixing = only_reader(softmax.outputs[0], "MatMul")
    value = operands(mixing)[1] if mixing else None
    while value and not (heads := heads_of(value)):
        node = made_by(value, "Reshape", "Expand", "Unsqueeze")
        value = operands(node)[0] if node else None
    return heads if value else None


def project(editor: Editor, node: ir.Node, parts: Sequence[Heads]) -> ir.Value:
    """One product for all the parts. Its result is [B, H, T, D], with their heads one after another."""
    weights, biases = [], []
    for part in parts:
        given, columns = np.asarray(constant(part.layer.weights)), part.columns.ravel()
        weights.append(given[:, columns])
        biases.append(
            np.asarray(constant(part.layer.bias) if part.layer.bias else np.zeros_like(given[0]))[columns]
        )
    result = editor.apply(node, "MatMul", parts[0].layer.source, np.concatenate(weights, axis=1))
    leading, heads = (
        list(parts[0].layer.result.shape or ())[:2],
        [sum(len(part.columns) for part in parts), parts[0].columns.shape[1]],
    )
    result.shape = ir.Shape([*leading, heads[0] * heads[1]])
    if any(part.layer.bias for part in parts):
        result, result.shape = editor.apply(node, "Add", result, np.concatenate(biases)), result.shape
    by_token = editor.apply(node, "Reshape", result, [0, 0, *heads])
    by_head = editor.apply(node, "Transpose", by_token, perm=HEADS)
    by_token.shape, by_head.shape = (
        ir.Shape([*leading, *heads]),
        ir.Shape([leading[0], heads[0], leading[1], heads[1]]),
    )
    return by_head


def rotate_halves(
    editor: Editor, node: ir.Node, heads: ir.Value, cosines: ir.Value, sines: ir.Value
) -> ir.Value:
    width = size(heads, 3) or 0
    first, second = (
        editor.apply(node, "Slice", heads, [start], [end], [3])
        for start, end in ((0, width // 2), (width // 2, width))
    )
    turned = editor.apply(node, "Concat", editor.apply(node, "Neg", second), first, axis=3)
    return editor.apply(
        node, "Add", editor.apply(node, "Mul", heads, cosines), editor.apply(node, "Mul", turned, sines)
    )


def _join(editor: Editor, rotations: Sequence[_Rotation], values: Heads) -> None:
    node, (cosines, sines) = rotations[0].node, rotations[0].tables
    parts = [*(rotation.heads for rotation in rotations), values]
    heads = project(editor, node, parts)
    rotated = rotate_halves(editor, node, heads, cosines, sines)
    # The first head of q, of k and of v, and then the number of all heads.
    edges = np.cumsum([0, *(len(part.columns) for part in parts)])
    is_value = editor.constant(
        ir.tensor((np.arange(edges[-1]) >= edges[-2]).reshape(1, -1, 1, 1), BOOL), "is_value"
    )
    assert heads.dtype is not None
    joined = editor.add(node, "Where", [is_value, heads, rotated], heads.dtype)
    results = [*(rotation.node.outputs[0] for rotation in rotations), values.path[0]]
    for result, start, end in zip(results, edges[:-1], edges[1:], strict=True):
        editor.replace(result, editor.apply(node, "Slice", joined, [start], [end], [1]))


def fuse_rotary_qkv(model: ir.Model) -> bool:
    editor = Editor(model)
    by_source: dict[ir.Value, list[_Rotation]] = {}
    for rotation in filter(None, map(_rotation_of, nodes_of(model, "Add"))):
        by_source.setdefault(rotation.heads.layer.source, []).append(rotation)
    for values in filter(None, map(_values_of, nodes_of(model, "Softmax"))):
        rotations = by_source.pop(values.layer.source, [])
        parts = [*(rotation.heads for rotation in rotations), values]
        alike = {(part.factor, part.columns.shape[1]) for part in parts} == {(1, values.columns.shape[1])}
        if len(rotations) != 2 or not alike:
            continue
        if (tables := rotations[0].tables) == rotations[1].tables and not depends_on(tables, values.path[0]):
            _join(editor, rotations, values)
    # The values may be read before the place of the first rotation.
    model.graph.sort()
    return editor.has_added

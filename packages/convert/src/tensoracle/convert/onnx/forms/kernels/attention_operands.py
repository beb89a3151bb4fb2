"""An attention's queries, keys, values and result, in the layouts that the products around it have.

    before:  q, k, v = heads(x @ Wq), heads(x @ Wk), heads(x @ Wv)         [B, H, T, D]
    after:   all = x @ Concat(Wq, Wk, Wv)                                  [B, T, 3 * H * D]

The kernel reads the heads in `all`, and writes [B, T, H * D]. So nothing is transposed.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from tensoracle.convert.onnx.forms.attention import HEADS
from tensoracle.convert.onnx.forms.kernels.sizes import Shape, Sizes
from tensoracle.convert.onnx.forms.kernels.strides import RESHAPES, View, follow, views_of
from tensoracle.convert.onnx.graph.editing import Editor
from tensoracle.convert.onnx.graph.inserting import Inserter
from tensoracle.convert.onnx.graph.linear import Linear, linear_of
from tensoracle.convert.onnx.graph.matching import (
    constant,
    is_op,
    made_by,
    only_reader,
    operands,
    permutation,
    reach,
    size,
)

# The kernel copies pieces of 16 bytes.
PIECE = 8
_SEARCH_ENDS = ("MatMul", "Gemm", "Conv", "Shape")


@dataclass(frozen=True)
class Source:
    """Head h is `factor` times the columns of `root` from start + h * step on."""

    root: ir.Value
    heads: int
    start: int = 0
    step: int = 0
    factor: float = 1
    shape: tuple[int, ...] = ()
    """What makes [B, ..., columns] of the root, if it is not that already."""
    parts: int = 1
    """The heads, if they have an axis of their own before the tokens'."""
    cast_to: ir.DataType | None = None
    """The heads' type, if the root has another."""

    def attributes(self, name: str) -> dict[str, int]:
        return {f"{name}_start": self.start, f"{name}_step": self.step, f"{name}_parts": self.parts}


def _join(editor: Editor, layers: Sequence[Linear]) -> None:
    """Each layer's result becomes a slice of one product."""
    weights = [np.asarray(constant(layer.weights)) for layer in layers]
    first, shape = layers[0].product, list(layers[0].result.shape or ())
    joined = editor.apply(first, "MatMul", layers[0].source, np.concatenate(weights, axis=1))
    if any(layer.bias for layer in layers):
        biases = [
            np.asarray(constant(layer.bias)) if layer.bias else np.zeros_like(own[0])
            for layer, own in zip(layers, weights, strict=True)
        ]
        joined = editor.apply(first, "Add", joined, np.concatenate(biases))
    edges = [0, *itertools.accumulate(own.shape[1] for own in weights)]
    joined.shape = ir.Shape([*shape[:-1], edges[-1]])
    for layer, (start, end) in zip(layers, itertools.pairwise(edges), strict=True):
        editor.replace(layer.result, editor.apply(first, "Slice", joined, [start], [end], [len(shape) - 1]))


def join_projections(editor: Editor, parts: Sequence[ir.Value], places: dict[ir.Node, int]) -> None:
    """Joins the nearest linear layers before `parts` that read one tensor. Weights that others use too stay apart."""

    def earlier(node: ir.Node) -> Sequence[ir.Node]:
        return () if node.domain or is_op(node, *_SEARCH_ENDS) else node.predecessors()

    found = reach(filter(None, map(ir.Value.producer, parts)), earlier)
    products = sorted(
        (node for node in found if is_op(node, "MatMul") and node in places), key=places.__getitem__
    )
    by_source: dict[ir.Value, list[Linear]] = {}
    for layer in filter(None, map(linear_of, products)):
        is_plain = layer.result.shape and layer.result.dtype == parts[0].dtype
        if is_plain and len(layer.weights.uses()) == 1 and (size(layer.weights, 1) or 1) % PIECE == 0:
            by_source.setdefault(layer.source, []).append(layer)
    for layers in by_source.values():
        if len(layers) > 1:
            _join(editor, layers)


def _as_tokens(root: ir.Value, whole: Shape, heads: ir.Value, shape: Shape) -> tuple[int, ...] | None:
    """The Reshape's operand that makes [B, T, columns] of `root`."""
    batch, _, tokens, _ = shape
    columns = math.prod(whole) // (batch * tokens)
    fixed = itertools.takewhile(bool, (size(root, axis) or 0 for axis in reversed(range(len(whole)))))
    if columns * batch * tokens != math.prod(whole) or columns % PIECE or math.prod(fixed) % columns:
        return None
    if whole[:2] == (batch, tokens):
        return (0, 0, columns)
    if size(heads, 2):
        return (-1, tokens, columns)
    return (batch, -1, columns) if size(heads, 0) else None


def _in_place(root: ir.Value, view: View, heads: ir.Value, sizes: Sizes, *, grouped: bool) -> Source | None:
    whole, shape = sizes.generic(root), sizes.generic(heads)
    assert whole is not None
    assert shape is not None
    batch, _, tokens, width = shape
    by_head = view.axes[1]
    if grouped and by_head and by_head[-1][1] == 0:
        by_head = by_head[:-1]
    count, step = by_head[0] if by_head else (1, width)
    if len(by_head) > 1 or view.axes[3] != ((width, 1),) or not step:
        return None
    others, own = (view.axes[0], view.axes[2]), View.of(whole).axes
    if whole == (batch, count, tokens, width) and (view.axes[0], by_head, *view.axes[2:]) == own:
        return Source(root, count, factor=view.factor, parts=count)
    if not (reshape := _as_tokens(root, whole, heads, shape)):
        return None
    is_inside = view.start + (count - 1) * step + width <= reshape[2]
    if (
        others != View.of((batch, tokens, reshape[2])).axes[:2]
        or not is_inside
        or (view.start | step) % PIECE
    ):
        return None
    is_ready = len(whole) > 2 and (whole[0], whole[-1]) == (batch, reshape[2])
    return Source(root, count, view.start, step, view.factor, () if is_ready else reshape)


def source_of(heads: ir.Value, sizes: Sizes, *, grouped: bool = False, scaled: bool = True) -> Source:
    """For [B, H, T, D]. With `grouped`, a head that is repeated for several of the queries' counts once."""
    for root, view in views_of(heads, sizes):
        is_allowed = view.factor == 1 or (scaled and view.factor > 0 and root.dtype == heads.dtype)
        if is_allowed and (found := _in_place(root, view, heads, sizes, grouped=grouped)):
            return replace(found, cast_to=None if root.dtype == heads.dtype else heads.dtype)
    count, width, turn = size(heads, 1) or 0, size(heads, 3) or 0, made_by(heads, "Transpose")
    if turn and permutation(turn) == HEADS:
        return Source(operands(turn)[0], count, step=width, shape=(0, 0, count * width))
    return Source(heads, count, parts=count)


def place_result(add: Inserter, old: ir.Value, joined: ir.Value, heads: ir.Value, sizes: Sizes) -> None:
    """`joined` is [B, T, H * D]. It takes the place of `old`, which is shaped like `heads` or [B * H, T, D]."""
    count, width = size(heads, 1) or 0, size(heads, 3) or 0
    shape, own, view = sizes.generic(heads), sizes.generic(old), None
    if shape and own:
        view = View.of((shape[0], shape[2], count, width)).transposed(HEADS).reshaped(own)
    value, last = old, None
    while view and (node := only_reader(value, *RESHAPES, "Transpose")) and node.inputs[0] is value:
        value, view = node.outputs[0], follow(view, node.outputs[0], sizes)
        last = value if view and len(view.runs) == 1 else last
    if last and shape:
        wanted = [axis if isinstance(axis, int) else -1 for axis in last.shape or ()]
        if sizes.generic(last) == (shape[0], shape[2], count * width):
            return add.editor.replace(last, add("Identity", joined))
        if wanted.count(-1) <= 1:
            return add.editor.replace(last, add("Reshape", joined, wanted))
    turned = add("Transpose", add("Reshape", joined, [0, 0, count, width]), perm=HEADS)
    if len(old.shape or ()) == 3:
        turned = add.along("Squeeze", add("Reshape", turned, [1, -1, 0, 0]), [0])
    return add.editor.replace(old, turned)

"""A decoder's linear layers, written so that each profile of its plan reads the same copy of the weights.

    before:  q, k = x [B, T, C] @ Wq [C, M], x @ Wk [C, N]
    after:   q, k = Slices of Gemm(x as [B * T, C], Concat(Wq^T, Wk^T) [M + N, C], transB=1)

TensorRT wants one layout of a matrix for a single row and another for more, unless it is given [outputs, inputs]. It
also joins the products of one input in some profiles only. Either way the plan would hold the weights twice. A weight
that is an input stays apart, and as a Gemm's operand it is not copied on each run.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from tensoracle.convert.onnx.export.step_split_k import SplitProducts
from tensoracle.convert.onnx.graph.editing import Editor
from tensoracle.convert.onnx.graph.matching import (
    is_constant,
    is_op,
    made_by,
    operands,
    permutation,
    rank,
    size,
)
from tensoracle.convert.onnx.graph.target import Target

INT64 = ir.DataType.INT64
# TensorRT pads a copy of a right operand whose outputs are no multiple of this, as GPT-2's 50,257 tokens are.
_ALIGNMENT = 8


@dataclass(frozen=True)
class _Linear:
    node: ir.Node
    weight: ir.Value
    is_transposed: bool
    """Whether the weight is [outputs, inputs]."""

    @property
    def width(self) -> int:
        return size(self.weight, 0 if self.is_transposed else 1) or 0


def _linear_of(node: ir.Node) -> _Linear | None:
    weight, is_transposed = operands(node)[1], False
    while before := made_by(weight, "Cast", "Transpose"):
        is_transposed ^= is_op(before, "Transpose") and permutation(before) != [0, 1]
        weight = operands(before)[0]
    is_input = weight.is_graph_input() and weight.dtype == node.outputs[0].dtype
    return (
        _Linear(node, weight, is_transposed)
        if rank(weight) == 2 and (is_input or is_constant(weight))
        else None
    )


def _joined(editor: Editor, layers: Sequence[_Linear], dtype: ir.DataType) -> ir.Value:
    """As [outputs, inputs], and filled up with rows of zeros."""
    tensors = [(ir.convenience.get_const_tensor(own.weight), own.is_transposed) for own in layers]
    width, depth = sum(own.width for own in layers), size(layers[0].weight, int(layers[0].is_transposed)) or 0
    padding = np.zeros((-width % _ALIGNMENT, depth))

    def join() -> ir.TensorProtocol:
        parts = [
            tensor.numpy() if is_so else tensor.numpy().T for tensor, is_so in tensors if tensor is not None
        ]
        return ir.tensor(
            np.ascontiguousarray(np.concatenate([part.astype(dtype.numpy()) for part in (*parts, padding)]))
        )

    shape = ir.Shape([width + len(padding), depth])
    return editor.constant(ir.LazyTensor(join, dtype, shape), f"{layers[0].weight.name}/joined")


def _look_up_in(joined: ir.Value, graph: ir.Graph, width: int) -> None:
    """A tied embedding reads the first `width` rows of `joined`, which has been filled up. Ids are never negative."""
    own = joined.const_value
    assert own is not None
    for node in graph:
        if not is_op(node, "Gather") or node.attributes.get_int("axis", 0) != 0:
            continue
        table = ir.convenience.get_const_tensor(operands(node)[0])
        fits = table is not None and (table.dtype, tuple(table.shape)) == (own.dtype, (width, own.shape[1]))
        if table is not None and fits and np.array_equal(table.numpy(), own.numpy()[:width]):
            node.replace_input_with(0, joined)


def _leading_sizes(value: ir.Value) -> object:
    """Equal for two values only if all their sizes but the last are."""
    sizes = [own if isinstance(own, int) else own.value for own in (value.shape or ())[:-1]]
    return tuple(sizes) if sizes and None not in sizes else value


def _replace(
    editor: Editor, layers: Sequence[_Linear], splits: SplitProducts | None, shapes: dict[object, ir.Value]
) -> None:
    first, x = layers[0].node, operands(layers[0].node)[0]
    dtype, is_own = first.outputs[0].dtype, is_constant(layers[0].weight)
    assert dtype is not None
    weight = _joined(editor, layers, dtype) if is_own else layers[0].weight
    if is_own and layers[0].width % _ALIGNMENT and first.graph is not None:
        _look_up_in(weight, first.graph, layers[0].width)
    rows = editor.add(first, "Flatten", [x], dtype, axis=-1)
    is_transposed = is_own or layers[0].is_transposed
    # The builder's time grows faster than the graph, so layers with the same sizes share what follows from them.
    count, width = _leading_sizes(x), size(weight, 0 if is_transposed else 1)
    is_aligned = (size(weight, 0) or 0) % _ALIGNMENT == 0
    product = splits.multiply(first, rows, weight, count) if splits and is_transposed and is_aligned else None
    product = product or editor.add(first, "Gemm", [rows, weight], dtype, transB=int(is_transposed))
    if (count, width) not in shapes:
        leading = editor.add(first, "Shape", [x], INT64, end=-1)
        shapes[count, width] = editor.apply(first, "Concat", leading, [width], axis=0)
    whole, start = editor.apply(first, "Reshape", product, shapes[count, width]), 0
    for own in layers:
        part = (
            whole
            if own.width == width
            else editor.apply(first, "Slice", whole, [start], [start + own.width], [-1])
        )
        editor.replace(own.node.outputs[0], part)
        start += own.width


def share_weights_among_profiles(model: ir.Model, target: Target) -> None:
    editor = Editor(model)
    groups: dict[object, list[_Linear]] = defaultdict(list)
    for node in model.graph:
        if is_op(node, "MatMul") and node.outputs[0].dtype and (layer := _linear_of(node)):
            groups[node.inputs[0] if is_constant(layer.weight) else node].append(layer)
    # Full TensorRT times its own kernels for each layer.
    splits, shapes = SplitProducts(editor) if target.is_rtx else None, dict[object, ir.Value]()
    for layers in groups.values():
        _replace(editor, layers, splits, shapes)
    common.RemoveUnusedNodesPass()(model)

"""A large depthwise convolution calls tensoracle's kernel, with the layer norm that follows it, as in ConvNeXt.

    before:  LayerNorm(Transpose(Conv<group=C>(x [N, C, height, width])))
    after:   tensoracle::depthwise_..._norm(x as [N, height, width, C])

The elementwise nodes before it get the channels last too. So a residual stream crosses the cut once, and in one layout.
"""

import numpy as np
import onnx_ir as ir

from tensoracle.convert.onnx.forms.kernels import costs
from tensoracle.convert.onnx.forms.kernels.sizes import Sizes, smallest_sizes
from tensoracle.convert.onnx.graph.editing import Editor
from tensoracle.convert.onnx.graph.inserting import Inserter
from tensoracle.convert.onnx.graph.matching import (
    constant,
    is_constant,
    is_op,
    made_by,
    nodes_of,
    only_reader,
    operands,
    permutation,
    rank,
    size,
)
from tensoracle.convert.onnx.graph.target import Target
from tensoracle.convert.onnx.programs.nodes import call_own_operator

_LAST, _FIRST = [0, 2, 3, 1], [0, 3, 1, 2]
_MOST_MOVED = 4


def _kernel_size(node: ir.Node) -> int | None:
    """If it is depthwise, square, and keeps its image's size."""
    x, weights, *bias = operands(node)
    channels, side, get = size(x, 1), size(weights, 2) or 0, node.attributes.get_ints
    if not channels or channels % 8 or not all(map(is_constant, [weights, *bias])):
        return None
    is_depthwise = (
        weights.shape == [channels, 1, side, side] and node.attributes.get_int("group", 1) == channels
    )
    is_padded = node.attributes.get_string("auto_pad", "").startswith("SAME")
    is_padded |= list(get("pads", ())) == [side // 2] * 4
    is_dense = {*get("strides", ()), *get("dilations", ())} <= {1}
    return side if is_depthwise and is_padded and is_dense and side in (3, 5, 7, 9) else None


def _norm_after(result: ir.Value) -> ir.Node | None:
    turn = only_reader(result, "Transpose")
    norm = only_reader(turn.outputs[0], "LayerNormalization") if turn and permutation(turn) == _LAST else None
    if (
        not norm
        or norm.attributes.get_int("axis", -1) not in (-1, 3)
        or any(own.uses() for own in norm.outputs[1:])
    ):
        return None
    vectors = [constant(own) for own in operands(norm)[1:]]
    return norm if all(own is not None and own.shape == (size(result, 1),) for own in vectors) else None


def _transposed(add: Inserter, value: ir.Value, order: list[int]) -> ir.Value:
    turned = add("Transpose", value, perm=order)
    turned.shape = value.shape and ir.Shape([value.shape[axis] for axis in order])
    return turned


def _channels_last(editor: Editor, value: ir.Value, depth: int = _MOST_MOVED) -> ir.Value:
    """Afterwards every reader of `value` reads it from the result."""
    turn, node = made_by(value, "Transpose"), value.producer()
    if turn and permutation(turn) == _FIRST:
        return operands(turn)[0]
    readers = list(value.uses())
    if (
        node
        and depth
        and is_op(node, "Add", "Mul")
        and all(rank(own) == 4 or is_constant(own) for own in operands(node))
    ):
        add, given = Inserter(editor, node), []
        for own in operands(node):
            if (numbers := constant(own)) is None:
                given.append(_channels_last(editor, own, depth - 1))
            else:
                given.append(add.constant(np.array(numbers, ndmin=4).transpose(_LAST).copy(), own.dtype))
        last = add(node.op_type, *given)
    else:
        # The graph is sorted at the end.
        add = Inserter(editor, readers[0].node, value.graph if isinstance(value.graph, ir.Graph) else None)
        last = add("Transpose", value, perm=_LAST)
    last.shape = value.shape and ir.Shape([value.shape[axis] for axis in _LAST])
    first = _transposed(add, last, _FIRST)
    for reader, index in readers:
        reader.replace_input_with(index, first)
    return last


def _call_kernel(editor: Editor, node: ir.Node, side: int, rows: int) -> None:
    add, norm = Inserter(editor, node), _norm_after(node.outputs[0])
    x, weights, *bias = operands(node)
    dtype, channels = x.dtype, size(weights, 0) or 0
    vectors = [constant(bias[0]) if bias else np.zeros(channels)]
    name, attributes = f"depthwise_{side}x{channels}_rows{rows}", {}
    if norm:
        vectors += [*map(constant, operands(norm)[1:]), np.zeros(channels)][:2]
        name, attributes = f"{name}_norm", {"epsilon": norm.attributes.get_float("epsilon", 1e-5)}
    taps = np.asarray(constant(weights))[:, 0].transpose(1, 2, 0).copy()
    given = [_channels_last(editor, x), *(add.constant(own, dtype) for own in (taps, *vectors))]
    (result,) = call_own_operator(add, name, given, [dtype], **attributes)
    result.shape = given[0].shape
    if norm:
        editor.replace(norm.outputs[0], add("Identity", result))
    else:
        editor.replace(node.outputs[0], _transposed(add, result, _FIRST))


def _is_turned(value: ir.Value) -> bool:
    return (turn := made_by(value, "Transpose")) is not None and permutation(turn) == _FIRST


def _cancel_transposes(editor: Editor, model: ir.Model) -> None:
    """Also around the last sum of a residual stream, which no convolution of ours reads."""
    for node in nodes_of(model, "Transpose"):
        source = operands(node)[0]
        if permutation(node) != _LAST or node.outputs[0].is_graph_output():
            continue
        addition = made_by(source, "Add")
        if _is_turned(source) or (addition and any(map(_is_turned, operands(addition)))):
            node.outputs[0].replace_all_uses_with(_channels_last(editor, source))


def _rows_for(node: ir.Node, side: int, sizes: Sizes) -> int | None:
    shape = sizes.usual(operands(node)[0])
    return (
        costs.depthwise_rows(shape, side, has_norm=_norm_after(node.outputs[0]) is not None)
        if shape
        else None
    )


def use_depthwise_kernels(model: ir.Model, target: Target) -> bool:
    sides = {node: side for node in nodes_of(model, "Conv") if (side := _kernel_size(node))}
    if not sides:
        return False
    editor, sizes, smallest = Editor(model), Sizes(model, target), smallest_sizes(model, target)
    chosen = [
        (node, side, rows)
        for node, side in sides.items()
        if (rows := _rows_for(node, side, sizes)) and (not smallest or _rows_for(node, side, smallest))
    ]
    for node, side, rows in chosen:
        _call_kernel(editor, node, side, rows)
    if chosen:
        _cancel_transposes(editor, model)
        model.graph.sort()
    return bool(chosen)

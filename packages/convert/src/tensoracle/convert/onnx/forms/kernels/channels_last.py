"""Images keep their channels last from one of our kernels to the next. This is not a pass.

    before:  Transpose<to last>(Concat<axis=1>(Transpose<to first>(a), Transpose<to first>(b)))
    after:   Concat<axis=-1>(a, b)

A pass puts a Transpose on each side of its kernel. They then move down through the nodes that take either order, and
cancel in pairs.
"""

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from tensoracle.convert.onnx.graph.editing import Editor
from tensoracle.convert.onnx.graph.inserting import Inserter
from tensoracle.convert.onnx.graph.matching import (
    constant,
    is_constant,
    is_op,
    made_by,
    operands,
    permutation,
    rank,
)

_ELEMENTWISE = ("Add", "Sub", "Mul", "Div", "Relu", "Sigmoid", "Tanh", "Gelu", "Identity", "Max", "Min")


def _order(axes: int, *, to_last: bool) -> list[int]:
    return [0, *range(2, axes), 1] if to_last else [0, axes - 1, *range(1, axes - 1)]


def turned(add: Inserter, value: ir.Value, axes: int, *, to_last: bool) -> ir.Value:
    """`value` has that many axes."""
    order = _order(axes, to_last=to_last)
    result = add("Transpose", value, perm=order)
    result.shape = value.shape and ir.Shape([value.shape[axis] for axis in order])
    return result


def _with_channels_last(value: ir.Value) -> ir.Value | None:
    """What it is a transposition of, if that is the same with the channels last."""
    turn = made_by(value, "Transpose")
    order = permutation(turn) if turn else []
    return (
        operands(turn)[0] if turn and len(order) > 3 and order == _order(len(order), to_last=False) else None
    )


def _operands_for_last(add: Inserter, node: ir.Node, axes: int) -> list[ir.Value]:
    order, given = _order(axes, to_last=True), operands(node)
    if is_op(node, "Slice", "Pad"):
        index = 3 if node.op_type == "Slice" else 1
        numbers = np.asarray(constant(given[index]))
        moved = (
            np.argsort(order)[numbers]
            if node.op_type == "Slice"
            else numbers.reshape(2, -1)[:, order].ravel()
        )
        given[index] = add.constant(moved, given[index].dtype)
        return [_with_channels_last(given[0]) or given[0], *given[1:]]
    return [
        _with_channels_last(value) or turned(add, value, axes, to_last=True)
        if (known := constant(value)) is None
        else add.constant(np.array(known, ndmin=axes).transpose(order).copy(), value.dtype)
        for value in given
    ]


def _move_through(editor: Editor, node: ir.Node, axes: int) -> None:
    add, order, old = Inserter(editor, node), _order(axes, to_last=True), node.outputs[0]
    changed = (
        {"axis": order.index(node.attributes.get_int("axis", 0) % axes)} if is_op(node, "Concat") else {}
    )
    (result,) = add.repeat(_operands_for_last(add, node, axes), **changed)
    result.shape = ir.Shape([old.shape[axis] if old.shape else None for axis in order])
    editor.replace(old, turned(add, result, axes, to_last=False))


def _can_move(node: ir.Node, axes: int) -> bool:
    """It must not cost the transposition of a whole image."""
    given = operands(node)
    if is_op(node, "Slice", "Pad"):
        # A Slice must name its axes, and a Pad must not.
        has_all_axes = (len(given) > 3) == (node.op_type == "Slice") and len(given) == len(node.inputs)
        return has_all_axes and all(map(is_constant, given[1:]))
    return is_op(node, "Concat", *_ELEMENTWISE) and all(
        _with_channels_last(one) or (is_constant(one) and (rank(one) or 0) <= axes) or _is_small(one, axes)
        for one in given
    )


def _is_small(value: ir.Value, axes: int) -> bool:
    return value.shape is not None and list(value.shape[2:]) == [1] * (axes - 2)


def _share_transposes(model: ir.Model) -> None:
    """An image that a plan computes crosses the cut once, however many kernels read it."""
    first: dict[ir.Value, ir.Value] = {}
    for node in model.graph:
        order = permutation(node) if is_op(node, "Transpose") else []
        if (
            len(order) > 3
            and order == _order(len(order), to_last=True)
            and not node.outputs[0].is_graph_output()
        ):
            source = operands(node)[0]
            same = _with_channels_last(source) or first.setdefault(source, node.outputs[0])
            if same is not node.outputs[0]:
                node.outputs[0].replace_all_uses_with(same)


def keep_channels_last(model: ir.Model) -> None:
    common.RemoveUnusedNodesPass()(model)
    editor = Editor(model)
    for node in list(model.graph):
        sources = list(filter(None, map(_with_channels_last, operands(node))))
        if (
            sources
            and (axes := rank(sources[0]))
            and {rank(one) for one in sources} == {axes}
            and _can_move(node, axes)
        ):
            _move_through(editor, node, axes)
    _share_transposes(model)

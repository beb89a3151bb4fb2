"""Sequences of tensors, which TensorRT mostly lacks, are resolved while the model is built.

    before:  parts = SplitToSequence<axis=1>(x [B, 8], 4)    a = SequenceAt(parts, 1)
    after:   a = Slice(x, 4, 8, axis 1)

A sequence that is put together with SequenceConstruct, SequenceInsert and SequenceErase is followed in the same way.
One that passes through a Loop, or is an input or an output, stays.
"""

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from tensoracle.convert.onnx.graph.editing import Editor
from tensoracle.convert.onnx.graph.inferring import infer_node
from tensoracle.convert.onnx.graph.layout import Size, concat, cut, integers, length, reshape, take, unsqueeze
from tensoracle.convert.onnx.graph.matching import (
    all_nodes_of,
    constant,
    is_op,
    made_by,
    operand,
    operands,
    scalar,
    size,
)
from tensoracle.convert.onnx.graph.replacing import Replacement
from tensoracle.convert.onnx.graph.terms import INT64, Term, is_typed


def _count(new: Replacement, split: ir.Node) -> Size:
    """The number of the parts."""
    x, widths = _operands(new, split)
    total = length(x, split.attributes.get_int("axis", 0))
    if widths is None or widths.value.shape:
        return length(widths, 0) if widths else total
    width = scalar(widths.value)
    if isinstance(total, int) and width:
        return -(-total // int(width))
    return (widths.cast(INT64) + total - 1) / widths.cast(INT64)


def _operands(new: Replacement, split: ir.Node) -> tuple[Term, Term | None]:
    own = Replacement(new.editor, split)
    x, widths = (term and Term(new, term.value, term.dtype) for term in (own[0], own.optional(1)))
    assert x is not None
    return x, widths


def _part(new: Replacement, split: ir.Node, place: Size) -> Term:
    """`place` counts from the first."""
    (x, widths), axis = _operands(new, split), split.attributes.get_int("axis", 0)
    if widths is None:
        if split.attributes.get_int("keepdims", 1):
            return cut(x, axis, place, place + 1)
        return x.apply("Gather", integers(x, place), axis=axis)
    known = constant(widths.value)
    if not widths.value.shape:
        width: Size = widths.cast(INT64) if known is None else int(known)
        return cut(x, axis, place * width, (place + 1) * width)
    if known is not None and isinstance(place, int):
        return cut(x, axis, int(known[:place].sum()), int(known[: place + 1].sum()))
    # CumSum cannot compute a shape in TensorRT.
    order, widths = integers(x, np.arange(size(widths.value, 0) or 0)), widths.cast(INT64)
    start = reshape((widths * (order < place).cast(INT64)).reduce("ReduceSum", [0]))
    return cut(x, axis, start, start + take(widths, integers(x, place), 0))


def _items(new: Replacement, sequence: ir.Value) -> list[Term] | None:
    """None unless their number is fixed."""
    edits = []
    while (node := made_by(sequence, "SequenceInsert", "SequenceErase", "Identity")) is not None:
        edits.append(node)
        sequence = operands(node)[0]
    node = made_by(sequence, "SequenceEmpty", "SequenceConstruct", "SplitToSequence")
    if node is None or not all(map(is_typed, [node, *edits])):
        return None

    def term(owner: ir.Node, index: int) -> Term:
        own = Replacement(new.editor, owner)[index]
        return Term(new, own.value, own.dtype)

    if not is_op(node, "SplitToSequence"):
        items = [term(node, index) for index in range(len(node.inputs))]
    elif isinstance(count := _count(new, node), int):
        items = [_part(new, node, place) for place in range(count)]
    else:
        return None
    for edit in (edit for edit in reversed(edits) if not is_op(edit, "Identity")):
        inserts = is_op(edit, "SequenceInsert")
        given = operand(edit, 1 + inserts)
        place = scalar(given) if given else len(items) - (not inserts)
        if place is None or not -len(items) <= place < len(items) + inserts:
            return None
        if inserts:
            items.insert(int(place), term(edit, 1))
        else:
            del items[int(place)]
    return items


def _resolve(new: Replacement) -> Term | None:
    node = new.old
    sequence = operands(node)[0]
    split = made_by(sequence, "SplitToSequence")
    if split and is_typed(split) and not is_op(node, "ConcatFromSequence"):
        count = _count(new, split)
        if is_op(node, "SequenceLength"):
            return integers(_operands(new, split)[0], count)
        if (known := scalar(operands(node)[1])) is not None:
            return _part(new, split, count + int(known) if known < 0 else int(known))
        given = reshape(new[1].cast(INT64))
        return _part(new, split, given + (given < 0).cast(INT64) * count)
    if not (items := _items(new, sequence)):
        return None
    if is_op(node, "SequenceLength"):
        return integers(items[0], len(items))
    if is_op(node, "SequenceAt"):
        place = scalar(operands(node)[1])
        return items[int(place)] if place is not None and -len(items) <= place < len(items) else None
    axis = new.attribute("axis")
    return concat([unsqueeze(item, axis) for item in items] if new.attribute("new_axis") else items, axis)


def resolve_sequences(model: ir.Model) -> bool:
    readers = set(all_nodes_of(model, "SequenceAt", "SequenceLength", "ConcatFromSequence"))
    editor, changed = Editor(model), False
    for node in list(model.graph.all_nodes()) if readers else ():
        if node in readers and (result := _resolve(new := Replacement(editor, node))):
            new.finish(result)
            changed = True
        elif changed:
            infer_node(node, editor.opset)
    if editor.has_added:
        common.RemoveUnusedNodesPass()(model)
    return changed

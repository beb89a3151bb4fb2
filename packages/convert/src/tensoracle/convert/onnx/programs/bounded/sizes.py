"""Tensors that hold sizes. Each is computed twice: the upper bounds for shapes, and the true sizes for arithmetic."""

import math

import numpy as np
import onnx_ir as ir

from tensoracle.convert.onnx.graph.inserting import INT32, INT64
from tensoracle.convert.onnx.graph.matching import constant, is_op, operands
from tensoracle.convert.onnx.programs.bounded.step import Sizes, Step

Elements = list[ir.Value | None]
_KEEPING = ("Identity", "Squeeze", "Unsqueeze", "Reshape", "Flatten", "Abs")
# With sizes, which are not negative, the upper bounds of the operands give that of the result.
_RISING = ("Add", "Mul", "Min", "Max")
_RISING_WITH_THE_FIRST = ("Sub", "Div")


def shape(step: Step) -> None:
    value = step.input()
    axes = range(step.rank(value))[step.attribute("start", 0) : step.attribute("end")]
    lengths = [step.lengths(value).get(axis) for axis in axes]
    if any(lengths):
        true = step.add("Concat", *(step.true_size(value, axis) for axis in axes), axis=0)
        step.known.sizes[step.node.outputs[0]] = Sizes(true, lengths)


def element_count(step: Step) -> None:
    value, add = step.input(), step.add
    count = step.true_size(value, 0)
    for axis in range(1, step.rank(value)):
        count = add("Mul", count, step.true_size(value, axis))
    step.known.sizes[step.node.outputs[0]] = Sizes(add.along("Squeeze", count, [0]), [count])


def _elements(step: Step, value: ir.Value) -> Elements | None:
    if value in step.known.sizes:
        return list(step.known.sizes[value].lengths)
    if value.shape is None or not value.shape.is_static():
        return None
    return [None] * math.prod(value.shape.numpy())


def _moved_elements(step: Step) -> Elements | None:
    """For a node that only picks or joins them."""
    node, given = step.node, operands(step.node)
    first = _elements(step, given[0])
    if node.op_type == "Concat":
        pieces = [_elements(step, value) for value in given]
        return None if None in pieces else [element for piece in pieces for element in piece or ()]
    if first is None or any(value in step.known.sizes for value in given[1:]):
        return None
    if node.op_type in _KEEPING or (node.op_type == "Cast" and step.attribute("to") in (INT32, INT64)):
        return first
    if any(constant(value) is None for value in given[1:]):
        return None
    if node.op_type == "Gather":
        return [first[index] for index in step.integers("indices", 1) or ()]
    if node.op_type == "Slice":
        start, end, stride = (
            step.integers(*one) or [1] for one in (("starts", 1), ("ends", 2), ("steps", 4))
        )
        return first[start[0] : end[0] : stride[0]]
    return None


def _rises(step: Step) -> bool:
    given, op = operands(step.node), step.node.op_type
    if op in ("Mul", "Div") and any(np.any(array < 0) for array in map(constant, given) if array is not None):
        return False
    # Any other operand that depends on the data would make the bound depend on it too.
    if any(value not in step.known.sizes and value in step.known.data for value in given):
        return False
    return (
        op in _RISING
        or op == "ReduceProd"
        or (op in _RISING_WITH_THE_FIRST and given[1] not in step.known.sizes)
    )


def _replaces_minus_one(step: Step) -> bool:
    """Where(Equal(sizes, -1), 1, sizes) is how an older exporter writes the shape of an expand."""
    node = step.node
    test = node if node.op_type == "Equal" else step.input().producer() if node.op_type == "Where" else None
    if test is None or not is_op(test, "Equal") or test.inputs[0] not in step.known.sizes:
        return False
    return all(
        is_op(use.node, "Where") and use.node.inputs[2] is test.inputs[0] for use in test.outputs[0].uses()
    )


def follow_sizes(step: Step) -> bool:
    """False if the node's result is no tensor of sizes."""
    node, add, known = step.node, step.add, step.known
    if _replaces_minus_one(step):
        if node.op_type == "Where":
            known.sizes[node.outputs[0]] = known.sizes[step.input(2)]
        return True
    elements, rises = _moved_elements(step), _rises(step)
    if elements is None and not rises:
        return False
    if elements is not None and not any(elements):
        return True
    (true,) = add.repeat([value and step.true(value) for value in node.inputs])
    if elements is None:
        pieces = [known.sizes[value].lengths for value in operands(node) if value in known.sizes]
        count = (
            1
            if node.op_type == "ReduceProd"
            else len(_elements(step, node.outputs[0]) or max(pieces, key=len))
        )
        flat = add.cast(add("Reshape", true, [-1]), INT64)
        elements = [
            add("Gather", flat, [index]) if any(len(own) != count or own[index] for own in pieces) else None
            for index in range(count)
        ]
    known.sizes[node.outputs[0]] = Sizes(true, elements)
    return True

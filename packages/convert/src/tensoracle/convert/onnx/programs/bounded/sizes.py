"""Tensors that hold sizes. Each is computed twice: the upper bounds for shapes, and the true sizes for arithmetic."""

import math
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from tensoracle.convert.onnx.graph.inserting import INT32, INT64
from tensoracle.convert.onnx.graph.matching import constant, is_op, operands, rank
from tensoracle.convert.onnx.programs.bounded.step import Sizes, Step

Elements = list[ir.Value | None]
_KEEPING = ("Identity", "Squeeze", "Unsqueeze", "Reshape", "Flatten", "Abs")
# With sizes, which are not negative, the upper bounds of the operands give that of the result.
_RISING = ("Add", "Sub", "Mul", "Min", "Max", "ReduceProd")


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


def _moved_places(step: Step, places: list[NDArray[Any]]) -> NDArray[Any] | None:
    """What a node that only picks or joins elements makes of these arrays, one for each operand that has sizes."""
    op, first = step.node.op_type, places[0]
    if op == "Concat":
        return np.concatenate(places, step.attribute("axis"))
    if op in _KEEPING or (op == "Cast" and step.attribute("to") in (INT32, INT64)):
        return first
    if op == "Transpose":
        return first.transpose(step.attribute("perm"))
    if any(constant(value) is None for value in operands(step.node)[1:]):
        return None
    if op == "Gather":
        return np.take(first, step.integers("indices", 1) or [], step.attribute("axis", 0))
    if op != "Slice":
        return None
    starts, ends = step.integers("starts", 1) or [], step.integers("ends", 2) or []
    axes, strides = (
        step.integers("axes", 3) or range(len(starts)),
        step.integers("steps", 4) or [1] * len(starts),
    )
    for axis, start, end, stride in zip(axes, starts, ends, strides, strict=True):
        first = np.take(first, np.arange(first.shape[axis])[start:end:stride], axis)
    return first


def _moved_elements(step: Step) -> Elements | None:
    given, count = operands(step.node), len(step.node.inputs) if step.node.op_type == "Concat" else 1
    if any(value in step.known.sizes for value in given[count:]):
        return None
    every: Elements = []
    places = []
    for value in given[:count]:
        elements, is_fixed = _elements(step, value), value.shape is not None and value.shape.is_static()
        if elements is None or not (is_fixed or rank(value) == 1 or step.node.op_type in _KEEPING):
            return None
        own = np.arange(len(elements)) + len(every)
        places.append(own.reshape(value.shape.numpy()) if is_fixed and value.shape is not None else own)
        every += elements
    moved = _moved_places(step, places)
    return None if moved is None else [every[place] for place in moved.ravel()]


def _rises(step: Step) -> bool:
    given, op = operands(step.node), step.node.op_type
    if op in ("Mul", "Div") and any(np.any(array < 0) for array in map(constant, given) if array is not None):
        return False
    # Any other operand that depends on the data would make the bound depend on it too.
    if any(value not in step.known.sizes and value in step.known.data for value in given):
        return False
    return op in _RISING or (op == "Div" and given[1] not in step.known.sizes)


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
    if node.op_type == "Sub" and (taken := known.sizes.get(step.input(1))):
        # A difference is largest where nothing is taken away.
        kept = np.array([length is None for length in taken.lengths]).reshape(
            (-1,) * min(step.rank(step.input(1)), 1)
        )
        step.use(1, add("Mul", step.input(1), add.constant(kept, step.input(1).dtype)))
    known.sizes[node.outputs[0]] = Sizes(true, elements)
    return True

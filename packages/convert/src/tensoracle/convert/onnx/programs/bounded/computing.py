"""Rules for the operators that compute. Where one combines the rows, those past the true size are made neutral."""

from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir

from tensoracle.convert.onnx.graph.element_types import FLOAT, FLOATS
from tensoracle.convert.onnx.graph.inserting import BOOL, INT64
from tensoracle.convert.onnx.graph.matching import constant, operand, size
from tensoracle.convert.onnx.programs.bounded.moving import without_axes
from tensoracle.convert.onnx.programs.bounded.step import Step, UnboundableError
from tensoracle.convert.onnx.programs.nodes import call_own_operator

_LOWEST_FIRST = ("ReduceMax", "ArgMax", "ReduceLogSumExp", "Softmax", "LogSoftmax", "Hardmax")
_HIGHEST_FIRST = ("ReduceMin", "ArgMin")


def _extreme(dtype: ir.DataType | None, *, lowest: bool) -> Any:
    if dtype == BOOL:
        return not lowest
    if dtype is None or dtype.is_floating_point():
        return -np.inf if lowest else np.inf
    limits = ml_dtypes.iinfo(dtype.numpy())
    return limits.min if lowest else limits.max


def _neutral(op: str, dtype: ir.DataType | None) -> Any:
    if op in _LOWEST_FIRST + _HIGHEST_FIRST:
        return _extreme(dtype, lowest=op in _LOWEST_FIRST)
    return int(op == "ReduceProd")


def broadcast(step: Step, indices: list[int], skipped: int = 0) -> dict[int, ir.Value]:
    """Aligns these inputs from their last axes, but for `skipped` of those. Returns the result's lengths."""
    axes, lengths = max(step.rank(step.input(index)) for index in indices), {}
    for back in range(skipped + 1, axes + 1):
        places = [(index, step.rank(step.input(index)) - back) for index in indices]
        places = [(index, axis) for index, axis in places if axis >= 0 and size(step.input(index), axis) != 1]
        if length := step.align_inputs(places):
            lengths[axes - back] = length
    return lengths


def elementwise(step: Step) -> None:
    step.give(broadcast(step, [index for index, value in enumerate(step.node.inputs) if value is not None]))


def like_first(step: Step) -> None:
    """For one whose other operands are parameters."""
    if any(step.lengths(value) for value in step.node.inputs[1:] if value is not None):
        raise UnboundableError("the size of one of its parameters depends on the data")
    step.give(step.lengths(step.input()))


def by_row(step: Step) -> None:
    """For one that takes each row of its first operand alone, as a convolution does."""
    rows = step.axis(-1) if step.node.op_type in ("LayerNormalization", "RMSNormalization") else 1
    if any(axis >= rows for axis in step.lengths(step.input())):
        raise UnboundableError("it works along an axis whose size depends on the data")
    like_first(step)


def resize(step: Step) -> None:
    sizes = step.known.sizes.get(step.node.inputs[-1] or step.input())
    if sizes and (any(sizes.lengths[1:]) or 0 not in step.lengths(step.input())):
        raise UnboundableError("the size that it resizes to depends on the data")
    by_row(step)


def along_axis(step: Step) -> None:
    """Softmax and its like, and CumSum."""
    value, op = step.input(), step.node.op_type
    if op == "CumSum":
        axes = [(step.integers("axis", 1) or [0])[0] % step.rank(value)]
    elif step.add.opset < 13 and op != "LpNormalization":
        axes = list(range(step.axis(1), step.rank(value)))
    else:
        axes = [step.axis(-1)]
    step.use(0, step.filled(value, _neutral(op, value.dtype), axes))
    step.give(step.lengths(value))


def reduce(step: Step) -> None:
    value, op, add = step.input(), step.node.op_type, step.add
    given = [step.axis(0)] if op.startswith("Arg") else step.integers("axes", 1)
    every = [] if step.attribute("noop_with_empty_axes", 0) else range(step.rank(value))
    axes = [axis % step.rank(value) for axis in given or every]
    lengths = step.lengths(value)
    kept = {axis: own for axis, own in lengths.items() if axis not in axes}
    result = kept if step.attribute("keepdims", 1) else without_axes(lengths, axes)
    filled = step.filled(value, _neutral(op, value.dtype), axes)
    if op != "ReduceMean" or filled is value:
        step.use(0, filled)
        step.give(result)
        return
    count = step.true_size(value, axes[0])
    for axis in axes[1:]:
        count = add("Mul", count, step.true_size(value, axis))
    total = add.along("ReduceSum", add.cast(filled, FLOAT), axes, keepdims=step.attribute("keepdims", 1))
    mean = add("Div", total, add.cast(add.along("Squeeze", count, [0]), FLOAT))
    step.replace(add.cast(mean, value.dtype or FLOAT), result)


def _sort(step: Step, axis: int, lengths: dict[int, ir.Value]) -> None:
    """TensorRT's TopK takes a k of at most 3,840, and a bound is often larger."""
    value, add = step.input(), step.add
    wide = step.note(add.cast(value, FLOAT), step.lengths(value), value)
    operands = [wide, step.true_size(value, axis)]
    (order,) = call_own_operator(
        add, "sort_rows", operands, [INT64], largest_first=step.attribute("largest", 1)
    )
    order = add("Slice", order, [0], step.input(1), [axis])
    results = [add("GatherElements", value, order, axis=axis), order]
    add.replace(results)
    for result in results:
        step.note(result, lengths)


def top_k(step: Step) -> None:
    value, axis = step.input(), step.axis(-1)
    lengths = {own: length for own, length in step.lengths(value).items() if own != axis}
    if (sizes := step.known.sizes.get(operand(step.node, 1) or value)) and sizes.lengths[0]:
        lengths[axis] = sizes.lengths[0]
        if axis == step.rank(value) - 1 and value.dtype in FLOATS.values():
            _sort(step, axis, lengths)
            return
    step.use(0, step.filled(value, _extreme(value.dtype, lowest=bool(step.attribute("largest", 1))), [axis]))
    step.give(lengths)


def _contract(step: Step, left: int, right: int) -> None:
    if step.align_inputs([(0, left), (1, right)]):
        step.use(0, step.filled(step.input(0), 0, [left]))
        step.use(1, step.filled(step.input(1), 0, [right]))


def matrix_product(step: Step) -> None:
    left, right = (step.rank(step.input(index)) for index in (0, 1))
    _contract(step, left - 1, max(right - 2, 0))
    lengths, axes = broadcast(step, [0, 1], 2), max(left, right) - (left == 1) - (right == 1)
    if row := left > 1 and step.lengths(step.input(0)).get(left - 2):
        lengths[axes - 1 - (right > 1)] = row
    if column := right > 1 and step.lengths(step.input(1)).get(right - 1):
        lengths[axes - 1] = column
    step.give(lengths)


def gemm(step: Step) -> None:
    rows, columns = int(step.attribute("transA", 0)), 1 - int(step.attribute("transB", 0))
    _contract(step, 1 - rows, 1 - columns)
    bias = operand(step.node, 2)
    if bias is not None and constant(bias) is None and step.lengths(bias):
        raise UnboundableError("the size of its bias depends on the data; add that afterwards")
    found = step.lengths(step.input(0)).get(rows), step.lengths(step.input(1)).get(columns)
    step.give({axis: length for axis, length in enumerate(found) if length})

"""Between a tensor at its upper bounds and its true elements, packed in row-major order at the start of its memory."""

from collections.abc import Sequence

import onnx_ir as ir

from tensoracle.convert.onnx.graph.matching import size
from tensoracle.convert.onnx.programs.bounded.step import Lengths, Step


def is_packed(value: ir.Value, lengths: Lengths) -> bool:
    """Whether the two layouts are one."""
    return all(size(value, axis) == 1 for axis in range(max(lengths, default=0)))


def _moved(
    step: Step, value: ir.Value, counted_in: Sequence[ir.Value], stored_in: Sequence[ir.Value]
) -> ir.Value:
    """Element i of the result has i's coordinates in a tensor of the first sizes, stored in one of the second."""
    add = step.add
    flat = add("Reshape", value, [-1])
    rest, stride, source = step.positions(add("Shape", flat)), add.constant([1], ir.DataType.INT64), None
    for count, stored in zip(reversed(counted_in), reversed(stored_in), strict=True):
        divisor = add("Max", count, [1])
        outer = add("Div", rest, divisor)
        offset = add("Mul", add("Sub", rest, add("Mul", outer, divisor)), stride)
        source = offset if source is None else add("Add", source, offset)
        rest, stride = outer, add("Mul", stride, stored)
    inside = add("Max", add("Min", source, add("Sub", add("Shape", flat), [1])), [0])
    return add("Reshape", add("Gather", flat, inside), add("Shape", value))


def _both_sizes(step: Step, value: ir.Value, lengths: Lengths) -> tuple[list[ir.Value], list[ir.Value]]:
    upper = [step.upper(value, axis) for axis in range(step.rank(value))]
    return upper, [lengths.get(axis, own) for axis, own in enumerate(upper)]


def packed(step: Step, value: ir.Value) -> ir.Value:
    if is_packed(value, step.lengths(value)):
        return value
    upper, true = _both_sizes(step, value, step.lengths(value))
    return _moved(step, value, true, upper)


def unpacked(step: Step, value: ir.Value, lengths: Lengths) -> ir.Value:
    return value if is_packed(value, lengths) else _moved(step, value, *_both_sizes(step, value, lengths))

"""Bounds on a model's integers, which prove that some indices need no guard."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from tensoracle.convert.onnx.graph.dependence import MOVING
from tensoracle.convert.onnx.graph.matching import (
    constant,
    is_op,
    made_by,
    operand,
    operands,
    rank,
    scalar,
    size,
)
from tensoracle.convert.onnx.repairs.indices.lookups import Lookup

Size = int | ir.SymbolicDim | None


@dataclass(frozen=True)
class Bounds:
    low: float = -math.inf
    high: float = math.inf
    below: str | None = None
    """The name of a varying size that every element is less than."""


def _of_array(array: NDArray[Any]) -> Bounds:
    return Bounds(int(array.min()), int(array.max())) if array.size else Bounds(0, 0)


def _of_type(dtype: ir.DataType | None) -> Bounds:
    if dtype == ir.DataType.BOOL:
        return Bounds(0, 1)
    return Bounds(int(dtype.min), int(dtype.max)) if dtype is not None and dtype.is_integer() else Bounds()


def _size(value: ir.Value, axis: int) -> Size:
    return (
        value.shape[axis]
        if value.shape is not None and -len(value.shape) <= axis < len(value.shape)
        else None
    )


def _places_in(length: Size) -> Bounds:
    if isinstance(length, int):
        return Bounds(0, length - 1)
    return Bounds(0, math.inf, None if length is None else length.value)


def _measured(limit: ir.Value) -> Size:
    """The size that a scalar holds."""
    while node := made_by(limit, "Squeeze", "Reshape", "Cast"):
        limit = operands(node)[0]
    axis: float | None = 0
    if pick := made_by(limit, "Gather"):
        limit, axis = operands(pick)[0], scalar(operands(pick)[1])
    shape = made_by(limit, "Shape")
    measured = operands(shape)[0].shape if shape else None
    if shape is None or measured is None or axis is None:
        return None
    sizes = measured[shape.attributes.get_int("start", 0) : shape.attributes.get_int("end")]
    return sizes[int(axis)] if -len(sizes) <= axis < len(sizes) else None


def _either(choices: Sequence[Bounds]) -> Bounds:
    names = {one.below for one in choices}
    below = names.pop() if len(names) == 1 else None
    return Bounds(min(one.low for one in choices), max(one.high for one in choices), below)


def _of_arithmetic(op: str, given: Sequence[Bounds], *, truncates: bool) -> Bounds:
    if op in ("Min", "Max"):
        pick = min if op == "Min" else max
        return Bounds(pick(one.low for one in given), pick(one.high for one in given))
    left, right = given
    if op == "Add":
        return Bounds(left.low + right.low, left.high + right.high)
    if op == "Sub":
        return Bounds(left.low - right.high, left.high - right.low)
    if op == "Mul" and min(left.low, right.low) >= 0:
        return Bounds(left.low * right.low, left.high * right.high)
    if op == "Div" and left.low >= 0 and right.low > 0:
        return Bounds(0, left.high // right.low)
    if op == "Mod" and right.low > 0 and (left.low >= 0 or not truncates):
        return Bounds(0, right.high - 1)
    return Bounds()


class IntegerBounds:
    def __init__(self, model: ir.Model) -> None:
        self._known: dict[ir.Value, Bounds] = {}
        for node in model.graph.all_nodes():
            for index, result in enumerate(node.outputs):
                if not node.domain and result.dtype is not None and result.dtype.is_integer():
                    found, widest = self._of_result(node, index), _of_type(result.dtype)
                    # What may overflow may be anything.
                    if widest.low <= found.low and (found.high <= widest.high or found.high == math.inf):
                        self._known[result] = replace(found, high=min(found.high, widest.high))

    def of(self, value: ir.Value) -> Bounds:
        if value not in self._known:
            is_integer = value.dtype is not None and value.dtype.is_integer()
            array = constant(value) if is_integer else None
            self._known[value] = _of_type(value.dtype) if array is None else _of_array(array)
        return self._known[value]

    def _of_result(self, node: ir.Node, index: int) -> Bounds:
        op, given = node.op_type, operands(node)
        if op in ("ArgMax", "ArgMin") or (op == "TopK" and index == 1):
            return _places_in(_size(given[0], node.attributes.get_int("axis", -1 if op == "TopK" else 0)))
        if op == "Range":
            start, limit, step = map(self.of, given)
            places = _places_in(_measured(given[1]))
            return (
                Bounds(start.low, min(places.high, limit.high - 1), places.below)
                if step.low > 0
                else Bounds()
            )
        if op in ("Where", "Concat"):
            return _either([self.of(value) for value in given[op == "Where" :]])
        if op in MOVING or op == "Cast":
            return self.of(given[0])
        if op == "Clip":
            bounds = self.of(given[0])
            for side, limiting in ((1, "Max"), (2, "Min")):
                if limit_value := operand(node, side):
                    bounds = _of_arithmetic(limiting, [bounds, self.of(limit_value)], truncates=False)
            return bounds
        if op in ("Add", "Sub", "Mul", "Div", "Mod", "Min", "Max"):
            truncates = bool(node.attributes.get_int("fmod", 0))
            return _of_arithmetic(op, [self.of(value) for value in given], truncates=truncates)
        return Bounds()

    def _coordinates(self, lookup: Lookup) -> list[Bounds] | None:
        """For each axis that is indexed. None if their number is unknown."""
        indices = lookup.indices
        if not lookup.has_tuples:
            return [self.of(indices)]
        if (array := constant(indices)) is not None:
            return [_of_array(column) for column in np.moveaxis(array, -1, 0)]
        joined = made_by(indices, "Concat")
        by_column = joined and joined.attributes.get_int("axis", 0) in (-1, (rank(indices) or 0) - 1)
        parts = operands(joined) if joined and by_column else [indices]
        widths = [size(part, -1) or 0 for part in parts]
        columns = [self.of(part) for part, width in zip(parts, widths, strict=True) for _ in range(width)]
        return columns if all(widths) else None

    def is_in_range(self, lookup: Lookup) -> bool:
        """Whether every index is sure to be valid."""
        coordinates = self._coordinates(lookup)
        if coordinates is None:
            return False
        for axis, bounds in enumerate(coordinates, lookup.axis):
            # A varying axis has a first place, at least.
            length = size(lookup.table, axis) or 1
            if is_op(lookup.node, "TensorScatter"):
                length -= (size(operands(lookup.node)[1], axis) or 1) - 1
            named = bounds.below is not None and bounds.below == _places_in(_size(lookup.table, axis)).below
            if bounds.low < (-length if lookup.counts_from_end else 0) or not (named or bounds.high < length):
                return False
        return True

"""Recognises rotary positions, and an RMS norm of each head before them, however a model writes them.

The nodes that lead to a tensor of heads are applied to a list of its columns, in which each is a sum of terms:

    a factor * a column of the source * a column of a table of positions

So halves, interleaved pairs, a rotated part of a head, and tokens that are left out all come to one description.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from tensoracle.convert.onnx.forms.attention import HEADS
from tensoracle.convert.onnx.forms.kernels.sizes import Sizes
from tensoracle.convert.onnx.forms.kernels.strides import RESHAPES
from tensoracle.convert.onnx.graph.dataflow import computed_from
from tensoracle.convert.onnx.graph.editing import TO_THE_END
from tensoracle.convert.onnx.graph.linear import linear_of
from tensoracle.convert.onnx.graph.matching import (
    constant,
    is_op,
    made_by,
    nodes_of,
    operand,
    operands,
    permutation,
    rank,
    same_leading_axes,
    scalar,
    size,
)

# The batch, and the heads and tokens in either order.
_LEADING = 3
_MOST_STEPS = 24


@dataclass(frozen=True)
class Table:
    value: ir.Value
    rank: int
    """That of what it multiplies."""
    token_axis: int


@dataclass(frozen=True)
class Term:
    column: int
    factor: float = 1
    table: Table | None = None
    table_column: int = 0


@dataclass(frozen=True)
class Sum:
    terms: tuple[Term, ...]

    def __add__(self, other: "Sum") -> "Sum":
        return Sum(self.terms + other.terms)

    def __mul__(self, factor: float) -> "Sum":
        return Sum(tuple(replace(term, factor=term.factor * float(factor)) for term in self.terms))


@dataclass(frozen=True)
class Rotation:
    source: ir.Value
    token_axis: int
    """The source's."""
    sums: NDArray[Any]
    """It has the axes that follow the leading ones."""
    epsilon: float | None = None
    """Set if the source is normalised first."""
    tokens: tuple[int, int] = (0, TO_THE_END)
    """The range of the source's that it has."""
    skipped: int = 0
    """So many of the first tokens are the source's own."""

    @property
    def tables(self) -> list[Table]:
        return list(dict.fromkeys(term.table for own in self.sums.flat for term in own.terms if term.table))

    @property
    def is_identity(self) -> bool:
        unchanged = [Sum((Term(column),)) for column in range(self.sums.size)]
        return self.epsilon is None and list(self.sums.flat) == unchanged

    def joins(self, other: "Rotation") -> bool:
        return (self.source, self.epsilon, self.skipped) == (other.source, other.epsilon, other.skipped)


def _uncast(value: ir.Value) -> ir.Value:
    while cast := made_by(value, "Cast"):
        value = operands(cast)[0]
    return value


def _norm_of(node: ir.Node) -> tuple[ir.Value, float] | None:
    """The x and the epsilon, if it computes x / sqrt(mean(x * x) + epsilon) along the last of four axes."""
    for x, other in (operands(node), operands(node)[::-1])[: 2 if is_op(node, "Mul") else 1]:
        inverse = made_by(_uncast(other), "Reciprocal") if is_op(node, "Mul") else node
        root = inverse and made_by(operands(inverse)[-1], "Sqrt")
        addition = root and made_by(operands(root)[0], "Add")
        mean = addition and made_by(operands(addition)[0], "ReduceMean")
        square = mean and made_by(operands(mean)[0], "Pow", "Mul")
        if not (addition and mean and square) or not mean.attributes.get_int("keepdims", 1):
            continue
        base, second = operands(square)
        axes = [*mean.attributes.get_ints("axes", ()), *map(scalar, operands(mean)[1:])]
        is_square = scalar(second) == 2 if is_op(square, "Pow") else second is base
        epsilon = scalar(operands(addition)[1])
        if is_square and axes in ([-1], [3]) and _uncast(base) is _uncast(x) and epsilon is not None:
            return _uncast(x), epsilon
    return None


class RotationFinder:
    def __init__(self, model: ir.Model, sizes: Sizes) -> None:
        layers = filter(None, map(linear_of, nodes_of(model, "MatMul")))
        self._sizes, self._depth = sizes, 0
        self._data = computed_from(
            (layer.result for layer in layers), lambda node, _: not is_op(node, "Shape", "Size")
        )
        self.find: Callable[[ir.Value, int], Rotation | None] = functools.cache(self._find)
        """For a value whose tokens are on that axis. One that is no more than its own source gives the identity."""

    def _find(self, value: ir.Value, token_axis: int) -> Rotation | None:
        shape, node, found = self._sizes.declared(value), value.producer(), None
        if shape is None or not all(isinstance(own, int) for own in shape[_LEADING:]):
            return None
        if node and not node.domain and value in self._data and self._depth < _MOST_STEPS:
            self._depth += 1
            found = self._through(node, value, token_axis)
            self._depth -= 1
        if found and found.sums.shape == tuple(shape[_LEADING:]):
            return found
        return self._own(value, token_axis)

    def _own(self, value: ir.Value, token_axis: int, epsilon: float | None = None) -> Rotation | None:
        if rank(value) != 4 or not (width := size(value, 3)):
            return None
        return Rotation(value, token_axis, np.array([Sum((Term(own),)) for own in range(width)]), epsilon)

    def _through(self, node: ir.Node, value: ir.Value, token_axis: int) -> Rotation | None:
        first = operands(node)[0]
        if is_op(node, "Mul", "Div") and (norm := _norm_of(node)):
            return self._own(norm[0], token_axis, norm[1])
        if is_op(node, "RMSNormalization") and node.attributes.get_int("axis", -1) in (-1, 3):
            own = self._own(_uncast(first), token_axis, node.attributes.get_float("epsilon", 1e-5))
            return own and self._times(own, operands(node)[1], token_axis)
        if is_op(node, "Transpose") and permutation(node) == HEADS:
            return self.find(first, _LEADING - token_axis)
        if is_op(node, "Mul"):
            data, other = sorted(operands(node), key=lambda own: own not in self._data)
            found = self.find(data, token_axis) if other not in self._data else None
            is_whole = same_leading_axes(data, value, _LEADING) and rank(data) == rank(value)
            return self._times(found, other, token_axis) if found and is_whole else None
        if is_op(node, "Add", "Sub", "Concat"):
            return self._joined(node, token_axis)
        if not is_op(node, "Cast", "Neg", "Slice", "Split", "Gather", *RESHAPES):
            return None
        if not (found := self.find(first, token_axis)):
            return None
        if is_op(node, "Slice", "Split", "Gather"):
            return self._part(found, node, value, token_axis)
        if is_op(node, "Cast"):
            return found if value.dtype and value.dtype.is_floating_point() else None
        if is_op(node, "Neg"):
            return None if found.skipped else replace(found, sums=found.sums * -1)
        trailing = [size(value, axis) or 0 for axis in range(_LEADING, rank(value) or 0)]
        is_within_heads = same_leading_axes(first, value, _LEADING)
        return (
            replace(found, sums=found.sums.reshape(trailing))
            if is_within_heads and not found.skipped
            else None
        )

    def _times(self, found: Rotation, other: ir.Value, token_axis: int) -> Rotation | None:
        axes, shape = _LEADING + found.sums.ndim, self._sizes.declared(other)
        if shape is None or len(shape) > axes or found.skipped:
            return None
        sizes = [size(other, axis - axes) if axes - axis <= len(shape) else 1 for axis in range(axes)]
        trailing = [own or 0 for own in sizes[_LEADING:]]
        if sizes[_LEADING - token_axis] != 1 or not all(
            map(lambda a, b: a in (1, b), trailing, found.sums.shape)
        ):
            return None
        if (numbers := constant(other)) is not None and sizes[:_LEADING] == [1] * _LEADING:
            return replace(found, sums=found.sums * numbers.astype(np.float64).reshape(trailing))
        if found.tables:
            return None
        table = Table(other, axes, token_axis)

        def with_table(own: Sum, column: int) -> Sum:
            return Sum(tuple(replace(term, table=table, table_column=column) for term in own.terms))

        columns = np.arange(math.prod(trailing)).reshape(trailing)
        return replace(found, sums=np.frompyfunc(with_table, 2, 1)(found.sums, columns))

    def _joined(self, node: ir.Node, token_axis: int) -> Rotation | None:
        parts = list(filter(None, (self.find(own, token_axis) for own in operands(node))))
        if len(parts) < len(node.inputs) or not all(parts[0].joins(own) and not own.skipped for own in parts):
            return None
        first, last = parts[0], parts[-1]
        axis = node.attributes.get_int("axis", -1) % (_LEADING + first.sums.ndim)
        if axis == token_axis:
            count = first.tokens[1]
            is_prefix = first.is_identity and (*first.tokens, *last.tokens) == (0, count, count, TO_THE_END)
            return (
                replace(last, tokens=(0, TO_THE_END), skipped=count)
                if is_prefix and len(parts) == 2
                else None
            )
        if axis < _LEADING or any(own.tokens != first.tokens for own in parts):
            return None
        if is_op(node, "Concat"):
            return replace(first, sums=np.concatenate([own.sums for own in parts], axis - _LEADING))
        if first.sums.shape != last.sums.shape:
            return None
        return replace(first, sums=first.sums + last.sums * (-1 if is_op(node, "Sub") else 1))

    def _part(self, found: Rotation, node: ir.Node, value: ir.Value, token_axis: int) -> Rotation | None:
        axis = node.attributes.get_int("axis", 0)
        index: Any = None
        numbers = [constant(own) for own in operands(node)[1:]]
        if is_op(node, "Split"):
            lengths = [size(own, axis) for own in node.outputs[: (value.index() or 0) + 1]]
            ends = np.cumsum([0, *filter(None, lengths)]).tolist()
            index = slice(*ends[-2:]) if all(lengths) else None
        elif any(own is None or own.size != 1 for own in numbers):
            return None
        elif is_op(node, "Gather"):
            index = numbers[0]
        elif operand(node, 3):
            start, end, axis, *step = (np.asarray(own).item() for own in numbers)
            index = slice(start, end, *step)
        axis %= _LEADING + found.sums.ndim
        if found.skipped or not isinstance(index, slice | np.ndarray):
            return None
        if axis >= _LEADING:
            return replace(found, sums=np.asarray(found.sums[(*[slice(None)] * (axis - _LEADING), index)]))
        if not isinstance(index, slice) or index.step not in (None, 1) or not 0 <= index.start < index.stop:
            return None
        if axis != token_axis or found.tables or found.tokens != (0, TO_THE_END):
            return None
        reaches_end = index.stop >= (size(operands(node)[0], axis) or 2**31 - 1)
        return replace(found, tokens=(index.start, TO_THE_END if reaches_end else index.stop))

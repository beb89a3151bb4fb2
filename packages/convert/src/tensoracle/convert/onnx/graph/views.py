"""Which columns of a linear layer's result [B, T, C] a tensor of heads [B, H, T, D] holds.

Models get from one to the other by many different chains of Reshape, Split, Slice, Gather and Transpose. The chain is
applied to an empty NumPy array, and the offset and strides of the resulting view say where each element comes from.
"""

import collections
import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from tensoracle.convert.onnx.graph.linear import Linear, linear_before
from tensoracle.convert.onnx.graph.matching import constant, made_by, operands, permutation, rank, scaling

_RESHAPES = ("Reshape", "Squeeze", "Unsqueeze", "Identity")
_MAX_STEPS = 12


@dataclass(frozen=True)
class Heads:
    """At [batch, head, token, index], `factor` times the layer's result at [batch, token, columns[head, index]]."""

    layer: Linear
    columns: NDArray[np.int64]
    factor: float
    path: list[ir.Value]


class NoViewError(Exception):
    """A node cannot be followed as a NumPy view."""


class Tracer:
    """Applies nodes to NumPy arrays. Each axis that varies gets a prime number as its size."""

    def __init__(self) -> None:
        # No product of two of them is a likely fixed size.
        unlike = itertools.cycle((11, 13, 17, 19, 23, 29))
        self._sizes: dict[str, int] = collections.defaultdict(lambda: next(unlike))

    def shape(self, value: ir.Value) -> tuple[int, ...]:
        if value.shape is None or value.shape.has_unknown_dim():
            raise NoViewError
        try:
            bound = value.shape.evaluate(
                {name: self._sizes[name] for name in sorted(value.shape.free_symbols())}
            )
            return tuple(bound.numpy())
        # An axis may have any name, and not all are formulas.
        except (ValueError, SyntaxError, TypeError):
            raise NoViewError from None

    def step(self, view: NDArray[Any], value: ir.Value) -> NDArray[Any]:
        """The view of `value`, from that of its node's first operand."""
        node, shape = value.producer(), self.shape(value)
        assert node is not None
        if node.op_type == "Transpose":
            return view.transpose(permutation(node) or None)
        if node.op_type in _RESHAPES or scaling(node):
            if np.prod(shape) != view.size or not np.may_share_memory(result := view.reshape(shape), view):
                raise NoViewError
            return result
        axis = node.attributes.get_int("axis", 0)
        index: list[Any] = [slice(None)] * view.ndim
        if node.op_type == "Split":
            start = sum(self.shape(one)[axis] for one in node.outputs[: value.index()])
            index[axis] = slice(start, start + shape[axis])
            return np.asarray(view[tuple(index)])
        numbers = [own.tolist() for own in map(constant, operands(node)[1:]) if own is not None]
        if len(numbers) != len([one for one in node.inputs[1:] if one is not None]) or not numbers:
            raise NoViewError
        if node.op_type == "Gather" and isinstance(numbers[0], int):
            index[axis] = numbers[0]
        elif node.op_type == "Slice" and len(numbers) > 2:
            for start, end, axis, *step in zip(*numbers, strict=True):
                # Of an axis that varies, the part that is cut could vary too.
                if not isinstance((operands(node)[0].shape or ())[axis], int):
                    raise NoViewError
                index[axis] = slice(start, end, *step)
        else:
            raise NoViewError
        return np.asarray(view[tuple(index)])


def heads_of(value: ir.Value, *, turned: bool = False, by_token: bool = False) -> Heads | None:
    """`value` is (batch, head, token, width), or with `turned` (batch, head, width, token).

    With `by_token` it is (batch, token, head, width).
    """
    path, factor = [value], 1.0
    while (layer := linear_before(path[-1])) is None:
        node = made_by(path[-1], *_RESHAPES, "Transpose", "Split", "Slice", "Gather")
        scaled = scaling(path[-1].producer())
        if len(path) > _MAX_STEPS or not (node or scaled):
            return None
        source, own = scaled or (operands(node)[0], 1.0)  # type: ignore[arg-type]
        path, factor = [*path, source], factor * own
    if rank(layer.result) != 3 or rank(value) != 4:
        return None
    tracer = Tracer()
    try:
        view = whole = np.empty(tracer.shape(layer.result), np.uint8)
        for later in path[-2::-1]:
            view = tracer.step(view, later)
    # An index may lie beyond the size that stands for a varying axis.
    except (NoViewError, IndexError):
        return None
    # As [B, T, H, D], its first two axes must be exactly the layer's own.
    view = view.transpose(0, 3, 1, 2) if turned else view if by_token else view.transpose(0, 2, 1, 3)
    if not view.size or view.shape[:2] != whole.shape[:2]:
        return None
    if any(view.shape[axis] > 1 and view.strides[axis] != whole.strides[axis] for axis in (0, 1)):
        return None
    # An element is one byte, so its offset in bytes from the start of its token is its column.
    heads, indices = np.indices(view.shape[2:])
    columns = view.ctypes.data - whole.ctypes.data + heads * view.strides[2] + indices * view.strides[3]
    return (
        Heads(layer, columns, factor, path) if 0 <= columns.min() <= columns.max() < whole.shape[2] else None
    )

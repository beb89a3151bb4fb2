"""Where the elements of a reshaped, transposed, sliced or repeated tensor lie in the tensor that it was made from.

Unlike a NumPy view, this can follow a Reshape that joins axes which are not adjacent in memory, such as the batch and
the heads: an axis may consist of several *runs*, each with a length and a stride.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from tensoracle.convert.onnx.forms.kernels.sizes import Shape, Sizes
from tensoracle.convert.onnx.graph.element_types import FLOATS
from tensoracle.convert.onnx.graph.matching import constant, made_by, operands, permutation, scaling, size

Run = tuple[int, int]
RESHAPES = ("Reshape", "Squeeze", "Unsqueeze", "Flatten", "Identity")
_MOST_STEPS = 16


def _joined(runs: Iterable[Run]) -> tuple[Run, ...]:
    """The fewest runs that say the same. The last changes fastest."""
    found: list[Run] = []
    for length, stride in runs:
        if found and found[-1][1] == length * stride:
            found[-1] = (found[-1][0] * length, stride)
        elif length > 1:
            found.append((length, stride))
    return tuple(found)


@dataclass(frozen=True)
class View:
    start: int
    axes: tuple[tuple[Run, ...], ...]
    factor: float = 1
    """What the elements have been multiplied by."""

    @staticmethod
    def of(shape: Shape) -> "View":
        return View(
            0, tuple(_joined([(own, math.prod(shape[axis + 1 :]))]) for axis, own in enumerate(shape))
        )

    @property
    def runs(self) -> tuple[Run, ...]:
        """Of all its elements in order."""
        return _joined(run for axis in self.axes for run in axis)

    def transposed(self, order: Sequence[int]) -> "View":
        return View(self.start, tuple(self.axes[axis] for axis in order), self.factor)

    def reshaped(self, shape: Shape) -> "View | None":
        left, axes = list(self.runs), []
        for wanted in shape:
            own = []
            while wanted > 1 and left:
                length, stride = left.pop(0)
                taken = min(length, wanted)
                if max(length, wanted) % taken:
                    return None
                own.append((taken, length // taken * stride))
                left[:0] = _joined([(length // taken, stride)])
                wanted //= taken
            if wanted != 1:
                return None
            axes.append(tuple(own))
        return None if left else View(self.start, tuple(axes), self.factor)

    def cut(self, axis: int, first: int, length: int, step: int = 1) -> "View | None":
        axes = list(self.axes)
        if len(axes[axis]) > 1:
            return None
        stride = axes[axis][0][1] if axes[axis] else 0
        axes[axis] = _joined([(length, stride * step)])
        return View(self.start + first * stride, tuple(axes), self.factor)

    def expanded(self, shape: Shape) -> "View":
        axes = ((),) * (len(shape) - len(self.axes)) + self.axes
        spread = tuple(own or _joined([(length, 0)]) for own, length in zip(axes, shape, strict=True))
        return View(self.start, spread, self.factor)


def _part(view: View, value: ir.Value, node: ir.Node, shape: Shape) -> View | None:
    """For a Split, a Gather or a Slice. Of an axis that varies, the part that is cut could vary too."""
    source, axis = operands(node)[0], node.attributes.get_int("axis", 0)
    if node.op_type == "Split":
        earlier = [size(one, axis) for one in node.outputs[: value.index()]]
        is_fixed = size(source, axis) is not None and None not in earlier
        return view.cut(axis, sum(filter(None, earlier)), shape[axis]) if is_fixed else None
    numbers = [own.tolist() for own in map(constant, operands(node)[1:]) if own is not None]
    if len(numbers) + 1 != len(list(filter(None, node.inputs))):
        return None
    if node.op_type == "Gather":
        length = size(source, axis)
        row = view.cut(axis, numbers[0] % length, 1) if length and isinstance(numbers[0], int) else None
        return row and row.reshaped(shape)
    cut: View | None = view if len(numbers) > 2 else None
    for start, end, axis, *step in zip(*numbers, strict=True) if cut else ():
        if not cut or not (length := size(source, axis)) or min(step, default=1) < 1:
            return None
        taken = range(length)[slice(start, end, *step)]
        cut = cut.cut(axis, taken.start, len(taken), taken.step)
    return cut


def follow(view: View, value: ir.Value, sizes: Sizes) -> View | None:
    """The view of `value`, from that of its node's operand."""
    node, shape = value.producer(), sizes.generic(value)
    if node is None or shape is None or 0 in shape:
        return None
    if node.op_type == "Transpose":
        return view.transposed(permutation(node) or range(len(shape))[::-1])
    if node.op_type == "Expand":
        return view.expanded(shape)
    if scaled := scaling(node):
        return View(view.start, view.axes, view.factor * scaled[1]).reshaped(shape)
    if node.op_type == "Cast":
        return view if {value.dtype, operands(node)[0].dtype} <= set(FLOATS.values()) else None
    return view.reshaped(shape) if node.op_type in RESHAPES else _part(view, value, node, shape)


def views_of(value: ir.Value, sizes: Sizes) -> list[tuple[ir.Value, View]]:
    """`value` as a view of each tensor that it is one of. The earliest comes first, and may have another type."""
    path = [value]
    while len(path) < _MOST_STEPS:
        if scaled := scaling(path[0].producer()):
            path.insert(0, scaled[0])
        elif node := made_by(path[0], *RESHAPES, "Cast", "Transpose", "Expand", "Split", "Slice", "Gather"):
            path.insert(0, operands(node)[0])
        else:
            break
    found: list[tuple[ir.Value, View]] = []
    for own in path:
        found = [(root, later) for root, view in found if (later := follow(view, own, sizes))]
        if (shape := sizes.generic(own)) and 0 not in shape:
            found.append((own, View.of(shape)))
    return found

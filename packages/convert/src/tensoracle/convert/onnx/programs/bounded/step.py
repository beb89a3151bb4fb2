"""What the rules of this folder work with: one node, and what is known of the tensors so far."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from tensoracle.convert.onnx.graph.editing import Editor
from tensoracle.convert.onnx.graph.inserting import BOOL, INT64, Inserter
from tensoracle.convert.onnx.graph.matching import constant, operand, rank, size

Lengths = Mapping[int, ir.Value]
"""For each of a tensor's axes whose size depends on the data, its true size: an int64 [1] on the GPU."""


class UnboundableError(Exception):
    """The node cannot run at an upper bound. The text says why."""


@dataclass(frozen=True)
class Sizes:
    """Of a tensor that holds sizes, as a Shape's result does. The graph's own tensor has their upper bounds."""

    true: ir.Value
    lengths: Sequence[ir.Value | None]
    """For each element. None where the upper bound is the true size."""


@dataclass
class Known:
    data: set[ir.Value]
    """The tensors that depend on the elements of an input."""
    lengths: dict[ir.Value, Lengths] = field(default_factory=dict)
    sizes: dict[ir.Value, Sizes] = field(default_factory=dict)
    shared: dict[Hashable, Any] = field(default_factory=dict)


class Step:
    """New nodes stand before `node`."""

    def __init__(self, editor: Editor, known: Known, node: ir.Node) -> None:
        self.known, self.node, self.add = known, node, Inserter(editor, node)

    def input(self, index: int = 0) -> ir.Value:
        value = operand(self.node, index)
        assert value is not None
        return value

    def attribute(self, name: str, default: Any = None) -> Any:
        return self.node.attributes[name].value if name in self.node.attributes else default

    def integers(self, name: str, index: int) -> list[int] | None:
        """An attribute, which later operator sets have as that operand. None if it is left out."""
        if name in self.node.attributes:
            return [int(number) for number in np.ravel(self.attribute(name))]
        if (value := operand(self.node, index)) is None:
            return None
        if (array := constant(value)) is None:
            raise UnboundableError(f"its {name} is no constant")
        return [int(number) for number in array.ravel()]

    def rank(self, value: ir.Value) -> int:
        if (count := rank(value)) is None:
            raise UnboundableError(f"the number of axes of {value.name!r} is unknown")
        return count

    def axis(self, default: int, value: ir.Value | None = None) -> int:
        return int(self.attribute("axis", default)) % max(self.rank(value or self.input()), 1)

    def once(self, key: Hashable, make: Callable[[], Any]) -> Any:
        """Tensors of one true size should have one length, so that they are known to fit together."""
        if key not in self.known.shared:
            self.known.shared[key] = make()
        return self.known.shared[key]

    def lengths(self, value: ir.Value) -> Lengths:
        return self.known.lengths.get(value, {})

    def note(self, value: ir.Value, lengths: Lengths, like: ir.Value | None = None) -> ir.Value:
        """Records them. A new value takes its other sizes from `like`."""
        shape = (like or value).shape
        if shape is not None:
            value.shape = ir.Shape([None if axis in lengths else own for axis, own in enumerate(shape)])
        if lengths:
            self.known.lengths[value] = dict(lengths)
        return value

    def give(self, lengths: Lengths) -> None:
        """Each of the node's results has these."""
        for value in self.node.outputs:
            self.note(value, lengths)

    def replace(self, result: ir.Value, lengths: Lengths) -> None:
        """`result` takes the place of the node."""
        result = self.add("Identity", result)
        self.add.replace([result])
        self.note(result, lengths)

    def use(self, index: int, value: ir.Value) -> None:
        self.node.replace_input_with(index, value)

    def upper(self, value: ir.Value, axis: int) -> ir.Value:
        """As an int64 [1], which TensorRT knows without the data."""
        if (fixed := size(value, axis)) is not None:
            return self.add.constant([fixed], INT64)
        return self.add("Gather", self.add("Shape", value), [axis])

    def true_size(self, value: ir.Value, axis: int) -> ir.Value:
        return self.lengths(value).get(axis) or self.upper(value, axis)

    def true(self, value: ir.Value) -> ir.Value:
        """Its true elements, if it holds sizes."""
        return self.known.sizes[value].true if value in self.known.sizes else value

    def positions(self, count: ir.Value) -> ir.Value:
        """0, 1, and so on, below the int64 [1] `count`."""
        return self.add.count_to(self.add.along("Squeeze", count, [0]))

    def along(self, vector: ir.Value, axis: int, axes: int) -> ir.Value:
        """Shaped to broadcast along that axis of a tensor with so many."""
        return self.add.along("Unsqueeze", vector, range(1, axes - axis))

    def is_true_row(self, value: ir.Value, axes: Sequence[int]) -> ir.Value | None:
        """False past the true size of any of these axes. None if none of them has one."""
        found = None
        for axis in (axis for axis in axes if axis in self.lengths(value)):
            within = self.add("Less", self.positions(self.upper(value, axis)), self.lengths(value)[axis])
            within = self.along(within, axis, self.rank(value))
            found = within if found is None else self.add("And", found, within)
        return found

    def filled(self, value: ir.Value, filling: Any, axes: Sequence[int] | None = None) -> ir.Value:
        """With `filling` past the true size of these axes, or of all."""
        within = self.is_true_row(value, list(self.lengths(value)) if axes is None else axes)
        if within is None:
            return value
        add = self.add
        if value.dtype == BOOL:
            result = add("Or", value, add("Not", within)) if filling else add("And", value, within)
        else:
            result = add("Where", within, value, filling)
        return self.note(result, self.lengths(value), value)

    def taken(self, value: ir.Value, axis: int, indices: ir.Value, length: ir.Value) -> ir.Value:
        """Those slices along `axis`, of which the first `length` count. The other indices may be anything."""
        add = self.add
        last = add("Sub", self.upper(value, axis), [1])
        result = add("Gather", value, add("Max", add("Min", indices, last), [0]), axis=axis)
        return self.note(result, {**self.lengths(value), axis: length}, value)

    def aligned(self, places: Sequence[tuple[ir.Value, int]]) -> tuple[list[ir.Value], ir.Value]:
        """Tensors whose true sizes on these axes are equal or 1, with one upper bound; and their common length."""
        add, values = self.add, [value for value, _ in places]
        lengths = [self.lengths(value).get(axis) for value, axis in places]
        if lengths[0] is not None and all(length is lengths[0] for length in lengths):
            return values, lengths[0]
        sizes = [self.true_size(value, axis) for value, axis in places]
        common, upper = sizes[0], self.upper(*places[0])
        for own, place in zip(sizes[1:], places[1:], strict=True):
            common, upper = (
                add("Where", add("Equal", common, [1]), own, common),
                add("Max", upper, self.upper(*place)),
            )
        positions = self.positions(upper)
        return [
            self.taken(value, axis, add("Min", positions, add("Sub", own, [1])), common)
            for (value, axis), own in zip(places, sizes, strict=True)
        ], common

    def align_inputs(self, places: Sequence[tuple[int, int]]) -> ir.Value | None:
        """As `aligned`, for axes of the node's inputs. None if none of them depends on the data."""
        given = [(self.input(index), axis) for index, axis in places]
        if not any(axis in self.lengths(value) for value, axis in given):
            return None
        values, length = self.aligned(given)
        for (index, _), value in zip(places, values, strict=True):
            self.use(index, value)
        return length

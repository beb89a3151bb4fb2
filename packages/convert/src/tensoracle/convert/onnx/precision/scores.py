"""The way from a product's scores to their softmax, and what is known of the masks and biases that join it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np
import onnx_ir as ir

from tensoracle.convert.onnx.graph.dataflow import PRODUCTS, computed_from, results_of
from tensoracle.convert.onnx.graph.element_types import FLOATS
from tensoracle.convert.onnx.graph.matching import is_op, only_reader, operands, rank, scaling
from tensoracle.convert.onnx.graph.terms import ONE_AXIS_OPSET, Term, is_typed
from tensoracle.convert.onnx.precision.masks import are_sentinels

_ON_THE_WAY = (
    "Add",
    "Sub",
    "Mul",
    "Div",
    "Where",
    "Cast",
    "Identity",
    "Reshape",
    "Max",
    "Min",
    "Clip",
    "Tanh",
)
# Their results are elements of their floating operands, but for the sign.
_MOVES = (
    *("Identity", "Neg", "Abs", "Max", "Min", "Clip", "Where", "Trilu", "Pad", "Resize", "Expand", "Tile"),
    *("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Slice", "Split", "Concat"),
    *("Gather", "GatherND", "GatherElements", "ScatterND", "ScatterElements"),
)
# A longer way is no attention's. In an unrolled running sum, following each to its start would take quadratic time.
_MOST_STEPS = 32
_AT_MOST_ONE = ("Sigmoid", "Tanh", "Sin", "Cos", "Softmax")


@dataclass(frozen=True)
class Step:
    """One node on the way from the product of queries and keys to the softmax."""

    node: ir.Node
    index: int
    """The operand that holds the scores."""

    @property
    def other(self) -> int:
        """The operand that joins them. A Where's first is its condition."""
        # A Where's choices are operands 1 and 2, and a sum's terms are 0 and 1.
        return (3 if is_op(self.node, "Where") else 1) - self.index

    @property
    def joining(self) -> ir.Value | None:
        """The mask or the bias that this step adds, subtracts, or puts in the place of some scores."""
        return self.node.inputs[self.other] if is_op(self.node, "Add", "Sub", "Where") else None

    def replaces(self, beside: Term) -> Term:
        """For a Where, the places where it does not choose the scores. It is written where `beside` is."""
        condition = beside.like(self.node.inputs[0])
        return condition if self.index == 2 else ~condition


@dataclass(frozen=True)
class Scoring:
    """A softmax, and the way of its scores."""

    softmax: ir.Node
    axis: int
    steps: tuple[Step, ...]
    """The last comes first."""

    @property
    def is_along_rows(self) -> bool:
        return self.axis in (-1, (rank(self.softmax.outputs[0]) or 0) - 1)

    def only_sum(self) -> Step | None:
        """The Add of its only mask or bias, if nothing reads that sum but a softmax of the last axis."""
        for step in self.steps if self.is_along_rows else ():
            if not only_reader(step.node.outputs[0], "Softmax", "Cast", "Identity"):
                return None
            if is_op(step.node, "Add"):
                is_alone = sum(own.joining is not None for own in self.steps) == 1
                return step if is_alone and rank(operands(step.node)[step.other]) else None
        return None


def find_scorings(model: ir.Model) -> list[Scoring]:
    """One for each softmax of a product."""
    scores = computed_from(
        results_of(model, "MatMul", "Einsum", "Gemm"), lambda node, _: is_op(node, *_ON_THE_WAY)
    )

    def steps_to(value: ir.Value | None) -> Iterator[Step]:
        while value is not None and (node := value.producer()) and is_op(node, *_ON_THE_WAY):
            index = next(index for index, own in enumerate(node.inputs) if own in scores)
            yield Step(node, index)
            value = node.inputs[index]

    softmaxes = [
        node for node in model.graph.all_nodes() if is_op(node, "Softmax") and node.inputs[0] in scores
    ]
    default_axis = -1 if model.opset_imports.get("", 1) >= ONE_AXIS_OPSET else 1
    scorings = [
        Scoring(
            node,
            node.attributes.get_int("axis", default_axis),
            tuple(islice(steps_to(node.inputs[0]), _MOST_STEPS)),
        )
        for node in softmaxes
    ]
    return [
        own
        for own in scorings
        if len(own.steps) < _MOST_STEPS and all(is_typed(step.node) for step in own.steps)
    ]


@dataclass(frozen=True)
class Levels:
    """What a mask or a bias may hold."""

    size: float = 0
    """A bound on the numbers that mean their values."""
    sentinel: bool = False
    """A finite number that stands for infinity, such as -3.4e38."""
    infinity: bool = False

    @property
    def hides(self) -> bool:
        return self.sentinel or self.infinity


def _of_tensor(tensor: ir.TensorProtocol) -> Levels:
    values, sentinels = np.abs(tensor.numpy().astype(np.float32)), are_sentinels(tensor)
    size = np.max(values, initial=0, where=np.isfinite(values) & ~sentinels)
    return Levels(float(size), bool(sentinels.any()), bool(np.isinf(values).any()))


class LevelFinder:
    """Works out a value's Levels from the constants and operators that it is computed by."""

    def __init__(self, model: ir.Model) -> None:
        self._rounded = computed_from(results_of(model, *PRODUCTS), lambda node, _: _gives_floats(node))
        self._known: dict[ir.Value, Levels] = {}

    def __call__(self, value: ir.Value) -> Levels:
        if value not in self._known:
            self._known[value] = self._find(value)
        return self._known[value]

    def _find(self, value: ir.Value) -> Levels:
        tensor, node = ir.convenience.get_const_tensor(value), value.producer()
        if node and is_op(node, "ConstantOfShape"):
            tensor = node.attributes.get_tensor("value", ir.tensor([0.0]))
        if tensor is not None:
            return _of_tensor(tensor)
        if value.dtype not in FLOATS.values():
            return Levels(1 if value.dtype == ir.DataType.BOOL else math.inf)
        if node is None:
            return Levels(math.inf, sentinel=True, infinity=True)
        # What a product has given is in 16 bits already, and so has no digits to lose.
        if value in self._rounded:
            return Levels()
        if is_op(node, *_AT_MOST_ONE):
            return Levels(1)
        if is_op(node, "Log"):
            return Levels(math.log(np.finfo(np.float32).max), infinity=True)
        return self(operands(node)[0]) if is_op(node, "Cast", "CastLike") else self._combine(node)

    def _combine(self, node: ir.Node) -> Levels:
        if not is_op(node, "Add", "Sub", "Mul", *_MOVES) and not scaling(node):
            return Levels(math.inf)
        parts = [
            self(value)
            for value in node.inputs
            if value is not None and value.dtype in (node.outputs[0].dtype, None)
        ]
        sizes = [part.size for part in parts]
        if is_op(node, "Mul"):
            size = math.prod(sizes) if all(sizes) else 0
        elif scaled := scaling(node):
            size = sizes[0] * abs(scaled[1])
        else:
            size = sum(sizes) if is_op(node, "Add", "Sub") else max(sizes, default=math.inf)
        return Levels(size, any(part.sentinel for part in parts), any(part.infinity for part in parts))


def _gives_floats(node: ir.Node) -> bool:
    return node.outputs[0].dtype in (*FLOATS.values(), None) and not is_op(node, "Shape", "Size")

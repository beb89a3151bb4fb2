"""Writing ONNX nodes as Python expressions, such as `where(abs(x) < 0.1, x - x * x / 2, (1 + x).apply("Log"))`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from tensoracle.convert.onnx.graph.editing import Editor

BOOL, INT64 = ir.DataType.BOOL, ir.DataType.INT64
# Before it, Softmax and LogSoftmax took all the axes from their own on as one, and by default from the second.
ONE_AXIS_OPSET = 13
# The operator set from which a reduction's axes are an operand, and not an attribute.
_AXES_AS_OPERAND = {"ReduceSum": 13, "ReduceMax": 18, "ReduceMin": 18, "ReduceMean": 18, "ReduceProd": 18}


class Writer(Protocol):
    """Where the nodes go."""

    opset: int

    def constant(self, array: NDArray[Any]) -> ir.Value: ...

    def node(
        self, op: str, inputs: Sequence[ir.Value], dtype: ir.DataType, **attributes: Any
    ) -> ir.Value: ...


@dataclass(frozen=True, eq=False)
class Term:
    """A value. As an operand beside it, a number is a constant of its type, and an array one of the array's type."""

    writer: Writer
    value: ir.Value
    dtype: ir.DataType

    def like(self, given: Any) -> "Term":
        if isinstance(given, Term):
            return given
        if isinstance(given, ir.Value):
            return Term(self.writer, given, given.dtype or self.dtype)
        array = given if isinstance(given, np.ndarray) else np.array(given, self.dtype.numpy())
        return Term(self.writer, self.writer.constant(array), ir.DataType.from_numpy(array.dtype))

    def apply(self, op: str, *others: Any, dtype: ir.DataType | None = None, **attributes: Any) -> "Term":
        inputs, dtype = [self.value, *(self.like(other).value for other in others)], dtype or self.dtype
        return Term(self.writer, self.writer.node(op, inputs, dtype, **attributes), dtype)

    def cast(self, dtype: ir.DataType) -> "Term":
        if dtype == self.dtype:
            return self
        result = self.apply("Cast", dtype=dtype, to=int(dtype))
        result.value.shape = self.value.shape
        return result

    def reduce(self, op: str, axes: Sequence[int]) -> "Term":
        """The axes stay, with a size of 1."""
        if self.writer.opset < _AXES_AS_OPERAND[op]:
            return self.apply(op, axes=list(axes))
        return self.apply(op, np.array(axes, np.int64))

    def shape(self) -> "Term":
        return self.apply("Shape", dtype=INT64)

    def equals(self, other: Any) -> "Term":
        return self.apply("Equal", other, dtype=BOOL)

    def is_nan(self) -> "Term":
        return self.apply("IsNaN", dtype=BOOL)

    def is_infinite(self) -> "Term":
        """For float32 and float64, which alone IsInf takes in every operator set."""
        return self.apply("IsInf", dtype=BOOL)

    def __add__(self, other: Any) -> "Term":
        return self.apply("Add", other)

    def __sub__(self, other: Any) -> "Term":
        return self.apply("Sub", other)

    def __mul__(self, other: Any) -> "Term":
        return self.apply("Mul", other)

    def __truediv__(self, other: Any) -> "Term":
        """Of integers, rounded towards zero."""
        return self.apply("Div", other)

    __radd__, __rmul__ = __add__, __mul__

    def __rsub__(self, other: Any) -> "Term":
        return self.like(other) - self

    def __rtruediv__(self, other: Any) -> "Term":
        return self.like(other) / self

    def __neg__(self) -> "Term":
        return self.apply("Neg")

    def __abs__(self) -> "Term":
        return self.apply("Abs")

    def __lt__(self, other: Any) -> "Term":
        return self.apply("Less", other, dtype=BOOL)

    def __gt__(self, other: Any) -> "Term":
        return self.apply("Greater", other, dtype=BOOL)

    def __and__(self, other: "Term") -> "Term":
        return self.apply("And", other)

    def __or__(self, other: "Term") -> "Term":
        return self.apply("Or", other)

    def __xor__(self, other: "Term") -> "Term":
        return self.apply("Xor", other)

    def __invert__(self) -> "Term":
        return self.apply("Not")


def where(condition: Term, chosen: Any, otherwise: Any) -> Term:
    """One of the two is a Term, which gives the type."""
    typed = chosen if isinstance(chosen, Term) else otherwise
    return condition.apply("Where", typed.like(chosen), typed.like(otherwise), dtype=typed.dtype)


def is_typed(node: ir.Node) -> bool:
    """Whether each operand can be a Term. Types may be unknown after a custom operator."""
    given = [value for value in node.inputs if value is not None]
    return all(
        value.dtype is not None or ir.convenience.get_const_tensor(value) is not None for value in given
    )


class BeforeNode:
    """Writes into a model, just before one of its nodes. Each new node gets the keys `marks` in its `meta`."""

    def __init__(self, model: ir.Model, editor: Editor, node: ir.Node, marks: Sequence[str] = ()) -> None:
        self.opset = model.opset_imports.get("", 1)
        self._editor, self._node, self._marks = editor, node, marks
        self._stem = node.outputs[0].name or node.op_type
        self._constants: dict[object, ir.Value] = {}

    def term(self, value: ir.Value | None) -> Term:
        assert value is not None
        tensor = ir.convenience.get_const_tensor(value)
        dtype = value.dtype if tensor is None else tensor.dtype
        assert dtype is not None
        return Term(self, value, dtype)

    def constant(self, array: NDArray[Any]) -> ir.Value:
        key = array.dtype, array.shape, array.tobytes()
        if key not in self._constants:
            self._constants[key] = self._editor.constant(ir.tensor(array), f"{self._stem}/constant")
        return self._constants[key]

    def node(self, op: str, inputs: Sequence[ir.Value], dtype: ir.DataType, **attributes: Any) -> ir.Value:
        result = ir.Value(name=self._editor.fresh_name(f"{self._stem}/{op}"), type=ir.TensorType(dtype))
        # A name in the same module, so that a profile can say where the node belongs.
        name = f"{self._node.name or ''}_{str(result.name).replace('/', '_')}"
        node = ir.node(op, inputs, attributes, outputs=[result], name=name)
        node.meta.update(dict.fromkeys(self._marks, True))
        self._node.prepend(node)
        return result

    def replace(self, result: Term) -> None:
        """`result`, which a new node computes, takes over the name and the uses of the node's first result."""
        self._editor.replace(self._node.outputs[0], result.value)
        last, graph = result.value.producer(), self._node.graph
        assert last is not None
        assert graph is not None
        last.name, self._node.name = self._node.name, last.name
        if len(self._node.outputs) == 1:
            graph.remove(self._node, safe=True)

"""Writing a formula into a graph, in the spelling of the model's operator set."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from tensoracle.convert.onnx.graph.editing import Editor
from tensoracle.convert.onnx.graph.matching import rank, size
from tensoracle.convert.onnx.graph.selection import inherit_names

BOOL, INT32, INT64 = ir.DataType.BOOL, ir.DataType.INT32, ir.DataType.INT64
_RESULT_TYPES = {"Less": BOOL, "Greater": BOOL, "Equal": BOOL, "IsInf": BOOL, "Shape": INT64, "Size": INT64}
# The operator sets from which `axes` is an operand, and no longer an attribute.
_AXES_AS_OPERAND = {"Squeeze": 13, "Unsqueeze": 13, "ReduceSum": 13, "ReduceMax": 18, "ReduceMean": 18}


class Inserter:
    """Adds the nodes that serve one node of the model. `keep_fp32` takes them for that node."""

    def __init__(self, editor: Editor, served: ir.Node, at_end_of: ir.Graph | None = None) -> None:
        """The new nodes stand before `served`, or else at the end of that graph."""
        self.editor, self.opset = editor, editor.opset
        self._served, self._graph = served, at_end_of
        self._stem, self._numbers = (
            served.name or served.outputs[-1].name or served.op_type,
            itertools.count(),
        )

    def within(self, graph: ir.Graph) -> "Inserter":
        """One that adds to the end of `graph`."""
        inner = Inserter(self.editor, self._served, graph)
        inner._numbers = self._numbers
        return inner

    def _name(self, word: str) -> str:
        return self.editor.fresh_name(f"{self._stem}_{word}_{next(self._numbers)}")

    def value(self, word: str, dtype: ir.DataType | None) -> ir.Value:
        """A new value that nothing computes yet."""
        return ir.Value(name=self._name(word), type=None if dtype is None else ir.TensorType(dtype))

    def constant(self, numbers: Any, dtype: ir.DataType | None) -> ir.Value:
        array = np.array(numbers, None if dtype is None else dtype.numpy())
        return self.editor.constant(ir.tensor(array), self._name("constant"))

    def node(
        self, op: str, operands: Sequence[ir.Value | None], results: Sequence[ir.Value], **attributes: Any
    ) -> ir.Node:
        node = ir.node(op, operands, attributes, outputs=results, name=self._name(op))
        inherit_names(node, self._served)
        if self._graph is None:
            self._served.prepend(node)
        else:
            self._graph.append(node)
        return node

    def __call__(self, op: str, *operands: Any, **attributes: Any) -> ir.Value:
        """The result of a new node. Among the operands, a list is int64 and a number has the type of the data."""
        data = operands[1:] if op == "Where" else operands
        dtype = next(operand.dtype for operand in data if isinstance(operand, ir.Value))
        values = [
            one
            if isinstance(one, ir.Value)
            else self.constant(one, INT64 if isinstance(one, list) else dtype)
            for one in operands
        ]
        result = self.value(op, attributes["to"] if op == "Cast" else _RESULT_TYPES.get(op, dtype))
        self.node(op, values, [result], **attributes)
        return result

    def cast(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        return value if value.dtype == dtype else self("Cast", value, to=dtype)

    def along(self, op: str, value: ir.Value, axes: Sequence[int], **attributes: Any) -> ir.Value:
        """A Squeeze, an Unsqueeze or a reduction. With no axes it is `value` itself."""
        if not axes:
            return value
        if self.opset < _AXES_AS_OPERAND[op]:
            return self(op, value, axes=list(axes), **attributes)
        return self(op, value, list(axes), **attributes)

    def slice(self, value: ir.Value, axis: int, start: int, end: int) -> ir.Value:
        if self.opset < 10:
            return self("Slice", value, starts=[start], ends=[end], axes=[axis])
        return self("Slice", value, [start], [end], [axis])

    def size(self, value: ir.Value, axis: int) -> ir.Value:
        """As an int64 scalar."""
        if (fixed := size(value, axis)) is not None:
            return self.constant(fixed, INT64)
        count = rank(value)
        return self("Gather", self("Shape", value), axis % count if count else axis)

    def count_to(self, limit: ir.Value) -> ir.Value:
        """0, 1, and so on, below the scalar `limit`."""
        return self("Range", 0, limit, 1)

    def replace(self, results: Sequence[ir.Value]) -> None:
        """These take the place of the served node's results, and the node goes."""
        for old, new in zip(self._served.outputs, results, strict=False):
            if old.name:
                self.editor.replace(old, new)
        assert self._served.graph is not None
        self._served.graph.remove(self._served, safe=True)

    def repeat(self, operands: Sequence[ir.Value | None], **changed: Any) -> list[ir.Value]:
        """The results of a copy of the served node, with these operands and attributes."""
        served = self._served
        results = [self.value(served.op_type, old.dtype) for old in served.outputs]
        copy = self.node(served.op_type, operands, results, **dict(served.attributes) | changed)
        # Errors and profiles find a node's place in a module by its name.
        copy.name = served.name
        copy.meta.update(served.meta)
        return results

"""Takes the calls of declared operators out of a graph, so that TensorRT's parser can read the rest.

    before:  y = mylib::scale(x)
    after:   operand = Identity(x)                                  an output of the graph
             y = Expand(0, the declared shape of y, from x's)       an output too

The runtime finds both by name in the parsed network, and cuts it there.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from tensoracle.convert.onnx.graph.editing import Editor
from tensoracle.convert.onnx.graph.element_types import FLOAT
from tensoracle.convert.onnx.graph.inserting import INT64, Inserter
from tensoracle.convert.onnx.graph.matching import made_by
from tensoracle.convert.onnx.programs.declared_calls import DeclaredCall, element_type
from tensoracle.convert.onnx.programs.nodes import operator_name
from tensoracle.core.operators import Result, Size, evaluate

_ONNX_NAMES = {"+": "Add", "-": "Sub", "*": "Mul", "min": "Min", "max": "Max"}


@dataclass(frozen=True)
class CutCall:
    operator: str
    node: str
    label: str
    """For messages."""
    attributes: Mapping[str, object]
    operands: Sequence[str]
    results: Sequence[str]


class _Zeros:
    def __init__(self, add: Inserter, operands: Sequence[ir.Value]) -> None:
        self._add, self._operands = add, operands

    def _tensor(self, value: int | ir.Value) -> ir.Value:
        return self._add.constant([value], INT64) if isinstance(value, int) else value

    def _size(self, size: Size) -> ir.Value:
        return self._add("Gather", self._add("Shape", self._operands[size.operand]), [size.axis])

    def _combine(self, sign: str, left: int | ir.Value, right: int | ir.Value) -> ir.Value:
        add, left, right = self._add, self._tensor(left), self._tensor(right)
        if sign in _ONNX_NAMES:
            return add(_ONNX_NAMES[sign], left, right)
        if sign == "cdiv":
            return self._combine("-", 0, self._combine("//", self._combine("-", 0, left), right))
        # Div rounds towards zero. It has rounded up if the rest and the divisor differ in sign.
        quotient = add("Div", left, right)
        rest = add("Sub", left, add("Mul", quotient, right))
        excess = add("Min", add("Max", self._combine("-", 0, add("Mul", rest, right)), [0]), [1])
        return add("Sub", quotient, excess) if sign == "//" else add("Add", rest, add("Mul", excess, right))

    def of(self, result: Result) -> ir.Value:
        add = self._add
        zeros = add.constant(0, FLOAT)
        if result.shape:
            sizes = [self._tensor(evaluate(size, self._size, self._combine)) for size in result.shape]
            zeros = add("Expand", zeros, add("Concat", *sizes, axis=0))
        # With a constant alone, the parser would add no layer.
        return add("Cast", add("Abs", zeros), to=element_type(result.dtype))


def _as_operand(add: Inserter, value: ir.Value, dtype: ir.DataType) -> ir.Value:
    """A constant is cast now, so that the program holds it and no plan has to."""
    source = value
    # An earlier call's result is an output, and behind it is only its stand-in.
    while not source.is_graph_output() and (step := made_by(source, "Identity", "Cast")) and step.inputs[0]:
        is_exact = step.op_type == "Identity" or (source.dtype == FLOAT and step.inputs[0].dtype == dtype)
        if not is_exact:
            break
        source = step.inputs[0]
    if (tensor := ir.convenience.get_const_tensor(source)) is not None:
        return add("Identity", add.constant(tensor.numpy(), dtype))
    return add("Identity", add.cast(source, dtype))


def cut_out(editor: Editor, node: ir.Node, call: DeclaredCall) -> CutCall:
    add, spec, graph = Inserter(editor, node), call.bound.spec, node.graph
    assert graph is not None
    operands = [
        _as_operand(add, value, element_type(spec.tensors[name].dtype))
        for name, value in zip(spec.inputs, call.operands, strict=True)
    ]
    zeros = _Zeros(add, operands)
    results = [add("Identity", zeros.of(call.bound.results[name])) for name in spec.outputs]
    graph.outputs.extend([*operands, *results])
    cut = CutCall(
        operator_name(node),
        node.name or operator_name(node),
        call.label,
        call.attributes,
        [str(value.name) for value in operands],
        [str(value.name) for value in results],
    )
    given = zip(node.outputs, results, strict=False)
    add.replace([add("Identity", add.cast(new, old.dtype or new.dtype or FLOAT)) for old, new in given])
    return cut

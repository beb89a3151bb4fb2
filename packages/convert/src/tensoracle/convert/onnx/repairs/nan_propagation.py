"""NaN propagation through maxima and minima.

    before:  Max(x, y)
    after:   Where(IsNaN(x) | IsNaN(y), NaN, Max(x, y))

    before:  ReduceMax(x [B, C], axis 1)
    after:   Where(the row has a NaN [B, 1], NaN, ReduceMax(x, axis 1))

Likewise for Min, Relu, Clip, HardSigmoid and max pooling; and ArgMax, ArgMin and TopK choose the NaN. A GPU's own
maximum returns the other operand, which turns a fault into a plausible answer.

An activation or a pool right behind a product or a convolution is left alone, since TensorRT fuses the two only as
they are.
"""

import functools
import math

import ml_dtypes
import onnx_ir as ir

from tensoracle.convert.onnx.graph.dataflow import behind_products
from tensoracle.convert.onnx.graph.editing import Editor
from tensoracle.convert.onnx.graph.element_types import FLOATS
from tensoracle.convert.onnx.graph.matching import is_constant, is_op, operands, readers
from tensoracle.convert.onnx.graph.terms import BeforeNode, Term, where

# The key in a node's `meta` that says it needs no repair of this kind, or no further one.
STABLE = "tensoracle.stable"
_ELEMENTWISE = ("Relu", "Clip", "HardSigmoid", "Max", "Min")
_POOLS = ("MaxPool", "GlobalMaxPool")
_REDUCTIONS = ("ReduceMax", "ReduceMin", *_POOLS)
_CHOICES = ("ArgMax", "ArgMin", "TopK")


def _again(node: ir.Node, first: Term) -> Term:
    """The node's operator, with another first operand."""
    settings = {name: own.value for name, own in node.attributes.items()}
    return first.apply(node.op_type, *operands(node)[1:], **settings)


def _clipped(node: ir.Node, x: Term) -> Term:
    """TensorRT takes the largest finite number for a bound that is left out, and so would clip an infinity."""
    given = [*node.inputs[1:], None, None]
    for op, name, value in (("Max", "min", given[0]), ("Min", "max", given[1])):
        if (bound := value or node.attributes.get_float(name)) is not None:
            x = x.apply(op, bound)
    return x


def _elementwise(node: ir.Node, x: Term) -> Term:
    varying = [x.like(value) for value in node.inputs if value is not None and not is_constant(value)]
    result = _clipped(node, x) if node.op_type == "Clip" else _again(node, x)
    return where(functools.reduce(Term.__or__, map(Term.is_nan, varying)), math.nan, result)


def _reduction(node: ir.Node, x: Term) -> Term:
    # Each NaN's mark is the extreme that the operator looks for.
    mark = -1 if node.op_type == "ReduceMin" else 1
    marked = _again(node, where(x.is_nan(), x.like(mark), 0))
    return where(marked < 0 if mark < 0 else marked > 0, math.nan, _again(node, x))


def _choose_nan(editor: Editor, node: ir.Node, x: Term) -> None:
    """As in NumPy and PyTorch, NaN is the greatest value of a sort, and is chosen by both argmax and argmin."""
    op, sign = ("Max", -1) if node.op_type == "ArgMin" else ("Min", 1)
    finite = x.apply(op, sign * float(ml_dtypes.finfo(x.dtype.numpy()).max))
    ranked = where(x.is_nan(), sign * math.inf, finite).value
    ranked.shape = x.value.shape
    node.replace_input_with(0, ranked)
    values = node.outputs[0]
    if node.op_type == "TopK" and (values.uses() or values.is_graph_output()):
        axis = node.attributes.get_int("axis", -1)
        editor.follow(node, editor.apply(node, "GatherElements", x.value, node.outputs[1], axis=axis))


def _is_fused(node: ir.Node, layers: set[ir.Value]) -> bool:
    varying = [value for value in node.inputs if value is not None and not is_constant(value)]
    return is_op(node, *_ELEMENTWISE, *_POOLS) and len(varying) == 1 and varying[0] in layers


def _only_shifts(node: ir.Node) -> bool:
    """Whether it is a softmax's maximum, which is subtracted from the values that hold the NaN."""
    x, result = node.inputs[0], node.outputs[0]
    return not result.is_graph_output() and all(
        is_op(one, "Sub") and one.inputs[0] is x for one in readers(result)
    )


def propagate_nan(model: ir.Model, editor: Editor, data: set[ir.Value]) -> bool:
    """`data` are the values that may hold NaN. Returns whether anything has changed."""
    layers = behind_products(model)
    nodes = [
        node
        for node in model.graph.all_nodes()
        if is_op(node, *_ELEMENTWISE, *_REDUCTIONS, *_CHOICES)
        and node.outputs[0] in data
        and not node.meta.get(STABLE)
        and operands(node)[0].dtype in FLOATS.values()
        and not (_is_fused(node, layers) or _only_shifts(node))
    ]
    for node in nodes:
        writer = BeforeNode(model, editor, node, marks=[STABLE])
        x = writer.term(node.inputs[0])
        if node.op_type in _CHOICES:
            node.meta[STABLE] = True
            _choose_nan(editor, node, x)
        else:
            writer.replace((_elementwise if node.op_type in _ELEMENTWISE else _reduction)(node, x))
    return bool(nodes)

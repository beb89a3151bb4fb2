"""Numerically stable formulas, for operators that TensorRT gets wrong for large, tiny or negative values.

    before:  LogSoftmax(x [B, C])
    after:   s = x - ReduceMax(x) [B, 1];  s - Log(ReduceSum(Exp(s)))

    before:  Softplus(x)
    after:   Max(x, 0) + log1p(Exp(-|x|))

_FORMULAS lists them all. TensorRT's parser makes LogSoftmax the logarithm of a softmax, which is -inf for an unlikely
class. It makes ReduceLogSumExp the logarithm of a plain sum, which overflows, and Mod a rounded quotient. Each formula
here computes in fp32, between casts if the node is in 16 bits.
"""

import math
from collections.abc import Callable
from typing import Any

import onnx_ir as ir

from tensoracle.convert.onnx.graph import formulas
from tensoracle.convert.onnx.graph.dataflow import behind_products, computed_from, from_inputs, results_of
from tensoracle.convert.onnx.graph.editing import Editor
from tensoracle.convert.onnx.graph.element_types import FLOAT, FLOATS
from tensoracle.convert.onnx.graph.formulas import exp, log
from tensoracle.convert.onnx.graph.matching import (
    constant,
    is_constant,
    is_op,
    operands,
    rank,
    readers,
    scalar,
)
from tensoracle.convert.onnx.graph.terms import ONE_AXIS_OPSET, BeforeNode, Term, is_typed, where
from tensoracle.convert.onnx.precision.rules import PART_OF_A_FORMULA
from tensoracle.convert.onnx.repairs.nan_propagation import STABLE, propagate_nan

# It takes the node and its operands.
Formula = Callable[..., Term]
# The first terms of each function's series, in x, x^3 and x^5. A GPU's own functions may have an absolute error near 0.
_SERIES = {
    "Sin": (1, -1 / 6, 1 / 120),
    "Tan": (1, 1 / 3, 2 / 15),
    "Tanh": (1, -1 / 3, 2 / 15),
    "Asin": (1, 1 / 6, 3 / 40),
    "Atan": (1, -1 / 3, 1 / 5),
    "Erf": tuple(2 / math.sqrt(math.pi) * own for own in (1, -1 / 3, 1 / 10)),
}
_INTEGERS = (ir.DataType.INT32, ir.DataType.INT64)
_MOST_MULTIPLIED = 64


def _log_softmax(node: ir.Node, x: Term) -> Term:
    def along(rows: Term, axis: int) -> Term:
        shifted = rows - rows.reduce("ReduceMax", [axis])
        return shifted - log(exp(shifted).reduce("ReduceSum", [axis]))

    if x.writer.opset >= ONE_AXIS_OPSET:
        return along(x, node.attributes.get_int("axis", -1))
    axis = node.attributes.get_int("axis", 1)
    if axis in (-1, (rank(operands(node)[0]) or 0) - 1):
        return along(x, axis)
    return along(x.apply("Flatten", axis=axis), 1).apply("Reshape", x.shape())


def _log_sum_exp(node: ir.Node, x: Term, *axes: Term) -> Term:
    settings = {name: own.value for name, own in node.attributes.items()}
    keeping: dict[str, Any] = settings | {"keepdims": 1}
    largest = x.apply("ReduceMax", *axes, **keeping)
    shift = where(largest.is_infinite(), 0, largest)
    return exp(x - shift).apply("ReduceLogSum", *axes, **settings) + shift.apply(
        "ReduceMax", *axes, **settings
    )


def _elu(node: ir.Node, x: Term) -> Term:
    return where(x > 0, x, node.attributes.get_float("alpha", 1.0) * formulas.expm1(x))


def _selu(node: ir.Node, x: Term) -> Term:
    alpha, gamma = (
        node.attributes.get_float("alpha", 1.67326324),
        node.attributes.get_float("gamma", 1.05070099),
    )
    return gamma * where(x > 0, x, alpha * formulas.expm1(x))


def _celu(node: ir.Node, x: Term) -> Term:
    alpha = node.attributes.get_float("alpha", 1.0)
    return where(x > 0, x, alpha * formulas.expm1(x * (1 / alpha)))


def _with_series(node: ir.Node, x: Term) -> Term:
    return formulas.odd_near_zero(x, _SERIES[node.op_type], x.apply(node.op_type))


def _power(node: ir.Node, x: Term, y: Term) -> Term:
    count = scalar(operands(node)[1]) if not rank(operands(node)[1]) else None
    if count == 1:
        return x.apply("Identity")
    if count is not None and count.is_integer() and 1 < count <= _MOST_MULTIPLIED:
        return formulas.repeated_product(x, int(count))
    if x.dtype in _INTEGERS and y.dtype in _INTEGERS:
        return formulas.integer_power(x, y.cast(x.dtype))
    return formulas.power(x.cast(FLOAT), y.cast(FLOAT))


def _of_operands(formula: Formula) -> Formula:
    return lambda _, *terms: formula(*terms)


_FORMULAS: dict[str, Formula] = {
    "LogSoftmax": _log_softmax,
    "ReduceLogSumExp": _log_sum_exp,
    "Elu": _elu,
    "Selu": _selu,
    "Celu": _celu,
    "Pow": _power,
    "Mod": _of_operands(formulas.fmod),
    "Softplus": _of_operands(formulas.softplus),
    "Mish": _of_operands(formulas.mish),
    "Sinh": _of_operands(formulas.sinh),
    "Cosh": _of_operands(formulas.cosh),
    "Asinh": _of_operands(formulas.asinh),
    "Acosh": _of_operands(formulas.acosh),
    "Atanh": _of_operands(formulas.atanh),
    **dict.fromkeys(_SERIES, _with_series),
}


def _small_values_matter(node: ir.Node) -> bool:
    """Not in 16 bits, in GELU's `1 + tanh`, or in a rotation's sine. TensorRT knows those patterns only whole."""
    result = node.outputs[0]
    added = [is_op(one, "Add") and any(map(is_constant, operands(one))) for one in readers(result)]
    rotates = is_op(node, "Sin") and any(is_op(one, "Cos") for one in readers(operands(node)[0]))
    return result.dtype == FLOAT and not rotates and (result.is_graph_output() or not all(added))


def _is_plain_power(node: ir.Node) -> bool:
    """Whether it is a square, a cube, a root or a power of a positive constant, which TensorRT gets right."""
    base, exponent = operands(node)
    count, bases = scalar(exponent), constant(base)
    if count is not None:
        return count in (2, 3) or not count.is_integer()
    return bases is not None and bool(((bases > 0) & (bases != 1)).all())


def _needs_formula(node: ir.Node, layers: set[ir.Value]) -> bool:
    if not is_op(node, *_FORMULAS) or node.meta.get(STABLE) or not is_typed(node):
        return False
    dtype = node.outputs[0].dtype
    if node.op_type == "Pow" and dtype in _INTEGERS:
        return True
    if dtype not in FLOATS.values() or (node.op_type == "Mod" and not node.attributes.get_int("fmod", 0)):
        return False
    if node.op_type in _SERIES:
        # A layer's activation stays fused with its product, whose own rounding is coarser than this.
        return _small_values_matter(node) and node.inputs[0] not in layers
    return node.op_type != "Pow" or not _is_plain_power(node)


def _sizes(model: ir.Model, data: set[ir.Value]) -> set[ir.Value]:
    """Values that are computed from shapes alone. TensorRT may need them on the host, where it has few operators."""
    shapes = results_of(model, "Shape", "Size")
    return computed_from(shapes, lambda node, _: not is_op(node, "Range", "ConstantOfShape", "Expand")) - data


def stabilise_functions(model: ir.Model) -> bool:
    """Gives each such operator its stable formula, and lets NaN through maxima."""
    data, editor = from_inputs(model), Editor(model)
    sizes, layers = _sizes(model, data), behind_products(model)
    unstable = [
        node
        for node in model.graph.all_nodes()
        if _needs_formula(node, layers) and node.outputs[0] not in sizes
    ]
    # First, since the formulas' own maxima need no help.
    changed = propagate_nan(model, editor, data)
    for node in unstable:
        writer = BeforeNode(model, editor, node, marks=[STABLE, PART_OF_A_FORMULA])
        terms = [writer.term(value) for value in operands(node)]
        wide = [term.cast(FLOAT) if term.dtype in FLOATS.values() else term for term in terms]
        writer.replace(_FORMULAS[node.op_type](node, *wide).cast(terms[0].dtype))
    return changed or bool(unstable)

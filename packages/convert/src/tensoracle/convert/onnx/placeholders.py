"""A placeholder in an fp32 input, such as -99999 at padded places, which float16 makes infinite.

A mask alone does not keep it from the real tokens: NaN plus the mask is NaN, and so is a weight of 0 times an infinity.
Only keys that no query may see are changed, so an overflow anywhere else still shows.
"""

import numpy as np
import onnx_ir as ir

from tensoracle.convert.onnx.dataflow import computed_from
from tensoracle.convert.onnx.element_types import FLOAT, FLOATS
from tensoracle.convert.onnx.matching import is_op, operands, rank, readers, size
from tensoracle.convert.onnx.scores import Scoring, Step
from tensoracle.convert.onnx.terms import BOOL, Term, where

_LARGEST = float(np.finfo(np.float16).max)


def from_fp32_inputs(model: ir.Model) -> set[ir.Value]:
    """The values that such a placeholder can reach. An input that is only a mask reaches none beyond its softmax."""

    def passes(node: ir.Node, index: int) -> bool:
        is_mask = is_op(node, "Softmax") or (is_op(node, "Attention") and index == 3)
        return not is_mask and node.outputs[0].dtype in (*FLOATS.values(), None)

    return computed_from([value for value in model.graph.inputs if value.dtype == FLOAT], passes)


def all_along(flags: Term, *axes: int) -> Term:
    """The axes stay, with a size of 1."""
    return flags.cast(ir.DataType.INT32).reduce("ReduceMin", axes).cast(BOOL)


def finite_where(unseen: Term, values: Term) -> Term:
    """Finite values stay, since a query that is hidden from every key gets their mean."""
    return where(unseen & (values.is_nan() | (abs(values) > _LARGEST)), 0, values)


def _weighs_keys(node: ir.Node) -> bool:
    """Whether it is (..., query, key) times (..., key, width)."""
    if not is_op(node, "Einsum"):
        return is_op(node, "MatMul") and rank(operands(node)[1]) != 1
    equation = node.attributes.get_string("equation", "").replace(" ", "")
    weights, _, values = equation.partition("->")[0].partition(",")
    return len(node.inputs) == 2 and values[:-1] == weights[:-2] + weights[-1:]


def weighing(scoring: Scoring) -> ir.Node | None:
    """The product of the softmax's weights and the values, if the softmax is along the keys."""
    waiting = [scoring.softmax.outputs[0]] if scoring.is_along_rows else []
    while waiting:
        weights = waiting.pop()
        for node in readers(weights):
            if _weighs_keys(node) and node.inputs[0] is weights:
                return node
            if is_op(node, "Cast", "Identity", "Dropout", "Reshape", "Where"):
                waiting.append(node.outputs[0])
    return None


def unseen_keys(hidden: Term, step: Step, product: ir.Node) -> Term | None:
    """As (..., key, 1), for the values of `product`. None if a reshape on the way may move the keys."""
    scores, weights = step.node.outputs[0], operands(product)[0]
    one_row = all_along(hidden & hidden.like(np.ones((1, 1), bool)), -2)
    if scores.shape is None or weights.shape is None or len(scores.shape) < 2:
        return None
    if size(scores, -1) != size(weights, -1) or size(scores, -2) != size(weights, -2):
        return None

    def keys_of(value: ir.Value, *order: int) -> Term:
        """Its shape with one query, and with the last two axes in this order."""
        count = rank(value) or 0
        places = np.array([*range(count - 2), *(count - 1 if axis == -1 else count for axis in order)])
        return hidden.like(value).shape().apply("Concat", np.array([1]), axis=0).apply("Gather", places)

    return one_row.apply("Expand", keys_of(scores, -2, -1)).apply("Reshape", keys_of(weights, -1, -2))

"""Keeping a placeholder in an fp32 input, such as -99999 at padded places, from the real tokens.

    before:  weights [B, H, queries, keys] @ v [B, H, keys, D]
    after:   weights @ Where(no query sees the key, and v is not finite, 0, v)

float16 makes such a number infinite, and a mask alone does not stop it: NaN plus the mask is NaN, and so is a weight of
0 times an infinity. Only keys that no query may see are changed, so an overflow anywhere else still shows.
"""

import numpy as np
import onnx_ir as ir

from tensoracle.convert.onnx.graph.dataflow import computed_from
from tensoracle.convert.onnx.graph.element_types import FLOAT, FLOATS
from tensoracle.convert.onnx.graph.matching import depends_on, is_op, made_by, operands, rank, readers, size
from tensoracle.convert.onnx.graph.terms import BOOL, Term, is_typed, where
from tensoracle.convert.onnx.graph.views import heads_of
from tensoracle.convert.onnx.precision.scores import Scoring, Step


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
    return where(unseen & (values.is_nan() | values.is_infinite()), 0, values)


def normalisation_of(*projected: ir.Value) -> ir.Node | None:
    """The LayerNormalization of (batch, token, width) from which linear layers make each of these tensors of heads."""
    sources = {heads.layer.source if (heads := heads_of(value)) else None for value in projected}
    source = sources.pop()
    node = made_by(source, "LayerNormalization") if source and not sources and rank(source) == 3 else None
    return node if node and node.attributes.get_int("axis", -1) in (-1, 2) and is_typed(node) else None


def isolate_at_normalisation(hidden: Term, normalisation: ir.Node) -> bool:
    """Gives the projections a normalisation of finite values, which costs no kernel and leaves them as TensorRT
    fuses them best. `hidden` is (batch, head, query, key). Returns False if that mask is computed from their result.

    The new nodes stand where `hidden` writes, behind the projections, so the caller must sort the graph.
    """
    result, graph, mask = normalisation.outputs[0], normalisation.graph, hidden.value.producer()
    if graph is None or (mask and mask.graph is not graph) or depends_on([hidden.value], result):
        return False
    unseen = all_along(hidden & hidden.like(np.ones((1, 1, 1, 1), bool)), 1, 2)
    source, *affine = map(hidden.like, operands(normalisation))
    finite = finite_where(unseen.apply("Flatten", axis=1).apply("Reshape", np.array([0, -1, 1])), source)
    settings = {name: own.value for name, own in normalisation.attributes.items()}
    isolated = finite.apply("LayerNormalization", *affine, **settings).value
    finite.value.shape = isolated.shape = result.shape
    # A residual connection keeps the other, so that the overflow shows at its own token.
    for node in readers(result):
        if is_op(node, "MatMul") and node.inputs[0] is result and node.graph is graph:
            node.replace_input_with(0, isolated)
    return True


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
        # Indices into the shape with a 1 appended: count - 1 picks the number of keys, and count picks that 1.
        places = np.array([*range(count - 2), *(count - 1 if axis == -1 else count for axis in order)])
        return hidden.like(value).shape().apply("Concat", np.array([1]), axis=0).apply("Gather", places)

    return one_row.apply("Expand", keys_of(scores, -2, -1)).apply("Reshape", keys_of(weights, -1, -2))

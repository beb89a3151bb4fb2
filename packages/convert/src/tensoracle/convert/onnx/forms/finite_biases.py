"""An attention whose bias cannot be infinite, as SAM's relative positions cannot, needs no search for masked rows.

    before:  Where(Any(Not(IsInf(bias [B, H, T, T])), along the keys), Attention(q, k, v, bias), 0)
    after:   Attention(q, k, v, bias)

The repairs give zeros to a query that may see no key. Finding those queries reads the whole bias once more, which can
take longer than the attention.
"""

import numpy as np
import onnx_ir as ir

from tensoracle.convert.onnx.graph.matching import constant, is_op, made_by, operands, reach, scaling

# Whatever they are given, they give no infinity.
_BOUNDED = ("LayerNormalization", "RMSNormalization", "Softmax", "Sigmoid", "Tanh", "Sin", "Cos", "Shape")
# They give an infinity only if they are given one, or numbers that are about as large.
_ORDINARY = (
    *("Add", "Sub", "Mul", "Neg", "Abs", "Relu", "Gelu", "Min", "Max", "Clip", "Where", "Cast", "Identity"),
    *("MatMul", "Gemm", "Einsum", "Conv", "Gather", "GatherElements", "GatherND", "Expand", "Tile", "Resize"),
    *("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Slice", "Split", "Concat", "Pad"),
)
# A larger constant may be a mask's level, and two of those may add up to an infinity.
_LARGEST = 1e3


def _floats_read(node: ir.Node) -> list[ir.Value]:
    if is_op(node, *_BOUNDED):
        return []
    return [one for one in node.inputs if one and (one.dtype is None or one.dtype.is_floating_point())]


def _is_ordinary(value: ir.Value) -> bool:
    """Whether it is finite if the operands of its node are."""
    if (numbers := constant(value)) is not None:
        return bool(np.abs(numbers.astype(np.float32)).max(initial=0) <= _LARGEST)
    node = value.producer()
    return is_op(node, *_BOUNDED, *_ORDINARY) or abs((scaling(node) or (0, np.inf))[1]) <= _LARGEST


def _is_finite(bias: ir.Value) -> bool:
    def before(node: ir.Node) -> list[ir.Node]:
        return [own for one in _floats_read(node) if _is_ordinary(one) and (own := one.producer())]

    nodes = reach(filter(None, [bias.producer()]), before)
    return _is_ordinary(bias) and all(_is_ordinary(one) for node in nodes for one in _floats_read(node))


def _searched(condition: ir.Value) -> ir.Value | None:
    """The bias, if `condition` says which of its rows have a finite number."""
    for op in ("Cast", "ReduceMax", "Cast", "Not", "IsInf"):
        if not (node := made_by(condition, op)):
            return None
        condition = operands(node)[0]
    return condition


def trust_finite_biases(model: ir.Model) -> bool:
    changed = False
    for node in [node for node in model.graph if is_op(node, "Where")]:
        (condition, result, _), chosen = operands(node), node.outputs[0]
        if chosen.is_graph_output() or chosen.shape is None or chosen.shape != result.shape:
            continue
        if (bias := _searched(condition)) and _is_finite(bias):
            chosen.replace_all_uses_with(result)
            changed = True
    return changed

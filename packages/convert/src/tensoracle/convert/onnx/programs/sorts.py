"""A TopK of more floats than TensorRT takes calls a kernel that sorts each row.

before:  values, indices = TopK(x, k)                                  k is known to be above 3,840
after:   indices = tensoracle::sort_rows(x)[..., :k];  values = GatherElements(x, indices)
"""

import onnx_ir as ir

from tensoracle.convert.onnx.graph.element_types import FLOAT
from tensoracle.convert.onnx.graph.inserting import Inserter
from tensoracle.convert.onnx.graph.layout import cut, length, reshape, transpose, vector
from tensoracle.convert.onnx.graph.matching import made_by, operand, operands, rank, scalar, size
from tensoracle.convert.onnx.graph.replacing import Replacement, replace_each
from tensoracle.convert.onnx.graph.terms import INT64, Term
from tensoracle.convert.onnx.programs.nodes import call_own_operator

MOST_SORTED = 3840
"""The greatest k of TensorRT's TopK."""


def _count(node: ir.Node) -> int:
    """Its k, or the most that a k from a shape can be; 0 if that is unknown."""
    if (count := operand(node, 1)) is None:
        return 0
    if (constant := scalar(count)) is not None:
        return int(constant)
    while step := made_by(count, "Reshape", "Unsqueeze", "Gather", "Slice"):
        count = operands(step)[0]
    whole = size(operands(node)[0], node.attributes.get_int("axis", -1))
    return whole if whole and made_by(count, "Shape") else 0


def long_float_sorts(model: ir.Model) -> list[ir.Node]:
    long = (node for node in model.graph if node.op_type == "TopK" and _count(node) > MOST_SORTED)
    return [
        node for node in long if (x := operands(node)[0]).dtype and x.dtype.is_floating_point() and rank(x)
    ]


def _by_kernel(new: Replacement) -> list[Term]:
    x = new[0]
    axes = list(range(rank(x.value) or 0))
    axis = new.attribute("axis", -1) % len(axes)
    axes[axis], axes[-1] = axes[-1], axis
    rows = transpose(x, *axes).cast(FLOAT)
    given = [rows.value, vector(x, [length(x, axis)]).value]
    (order,) = call_own_operator(
        Inserter(new.editor, new.old), "sort_rows", given, [INT64], largest_first=new.attribute("largest", 1)
    )
    indices = transpose(cut(Term(new, order, INT64), -1, 0, reshape(new[1])), *axes)
    return [x.apply("GatherElements", indices, axis=axis), indices]


def sort_with_kernels(model: ir.Model) -> bool:
    return replace_each(model, long_float_sorts(model), _by_kernel)

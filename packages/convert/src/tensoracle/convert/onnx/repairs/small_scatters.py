"""A small scatter that combines its updates becomes a masked reduction.

    before:  ScatterND<reduction="add">(table [R, C], rows [N, 1], updates [N, C])
    after:   table + ReduceSum(Where(rows == 0, 1, 2, ... [R, N, 1], updates, 0), along N)

That is R times the work, so other scatters are left to a kernel. But no kernel can run within an If or a Loop, so there
it is done at any size.
"""

import math

import numpy as np
import onnx_ir as ir

from tensoracle.convert.onnx.graph.layout import count_to, length, squeeze, unsqueeze
from tensoracle.convert.onnx.graph.matching import is_op, operands, size
from tensoracle.convert.onnx.graph.replacing import Replacement, replace_each
from tensoracle.convert.onnx.graph.scatters import by_rows, combining_type, reducing_scatters
from tensoracle.convert.onnx.graph.terms import Term, where

# Comparisons. So many take about as long as a cut in the plan does.
_MOST_WORK = 1 << 21
_OPERATORS = {
    "add": ("ReduceSum", "Add"),
    "mul": ("ReduceProd", "Mul"),
    "max": ("ReduceMax", "Max"),
    "min": ("ReduceMin", "Min"),
}


def _is_small(node: ir.Node) -> bool:
    data, indices, updates = operands(node)
    if not all(value.shape is not None and value.shape.is_static() for value in (data, updates)):
        return False
    rows = data.shape[: size(indices, -1)] if is_op(node, "ScatterND") else data.shape  # type: ignore[index]
    return 0 < math.prod(rows) * math.prod(updates.shape) <= _MOST_WORK  # type: ignore[arg-type]


def _masked_reduction(new: Replacement) -> Term | None:
    if (scatter := by_rows(new)) is None:
        return None
    dtype, reduction = new[0].dtype, new.attribute("reduction")
    wide = combining_type(dtype)
    low, high = (-np.inf, np.inf) if wide.is_floating_point() else (wide.min, wide.max)
    neutral = {"add": 0, "mul": 1, "max": low, "min": high}[reduction]
    hits = unsqueeze(count_to(scatter.table, length(scatter.table, 0)), 1).equals(scatter.rows)
    terms = where(unsqueeze(hits, 2), scatter.updates.cast(wide), neutral)
    reduce, combine = _OPERATORS[reduction]
    result = scatter.table.cast(wide).apply(combine, squeeze(terms.reduce(reduce, [1]), 1))
    return result.cast(dtype).apply("Reshape", new[0].shape())


def write_out_small_scatters(model: ir.Model) -> bool:
    nodes = [node for node in reducing_scatters(model) if node.graph is not model.graph or _is_small(node)]
    return replace_each(model, nodes, _masked_reduction)

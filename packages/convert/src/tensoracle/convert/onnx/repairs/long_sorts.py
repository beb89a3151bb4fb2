"""A sort of small integers becomes a counting sort, since TensorRT's TopK takes at most 3,840 elements.

    before:  TopK(experts [S], S)                                          each is one of E values
    after:   place = (how many are less) + (how many equal ones come before)
             indices = ScatterElements(place, 0, 1, 2, ...)

A mixture of experts sorts its tokens by their experts in this way.
"""

import numpy as np
import onnx_ir as ir

from tensoracle.convert.onnx.graph.inserting import INT32
from tensoracle.convert.onnx.graph.layout import (
    IN_RANGE,
    count_to,
    integers,
    length,
    squeeze,
    take,
    unsqueeze,
)
from tensoracle.convert.onnx.graph.matching import all_nodes_of, operand, operands, rank, scalar
from tensoracle.convert.onnx.graph.replacing import Replacement, replace_each
from tensoracle.convert.onnx.graph.terms import INT64, Term
from tensoracle.convert.onnx.programs.sorts import MOST_SORTED
from tensoracle.convert.onnx.repairs.indices.bounds import IntegerBounds

_MOST_VALUES = 2048


def _may_be_too_long(node: ir.Node) -> bool:
    x, count = operands(node)[0], operand(node, 1)
    is_integer = x.dtype is not None and x.dtype.is_integer()
    return is_integer and rank(x) == 1 and count is not None and (scalar(count) or np.inf) > MOST_SORTED


def count_long_sorts(model: ir.Model) -> bool:
    nodes = list(filter(_may_be_too_long, all_nodes_of(model, "TopK")))
    if not nodes:
        return False
    known = IntegerBounds(model)
    ranges = {node: known.of(operands(node)[0]) for node in nodes}

    def by_counting(new: Replacement) -> list[Term] | None:
        x, bounds = new[0], ranges[new.old]
        if bounds.high - bounds.low >= _MOST_VALUES:
            return None
        values = np.arange(int(bounds.low), int(bounds.high) + 1)[:: -1 if new.attribute("largest", 1) else 1]
        hits = unsqueeze(x.cast(INT64), 0).equals(values[:, None].copy()).cast(INT32)
        counts = hits.reduce("ReduceSum", [1])
        before = counts.apply("CumSum", integers(x, 0)) - counts + hits.apply("CumSum", integers(x, 1)) - 1
        places, own = squeeze((before * hits).reduce("ReduceSum", [0]), 0), count_to(x, length(x, 0))
        order = own.apply("ScatterElements", places.cast(INT64), own)
        order.value.producer().meta[IN_RANGE] = True  # type: ignore[union-attr]
        order = order.apply("Slice", integers(x, [0]), new[1])
        return [take(x, order, 0), order]

    return replace_each(model, nodes, by_counting)

"""The operators of a mixture of experts: a grouped matrix product, and the count of each expert's tokens.

The product's S rows are sorted by their expert, of which there are E. Each expert's rows are cut into blocks of S / E,
and its last block is padded. That makes fewer than 2 E blocks however the tokens are routed, and each is multiplied by
its expert's weights. So it does at most about twice the arithmetic that is needed, and few tokens read few experts.
"""

from typing import Any

import onnx_ir as ir
import torch

from tensoracle.convert.onnx.export.standing_in import stands_in
from tensoracle.convert.onnx.export.translating import term
from tensoracle.convert.onnx.graph.layout import (
    concat,
    count_to,
    cut,
    integers,
    length,
    reshape,
    squeeze,
    take,
    unsqueeze,
)
from tensoracle.convert.onnx.graph.terms import INT64, Term


def _group_of(places: Term, ends: Term, groups: Term) -> Term:
    """For each place, the number of the groups that end before it. What is behind them all counts to the last."""
    passed = (~(unsqueeze(places, 1) < ends)).cast(INT64)
    return squeeze(passed.reduce("ReduceSum", [1]), 1).apply("Min", groups - 1)


def _grouped_product(
    rows: ir.Value, weights: ir.Value, offs: ir.Value | None = None, *others: Any, **more: Any
) -> ir.Value:
    """rows [S, K], weights [E, K, N], and the row at which each expert's end."""
    if offs is None:
        return term(rows).apply("MatMul", weights).value
    if (len(rows.shape or ()), len(weights.shape or ())) != (2, 3) or any((*others, *more.values())):
        raise NotImplementedError(
            "only rows [S, K] times weights [E, K, N] are translated, with no bias or out_dtype"
        )
    x, ends = term(rows), term(offs).cast(INT64)
    count, experts = integers(x, length(x, 0)), integers(x, length(term(weights), 0))
    height = (count + experts - 1) / experts
    starts = concat([integers(x, [0]), cut(ends, 0, 0, -1)], 0)
    own_blocks = (ends - starts + height - 1) / height
    block_ends = own_blocks.apply("CumSum", 0)
    # What an expert's rows are moved by when they are laid out in blocks.
    shifts = (block_ends - own_blocks) * height - starts
    most = ((count + experts * (height - 1)) / height).apply("Min", count)
    blocks, places = count_to(x, most), count_to(x, count)
    owners = _group_of(blocks, block_ends, experts)
    sources = unsqueeze(blocks * height - take(shifts, owners, 0), 1) + count_to(x, height)
    products = take(x, sources.apply("Min", count - 1), 0).apply("MatMul", take(term(weights), owners, 0))
    moved = (places + take(shifts, _group_of(places, ends, experts), 0)).apply("Min", most * height - 1)
    return take(reshape(products, -1, length(term(weights), 2)), moved, 0).value


def expert_translations() -> dict[Any, Any]:
    """transformers has an operator of its own for the same product, once a model has imported it."""
    operators = (
        getattr(torch.ops.aten, "_grouped_mm", None),
        getattr(torch.ops.transformers, "grouped_mm_fallback", None),
    )
    return {operator.default: _grouped_product for operator in operators if operator is not None}


@stands_in("histc")
def _histogram(input: Any, bins: int = 100, min: float = 0, max: float = 0) -> Any:
    """torch.onnx takes no integers, and its edges are rounded in another way."""
    if min == max:
        return NotImplemented
    x = input.flatten()
    chosen = ((x - min) * bins / (max - min)).floor().clamp(max=bins - 1)
    hits = torch.where((x >= min) & (x <= max), chosen, -1) == torch.arange(bins, device=x.device)[:, None]
    return hits.sum(1).to(input.dtype)

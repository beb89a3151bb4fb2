"""A stand-in for nn.EmbeddingBag, which torch.onnx writes as a loop over sequences."""

from typing import Any

import torch

from tensoracle.convert.onnx.export.standing_in import stands_in


@stands_in("embedding_bag")
def _embedding_bag(input: Any, weight: Any, offsets: Any = None, *others: Any, **given: Any) -> Any:
    """That of torch.nn.functional, which passes all but two arguments by name. An empty bag gives zeros."""
    if others or "mode" not in given or given.get("max_norm") is not None:
        return NotImplemented
    mode, padding, factors = given["mode"], given.get("padding_idx"), given.get("per_sample_weights")
    rows = torch.nn.functional.embedding(input, weight)
    rows = rows if factors is None else rows * factors[..., None]
    counted = (input >= 0 if padding is None else input != padding % weight.shape[0])[..., None]
    rows = torch.where(counted, rows, -torch.inf if mode == "max" else 0)
    if offsets is None:
        totals, counts = rows.amax(1) if mode == "max" else rows.sum(1), counted.sum(1)
    else:
        # Each offset starts a bag. With include_last_offset, the one that the last starts is left out.
        starts = torch.zeros(input.shape[0] + 1, dtype=torch.int64, device=input.device)
        bags = starts.index_add(0, offsets, torch.ones_like(offsets, dtype=torch.int64)).cumsum(0)[:-1] - 1
        bags, empty = bags.clamp(min=0), rows.new_zeros(offsets.shape[0], rows.shape[1])
        counts = counted.new_zeros(offsets.shape[0], 1, dtype=torch.int64).index_add(0, bags, counted.long())
        if mode == "max":
            totals = (empty - torch.inf).scatter_reduce(0, bags[:, None].expand_as(rows), rows, "amax")
        else:
            totals = empty.index_add(0, bags, rows)
        if given.get("include_last_offset"):
            totals, counts = totals[:-1], counts[:-1]
    if mode == "max":
        return totals.masked_fill(counts == 0, 0)
    return totals / counts.clamp(min=1) if mode == "mean" else totals

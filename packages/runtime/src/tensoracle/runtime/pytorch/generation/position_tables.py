"""Position embeddings that grow with the length, by a branch that cannot be exported. A capacity settles it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from tensoracle.runtime.graphs.torch.in_fp32 import name_of


class _TableSuffices(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Answers `last position > rows`."""

    def __init__(self, rows: int) -> None:
        super().__init__()
        self._rows = rows

    def __torch_function__(
        self,
        function: Callable[..., Any],
        kinds: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        compares = name_of(function) in ("gt", "__gt__") and args[0].ndim == 0 and isinstance(args[1], int)
        return False if compares and args[1] == self._rows else function(*args, **(kwargs or {}))


def _fix_sinusoids(table: Any, capacity: int) -> None:
    """Such as those of NLLB and XGLM."""
    needed, forward = capacity + table.offset + (table.padding_idx or 0) + 1, table.forward
    if len(table.weights) < needed:
        table.make_weights(needed, table.embedding_dim, table.padding_idx)

    def without_growing(*args: Any, **kwargs: Any) -> Any:
        with _TableSuffices(len(table.weights)):
            return forward(*args, **kwargs)

    table.forward = without_growing


def _keeps_frequencies(rotary: Any, capacity: int) -> bool:
    if rotary.rope_type == "longrope":
        return bool(capacity <= rotary.config.rope_parameters["original_max_position_embeddings"])
    return bool(rotary.rope_type == "dynamic" and capacity <= rotary.original_max_seq_len)


def fix_position_tables(replica: torch.nn.Module, capacity: int) -> None:
    for child in replica.modules():
        if hasattr(child, "rope_type") and _keeps_frequencies(child, capacity):
            child.inv_freq, child.rope_type = child.original_inv_freq, "default"
        elif all(hasattr(child, name) for name in ("make_weights", "weights", "offset", "padding_idx")):
            _fix_sinusoids(child, capacity)

"""DeBERTa's disentangled bias is computed by one kernel.

    before:  GatherElements(q @ Tile(q_table)^T, q_places) + GatherElements(k @ Tile(k_table)^T, k_places)^T
    after:   tensoracle::relative_bias_...(q, k, q_table, k_table, q_places, k_places)

q and k are [B * H, T, D], a table is [H, R, D], and the places are [T, T]. The products of [B * H, T, R] are never
written. A table is projected by the layer's own weights, which is done here once and no longer in each call.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import onnx_ir as ir

from tensoracle.convert.onnx.forms.kernels.attention_operands import Source
from tensoracle.convert.onnx.forms.kernels.sizes import Sizes
from tensoracle.convert.onnx.forms.kernels.writing import Writing
from tensoracle.convert.onnx.graph.element_types import FLOAT
from tensoracle.convert.onnx.graph.inserting import INT32, Inserter
from tensoracle.convert.onnx.graph.matching import made_by, operands, permutation, rank, scaling, size
from tensoracle.convert.onnx.programs.nodes import call_own_operator

_WIDEST, _MOST_PLACES = 128, 32000


@dataclass
class Lookup:
    tokens: ir.Value
    table: ir.Value
    places: ir.Value
    factor: float

    def fold_table(self, add: Inserter, writing: Writing) -> None:
        if (known := writing.folded(self.table)) is not None:
            old, self.table = self.table, writing.constant(add, known, self.table.dtype)
            old.replace_all_uses_with(self.table)


def _leaves(term: ir.Value, factor: float) -> Iterator[tuple[ir.Value, float]]:
    if scaled := scaling(term.producer()):
        yield from _leaves(scaled[0], factor * scaled[1])
    elif addition := made_by(term, "Add"):
        for own in operands(addition):
            yield from _leaves(own, factor)
    else:
        yield term, factor


def _unturned(value: ir.Value) -> ir.Value | None:
    turn = made_by(operands(cast)[0] if (cast := made_by(value, "Cast")) else value, "Transpose")
    return operands(turn)[0] if turn and permutation(turn) == [0, 2, 1] else None


def _lookup(term: ir.Value, factor: float, shape: tuple[int, ...], heads: int, sizes: Sizes) -> Lookup | None:
    """`shape` is the term's, at the generic sizes."""
    gather = made_by(term, "GatherElements")
    product = gather and made_by(operands(gather)[0], "MatMul")
    if not (gather and product) or gather.attributes.get_int("axis", 0) not in (-1, 2):
        return None
    tokens, table, places = operands(product)[0], _unturned(operands(product)[1]), operands(gather)[1]
    if not table or sizes.generic(term) != shape or (sizes.generic(tokens) or ())[:-1] != shape[:2]:
        return None
    count, width = size(table, 1) or 0, size(table, 2) or 0
    table = operands(tile)[0] if (tile := made_by(table, "Tile")) else table
    places = operands(spread)[0] if (spread := made_by(places, "Expand")) else places
    if sizes.generic(table) != (heads, count, width) or sizes.generic(places) not in (
        shape[1:],
        (1, *shape[1:]),
    ):
        return None
    fits = width % 8 == 0 and width <= _WIDEST and count <= _MOST_PLACES
    return Lookup(tokens, table, places, factor) if fits else None


def lookups_of(
    biases: Sequence[tuple[ir.Value, float]], scores: ir.Value, sizes: Sizes
) -> tuple[Lookup, Lookup] | None:
    """The queries' and the keys', if the biases of `scores` are these two alone."""
    leaves = [leaf for term, factor in biases for leaf in _leaves(term, factor)]
    if len(leaves) != 2 or not (shape := sizes.generic(scores)):
        return None
    (plain, q_factor), (turned, k_factor) = sorted(leaves, key=lambda leaf: _unturned(leaf[0]) is not None)
    batch, heads, queries, keys = shape
    by_query = _lookup(plain, q_factor, (batch * heads, queries, keys), heads, sizes)
    other = _unturned(turned)
    by_key = other and _lookup(other, k_factor, (batch * heads, keys, queries), heads, sizes)
    return (by_query, by_key) if by_query and by_key and by_query.table.shape == by_key.table.shape else None


def _places(add: Inserter, places: ir.Value, order: list[int], writing: Writing) -> ir.Value:
    """As int32 [queries, keys]."""
    if (known := writing.folded(places)) is not None:
        return writing.constant(add, known.reshape(known.shape[-2:]).transpose(order), INT32)
    square = add.along("Squeeze", add.cast(places, INT32), [0] if rank(places) == 3 else [])
    return add("Transpose", square, perm=order)


def relative_bias(
    add: Inserter, lookups: Sequence[Lookup], sources: Sequence[Source], writing: Writing
) -> ir.Value:
    """[B, H, T, S], with rows of whole pieces. `sources` are those of the lookups' tokens."""
    given = [writing.operand(add, own) for own in sources]
    given += [add.cast(own.table, given[0].dtype or FLOAT) for own in lookups]
    for lookup, order in zip(lookups, ([0, 1], [1, 0]), strict=True):
        given.append(
            writing.once((lookup.places, *order), partial(_places, add, lookup.places, order, writing))
        )
    attributes: dict[str, Any] = {}
    for name, lookup, source in zip("qk", lookups, sources, strict=True):
        attributes |= source.attributes(name) | {f"{name}_factor": float(lookup.factor * source.factor)}
    width = size(lookups[0].table, 2) or 0
    return call_own_operator(
        add, f"relative_bias_{width + -width % 32}", given, [given[0].dtype], **attributes
    )[0]

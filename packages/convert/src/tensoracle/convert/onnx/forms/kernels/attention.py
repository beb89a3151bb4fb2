"""Attention calls tensoracle's fused kernel.

    before:  Attention(q, k, v, mask),  or  Softmax(q @ k^T * scale + bias, masked) @ v
    after:   bits, lists = tensoracle::attention_mask(mask)                once for the layers that share the mask
             tensoracle::attention_...(q, k, v, bias, bits, lists)

The producer's operators/attention.py declares both.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from tensoracle.convert.onnx.forms.kernels import costs
from tensoracle.convert.onnx.forms.kernels.attention_operands import (
    PIECE,
    Source,
    join_projections,
    place_result,
    source_of,
)
from tensoracle.convert.onnx.forms.kernels.attention_sites import Hiding, Mask, Site, find_sites
from tensoracle.convert.onnx.forms.kernels.grid_biases import GridBias, grid_bias_of
from tensoracle.convert.onnx.forms.kernels.sizes import Sizes
from tensoracle.convert.onnx.graph.editing import Editor
from tensoracle.convert.onnx.graph.inserting import BOOL, INT32, Inserter
from tensoracle.convert.onnx.graph.matching import constant, made_by, operands, rank, size
from tensoracle.convert.onnx.graph.padding_masks import unrepeated
from tensoracle.convert.onnx.graph.target import Target
from tensoracle.convert.onnx.programs.nodes import call_own_operator

_TURNED = [0, 1, 3, 2]
# No score makes up for a bias so far below that of another key.
_NEGLIGIBLE = 5000


@dataclass(frozen=True)
class _Choice:
    site: Site
    grid: GridBias | None
    rows: int
    tile: int


def _take_triangle(site: Site, queries: int | None, keys: int | None) -> None:
    """And(a constant lower triangle, flags) becomes the causal flag, which tells that half the work is skipped."""
    if not site.mask or not site.mask.shows or site.mask.hiding or site.flat or not (queries and keys):
        return
    both = made_by(site.mask.flags, "And")
    for one, other in (operands(both), operands(both)[::-1]) if both else ():
        flags = constant(one)
        is_square = flags is not None and flags.size == queries * keys and flags.shape[-2:] == (queries, keys)
        if is_square and np.all(flags == np.tri(queries, keys, dtype=bool)):
            site.is_causal, site.mask = True, Mask(unrepeated(other))


def _choose(site: Site, sizes: Sizes) -> _Choice | None:
    """None if the kernel cannot take it, or would not pay."""
    usual, axes = [sizes.usual(own) or () for own in (site.q, site.k, site.v)], rank(site.q)
    if axes not in (3, 4) or any(len(own) != axes or own[0] != usual[0][0] for own in usual):
        return None
    if not (width := size(site.q, -1)) or width % PIECE or size(site.v, -1) != width:
        return None
    heads = [size(own if axes == 4 else site.scores or own, 1) for own in (site.q, site.k, site.v)]
    if (axes == 4 or site.scores) and not (
        heads[0] and heads[1] == heads[2] and heads[0] % (heads[1] or -7) == 0
    ):
        return None
    _take_triangle(site, size(site.q, -2), size(site.v, -2))
    if any(sizes.declared(term) is None for term in site.terms()):
        return None
    grid, generic, keys = None, sizes.generic(site.q), size(site.v, -2)
    keeps_bias = site.mask and site.mask.hiding == Hiding.BIAS_ALONE
    if len(site.biases) == 1 and generic and keys and size(site.q, -2) and not keeps_bias:
        grid = grid_bias_of(site.biases[0][0], math.prod(generic[:-1]) * keys, keys, sizes)
    work = costs.AttentionWork(
        math.prod(usual[0][:-2]),
        usual[0][-2],
        usual[2][-2],
        width,
        extra=grid.terms if grid else 0,
        has_bias=bool(site.biases) and not grid,
        has_mask=site.mask is not None,
        is_causal=site.is_causal,
    )
    tiling = costs.attention_tiling(work)
    return _Choice(site, grid, *tiling) if tiling else None


class _Router:
    def __init__(self, model: ir.Model, sizes: Sizes) -> None:
        self._editor, self._sizes = Editor(model), sizes
        self._places = {node: place for place, node in enumerate(model.graph)}
        self._made: dict[object, Any] = {}

    def _once(self, key: object, make: Any) -> Any:
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def _by_head(self, add: Inserter, site: Site, value: ir.Value) -> ir.Value:
        """[B * H, ...] becomes [B, H, ...]. Where the graph never parts the two, there is one head."""
        if rank(value) != 3:
            return value
        leading = list(site.scores.shape or ())[:2] if site.scores else [*list(value.shape or ())[:1], 1]
        parted = add("Reshape", self._with_shape(add.along("Unsqueeze", value, [1])), [-1, leading[1], 0, 0])
        parted.shape = ir.Shape([*leading, *(value.shape or ())[1:]])
        return parted

    def _with_shape(self, value: ir.Value) -> ir.Value:
        self._sizes.declared(value)
        return value

    def _term(self, add: Inserter, site: Site, value: ir.Value, *, is_flat: bool) -> ir.Value:
        """A mask or a bias, with four axes. `is_flat` tells that it joined scores which had three."""
        if is_flat and rank(value) == 3 and size(value, 0) != 1:
            return self._by_head(add, site, value)
        return self._with_shape(add.along("Unsqueeze", value, list(range(4 - (rank(value) or 0)))))

    def _operand(self, add: Inserter, source: Source) -> ir.Value:
        def reshape() -> ir.Value:
            return add("Reshape", source.root, list(source.shape))

        return self._once((source.root, source.shape), reshape) if source.shape else source.root

    def _bias(self, add: Inserter, site: Site) -> ir.Value:
        terms = []
        for term, factor in site.biases:
            own = self._term(add, site, term, is_flat=term in site.flat)
            terms.append(own if factor == 1 else add("Mul", own, factor))
        return self._with_shape(functools.reduce(functools.partial(add, "Add"), terms))

    def _in_whole_pieces(self, add: Inserter, total: ir.Value, v: ir.Value) -> ir.Value:
        if (keys := size(v, 2)) and size(total, 3) == keys:
            return add("Pad", total, [0] * 7 + [-keys % PIECE]) if keys % PIECE else total
        count = add.along("Unsqueeze", add.size(v, 2), [0])
        missing = add("Sub", add("Mul", add("Div", add("Add", count, PIECE - 1), PIECE), PIECE), count)
        return add("Pad", add("Expand", total, count), add("Concat", [0] * 7, missing, axis=0))

    def _packed(
        self,
        add: Inserter,
        choice: _Choice,
        lengths: list[ir.Value],
        parts: dict[str, int],
        bias: ir.Value | None,
    ) -> tuple[list[ir.Value], dict[str, int]]:
        """The results of attention_mask, and what the attention must know of them. A `bias` tells which tiles count."""
        site, mask = choice.site, choice.site.mask
        flags = weighed = add.constant(np.ones((1, 1, 1, 1)), BOOL)
        if mask:
            flags = self._term(add, site, mask.flags, is_flat=mask.flags in site.flat)
        is_uneven = site.is_causal or size(flags, 2) != 1
        if bias is not None:
            floor = add("Sub", add.along("ReduceMax", bias, [3]), _NEGLIGIBLE)
            weighed, is_uneven = add("Not", add("Less", bias, floor)), is_uneven or size(bias, 2) != 1
        hiding = int(mask.hiding if mask else Hiding.MINUS_INFINITY if bias is None else Hiding.BIAS_ALONE)
        settings = {
            "block_rows": choice.rows if is_uneven else 1,
            "tile": choice.tile,
            "causal": int(site.is_causal),
        }
        given = [add("Not", flags) if mask and not mask.shows else flags, weighed, *lengths]
        packed = call_own_operator(
            add, "attention_mask", given, [INT32, INT32], hiding=hiding, **settings, **parts
        )
        return packed, {"hiding": hiding, "uneven": int(is_uneven)}

    def _sources(self, q: ir.Value, k: ir.Value, v: ir.Value) -> list[Source]:
        join_projections(self._editor, [q, k, v], self._places)
        for grouped in (True, False):
            keys = source_of(k, self._sizes, grouped=grouped)
            values = source_of(v, self._sizes, grouped=grouped, scaled=False)
            if keys.heads == values.heads:
                break
        return [source_of(q, self._sizes), keys, values]

    def route(self, choice: _Choice) -> None:
        site, sizes = choice.site, self._sizes
        add = Inserter(self._editor, site.last)
        q, k, v = (self._by_head(add, site, own) for own in (site.q, site.k, site.v))
        if site.is_written_out:
            turn = made_by(k, "Transpose")
            order = (
                [list(turn.attributes.get_ints("perm", ()))[axis] for axis in _TURNED] if turn else _TURNED
            )
            k = add("Transpose", operands(turn)[0] if turn else k, perm=order)
            k.shape = v.shape
        sources, width = self._sources(q, k, v), size(q, 3) or 0
        given = [self._operand(add, own) for own in sources]
        name = f"attention_{choice.rows}x{choice.tile}x{width + -width % 16}"
        scale = site.scale * sources[0].factor * sources[1].factor
        attributes: dict[str, Any] = {
            "heads": sources[0].heads,
            "key_heads": sources[1].heads,
            "width": width,
        }
        for letter, source in zip("qkv", sources, strict=True):
            attributes |= source.attributes(letter)
        # What depends on the lengths is shared only where they are known to be the same.
        lengths = tuple((sizes.generic(own) or [own] * 3)[2] for own in (q, v))
        masking = None
        if grid := choice.grid:
            name, factor = f"{name}_extra{grid.terms + -grid.terms % 16}", site.biases[0][1] / scale
            given.append(grid.of_queries(add, q, sources[0], given[0], sizes))
            given.append(
                self._once((grid.counts, factor), lambda: add.constant(grid.places() * factor, q.dtype))
            )
        elif site.biases:
            name, bias = f"{name}_bias", self._once(tuple(site.biases), lambda: self._bias(add, site))
            given.append(self._once((bias, lengths), lambda: self._in_whole_pieces(add, bias, v)))
            # One that all heads share is likely to be a mask.
            is_only_mask = not site.is_causal and (not site.mask or site.mask.hiding == Hiding.BIAS_ALONE)
            masking = bias if is_only_mask and size(bias, 1) == 1 else None
        if site.mask or site.is_causal or masking is not None:
            name, key = (
                f"{name}_mask",
                (site.mask, site.is_causal, masking, choice.rows, choice.tile, lengths),
            )
            parts = {"q_parts": sources[0].parts, "k_parts": sources[1].parts}
            packed, settings = self._once(key, lambda: self._packed(add, choice, given[:2], parts, masking))
            given, attributes = given + packed, attributes | settings
        attributes |= {"scale": scale, "gives_nan": int(site.is_written_out)}
        (joined,) = call_own_operator(add, name, given, [q.dtype], **attributes)
        joined.shape = q.shape and ir.Shape([q.shape[0], q.shape[2], sources[0].heads * width])
        place_result(add, site.result, joined, q, sizes)


def use_attention_kernels(model: ir.Model, target: Target) -> bool:
    sizes = Sizes(model, target)
    choices = [choice for site in find_sites(model, sizes) if (choice := _choose(site, sizes))]
    router = _Router(model, sizes)
    for choice in choices:
        router.route(choice)
    return bool(choices)

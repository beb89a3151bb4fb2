"""Attention calls tensoracle's fused kernel.

    before:  Attention(q, k, v, mask),  or  Softmax(q @ k^T * scale + bias, masked) @ v
    after:   bits, lists = tensoracle::attention_mask(mask)                once for the layers that share the mask
             tensoracle::attention_...(q, k, v, bias, bits, lists)

The producer's operators/attention.py declares both. Rotary positions and two kinds of bias get kernels too.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from tensoracle.convert.onnx.forms.kernels import costs
from tensoracle.convert.onnx.forms.kernels.attention_operands import (
    PIECE,
    Source,
    join_projections,
    place_result,
    source_of,
)
from tensoracle.convert.onnx.forms.kernels.attention_sites import Hiding, Site, find_sites, mask_of
from tensoracle.convert.onnx.forms.kernels.attention_terms import Terms
from tensoracle.convert.onnx.forms.kernels.grid_biases import GridBias, grid_bias_of
from tensoracle.convert.onnx.forms.kernels.relative_biases import Lookup, lookups_of, relative_bias
from tensoracle.convert.onnx.forms.kernels.rotary_calls import rotate_in_kernel, rotation_of
from tensoracle.convert.onnx.forms.kernels.rotations import RotationFinder
from tensoracle.convert.onnx.forms.kernels.sizes import Sizes, smallest_sizes
from tensoracle.convert.onnx.forms.kernels.writing import Writing
from tensoracle.convert.onnx.graph.editing import Editor
from tensoracle.convert.onnx.graph.inferring import computed_values, infer_shapes_anew
from tensoracle.convert.onnx.graph.inserting import Inserter
from tensoracle.convert.onnx.graph.matching import (
    all_nodes_of,
    constant,
    made_by,
    operands,
    permutation,
    rank,
    size,
)
from tensoracle.convert.onnx.graph.target import Target
from tensoracle.convert.onnx.programs.nodes import call_own_operator

_TURNED = [0, 1, 3, 2]


@dataclass(frozen=True)
class _Choice:
    site: Site
    grid: GridBias | None
    lookups: tuple[Lookup, ...]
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
            site.is_causal, site.mask = True, mask_of(other)


def _has_fixed_heads(site: Site) -> bool:
    """Whether their number and width are known, and fit the kernel."""
    width = size(site.q, -1)
    if not width or width % PIECE or size(site.v, -1) != width:
        return False
    if rank(site.q) == 3:
        return site.scores is None or size(site.scores, 1) is not None
    heads, key_heads, value_heads = (size(own, 1) for own in (site.q, site.k, site.v))
    return bool(heads and key_heads and key_heads == value_heads and heads % key_heads == 0)


def _choose(site: Site, sizes: Sizes, finder: RotationFinder) -> _Choice | None:
    """None if the kernel cannot take it, or would not pay."""
    usual, axes = [sizes.usual(own) or () for own in (site.q, site.k, site.v)], rank(site.q)
    if axes not in (3, 4) or any(len(own) != axes or own[0] != usual[0][0] for own in usual):
        return None
    _take_triangle(site, size(site.q, -2), size(site.v, -2))
    if not _has_fixed_heads(site) or any(sizes.declared(term) is None for term in site.terms()):
        return None
    grid, lookups, generic, keys = None, None, sizes.generic(site.q), size(site.v, -2)
    is_narrow = {term.dtype for term, _ in site.biases} == {site.q.dtype}
    if is_narrow and not (site.mask and site.mask.hiding == Hiding.BIAS_ALONE):
        if len(site.biases) == 1 and generic and keys and size(site.q, -2):
            grid = grid_bias_of(site.biases[0][0], math.prod(generic[:-1]) * keys, keys, sizes)
        lookups = lookups_of(site.biases, site.scores, sizes) if site.scores and axes == 3 else None
    width = usual[0][-1]
    work = costs.AttentionWork(
        math.prod(usual[0][:-2]),
        usual[0][-2],
        usual[2][-2],
        width,
        extra=grid.terms if grid else 0,
        has_bias=bool(site.biases) and not grid,
        has_mask=site.mask is not None,
        is_causal=site.is_causal,
        has_lookups=lookups is not None,
        is_rotated=axes == 4 and rotation_of(source_of(site.q, sizes), width, finder) is not None,
    )
    tiling = costs.attention_tiling(work)
    return _Choice(site, grid, lookups or (), *tiling) if tiling else None


class _Call:
    """Make all of a model's before any is written."""

    def __init__(self, choice: _Choice, editor: Editor, writing: Writing) -> None:
        self._choice, self._writing, site = choice, writing, choice.site
        self._add = add = Inserter(editor, site.last)
        self._terms = Terms(add, site, writing)
        q, k, v, *tokens = map(
            self._terms.by_head, (site.q, site.k, site.v, *(own.tokens for own in choice.lookups))
        )
        if site.is_turned:
            turn = made_by(k, "Transpose")
            order = [permutation(turn)[axis] for axis in _TURNED] if turn and permutation(turn) else None
            k = add("Transpose", operands(turn)[0] if turn and order else k, perm=order or _TURNED)
            k.shape = v.shape
        # Writing a call replaces values, which this node then reads in place of its old ones.
        self._holder = add.node("Concat", [q, k, v, *tokens], [add.value("operands", None)], axis=0)
        self._given: list[ir.Value] = []
        self._attributes: dict[str, Any] = {"blind": int(site.blind)}

    def _sources(self, finder: RotationFinder) -> list[Source]:
        (q, k, v), sizes = operands(self._holder)[:3], self._writing.sizes
        for grouped in (True, False):
            keys = source_of(k, sizes, grouped=grouped)
            values = source_of(v, sizes, grouped=grouped, scaled=False)
            if keys.heads == values.heads:
                break
        return [
            *rotate_in_kernel(self._add, [source_of(q, sizes), keys], size(q, 3) or 0, finder, self._writing),
            values,
        ]

    def _add_terms(self, sources: list[Source]) -> str:
        """Gives the kernel the biases and the mask. Returns what they add to its name."""
        add, terms, writing, choice, site = (
            self._add,
            self._terms,
            self._writing,
            self._choice,
            self._choice.site,
        )
        q, _, v, *tokens = operands(self._holder)
        # What depends on the lengths is shared only where they are known to be the same.
        lengths = tuple((writing.sizes.generic(own) or [own] * 3)[2] for own in (q, v))
        name, deciding = "_bias" if site.biases else "", None
        if grid := choice.grid:
            name, factor = (
                f"_extra{grid.terms + -grid.terms % 16}",
                site.biases[0][1] / self._attributes["scale"],
            )
            self._given.append(grid.of_queries(add, q, writing))
            self._given.append(writing.constant(add, grid.places() * factor, q.dtype))
        elif choice.lookups:
            own = [source_of(one, writing.sizes) for one in tokens]
            self._given.append(relative_bias(add, choice.lookups, own, writing))
        elif site.biases:
            bias = writing.once(tuple(site.biases), terms.total_bias)
            self._given.append(writing.once((bias, lengths), lambda: terms.in_whole_pieces(bias, v)))
            deciding = bias if terms.may_skip_by(bias) else None
        if not (site.mask or site.is_causal or deciding):
            return name
        key = (site.mask, site.is_causal, deciding, choice.rows, choice.tile, lengths)
        packed, settings = writing.once(
            key, lambda: terms.packed_mask(sources, deciding, choice.rows, choice.tile)
        )
        self._given += packed
        self._attributes |= settings
        return f"{name}_mask"

    def write(self, finder: RotationFinder, places: dict[ir.Node, int]) -> None:
        add, choice, attributes = self._add, self._choice, self._attributes
        join_projections(add.editor, operands(self._holder)[:3], places)
        q, sources = operands(self._holder)[0], self._sources(finder)
        for letter, source in zip("qkv", sources, strict=True):
            self._given.append(self._writing.operand(add, source))
            attributes |= source.attributes(letter)
        heads, width = sources[0].heads, size(q, 3) or 0
        attributes |= {"heads": heads, "key_heads": sources[1].heads, "width": width}
        attributes["scale"] = float(choice.site.scale * sources[0].factor * sources[1].factor)
        name = f"attention_{choice.rows}x{choice.tile}x{width + -width % 16}{self._add_terms(sources)}"
        (joined,) = call_own_operator(add, name, self._given, [q.dtype], **attributes)
        joined.shape = q.shape and ir.Shape([q.shape[0], q.shape[2], heads * width])
        place_result(add, choice.site.result, joined, q, self._writing.sizes)


def _route(model: ir.Model, target: Target) -> bool:
    sizes, editor = Sizes(model, target), Editor(model)
    finder, writing = RotationFinder(model, sizes), Writing(model, sizes)
    choices = [choice for site in find_sites(model, sizes) if (choice := _choose(site, sizes, finder))]
    if choices and (smallest := smallest_sizes(model, target)):
        choices = [choice for choice in choices if _choose(choice.site, smallest, finder)]
    for choice in choices:
        for lookup in choice.lookups:
            lookup.fold_table(Inserter(editor, choice.site.last), writing)
    if editor.has_added:
        # The projections' weights then have one use, and can be joined.
        common.RemoveUnusedNodesPass()(model)
    places = {node: place for place, node in enumerate(model.graph)}
    for call in [_Call(choice, editor, writing) for choice in choices]:
        call.write(finder, places)
    return bool(choices)


def use_attention_kernels(model: ir.Model, target: Target) -> bool:
    scoring = [operands(node)[0] for node in all_nodes_of(model, "Softmax", "Attention")]
    if not any(rank(own) == 4 and size(own, 1) is None for own in scoring):
        return bool(scoring) and _route(model, target)
    # TorchScript's exporter builds shapes from Shape and Concat, and only a closer inference finds the heads in them.
    declared = {value: value.shape for value in computed_values(model)}
    infer_shapes_anew(model)
    if _route(model, target):
        return True
    for value, shape in declared.items():
        value.shape = shape
    return False

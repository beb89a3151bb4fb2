"""Finds the attentions of a graph: the Attention operator, and products and a softmax that are written out."""

import enum
import math
import re
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from tensoracle.convert.onnx.forms.kernels.sizes import Sizes
from tensoracle.convert.onnx.graph.element_types import BFLOAT16, FLOAT16
from tensoracle.convert.onnx.graph.inserting import BOOL
from tensoracle.convert.onnx.graph.matching import (
    constant,
    is_op,
    made_by,
    nodes_of,
    only_reader,
    operand,
    operands,
    rank,
    readers,
    scalar,
    scaling,
    size,
)
from tensoracle.convert.onnx.graph.padding_masks import unrepeated
from tensoracle.convert.onnx.precision.masks import mask_bound
from tensoracle.convert.onnx.precision.scores import LevelFinder, Scoring, Step, find_scorings
from tensoracle.convert.onnx.repairs.attention import is_plain, tells_who_sees, zeroing_of

# A score that low has no weight beside any that a model computes.
_LOW = -1e4
# From there down, a mask in float16 has been made to absorb the scores.
_HIDING = -mask_bound(FLOAT16) / 2
_UNCHANGED = ("Reshape", "Cast", "Identity")


class Hiding(enum.IntEnum):
    """What becomes of a hidden score, in the kernel's order. It matters only for a query that sees no key."""

    MINUS_INFINITY = 0
    LOWEST = 1
    BIAS_ALONE = 2


class Blind(enum.IntEnum):
    """What a row of minus infinities gives, in the kernel's order."""

    ZEROS = 0
    NAN = 1
    ZEROS_FOR_NAN_TOO = 2


@dataclass(frozen=True)
class Mask:
    flags: ir.Value
    shows: bool = True
    """Whether a true flag shows its key, or hides it."""
    hiding: Hiding = Hiding.MINUS_INFINITY


@dataclass
class Site:
    """softmax(scale * q @ k + biases, where the mask shows) @ v. Its tensors have four axes, or [B * H, ...]."""

    last: ir.Node
    """New nodes go before it."""
    q: ir.Value
    k: ir.Value
    v: ir.Value
    result: ir.Value
    levels_of: LevelFinder
    scale: float = 1
    is_turned: bool = False
    """Whether k is transposed."""
    blind: Blind = Blind.ZEROS
    has_wide_bias: bool = False
    """One that was kept in fp32 needs its digits."""
    is_causal: bool = False
    mask: Mask | None = None
    biases: list[tuple[ir.Value, float]] = field(default_factory=list)
    """Each with its factor."""
    scores: ir.Value | None = None
    """With four axes, if the products have three."""
    flat: set[ir.Value] = field(default_factory=set)
    """The masks and biases that join scores of three axes."""

    def is_mild(self, bias: ir.Value) -> bool:
        """Whether it holds no mask, which would compete with another for a query that sees no key."""
        return not self.levels_of(bias).hides and self.levels_of(bias).size < -_HIDING

    def terms(self) -> set[ir.Value]:
        return {term for term, _ in self.biases} | ({self.mask.flags} if self.mask else set())


def mask_of(flags: ir.Value, *, shows: bool = True, hiding: Hiding = Hiding.MINUS_INFINITY) -> Mask:
    """With the flags as they were before they were negated or repeated, which the layers share."""
    flags = unrepeated(flags)
    node = made_by(flags, "Not", "Cast", "Identity")
    if node is None or operands(node)[0].dtype != BOOL:
        return Mask(flags, shows, hiding)
    return mask_of(operands(node)[0], shows=shows != is_op(node, "Not"), hiding=hiding)


def _before(value: ir.Value, *ops: str) -> ir.Value:
    while node := made_by(value, *ops):
        value = operands(node)[0]
    return value


def _add(site: Site, term: ir.Value, *, absorbs: bool = False) -> None:
    """Where(flags, a bias or zero, a low number) is a mask, if that number leaves nothing of a score.

    In bfloat16 its size alone does that. In float16 it takes a Where, and then the term `absorbs` the scores.
    """
    choice = None if site.mask else made_by(_before(term, "Cast", "Identity", "Expand"), "Where")
    for shown, hidden in ((1, 2), (2, 1)) if choice else ():
        flags, bias, low = (operands(choice)[own] for own in (0, shown, hidden))  # type: ignore[arg-type]
        level, is_zero = scalar(low) or 0, scalar(bias) == 0
        is_finite_mask = (level < -1e30 or (absorbs and level <= _HIDING)) and not site.is_causal
        if (level == -math.inf or is_finite_mask) and (
            is_zero or (term.dtype == site.q.dtype and site.is_mild(bias))
        ):
            hiding = Hiding.LOWEST if level > -math.inf else Hiding.MINUS_INFINITY
            site.mask = mask_of(flags, shows=shown == 1, hiding=hiding)
            site.biases += [] if is_zero else [(bias, 1)]
            return
    site.biases.append((term, 1))
    site.has_wide_bias |= term.dtype != site.q.dtype


def _are_where_it_hides(flags: ir.Value, term: ir.Value) -> bool:
    """Whether they are where the term is very low, as precision/mask_edits.py finds that."""
    comparison = made_by(flags, "Greater")
    magnitude = comparison and made_by(_before(operands(comparison)[0], "Cast"), "Abs")
    if not (comparison and magnitude) or (scalar(operands(comparison)[1]) or 0) < -_HIDING:
        return False
    return _before(operands(magnitude)[0], "Cast") is _before(term, "Cast")


def _are_its_blind_rows(flags: ir.Value, term: ir.Value) -> bool:
    """As precision/attention.py finds the queries from which the term hides every key."""
    least = made_by(_before(flags, "Cast"), "ReduceMin")
    axes = least and [*least.attributes.get_ints("axes", ()), *map(scalar, operands(least)[1:])]
    both = least and made_by(_before(operands(least)[0], "Cast"), "And")
    if not both or axes != [3] or not np.all(constant(operands(both)[1])):
        return False
    return _are_where_it_hides(operands(both)[0], term)


def _add_to_operator(site: Site, term: ir.Value, sizes: Sizes) -> None:
    """Its queries may have been zeroed, so that the term absorbs their scores. The kernel can do that instead."""
    zeroing = None if site.is_causal else made_by(site.q, "Where")
    flags, zero, q = operands(zeroing) if zeroing else [site.q] * 3
    if (
        not zeroing
        or scalar(zero) != 0
        or not sizes.declared(flags)
        or size(flags, -1) != 1
        or q.shape != site.q.shape
    ):
        return _add(site, term)
    absorbs = _are_its_blind_rows(flags, term)
    _add(site, term, absorbs=absorbs)
    if absorbs or not site.mask:
        site.q, site.mask = q, site.mask or Mask(flags, False, Hiding.BIAS_ALONE)
    return None


def _of_operator(node: ir.Node, opset: int, sizes: Sizes, levels: LevelFinder) -> Site | None:
    q, k, v = operands(node)[:3]
    if not sizes.declared(q) or not is_plain(node, opset) or not (width := size(q, 3)):
        return None
    site = Site(node, q, k, v, node.outputs[0], levels, node.attributes.get_float("scale", width**-0.5))
    site.is_causal = bool(node.attributes.get_int("is_causal", 0))
    if (mask := operand(node, 3)) and mask.dtype == BOOL:
        site.mask = mask_of(mask)
    elif mask:
        _add_to_operator(site, mask, sizes)
    # The kernel gives those zeros itself.
    if choice := zeroing_of(site.result):
        kept = operands(choice)[0]
        masks = [mask] if mask else []
        masks += [own for one in masks if one.dtype != BOOL and (own := _before(one, "Cast")).dtype != BOOL]
        if np.all(constant(kept)) or any(tells_who_sees(kept, own) for own in masks):
            site.result = choice.outputs[0]
    return site


def _take_choice(site: Site, step: Step, later: list[Step]) -> bool:
    """For a Where. It may take the first of the `later` steps too."""
    flags, filling, shows = operands(step.node)[0], scalar(operands(step.node)[step.other]), step.index == 1
    if filling == 0:
        has_bias = bool(site.biases)
        term = later[0].joining if later and is_op(later[0].node, "Add") else None
        if term and not shows and _are_where_it_hides(flags, term):
            _add(site, term, absorbs=True)
            later.pop(0)
        if site.mask:
            return True
        site.mask = Mask(flags, shows, Hiding.BIAS_ALONE)
        return not has_bias
    if filling is None or filling > _LOW:
        return False
    hiding = Hiding.MINUS_INFINITY if filling == -math.inf else Hiding.LOWEST
    site.mask = mask_of(flags, shows=shows, hiding=hiding)
    return True


def _take_steps(site: Site, steps: list[Step]) -> bool:
    """False if the kernel cannot do what they do."""
    while steps:
        step, earlier = steps.pop(0), site.terms()
        if (scaled := scaling(step.node)) and not site.mask:
            site.scale *= scaled[1]
            site.biases = [(term, factor * scaled[1]) for term, factor in site.biases]
        elif is_op(step.node, "Add") and not (site.mask and site.mask.hiding == Hiding.LOWEST):
            _add(site, operands(step.node)[step.other])
        elif is_op(step.node, "Where") and not site.mask:
            if not _take_choice(site, step, steps):
                return False
        elif not is_op(step.node, *_UNCHANGED):
            return False
        if rank(step.node.outputs[0]) == 3:
            site.flat |= site.terms() - earlier
    if site.mask and site.mask.hiding == Hiding.LOWEST:
        return all(site.is_mild(bias) for bias, _ in site.biases)
    return bool(site.biases) or not site.mask or site.mask.hiding != Hiding.BIAS_ALONE


def _keeps_axes(site: Site, values: list[ir.Value], sizes: Sizes) -> bool:
    """Whether the scores, on their way, only have their batch and heads joined or parted, and are never repeated."""
    # A sum's sizes often have other names than its terms'. A mask that repeats the scores would do so at any size.
    is_reshaped = any(made_by(own, "Reshape") for own in values)
    known = list(filter(None, map(sizes.generic if is_reshaped else sizes.usual, values)))
    site.scores = next((own for own in values if rank(own) == 4), None)
    return (
        len(known) == len(values)
        and all(len(own) in (3, 4) for own in known)
        and len({(math.prod(own), own[-2:]) for own in known}) == 1
        and len({own for own in known if len(own) == 4}) <= 1
        and len(known[0]) == len(known[-1])
    )


def _spells(node: ir.Node, equation: str) -> bool:
    """Whether it is an Einsum of that equation, with one or two more leading axes in all three."""
    letters = node.attributes.get_string("equation", "").replace(" ", "")
    spellings = (re.sub(r"[a-z]{2}", rf"{leading}\g<0>", equation) for leading in ("b", "bh"))
    return any(list(map(letters.index, letters)) == list(map(own.index, own)) for own in spellings)


def _without_nan(weights: ir.Value) -> ir.Value | None:
    """Where(IsNaN(weights), 0, weights), as torch exports its fused attention, if nothing else reads them."""
    test, choice = [*readers(weights), None, None][:2]
    test, choice = (choice, test) if is_op(choice, "IsNaN") else (test, choice)
    if not (test and choice) or len(readers(weights)) > 2 or weights.is_graph_output():
        return None
    is_chosen = is_op(test, "IsNaN") and only_reader(test.outputs[0], "Where") is choice
    return (
        choice.outputs[0]
        if is_chosen and choice.inputs[2] is weights and scalar(operands(choice)[1]) == 0
        else None
    )


def _of_softmax(scoring: Scoring, sizes: Sizes, levels: LevelFinder) -> Site | None:
    steps = list(reversed(scoring.steps))
    nodes = [*(step.node for step in steps), scoring.softmax]
    values = [operands(nodes[0])[steps[0].index if steps else 0], *(node.outputs[0] for node in nodes)]
    if any(only_reader(value, node.op_type) is not node for value, node in zip(values, nodes, strict=False)):
        return None
    blind = Blind.NAN
    while True:
        if following := only_reader(values[-1], *_UNCHANGED):
            values.append(following.outputs[0])
        elif cleared := _without_nan(values[-1]):
            values, blind = [*values, cleared], Blind.ZEROS_FOR_NAN_TOO
        else:
            break
    first, last = made_by(values[0], "MatMul", "Einsum"), only_reader(values[-1], "MatMul", "Einsum")
    if not (first and last) or last.inputs[0] is not values[-1] or last.inputs[-1] is values[-1]:
        return None
    if not all(
        is_op(node, "MatMul") or _spells(node, own)
        for node, own in ((first, "id,jd->ij"), (last, "ij,jd->id"))
    ):
        return None
    (q, k), v = operands(first), operands(last)[1]
    site = Site(last, q, k, v, last.outputs[0], levels, is_turned=is_op(first, "MatMul"), blind=blind)
    fits = _keeps_axes(site, values, sizes) and scoring.is_along_rows and _take_steps(site, steps)
    return site if fits else None


def find_sites(model: ir.Model, sizes: Sizes) -> list[Site]:
    """Those of the main graph that are in 16 bits, in its order."""
    levels = LevelFinder(model)
    found = [
        _of_operator(node, model.opset_imports[""], sizes, levels) for node in nodes_of(model, "Attention")
    ]
    found += [
        _of_softmax(own, sizes, levels) for own in find_scorings(model) if own.softmax.graph is model.graph
    ]
    places = {node: place for place, node in enumerate(model.graph)}
    sites = [
        site
        for site in filter(None, found)
        if {own.dtype for own in (site.q, site.k, site.v)} in ({FLOAT16}, {BFLOAT16})
        and not site.has_wide_bias
        and 0 < site.scale < 1e4
    ]
    return sorted(sites, key=lambda site: places[site.last])

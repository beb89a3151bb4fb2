"""Finds the attentions of a graph: the Attention operator, and products and a softmax that are written out."""

import enum
import math
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from tensoracle.convert.onnx.forms.kernels.sizes import Sizes
from tensoracle.convert.onnx.graph.element_types import BFLOAT16, FLOAT16
from tensoracle.convert.onnx.graph.matching import (
    constant,
    is_op,
    made_by,
    nodes_of,
    only_reader,
    operand,
    operands,
    rank,
    scalar,
    scaling,
    size,
)
from tensoracle.convert.onnx.graph.padding_masks import unrepeated
from tensoracle.convert.onnx.precision.scores import Scoring, Step, find_scorings
from tensoracle.convert.onnx.repairs.attention import is_plain, tells_who_sees, zeroing_of

# A score that low has no weight beside any that a model computes.
_LOW = -1e4
_UNCHANGED = ("Reshape", "Cast", "Identity")


class Hiding(enum.IntEnum):
    """What becomes of a hidden score, in the kernel's order. It matters only for a query that sees no key."""

    MINUS_INFINITY = 0
    LOWEST = 1
    BIAS_ALONE = 2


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
    scale: float = 1
    is_written_out: bool = False
    """Then k is transposed, and a row of minus infinities gives NaN. The operator gives zeros."""
    is_causal: bool = False
    mask: Mask | None = None
    biases: list[tuple[ir.Value, float]] = field(default_factory=list)
    """Each with its factor."""
    scores: ir.Value | None = None
    """With four axes, if the products have three."""
    flat: set[ir.Value] = field(default_factory=set)
    """The masks and biases that join scores of three axes."""

    def terms(self) -> set[ir.Value]:
        return {term for term, _ in self.biases} | ({self.mask.flags} if self.mask else set())


def _choice(term: ir.Value) -> tuple[Mask, float] | None:
    """For an additive mask of zeros and one low number, the flags that choose between them, and that number."""
    while (node := made_by(term, "Cast", "Identity", "Expand")) and operands(node)[
        0
    ].dtype != ir.DataType.BOOL:
        term = operands(node)[0]
    if not (choice := made_by(term, "Where")):
        return None
    flags, first, second = operands(choice)
    for shows, zero, low in ((True, first, second), (False, second, first)):
        if scalar(zero) == 0 and (level := scalar(low) or 0) <= _LOW:
            return Mask(
                unrepeated(flags), shows, Hiding.LOWEST if level > -math.inf else Hiding.MINUS_INFINITY
            ), level
    return None


def _add(site: Site, term: ir.Value) -> None:
    """A finite mask is a bias, unless it is so large that it leaves nothing of a score, as in bfloat16."""
    mask, level = _choice(term) or (None, 0)
    is_exact = level == -math.inf or (level < -1e30 and not site.is_causal)
    if mask and is_exact and not site.mask:
        site.mask = mask
    else:
        site.biases.append((term, 1))


def _of_operator(node: ir.Node, opset: int) -> Site | None:
    q, k, v, *given = operands(node)
    if not is_plain(node, opset) or not (width := size(q, 3)):
        return None
    site = Site(node, q, k, v, node.outputs[0], node.attributes.get_float("scale", width**-0.5))
    site.is_causal = bool(node.attributes.get_int("is_causal", 0))
    if mask := operand(node, 3):
        if mask.dtype == ir.DataType.BOOL:
            site.mask = Mask(unrepeated(mask))
        else:
            _add(site, mask)
    # The kernel gives those zeros itself.
    if choice := zeroing_of(site.result):
        kept = operands(choice)[0]
        if np.all(constant(kept)) or (given and tells_who_sees(kept, given[0])):
            site.result = choice.outputs[0]
    return site


def _is_absorbing(flags: ir.Value, later: Step | None) -> bool:
    """Whether they are where the next step adds a very low number, as precision/mask_edits.py finds those."""
    comparison = made_by(flags, "Greater")
    if (
        not (comparison and later and is_op(later.node, "Add"))
        or (scalar(operands(comparison)[1]) or 0) < -_LOW
    ):
        return False
    sizes = operands(comparison)[0]
    while cast := made_by(sizes, "Cast"):
        sizes = operands(cast)[0]
    if not (magnitude := made_by(sizes, "Abs")):
        return False
    # One side may have been kept in fp32.
    terms = [operands(magnitude)[0], operands(later.node)[later.other]]
    uncast = [operands(cast)[0] if (cast := made_by(own, "Cast")) else own for own in terms]
    return uncast[0] is uncast[1]


def _take_steps(site: Site, steps: list[Step]) -> bool:
    """False if the kernel cannot do what they do."""
    while steps:
        step = steps.pop(0)
        node, is_last = step.node, not any(own.joining for own in steps)
        earlier = site.terms()
        if scaled := scaling(node):
            if site.mask:
                return False
            site.scale *= scaled[1]
            site.biases = [(term, factor * scaled[1]) for term, factor in site.biases]
        elif is_op(node, "Add") and not (site.mask and site.mask.hiding == Hiding.LOWEST):
            _add(site, operands(node)[step.other])
        elif is_op(node, "Where") and not site.mask:
            flags, filling = operands(node)[0], scalar(operands(node)[step.other])
            if filling == 0 and step.index == 2 and _is_absorbing(flags, steps[0] if steps else None):
                site.mask = (_choice(operands(steps[0].node)[steps[0].other]) or [None])[0]
            if site.mask:
                steps.pop(0)
            elif filling == 0 and not site.biases:
                site.mask = Mask(flags, step.index == 1, Hiding.BIAS_ALONE)
            elif filling == -math.inf:
                site.mask = Mask(unrepeated(flags), step.index == 1)
            elif filling is not None and filling <= _LOW and is_last:
                site.mask = Mask(unrepeated(flags), step.index == 1, Hiding.LOWEST)
            else:
                return False
        elif not is_op(node, *_UNCHANGED):
            return False
        if rank(node.outputs[0]) == 3:
            site.flat |= site.terms() - earlier
    return bool(site.biases) or not site.mask or site.mask.hiding != Hiding.BIAS_ALONE


def _keeps_axes(site: Site, values: list[ir.Value], sizes: Sizes) -> bool:
    """Whether the scores, on their way, only have their batch and heads joined or parted, and are never repeated."""
    known = list(filter(None, map(sizes.generic, values)))
    if len(known) < len(values):
        # Nothing then tells whether a mask repeats the scores, but none does so for a model's own four axes.
        return all(rank(own) == 4 and not made_by(own, "Reshape") for own in values)
    site.scores = next((own for own in values if rank(own) == 4), None)
    return (
        all(len(own) in (3, 4) for own in known)
        and len({(math.prod(own), own[-2:]) for own in known}) == 1
        and len({own for own in known if len(own) == 4}) <= 1
        and len(known[0]) == len(known[-1])
    )


def _of_softmax(scoring: Scoring, sizes: Sizes) -> Site | None:
    steps = list(reversed(scoring.steps))
    scores = operands(steps[0].node)[steps[0].index] if steps else operands(scoring.softmax)[0]
    nodes = [*(step.node for step in steps), scoring.softmax]
    while following := only_reader(nodes[-1].outputs[0], *_UNCHANGED):
        nodes.append(following)
    values = [scores, *(node.outputs[0] for node in nodes)]
    first, last = made_by(scores, "MatMul"), only_reader(values[-1], "MatMul")
    if not (first and last) or last.inputs[0] is not values[-1] or last.inputs[1] is values[-1]:
        return None
    if any(only_reader(value, node.op_type) is not node for value, node in zip(values, nodes, strict=False)):
        return None
    (q, k), v = operands(first), operands(last)[1]
    site = Site(last, q, k, v, last.outputs[0], is_written_out=True)
    fits = _keeps_axes(site, values, sizes) and scoring.is_along_rows and _take_steps(site, steps)
    return site if fits else None


def find_sites(model: ir.Model, sizes: Sizes) -> list[Site]:
    """Those of the main graph that are in 16 bits, in its order. A bias that was kept in fp32 needs its digits."""
    found = [_of_operator(node, model.opset_imports[""]) for node in nodes_of(model, "Attention")]
    found += [_of_softmax(own, sizes) for own in find_scorings(model) if own.softmax.graph is model.graph]
    places = {node: place for place, node in enumerate(model.graph)}
    sites = [
        site
        for site in filter(None, found)
        if {own.dtype for own in (site.q, site.k, site.v, *dict(site.biases))} in ({FLOAT16}, {BFLOAT16})
        and 0 < site.scale < 1e4
    ]
    return sorted(sites, key=lambda site: places[site.last])

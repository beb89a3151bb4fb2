"""What attention needs in 16 bits to give fp32's answer, whatever its masks and biases hold.

Scores, masks and biases are [B, H, queries, keys], or broadcast to that. There are three changes, beside the clamping
that masks.py describes.

    before:  Softmax(scores + mask)
    after:   Softmax(Where(mask hides the key, 0, scores) + mask)

In fp32, a score plus a mask's -3.4e38 is -3.4e38: the mask *absorbs* the score. So a query that is hidden from every
key weighs them all alike. In float16 the mask is clamped and the score would survive, so it is replaced by zero.

    before:  Softmax(scores + bias)
    after:   Softmax(scores + (bias - the maximum of its row))             the difference is taken in fp32

A large bias, such as ALiBi's, would lose in 16 bits the small differences that decide a softmax. This keeps them, if
the bias is all that is added. Otherwise the whole sum stays in fp32.

    before:  Softmax(...) @ v
    after:   Softmax(...) @ Where(no query sees the key, and v is not finite, 0, v)

That keeps padding that overflows from the real tokens; see placeholders.py.
"""

from collections import defaultdict

import numpy as np
import onnx_ir as ir

from tensoracle.convert.onnx.graph.dataflow import from_inputs
from tensoracle.convert.onnx.graph.element_types import FLOAT, FLOAT16, main_float_type
from tensoracle.convert.onnx.graph.matching import constant, is_op, operands, rank, size
from tensoracle.convert.onnx.graph.padding_masks import unrepeated
from tensoracle.convert.onnx.graph.terms import BOOL, Term, is_typed, where
from tensoracle.convert.onnx.precision.mask_edits import MaskEditor
from tensoracle.convert.onnx.precision.masks import mask_bound
from tensoracle.convert.onnx.precision.placeholders import (
    all_along,
    finite_where,
    from_fp32_inputs,
    isolate_at_normalisation,
    normalisation_of,
    unseen_keys,
    weighing,
)
from tensoracle.convert.onnx.precision.scores import LevelFinder, Scoring, Step, find_scorings

# Below it, float16 rounds a bias by at most 0.03. Swin's masks of -100 are below it.
_LARGE_BIAS = 128
# A mask's level beside a large bias, which it must still outweigh.
_BOUND_BESIDE_BIAS = 2.0**20
# The Attention operator's operands.
_QUERY, _KEY, _VALUE, _MASK = range(4)


def _for_operand(flags: Term, attention: ir.Node, index: int) -> Term:
    """`flags` are (batch, query head, token, 1). The operand may have fewer heads, or no axis for them."""
    operand, query = operands(attention)[index], operands(attention)[_QUERY]
    if rank(operand) == 3:
        return all_along(flags, 1).apply("Squeeze", np.array([1]))
    has_each_head = operand is query or (size(query, 1) is not None and size(operand, 1) == size(query, 1))
    return flags if has_each_head else all_along(flags, 1)


def _replace_operand(node: ir.Node, index: int, changed: Term) -> None:
    """Later passes find an attention's heads and widths in its operands' shapes."""
    changed.value.shape = operands(node)[index].shape
    node.replace_input_with(index, changed.value)


class _Protection:
    def __init__(self, model: ir.Model, target: ir.DataType) -> None:
        self._model, self._target, self._scorings = model, target, find_scorings(model)
        steps = [step for scoring in self._scorings for step in scoring.steps]
        masked = [
            node
            for node in model.graph.all_nodes()
            if is_op(node, "Attention") and len(operands(node)) > _MASK
        ]
        self.operators = list(filter(is_typed, masked))
        # Before the masks are clamped, which makes their sentinels look like large biases.
        levels_of = LevelFinder(model)
        self._levels = {step.node: levels_of(step.joining) for step in steps if step.joining}
        self._levels |= {node: levels_of(operands(node)[_MASK]) for node in self.operators}
        # A model that is in 16 bits already has no more digits or range in its own framework.
        is_narrowed = main_float_type(model) == FLOAT
        large = (node for node, levels in self._levels.items() if levels.size >= _LARGE_BIAS)
        self._large = {node for node in large if is_narrowed and not is_op(node, "Where")}
        self._masks = MaskEditor(
            model, max(mask_bound(target), _BOUND_BESIDE_BIAS if self._large else 0), steps
        )
        self._from_inputs = from_inputs(model)
        self._exposed = from_fp32_inputs(model) if is_narrowed and target == FLOAT16 else set()
        self.kept: set[ir.Node] = set()
        self.has_isolated = False

    @property
    def has_changed(self) -> bool:
        return self._masks.has_changed

    def _isolate_at(self, normalisation: ir.Node | None, hidden: Term) -> bool:
        succeeded = normalisation is not None and isolate_at_normalisation(hidden, normalisation)
        self.has_isolated |= succeeded
        return succeeded

    def _hides_no_row(self, scoring: Scoring) -> bool:
        """Whether its one mask is a constant that shows each query a key, as a causal one does."""
        step = scoring.only_sum()
        if step is None or (values := constant(operands(step.node)[step.other])) is None:
            return False
        return bool((np.abs(values.astype(np.float32)) < self._masks.hiding_level).any(-1).all())

    def _sums_with_clamped_masks(self) -> dict[ir.Node, set[int]]:
        """And which of their operands those are. None in bfloat16, where a clamped mask still absorbs any score."""
        harmless = {step.node for own in self._scorings if self._hides_no_row(own) for step in own.steps}
        sums: dict[ir.Node, set[int]] = defaultdict(set)
        for value in self._masks.clamped if self._target == FLOAT16 else ():
            for node, index in value.uses():
                if is_op(node, "Add", "Sub") and is_typed(node) and node not in harmless:
                    sums[node].add(index)
        return sums

    def _isolate_values(self, scoring: Scoring) -> list[Step]:
        """Returns the steps that add a mask of padding, which must absorb the scores of a placeholder's key."""
        product = weighing(scoring)
        if product is None or product.inputs[1] not in self._exposed or not is_typed(product):
            return []
        sums = []
        for step in scoring.steps:
            is_choice = is_op(step.node, "Where")
            deciding = step.node.inputs[0] if is_choice else step.joining
            if deciding not in self._from_inputs or not self._levels[step.node].hides:
                continue
            values = self._masks.operand(product, 1)
            if is_choice:
                hidden = step.replaces(values)
            else:
                hidden = values.like(self._masks.hidden(step.node, step.other).value)
                sums.append(step)
            normalisation = normalisation_of(values.value) if rank(step.node.outputs[0]) == 4 else None
            if self._isolate_at(normalisation, hidden):
                continue
            if (unseen := unseen_keys(hidden, step, product)) is not None:
                product.replace_input_with(1, finite_where(unseen, values).value)
        return sums

    def protect_written_out(self) -> None:
        sums, shifts = self._sums_with_clamped_masks(), []
        for scoring in self._scorings:
            for step in self._isolate_values(scoring):
                sums[step.node].add(step.other)
            if (only := scoring.only_sum()) and only.node in self._large:
                shifts.append(only)
                if self._levels[only.node].sentinel:
                    sums[only.node].add(only.other)
            else:
                self.kept |= {step.node for step in scoring.steps} & self._large
        for node in [node for node in self._model.graph.all_nodes() if node in sums]:
            self._masks.absorb(node, sums[node])
        for step in shifts:
            self._masks.shift(step.node, step.other, -mask_bound(self._target))

    def protect_operator(self, node: ir.Node) -> None:
        query, key, value, mask = (
            self._masks.operand(node, index) for index in (_QUERY, _KEY, _VALUE, _MASK)
        )
        levels, is_large = self._levels[node], node in self._large
        absorbs = levels.sentinel and (
            is_large or (self._target == FLOAT16 and mask.value in self._masks.clamped)
        )
        # With a cache, or a mask that is shorter than the keys, the mask's columns are not the operand's tokens.
        is_aligned = not any(node.inputs[4:6]) and size(mask.value, -1) in (None, size(key.value, -2))
        pads = mask.value in self._from_inputs and (mask.dtype == BOOL or levels.hides)
        isolates = value.value in self._exposed and is_aligned and pads
        if absorbs or isolates:
            hidden = (
                ~mask.like(unrepeated(mask.value)) if mask.dtype == BOOL else self._masks.hidden(node, _MASK)
            )
            hidden &= hidden.like(np.ones((1, 1, 1, 1), bool))
            if absorbs:
                _replace_operand(
                    node, _QUERY, where(_for_operand(all_along(hidden, 3), node, _QUERY), 0, query)
                )
            normalisation = normalisation_of(key.value, value.value) if isolates else None
            if isolates and not self._isolate_at(normalisation, hidden):
                unseen = _for_operand(all_along(hidden, 2).apply("Transpose", perm=[0, 1, 3, 2]), node, _KEY)
                _replace_operand(node, _KEY, where(unseen, 0, key))
                _replace_operand(node, _VALUE, finite_where(unseen, value))
        # A row's maximum may be at a key that the causal flag hides.
        if is_large and node.attributes.get_int("is_causal"):
            self.kept.add(node)
        elif is_large:
            self._masks.shift(node, _MASK, -mask_bound(self._target))


def protect_attention(model: ir.Model, target: ir.DataType, kept: set[ir.Node]) -> bool:
    """Prepares a model for computing in the 16-bit `target`. Adds the nodes that must stay in fp32 to `kept`."""
    protection = _Protection(model, target)
    protection.protect_written_out()
    for node in protection.operators:
        protection.protect_operator(node)
    if protection.has_isolated:
        model.graph.sort()
    kept |= protection.kept
    return protection.has_changed

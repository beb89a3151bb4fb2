"""Nodes that are computed from an attention's additive mask or bias. The layers that share a mask share them too."""

import functools
import math
from collections.abc import Collection, Iterable

import onnx_ir as ir

from tensoracle.convert.onnx.graph.editing import Editor
from tensoracle.convert.onnx.graph.element_types import FLOAT
from tensoracle.convert.onnx.graph.matching import is_op
from tensoracle.convert.onnx.graph.terms import BeforeNode, Term, where
from tensoracle.convert.onnx.precision.masks import SENTINEL, clamp_masks
from tensoracle.convert.onnx.precision.scores import Step


class MaskEditor:
    """It first clamps the model's masks to `bound`. Each method writes before `node`, and takes its operand `index`."""

    def __init__(self, model: ir.Model, bound: float, steps: Iterable[Step]) -> None:
        self.clamped = clamp_masks(model, bound)
        self.hiding_level = min(SENTINEL, bound / 2)
        self._model, self._editor = model, Editor(model)
        self._steps = {step.node.outputs[0]: step for step in steps}
        self._hidden: dict[object, ir.Value] = {}
        self._shifted: dict[object, ir.Value] = {}
        self._absorbed: dict[ir.Node, list[ir.Value]] = {}

    @property
    def has_changed(self) -> bool:
        return bool(self.clamped) or self._editor.has_added

    def operand(self, node: ir.Node, index: int) -> Term:
        return BeforeNode(self._model, self._editor, node).term(node.inputs[index])

    def hidden(self, node: ir.Node, index: int) -> Term:
        """Where the mask hides a key."""
        mask = self.operand(node, index)
        if (key := (mask.value, node.graph)) not in self._hidden:
            self._hidden[key] = self._find_hidden(mask).value
        return mask.like(self._hidden[key])

    def _find_hidden(self, mask: Term) -> Term:
        """Masked scores are traced back to their mask, since TensorRT fuses no attention that compares its scores."""
        if mask.value not in self.clamped:
            return abs(mask).cast(FLOAT) > SENTINEL
        if step := self._steps.get(mask.value):
            earlier = mask.like(step.node.inputs[step.index])
            if step.node in self._absorbed:
                return functools.reduce(Term.__or__, map(mask.like, self._absorbed[step.node]))
            if is_op(step.node, "Where") and earlier.value not in self.clamped:
                return step.replaces(mask)
            if is_op(step.node, "Cast", "Identity"):
                return self._find_hidden(earlier)
        return abs(mask).cast(FLOAT) > self.hiding_level

    def absorb(self, node: ir.Node, masks: Collection[int]) -> None:
        """In the sum `node`, an operand counts as zero where only the other, which is among `masks`, hides the key."""
        terms = [self.operand(node, index) for index in (0, 1)]
        hidden = {index: self.hidden(node, index) for index in sorted(masks)}
        self._absorbed[node] = [own.value for own in hidden.values()]
        for index, own in hidden.items():
            other = 1 - index
            absorbed = own & ~hidden[other] if other in hidden else own
            node.replace_input_with(other, where(absorbed, 0, terms[other]).value)

    def shift(self, node: ir.Node, index: int, lowest: float) -> None:
        """Gives each row of the bias a maximum of 0, and nothing below `lowest`. A row of -inf stays so."""
        bias = self.operand(node, index)
        if (key := (bias.value, node.graph)) not in self._shifted:
            largest = bias.reduce("ReduceMax", [-1])
            below = bias.like(lowest).apply("Max", bias - largest)
            shifted = where(largest.cast(FLOAT).is_infinite(), -math.inf, below).value
            shifted.shape, self._shifted[key] = bias.value.shape, shifted
        node.replace_input_with(index, self._shifted[key])

"""Bias folding: a linear layer's bias goes into its weights, if its input comes from a layer normalisation.

    before:  LayerNorm(x, gain, shift) @ W + bias        x is [..., C], and W is [C, M]
    after:   LayerNorm(x, 1, 0.25) @ W'

    W' = gain * W - (the mean of each column of gain * W) + (shift @ W + bias) / (0.25 * C)

A normalised row sums to 0, so with 0.25 added to each element it sums to 0.25 * C, whatever x is. Adding a number to a
whole column of the weights therefore adds a constant to that column's result, which is what a bias does.
projections.py says why a product with no bias is faster.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from tensoracle.convert.onnx.graph.editing import Editor
from tensoracle.convert.onnx.graph.element_types import FLOATS
from tensoracle.convert.onnx.graph.matching import constant, made_by, operands, permutation, rank, size

# A larger shift would cost the normalised values digits, and a smaller one would cost the weights digits.
_SHIFT = 0.25
# What is added to the weights may have at most this share of their norm.
_MOST_OFFSET = 0.5


def moved_rows(node: ir.Node) -> list[ir.Value]:
    """The operands whose rows (along the last axis) `node` only moves, whole. Empty if it does anything else."""
    first, result = operands(node)[0], node.outputs[0]
    count, width = rank(first), size(first, -1)
    if not count or width is None or width != size(result, -1):
        return []
    if node.op_type == "Cast":
        return [first] if first.dtype in FLOATS.values() else []
    if node.op_type == "Transpose":
        return [first] if permutation(node)[-1:] == [count - 1] else []
    if node.op_type == "Slice":
        axes = constant(operands(node)[3]) if len(operands(node)) > 3 else None
        return [first] if axes is not None and count - 1 not in axes % count else []
    if node.op_type != "Reshape" and node.attributes.get_int("axis", 0) % count == count - 1:
        return []
    return operands(node) if node.op_type == "Concat" else [first]


@dataclass(frozen=True)
class Normalisation:
    node: ir.Node
    scale: NDArray[np.float32]
    shift: NDArray[np.float32]

    def with_bias_inside(self, weights: NDArray[Any], bias: NDArray[Any]) -> NDArray[np.float32] | None:
        """W', for the result of `Shifter.shifted`. None if the bias is so large that W would lose digits beside it."""
        scaled = self.scale[:, None] * weights
        offsets = (self.shift @ weights + bias) / (_SHIFT * len(weights))
        if np.linalg.norm(offsets) * np.sqrt(len(weights)) > _MOST_OFFSET * np.linalg.norm(scaled):
            return None
        result: NDArray[np.float32] = scaled + (offsets - scaled.mean(axis=0))
        return result


def normalisation_before(value: ir.Value) -> Normalisation | None:
    """The one normalisation from which every row of `value` comes."""
    found, seen, waiting = set(), {value}, [value]
    while waiting:
        current = waiting.pop()
        if (node := made_by(current, "LayerNormalization")) and current is node.outputs[0]:
            found.add(node)
            continue
        node = made_by(current, "Reshape", "Transpose", "Slice", "Concat", "Gather", "Cast")
        if not (sources := moved_rows(node) if node else []):
            return None
        waiting += set(sources) - seen
        seen.update(sources)
    node = found.pop()
    source, *affine = operands(node)
    scale, shift = constant(affine[0]), constant(affine[1]) if affine[1:] else np.zeros(size(value, -1) or 0)
    if found or scale is None or shift is None or not scale.shape == shift.shape == (size(value, -1),):
        return None
    if node.attributes.get_int("axis", -1) not in (-1, (rank(source) or 0) - 1):
        return None
    return Normalisation(node, scale.astype(np.float32), shift.astype(np.float32))


class Shifter:
    def __init__(self, editor: Editor) -> None:
        self._editor = editor
        self._made: dict[ir.Value, ir.Value] = {}

    def shifted(self, value: ir.Value) -> ir.Value:
        """A copy of the nodes from the normalisation to `value`, with a gain of 1 and a shift of 0.25."""
        if value not in self._made:
            node = value.producer()
            assert node is not None
            given: list[Any] = operands(node)
            if node.op_type == "LayerNormalization":
                given[1:] = [np.full(size(value, -1) or 0, number) for number in (1, _SHIFT)]
            else:
                moved = moved_rows(node)
                given[: len(moved)] = map(self.shifted, moved)
            self._made[value] = self._editor.repeat(node, node, given)
        return self._made[value]

"""A decomposed relative-position bias, as in MViTv2, ViTDet and SAM, is never written out.

    before:  q @ k^T + Reshape(by_row [..., R, 1] + by_column [..., 1, C])          the keys are a grid of R x C
    after:   q @ k^T + Concat(by_row, by_column) @ places^T

`places` is [R * C, R + C], with a one for each key's row and one for its column.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from tensoracle.convert.onnx.forms.kernels.attention_operands import PIECE, source_of
from tensoracle.convert.onnx.forms.kernels.sizes import Sizes
from tensoracle.convert.onnx.forms.kernels.strides import RESHAPES, views_of
from tensoracle.convert.onnx.forms.kernels.writing import Writing
from tensoracle.convert.onnx.graph.inserting import Inserter
from tensoracle.convert.onnx.graph.matching import constant, made_by, operands, size
from tensoracle.convert.onnx.programs.nodes import call_own_operator

# The kernel has room for them.
_MOST_TERMS = 128
_WIDEST = 128


def _padded(count: int) -> int:
    return count + -count % PIECE


def _before_reshapes(value: ir.Value) -> ir.Value:
    while node := made_by(value, *RESHAPES):
        value = operands(node)[0]
    return value


@dataclass(frozen=True)
class GridBias:
    parts: tuple[ir.Value, ir.Value]
    counts: tuple[int, int]
    """The rows and the columns of the keys."""

    @property
    def terms(self) -> int:
        return sum(map(_padded, self.counts))

    def places(self) -> NDArray[np.float64]:
        rows, columns = np.indices(self.counts).reshape(2, -1)
        return np.hstack(
            [np.eye(_padded(own))[at] for own, at in zip(self.counts, (rows, columns), strict=True)]
        )

    def _table(self, axis: int, queries: ir.Value, sizes: Sizes) -> NDArray[Any] | None:
        """If that part is the product of the queries with a constant table for each of their rows, or columns."""
        product = made_by(_before_reshapes(self.parts[axis]), "Einsum")
        letters = product.attributes.get_string("equation", "").replace(" ", "") if product else ""
        spelling = ("bhwc,hkc->bhwk", "bhwc,wkc->bhwk")[axis]
        if not product or list(map(letters.index, letters)) != list(map(spelling.index, spelling)):
            return None
        factor, table = operands(product)[0], constant(operands(product)[1])
        own = {root: (view.start, view.runs, view.factor) for root, view in views_of(queries, sizes)}
        is_same = any(
            own.get(root) == (view.start, view.runs, view.factor) for root, view in views_of(factor, sizes)
        )
        lines = [size(factor, 1) or 0, size(factor, 2) or 0]
        wanted = (lines[axis], self.counts[axis], size(queries, 3))
        if table is None or not is_same or math.prod(lines) != size(queries, 2) or table.shape != wanted:
            return None
        return np.pad(table, [(0, 0), (0, -self.counts[axis] % PIECE), (0, 0)])

    def of_queries(self, add: Inserter, queries: ir.Value, writing: Writing) -> ir.Value:
        """Concat(by_row, by_column), as [B, H, T, terms]."""
        sizes, source = writing.sizes, source_of(queries, writing.sizes, scaled=False)
        heads, tokens, width = (size(queries, axis) or 0 for axis in (1, 2, 3))
        tables = [own for axis in (0, 1) if (own := self._table(axis, queries, sizes)) is not None]
        is_alike = len(tables) == 2 and len(tables[0]) * len(tables[1]) == tokens
        if is_alike and width <= _WIDEST:
            given = [writing.operand(add, source), *(add.constant(own, queries.dtype) for own in tables)]
            name, places = f"grid_bias_{-(-width // 32) * 32}", source.attributes("q")
            return call_own_operator(add, name, given, [queries.dtype], heads=heads, **places)[0]
        parts = [
            add("Pad", add("Reshape", part, [-1, heads, tokens, count]), [0] * 7 + [-count % PIECE])
            for part, count in zip(self.parts, self.counts, strict=True)
        ]
        return add("Concat", *parts, axis=3)


def grid_bias_of(bias: ir.Value, scores: int, keys: int, sizes: Sizes) -> GridBias | None:
    """`scores` is the number of all the scores, at the generic sizes."""
    addition = made_by(_before_reshapes(bias), "Add")
    shape = addition and sizes.generic(addition.outputs[0])
    if not addition or not shape or math.prod(shape) != scores or (sizes.generic(bias) or [0])[-1] != keys:
        return None
    rows, columns = (size(addition.outputs[0], axis) or 0 for axis in (-2, -1))
    by_shape = {sizes.generic(own): own for own in operands(addition)}
    by_row, by_column = by_shape.get((*shape[:-1], 1)), by_shape.get((*shape[:-2], 1, columns))
    if by_row is None or by_column is None or rows * columns != keys:
        return None
    found = GridBias((by_row, by_column), (rows, columns))
    return found if found.terms <= _MOST_TERMS else None

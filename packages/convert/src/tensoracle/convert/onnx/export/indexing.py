"""Translations of operators that only pick elements."""

import numpy as np
import onnx_ir as ir

from tensoracle.convert.onnx.export.translating import term, translates
from tensoracle.convert.onnx.graph.terms import Term


@translates("diagonal", "diagonal_copy")
def _diagonal(value: ir.Value, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Term:
    """torch.onnx multiplies by an identity matrix, so an infinity beside the diagonal would make NaN on it."""
    x, count = term(value), len(value.shape or ())
    axes = [dim1 % count, dim2 % count]
    rows, columns = (x.shape().apply("Gather", np.array(axis)) for axis in axes)
    row, column = max(-offset, 0), max(offset, 0)
    length = (rows - row).apply("Min", columns - column).apply("Max", 0)
    # In the flattened matrix, the diagonal starts at (row, column) and goes on in steps of columns + 1.
    places = rows.like(0).apply("Range", length, 1) * (columns + 1) + (columns * row + column)
    matrices = x.apply("Transpose", perm=[axis for axis in range(count) if axis not in axes] + axes)
    return matrices.apply("Reshape", np.array([0] * (count - 2) + [-1])).apply("Gather", places, axis=-1)

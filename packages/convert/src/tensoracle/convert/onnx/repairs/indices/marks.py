"""Marking an output for a bad index: with NaN, or with the least value of a signed integer type."""

import functools
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from tensoracle.convert.onnx.graph.element_types import FLOATS
from tensoracle.convert.onnx.graph.inserting import INT32, INT64, Inserter
from tensoracle.convert.onnx.graph.matching import is_op, made_by, rank, size
from tensoracle.convert.onnx.repairs.indices.guards import any_of

_INT8 = ir.DataType.INT8


def can_mark(output: ir.Value) -> bool:
    """A TensorScatter's result shares its input's memory, so no node may come after it."""
    return output.dtype in (*FLOATS.values(), _INT8, INT32, INT64) and not made_by(output, "TensorScatter")


def _by_row(new: Inserter, bad: ir.Value, output: ir.Value) -> ir.Value:
    """Positive for each of the output's rows that has a bad index. Indices that do not divide into them are one row."""
    flags, own, theirs = new.cast(bad, INT32), size(bad, 0), size(output, 0)
    if own is not None and theirs:
        return new.along(
            "ReduceMax", new("Reshape", flags, [1 if own % theirs else theirs, -1]), [1], keepdims=0
        )
    # The names of two varying axes do not tell whether they are one, so the engine compares their sizes.
    count, rows = (new.slice(new("Shape", value), 0, 0, 1) for value in (bad, output))
    divisor = new("Max", rows, 1)
    groups = new("Where", new("Equal", new("Mul", new("Div", count, divisor), divisor), count), divisor, 1)
    grouped = new("Reshape", flags, new("Concat", groups, [-1], axis=0))
    return new("Expand", new.along("ReduceMax", grouped, [1], keepdims=0), rows)


def mark(new: Inserter, output: ir.Value, by_row: Sequence[ir.Value], whole: Sequence[ir.Value]) -> None:
    """Marks the rows that have a flag of `by_row` set, and all for a flag of `whole`. `new` adds to the graph's end."""
    count, dtype, graph = rank(output), output.dtype, output.graph
    assert dtype is not None
    assert graph is not None
    # Rows whose number depends on the data cannot be grouped.
    if not count or any(is_op(node, "NonZero", "NonMaxSuppression", "Compress") for node in graph):
        by_row, whole = [], [*by_row, *whole]
    found = [new.along("Unsqueeze", _by_row(new, bad, output), range(1, count or 0)) for bad in by_row]
    found += [any_of(new, bad) for bad in whole]
    spoilt = new("Greater", functools.reduce(lambda *both: new("Max", *both), found), 0)
    # TensorRT selects no int8.
    wide = new.cast(output, INT32) if dtype == _INT8 else output
    marked = new.cast(new("Where", spoilt, dtype.min if dtype.is_integer() else np.nan, wide), dtype)
    marked.shape = output.shape
    for index in [index for index, value in enumerate(graph.outputs) if value is output]:
        graph.outputs[index] = marked
    output.name, marked.name = marked.name, output.name

"""One kernel normalises and rotates the queries and the keys, ahead of the attention's.

before:  q, k = rope(norm(heads of `all`)), each by several of TensorRT's kernels
after:   both = tensoracle::rotate_heads_...(all, tables)              [B, T, (H + key heads) * D]
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from tensoracle.convert.onnx.forms.attention import HEADS
from tensoracle.convert.onnx.forms.kernels.attention_operands import Source, source_of
from tensoracle.convert.onnx.forms.kernels.rotations import Rotation, RotationFinder, Table
from tensoracle.convert.onnx.forms.kernels.writing import Writing
from tensoracle.convert.onnx.graph.editing import TO_THE_END
from tensoracle.convert.onnx.graph.element_types import FLOAT
from tensoracle.convert.onnx.graph.inserting import INT32, Inserter
from tensoracle.convert.onnx.graph.matching import rank, size
from tensoracle.convert.onnx.programs.nodes import call_own_operator


@dataclass(frozen=True)
class _Terms:
    """Each array is [2, D], as the kernel takes it."""

    first: int
    """The source's column at which a head starts."""
    columns: NDArray[np.int64]
    factors: NDArray[np.float64]
    table_columns: NDArray[np.int64]
    """-1 for a term with no table."""


def rotation_of(source: Source, width: int, finder: RotationFinder) -> Rotation | None:
    """If the heads are the result of a rotation or a norm."""
    root = source.root
    if rank(root) != 4 or size(root, 3) != width or source.start or root.is_graph_output():
        return None
    if source.parts == 1 and source.step not in (0, width):
        return None
    token_axis = 2 if source.parts > 1 or (source.heads == 1 and size(root, 1) == 1) else 1
    found = finder.find(root, token_axis)
    if (
        not found
        or size(root, 3 - token_axis) != source.heads
        or found.source.dtype != (source.cast_to or root.dtype)
    ):
        return None
    is_whole = found.tokens == (0, TO_THE_END)
    return found if is_whole and (len(found.tables) == 2 or (found.epsilon and not found.tables)) else None


def _terms(rotation: Rotation, tables: Sequence[Table]) -> _Terms | None:
    width = rotation.sums.size
    first = min(term.column for own in rotation.sums for term in own.terms)
    columns, factors, places = (
        np.tile(np.arange(width), (2, 1)),
        np.zeros((2, width)),
        np.full((2, width), -1),
    )
    for column, own in enumerate(rotation.sums):
        slots = [tables.index(term.table) if term.table else 0 for term in own.terms]
        if len(set(slots)) < len(slots):
            return None
        for slot, term in zip(slots, own.terms, strict=True):
            columns[slot, column], factors[slot, column] = term.column - first, term.factor
            places[slot, column] = term.table_column if term.table else -1
    reads_all = first == 0 and size(rotation.source, 3) == width
    if columns.max() >= width or (not reads_all and (rotation.epsilon is not None or rotation.skipped)):
        return None
    return _Terms(first, columns, factors, places)


def _leading_axes(table: Table) -> object:
    """Equal for two tables only if their batches and lengths are."""
    shape = table.value.shape or ir.Shape([])
    sizes = [1] * (table.rank - len(shape)) + list(shape)
    return table if shape.has_unknown_dim() else (sizes[0], sizes[table.token_axis])


def table_rows(add: Inserter, table: Table, columns: NDArray[np.int64], writing: Writing) -> ir.Value:
    """As fp32 [B or 1, T or 1, D]. Column -1 is ones."""
    if (known := writing.folded(table.value)) is not None:
        rows: Any = np.array(known, np.float32, ndmin=table.rank)
        rows = np.pad(
            rows.reshape(len(rows), rows.shape[table.token_axis], -1),
            [(0, 0), (0, 0), (0, 1)],
            constant_values=1,
        )
        return writing.constant(add, rows[:, :, columns], FLOAT)
    whole = add.along("Unsqueeze", add.cast(table.value, FLOAT), range(table.rank - (rank(table.value) or 0)))
    count = math.prod(size(table.value, -axis) or 1 for axis in range(1, table.rank - 2))
    rows = add("Reshape", add.along("Squeeze", whole, [3 - table.token_axis]), [0, 0, count])
    return add("Gather", add("Pad", rows, [0, 0, 0, 0, 0, 1], 1), (columns % (count + 1)).tolist(), axis=2)


def _unrotated(add: Inserter, rotation: Rotation, first: int, writing: Writing) -> Source:
    heads, width = rotation.source, rotation.sums.size
    if rotation.token_axis == 1:
        heads = writing.shaped(add("Transpose", heads, perm=HEADS))
    if size(heads, 3) != width:
        heads = writing.shaped(add.slice(heads, 3, first, first + width))
    return source_of(heads, writing.sizes, scaled=False)


def rotate_in_kernel(
    add: Inserter, sources: Sequence[Source], width: int, finder: RotationFinder, writing: Writing
) -> list[Source]:
    """The queries' and the keys' `sources`, as the kernel gives them if it can."""
    q, k = (rotation_of(own, width, finder) for own in sources)
    if not (q and k) or (set(q.tables), q.epsilon, q.skipped) != (set(k.tables), k.epsilon, k.skipped):
        return list(sources)
    lengths = {(writing.sizes.generic(own.source) or [own.source] * 3)[own.token_axis] for own in (q, k)}
    leading = {_leading_axes(own) for own in q.tables}
    first, second = _terms(q, q.tables), _terms(k, q.tables)
    if not (first and second) or len(lengths) > 1 or len(leading) > 1:
        return list(sources)
    if np.any(first.columns != second.columns) or np.any(first.table_columns != second.table_columns):
        return list(sources)
    tables = [
        writing.once(
            (own, columns.tobytes()), lambda own=own, columns=columns: table_rows(add, own, columns, writing)
        )
        for own, columns in zip(q.tables, first.table_columns, strict=False)
    ] or [writing.constant(add, np.ones((1, 1, width)), FLOAT)] * 2
    given = [_unrotated(add, q, first.first, writing), _unrotated(add, k, second.first, writing)]
    (both,) = call_own_operator(
        add,
        f"rotate_heads_{width}{'' if q.epsilon is None else '_norm'}",
        [
            *(writing.operand(add, own) for own in given),
            *tables,
            writing.constant(add, np.stack([first.factors, second.factors]), FLOAT),
            writing.constant(add, first.columns, INT32),
        ],
        [q.source.dtype],
        heads=sources[0].heads,
        key_heads=sources[1].heads,
        skipped=q.skipped,
        epsilon=float(q.epsilon or 0),
        **given[0].attributes("q") | given[1].attributes("k"),
    )
    shape = list(q.source.shape or ())
    both.shape = ir.Shape([shape[0], shape[q.token_axis], (sources[0].heads + sources[1].heads) * width])
    starts = (0, sources[0].heads * width)
    return [
        replace(own, root=both, start=start, step=width, shape=(), parts=1, cast_to=None)
        for own, start in zip(sources, starts, strict=True)
    ]

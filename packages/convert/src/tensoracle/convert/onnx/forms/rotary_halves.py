"""Any rotary position embedding is written as Llama's is, so that rotary.py can fuse it.

    before:  q = heads(x @ Wq), rotated in interleaved pairs (EVA, GPT-J), only in a part of each head (Phi, GPT-NeoX),
             or only behind a class token; and k likewise
    after:   h = heads(x @ Wq with each head's columns in a new order)     [B, H, T, D]
             q = h * cos + Concat(-h[..., D / 2:], h[..., :D / 2]) * sin

The product of a query and a key stays the same if both have their columns in another order. So the two columns of
each rotation are put half a head apart. What is not rotated gets a cosine of 1 and a sine of 0.
"""

from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from tensoracle.convert.onnx.forms.kernels.rotary_calls import table_rows
from tensoracle.convert.onnx.forms.kernels.rotations import Rotation, RotationFinder, Table
from tensoracle.convert.onnx.forms.kernels.sizes import Sizes
from tensoracle.convert.onnx.forms.kernels.writing import Writing
from tensoracle.convert.onnx.forms.rotary import is_by_halves, project, rotate_halves
from tensoracle.convert.onnx.graph.editing import TO_THE_END, Editor
from tensoracle.convert.onnx.graph.inserting import Inserter
from tensoracle.convert.onnx.graph.matching import made_by, nodes_of, only_reader, operands, rank, size
from tensoracle.convert.onnx.graph.target import Target
from tensoracle.convert.onnx.graph.views import Heads, heads_of


@dataclass(frozen=True)
class _Weighing:
    """For each column in the new order, a factor, and the table's column that it is multiplied by, or -1."""

    table: Table
    factors: tuple[float, ...]
    columns: tuple[int, ...]


@dataclass(frozen=True)
class _Halves:
    order: tuple[int, ...]
    """The old place of each column."""
    sources: tuple[int, ...]
    """Its place among the columns of the rotation's source."""
    own: _Weighing
    partner: _Weighing
    skipped: int


def _weighing(rotation: Rotation, order: list[int], sources: list[int]) -> _Weighing | None:
    """The terms that read those columns of the source. None unless they share one table."""
    terms = [
        [term for term in rotation.sums[place].terms if term.column == source]
        for place, source in zip(order, sources, strict=True)
    ]
    tables = {term.table for own in terms for term in own if term.table}
    if len(tables) != 1 or max(map(len, terms)) > 1:
        return None
    factors = tuple(own[0].factor if own else 0 for own in terms)
    return _Weighing(
        tables.pop(), factors, tuple(own[0].table_column if own and own[0].table else -1 for own in terms)
    )


def _in_halves(rotation: Rotation) -> _Halves | None:
    """None unless each column is a sum of itself and of at most one other, whose partner it is in turn."""
    width, first = rotation.sums.size, min(term.column for own in rotation.sums for term in own.terms)
    read = [{term.column - first for term in own.terms} | {place} for place, own in enumerate(rotation.sums)]
    if width % 2 or any(
        len(own) > 2 or max(own) >= width or read[min(own)] != read[max(own)] for own in read
    ):
        return None
    alone = [place for place, own in enumerate(read) if len(own) == 1]
    pairs = sorted(
        {(min(own), max(own)) for own in read if len(own) == 2}
        | set(zip(alone[::2], alone[1::2], strict=True))
    )
    order = [pair[half] for half in (0, 1) for pair in pairs]
    sources = [first + place for place in order]
    own, partner = (
        _weighing(rotation, order, columns) for columns in (sources, np.roll(sources, width // 2).tolist())
    )
    if not own or not partner or (rotation.skipped and size(rotation.source, 3) != width):
        return None
    is_by_token = all(
        (size(one.table.value, one.table.token_axis - one.table.rank) or 1) > 1 for one in (own, partner)
    )
    return (
        _Halves(tuple(order), tuple(sources), own, partner, rotation.skipped)
        if is_by_token or not rotation.skipped
        else None
    )


def _rotated(attention: ir.Node, index: int, finder: RotationFinder) -> tuple[ir.Value, Rotation] | None:
    """That operand before it is repeated for several heads. None if anything else reads it."""
    value, reader = operands(attention)[index], attention
    while only_reader(value, reader.op_type) is reader and size(value, -1) == size(
        operands(attention)[index], -1
    ):
        found = finder.find(value, 2) if rank(value) == 4 else None
        if found and found.tables:
            is_plain = (
                found.epsilon is None
                and found.tokens == (0, TO_THE_END)
                and found.source.dtype == value.dtype
            )
            return (value, found) if is_plain and not is_by_halves(value) else None
        if not (node := made_by(value, "Reshape", "Expand", "Unsqueeze")):
            break
        value, reader = operands(node)[0], node
    return None


def _table(
    add: Inserter, weighing: _Weighing, signs: NDArray[np.float32], rest: tuple[int, float], writing: Writing
) -> ir.Value:
    """As fp32 [B or 1, 1, T, D]. `rest` has the number of tokens that come before the table's, and their value."""
    rows = table_rows(add, weighing.table, np.array(weighing.columns), writing)
    rows = add("Mul", rows, add.constant(signs * weighing.factors, rows.dtype))
    rows = add("Pad", rows, [0, rest[0], 0, 0, 0, 0], rest[1]) if rest[0] else rows
    return writing.shaped(add.along("Unsqueeze", rows, [1]))


def _tables(add: Inserter, halves: _Halves, dtype: ir.DataType, writing: Writing) -> list[ir.Value]:
    signs = np.repeat(np.array([-1, 1], np.float32), len(halves.order) // 2)
    cosines = _table(add, halves.own, signs * signs, (halves.skipped, 1), writing)
    sines = _table(add, halves.partner, signs, (halves.skipped, 0), writing)
    return [writing.shaped(add.cast(own, dtype)) for own in (cosines, sines)]


def _heads(rotation: Rotation, halves: _Halves) -> Heads | None:
    heads = heads_of(rotation.source, by_token=rotation.token_axis == 1)
    return replace(heads, columns=heads.columns[:, halves.sources]) if heads and heads.factor == 1 else None


def _rewrite(editor: Editor, attention: ir.Node, finder: RotationFinder, writing: Writing) -> None:
    if not (q := _rotated(attention, 0, finder)) or not (k := _rotated(attention, 1, finder)):
        return
    if not (first := _in_halves(q[1])) or not (second := _in_halves(k[1])):
        return
    parts = list(filter(None, (_heads(q[1], first), _heads(k[1], second))))
    if len(parts) < 2 or (halves := replace(first, sources=())) != replace(second, sources=()):
        return
    add, dtype = Inserter(editor, attention), q[0].dtype
    assert dtype is not None
    tables = writing.once((halves, dtype), lambda: _tables(add, halves, dtype, writing))
    for (value, _), part in zip((q, k), parts, strict=True):
        heads = project(editor, attention, [part])
        editor.replace(value, rotate_halves(editor, attention, heads, *tables))


def rotate_by_halves(model: ir.Model, target: Target) -> bool:
    editor, sizes = Editor(model), Sizes(model, target)
    finder, writing = RotationFinder(model, sizes), Writing(model, sizes)
    for attention in nodes_of(model, "Attention"):
        if rank(operands(attention)[0]) == 4 and not any(attention.inputs[4:]):
            _rewrite(editor, attention, finder, writing)
    # The keys may be repeated before the place of the attention.
    model.graph.sort()
    return editor.has_added

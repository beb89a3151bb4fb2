"""Rules for gathers and scatters. An index past the true size reads element 0, and writes to a spare slice."""

import onnx_ir as ir

from tensoracle.convert.onnx.graph.inserting import INT64
from tensoracle.convert.onnx.graph.matching import size
from tensoracle.convert.onnx.programs.bounded.step import Step, UnboundableError


def _from_the_start(step: Step, indices: ir.Value, sizes: ir.Value) -> ir.Value:
    """A negative index counts from the true end."""
    add = step.add
    wide = add.cast(indices, INT64)
    return step.note(
        add("Where", add("Less", wide, 0), add("Add", wide, sizes), wide), step.lengths(indices), indices
    )


def _safe_indices(step: Step, axis: int) -> ir.Value:
    table, indices = step.input(), step.input(1)
    if length := step.lengths(table).get(axis):
        indices = _from_the_start(step, indices, step.add.along("Squeeze", length, [0]))
    return step.filled(indices, 0)


def gather(step: Step) -> None:
    table, indices, axis = step.input(), step.input(1), step.axis(0)
    shift = step.rank(indices) - 1
    lengths = {
        own + shift * (own > axis): length for own, length in step.lengths(table).items() if own != axis
    }
    step.use(1, _safe_indices(step, axis))
    step.give(lengths | {axis + own: length for own, length in step.lengths(indices).items()})


def gather_elements(step: Step) -> None:
    step.use(1, _safe_indices(step, step.axis(0)))
    step.give(step.lengths(step.input(1)))


def _index_width(step: Step) -> int:
    if (width := size(step.input(1), -1)) is None:
        raise UnboundableError("the last axis of its indices has no fixed size")
    return width


def _true_sizes(step: Step, axes: range) -> ir.Value:
    return step.add("Concat", *(step.true_size(step.input(), axis) for axis in axes), axis=0)


def gather_nd(step: Step) -> None:
    batch = int(step.attribute("batch_dims", 0))
    for axis in range(batch):
        step.align_inputs([(0, axis), (1, axis)])
    table, indices = step.input(), step.input(1)
    indexed = range(batch, batch + _index_width(step))
    if step.lengths(table).keys() & indexed:
        indices = _from_the_start(step, indices, _true_sizes(step, indexed))
    step.use(1, step.filled(indices, 0))
    shift = step.rank(indices) - 1 - indexed.stop
    kept = {axis + shift: length for axis, length in step.lengths(table).items() if axis >= indexed.stop}
    step.give({**step.lengths(indices), **kept})


def one_hot(step: Step) -> None:
    axis = int(step.attribute("axis", -1)) % (step.rank(step.input()) + 1)
    step.give({own + (own >= axis): length for own, length in step.lengths(step.input()).items()})


def _scatter_with_spare(step: Step, axis: int, indices: ir.Value, spare: ir.Value) -> None:
    """`spare` is the index of a slice that is added along `axis`, and dropped afterwards."""
    add, table = step.add, step.input()
    within = step.is_true_row(indices, list(step.lengths(indices)))
    if within is None:
        step.use(1, indices)
        step.give(step.lengths(table))
        return
    longer = add("Concat", table, add.slice(table, axis, 0, 1), axis=axis)
    (result,) = add.repeat([longer, add("Where", within, indices, spare), step.input(2)])
    step.replace(add.slice(result, axis, 0, -1), step.lengths(table))


def scatter_nd(step: Step) -> None:
    width, rows = _index_width(step), step.rank(step.input(1)) - 1
    for axis in range(rows):
        step.align_inputs([(1, axis), (2, axis)])
    for axis in range(width, step.rank(step.input())):
        step.align_inputs([(0, axis), (2, axis - width + rows)])
    spare = (
        step.add("Concat", step.upper(step.input(), 0), [0] * (width - 1), axis=0)
        if width > 1
        else step.upper(step.input(), 0)
    )
    _scatter_with_spare(step, 0, _from_the_start(step, step.input(1), _true_sizes(step, range(width))), spare)


def scatter_elements(step: Step) -> None:
    axis = step.axis(0)
    for own in range(step.rank(step.input(1))):
        step.align_inputs([(1, own), (2, own)])
    indices = _from_the_start(step, step.input(1), step.true_size(step.input(), axis))
    _scatter_with_spare(step, axis, indices, step.upper(step.input(), axis))

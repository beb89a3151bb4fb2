"""The nodes around one lookup: they find its bad indices, make them harmless, and report them."""

import numpy as np
import onnx_ir as ir

from tensoracle.convert.onnx.graph.dependence import state_count, subgraphs
from tensoracle.convert.onnx.graph.editing import Editor
from tensoracle.convert.onnx.graph.element_types import FLOATS
from tensoracle.convert.onnx.graph.inserting import INT32, INT64, Inserter
from tensoracle.convert.onnx.graph.matching import is_op, operands, rank, size
from tensoracle.convert.onnx.repairs.indices.lookups import Lookup


def _limit(new: Inserter, lookup: Lookup) -> ir.Value:
    """The least index that is too large. With tuples, one for each of their places."""
    table, axis = lookup.table, lookup.axis
    if is_op(lookup.node, "TensorScatter"):
        return new("Add", new("Sub", new.size(table, axis), new.size(operands(lookup.node)[1], axis)), 1)
    if not lookup.has_tuples:
        return new.size(table, axis)
    if width := size(lookup.indices, -1):
        return new.slice(new("Shape", table), 0, axis, axis + width)
    end = new.along("Unsqueeze", new("Add", new.size(lookup.indices, -1), axis), [0])
    return new("Slice", new("Shape", table), [axis], end)


def redirect_bad_indices(new: Inserter, lookup: Lookup) -> ir.Value:
    """Makes the node use 0 for each. Returns which they are, in the shape of the indices."""
    # TensorRT would cut an index to 32 bits, which could bring it into range.
    indices, limit = new.cast(lookup.indices, INT64), _limit(new, lookup)
    if lookup.counts_from_end:
        indices = new("Where", new("Less", indices, 0), new("Add", indices, limit), indices)
    bad = new("Or", new("Less", indices, 0), new("Not", new("Less", indices, limit)))
    harmless = new("Where", bad, 0, indices)
    bad.shape = harmless.shape = lookup.indices.shape
    lookup.node.replace_input_with(lookup.position, harmless)
    if is_op(lookup.node, "TensorScatter"):
        _mark_update(new, lookup.node, bad)
    return bad


def _mark_update(new: Inserter, node: ir.Node, bad: ir.Value) -> None:
    """The result must stay the cache itself, so the NaN goes into what is written."""
    update = operands(node)[1]
    if update.dtype in FLOATS.values() and (count := rank(update)):
        node.replace_input_with(1, new("Where", new.along("Unsqueeze", bad, range(1, count)), np.nan, update))


def can_give_nan(lookup: Lookup) -> bool:
    known = None not in (rank(lookup.table), rank(lookup.indices)) and (
        not lookup.has_tuples or size(lookup.indices, -1) is not None
    )
    is_gather = is_op(lookup.node, "Gather", "GatherElements", "GatherND")
    return is_gather and known and lookup.node.outputs[0].dtype in FLOATS.values()


def give_nan(new: Inserter, lookup: Lookup, bad: ir.Value) -> None:
    """Puts NaN in what the node finds for each bad index."""
    node, table_rank, count = lookup.node, rank(lookup.table) or 0, rank(lookup.indices) or 0
    if lookup.has_tuples:
        bad = new("Greater", new.along("ReduceMax", new.cast(bad, INT32), [count - 1], keepdims=0), 0)
        count, trailing = count - 1, table_rank - lookup.axis - (size(lookup.indices, -1) or 0)
    else:
        trailing = table_rank - lookup.axis - 1 if is_op(node, "Gather") else 0
    where = new.along("Unsqueeze", bad, range(count, count + trailing))
    new.editor.follow(node, new("Where", where, np.nan, node.outputs[0]))


def any_of(new: Inserter, flags: ir.Value) -> ir.Value:
    """An int32 scalar that is positive if any of the flags is set."""
    return new.along("ReduceMax", new("Reshape", new.cast(flags, INT32), [-1]), [0], keepdims=0)


def _add_result(new: Inserter, node: ir.Node, position: int) -> ir.Value:
    """Replaces the node with one that has an int32 result more, at `position`."""
    results = [ir.Value(name=old.name, type=old.type, shape=old.shape) for old in node.outputs]
    added = new.value("bad", INT32)
    wider = new.node(
        node.op_type, node.inputs, [*results[:position], added, *results[position:]], **node.attributes
    )
    wider.name = node.name
    ir.convenience.replace_all_uses_with(node.outputs, results, replace_graph_outputs=True)
    assert node.graph is not None
    node.graph.remove(node, safe=True)
    return added


def report_from_subgraphs(editor: Editor, node: ir.Node, flags: dict[ir.Graph, list[ir.Value]]) -> ir.Value:
    """Gives an If, a Loop or a Scan a result that is positive if any of its subgraphs' flags was ever set."""
    new = Inserter(editor, node)

    def any_in(graph: ir.Graph, so_far: ir.Value) -> ir.Value:
        inner = new.within(graph)
        return inner("Max", so_far, *(any_of(inner, one) for one in flags.get(graph) or [so_far]))

    zero = new.constant(0, INT32)
    if is_op(node, "If"):
        for branch in subgraphs(node):
            branch.outputs.append(any_in(branch, zero))
        return _add_result(new, node, len(node.outputs))
    # It is one more carried value. A Loop has its count and its condition before those.
    body, states, skipped = subgraphs(node)[0], state_count(node), 2 if is_op(node, "Loop") else 0
    carried = new.value("bad", INT32)
    carried.shape = ir.Shape([])
    body.inputs.insert(skipped + states, carried)
    # The body's outputs start with a Loop's condition, but not with its count.
    body.outputs.insert(skipped // 2 + states, any_in(body, carried))
    given = [*node.inputs[: skipped + states], zero, *node.inputs[skipped + states :]]
    node.resize_inputs(len(given))
    for index, value in enumerate(given):
        node.replace_input_with(index, value)
    return _add_result(new, node, states)

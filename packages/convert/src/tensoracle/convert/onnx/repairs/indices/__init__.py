"""Gather(table, i) -> Where(bad, NaN, Gather(table, Where(bad, 0, i))), with bad = i is outside the table.

The source raises for such an index. An engine cannot: TensorRT reads zeros there, and lets a scatter write there.
An output that the NaN is not sure to reach, as behind a Relu or an ArgMax, is marked itself:

    y  ->  Where(Any(bad) in that row, NaN or the least integer, y)
"""

from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir

from tensoracle.convert.onnx.dataflow import Dataflow, subgraphs
from tensoracle.convert.onnx.editing import Editor
from tensoracle.convert.onnx.folding import Folder
from tensoracle.convert.onnx.inserting import Inserter
from tensoracle.convert.onnx.matching import made_by
from tensoracle.convert.onnx.origins import describe_node
from tensoracle.convert.onnx.repairs.indices.bounds import IntegerBounds
from tensoracle.convert.onnx.repairs.indices.guards import (
    can_give_nan,
    give_nan,
    redirect_bad_indices,
    report_from_subgraphs,
)
from tensoracle.convert.onnx.repairs.indices.lookups import Lookup, lookup_of
from tensoracle.convert.onnx.repairs.indices.marks import can_mark, mark
from tensoracle.convert.onnx.repairs.indices.spread import Effect, spread
from tensoracle.core import BuildError


@dataclass(frozen=True)
class _Guard:
    lookup: Lookup
    node: ir.Node
    """In the main graph: the lookup's own, or the one that it is inside."""
    bad: ir.Value
    """Flags, in the main graph."""
    row_axis: int | None = None


def _may_be_bad(lookup: Lookup, flow: Dataflow) -> bool:
    if lookup.writes or lookup.indices in flow.from_values:
        return True
    # Positions in a table of weights. Other indices that follow from sizes follow from those of their table.
    is_weights = lookup.table not in flow.from_values and lookup.table not in flow.from_sizes
    is_floating = lookup.table.dtype is not None and lookup.table.dtype.is_floating_point()
    return is_weights and is_floating and lookup.indices in flow.from_sizes


def _guards_in(
    graph: ir.Graph, editor: Editor, lookups: Mapping[ir.Node, Lookup], flow: Dataflow
) -> list[_Guard]:
    guards = []
    for node in list(graph):
        if lookup := lookups.get(node):
            row_axis = lookup.row_axis if lookup.indices in flow.from_values else None
            guards.append(
                _Guard(lookup, node, redirect_bad_indices(Inserter(editor, node), lookup), row_axis)
            )
        inner = {body: _guards_in(body, editor, lookups, flow) for body in subgraphs(node)}
        if first := next((guard for own in inner.values() for guard in own), None):
            flags = {body: [guard.bad for guard in own] for body, own in inner.items()}
            bad = report_from_subgraphs(editor, node, flags)
            guards.append(_Guard(first.lookup, bad.producer() or node, bad))
    return guards


def _seeds(guards: list[_Guard]) -> dict[ir.Value, Effect]:
    seeds = {}
    for number, guard in enumerate(guards):
        bit, is_own = 1 << number, guard.node is guard.lookup.node
        for result in guard.node.outputs:
            seeds[result] = effect = Effect(bit, sure=bit if is_own and can_give_nan(guard.lookup) else 0)
            if guard.row_axis is None:
                effect.mixed = bit
            else:
                effect.rows[guard.row_axis] = bit
    return seeds


def _members(lookups: int, guards: list[_Guard]) -> list[_Guard]:
    return [guard for number, guard in enumerate(guards) if lookups >> number & 1]


def _refuse_unmarkable(
    guards: list[_Guard], outputs: Mapping[ir.Value, Effect], origins: Mapping[str, str]
) -> None:
    reached = shown = 0
    for output, effect in outputs.items():
        reached |= effect.reached
        shown |= effect.reached if can_mark(output) or made_by(output, "TensorScatter") else 0
    for guard in _members(reached & ~shown, guards):
        raise BuildError(
            f"{describe_node(guard.lookup.node, origins)} takes indices that may be outside its table. An engine "
            "shows that with NaN or the least integer, but the outputs that depend on it are of types such as bool "
            "and uint8, which have no value to spare. Return a float or a signed integer, or clip the indices.",
            kind="index",
        )


def guard_indices(model: ir.Model, origins: Mapping[str, str]) -> bool:
    """Raises BuildError if no output could show a bad index."""
    found = [lookup for node in model.graph.all_nodes() if (lookup := lookup_of(node))]
    if not found:
        return False
    flow, bounds = Dataflow(model), IntegerBounds(model)
    lookups = {one.node: one for one in found if _may_be_bad(one, flow) and not bounds.is_in_range(one)}
    if not lookups:
        return False
    editor, graph = Editor(model), model.graph
    guards = _guards_in(graph, editor, lookups, flow)
    effects, harmful = spread(graph, _seeds(guards), Folder(model, Dataflow(model)))
    outputs = {output: effects[output] for output in graph.outputs if output in effects}
    _refuse_unmarkable(guards, outputs, origins)

    giving_nan = 0
    for output, effect in outputs.items():
        sure = effect.sure & ~harmful
        giving_nan |= sure
        if (unsure := effect.reached & ~sure) and can_mark(output) and (last := output.producer()):
            by_row, whole = (
                [guard.bad for guard in _members(unsure & own, guards)]
                for own in (effect.by_row, ~effect.by_row)
            )
            mark(Inserter(editor, last, graph), output, by_row, whole)
    for guard in _members(giving_nan, guards):
        give_nan(Inserter(editor, guard.node), guard.lookup, guard.bad)
    return True

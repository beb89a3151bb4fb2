"""Bounds checks for the indices of gathers and scatters.

    before:  e = Gather(table [V, C], ids [B, T])                          [B, T, C]
    after:   bad = ids is outside the table                                [B, T]
             e = Where(bad, NaN, Gather(table, Where(bad, 0, ids)))

PyTorch and onnxruntime raise for such an index. An engine cannot: TensorRT reads zeros there, and lets a scatter write
there. So the answer shows it. An output that the NaN is not sure to reach, as behind a Relu or an ArgMax, is marked
itself:

    before:  y [B, ...]
    after:   Where(that row of ids has a bad index, NaN or the least integer, y)

bounds.py proves that some indices need no check. spread.py and rows.py find the outputs and rows that an index affects.
guards.py adds the nodes around a lookup, and marks.py those at an output.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import onnx_ir as ir

from tensoracle.convert.onnx.graph.dependence import Dataflow, subgraphs
from tensoracle.convert.onnx.graph.editing import Editor
from tensoracle.convert.onnx.graph.folding import Folder
from tensoracle.convert.onnx.graph.inserting import Inserter
from tensoracle.convert.onnx.graph.layout import IN_RANGE
from tensoracle.convert.onnx.graph.matching import made_by
from tensoracle.convert.onnx.graph.origins import describe_node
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

_Item = TypeVar("_Item")


@dataclass(frozen=True)
class _Suspect:
    """A node of the main graph that may meet a bad index."""

    node: ir.Node
    lookup: Lookup
    """The node's own, or the first in its subgraphs."""


def _may_be_bad(lookup: Lookup, flow: Dataflow) -> bool:
    if lookup.writes or lookup.indices in flow.from_values:
        return True
    # Positions in a table of weights. Other indices that follow from sizes follow from those of their table.
    is_weights = lookup.table not in flow.from_values and lookup.table not in flow.from_sizes
    is_floating = lookup.table.dtype is not None and lookup.table.dtype.is_floating_point()
    return is_weights and is_floating and lookup.indices in flow.from_sizes


def _first_lookup(node: ir.Node, lookups: Mapping[ir.Node, Lookup]) -> Lookup | None:
    nodes = [node, *(inner for body in subgraphs(node) for inner in body.all_nodes())]
    return next((lookups[one] for one in nodes if one in lookups), None)


def _seeds(suspects: list[_Suspect], flow: Dataflow) -> dict[ir.Value, Effect]:
    """The effect of each suspect's bad index on its own results."""
    seeds = {}
    for number, suspect in enumerate(suspects):
        bit, lookup = 1 << number, suspect.lookup
        is_own = suspect.node is lookup.node
        for result in suspect.node.outputs:
            seeds[result] = effect = Effect(bit, sure=bit if is_own and can_give_nan(lookup) else 0)
            if is_own and lookup.row_axis is not None and lookup.indices in flow.from_values:
                effect.rows[lookup.row_axis] = bit
            else:
                effect.mixed = bit
    return seeds


def _redirect(node: ir.Node, editor: Editor, lookups: Mapping[ir.Node, Lookup]) -> ir.Value | None:
    """Makes the bad indices of the node and its subgraphs harmless. Returns their flags, if it may have any."""
    if node in lookups:
        return redirect_bad_indices(Inserter(editor, node), lookups[node])
    flags = {
        body: [bad for inner in list(body) if (bad := _redirect(inner, editor, lookups))]
        for body in subgraphs(node)
    }
    return report_from_subgraphs(editor, node, flags) if any(flags.values()) else None


def _members(bits: int, items: Sequence[_Item]) -> list[_Item]:
    """The items whose bits are set. Bit i stands for suspect i."""
    return [item for number, item in enumerate(items) if bits >> number & 1]


def _refuse_unmarkable(
    suspects: list[_Suspect], outputs: Iterable[tuple[ir.Value, Effect]], origins: Mapping[str, str]
) -> None:
    reached = shown = 0
    for output, effect in outputs:
        reached |= effect.reached
        shown |= effect.reached if can_mark(output) or made_by(output, "TensorScatter") else 0
    for suspect in _members(reached & ~shown, suspects):
        raise BuildError(
            f"{describe_node(suspect.lookup.node, origins)} takes indices that may be outside its table. An engine "
            "shows that with NaN or the least integer, but the outputs that depend on it are of types such as bool "
            "and uint8, which have no value to spare. Return a float or a signed integer, or clip the indices.",
            kind="index",
        )


def guard_indices(model: ir.Model, origins: Mapping[str, str]) -> bool:
    """Raises BuildError if no output could show a bad index."""
    found = [
        lookup
        for node in model.graph.all_nodes()
        if IN_RANGE not in node.meta and (lookup := lookup_of(node))
    ]
    if not found:
        return False
    flow, bounds = Dataflow(model), IntegerBounds(model)
    lookups = {one.node: one for one in found if _may_be_bad(one, flow) and not bounds.is_in_range(one)}
    if not lookups:
        return False
    graph = model.graph
    suspects = [_Suspect(node, first) for node in graph if (first := _first_lookup(node, lookups))]
    effects, harmful = spread(graph, _seeds(suspects, flow), Folder(model, flow))
    # By position, since the guards may put other values there.
    reached = {index: effects[output] for index, output in enumerate(graph.outputs) if output in effects}
    _refuse_unmarkable(
        suspects, ((graph.outputs[index], effect) for index, effect in reached.items()), origins
    )

    editor = Editor(model)
    flags = [bad for suspect in suspects if (bad := _redirect(suspect.node, editor, lookups))]
    giving_nan = 0
    for index, effect in reached.items():
        output, sure = graph.outputs[index], effect.sure & ~harmful
        giving_nan |= sure
        if (unsure := effect.reached & ~sure) and can_mark(output) and (last := output.producer()):
            by_row, whole = (_members(unsure & own, flags) for own in (effect.by_row, ~effect.by_row))
            mark(Inserter(editor, last, graph), output, by_row, whole)
    for suspect, bad in _members(giving_nan, list(zip(suspects, flags, strict=True))):
        give_nan(Inserter(editor, suspect.node), suspect.lookup, bad)
    return True

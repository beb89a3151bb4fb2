"""Passes that make a graph a program: TensorRT's plans, with the kernels of declared operators between them.

A node of another domain calls the operator of that name. To put one of the producer's kernels into a graph, a pass in
`repairs` or `forms` writes such a node with `nodes.call_own_operator`. `lower_operators` runs after them all.

A change to what these passes do needs a new version in tensoracle.runtime.graphs.onnx.rewrites, or old engines stay
hits.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir
from onnx_ir.passes import common

from tensoracle.convert.onnx.graph.editing import Editor
from tensoracle.convert.onnx.graph.element_types import coarsest_type
from tensoracle.convert.onnx.graph.origins import describe_node
from tensoracle.convert.onnx.graph.passes import run_passes
from tensoracle.convert.onnx.graph.scatters import reducing_scatters, remember_axes
from tensoracle.convert.onnx.programs.bounded import has_bounded_results, run_at_upper_bounds
from tensoracle.convert.onnx.programs.declared_calls import (
    ASKED_TYPE,
    declared_call,
    half_named,
    type_operators,
)
from tensoracle.convert.onnx.programs.nodes import FindOperator, operator_name
from tensoracle.convert.onnx.programs.scatters import scatter_with_kernels, warn_of_looped_experts
from tensoracle.convert.onnx.programs.sorts import long_float_sorts, sort_with_kernels
from tensoracle.convert.onnx.programs.stand_ins import CutCall, cut_out
from tensoracle.core import BuildError

__all__ = ["CutCall", "Lowered", "lower_operators", "needs_program", "operators_in", "type_operators"]


@dataclass(frozen=True)
class Lowered:
    calls: Sequence[CutCall]
    """In the order of the graph."""
    lengths: Mapping[str, list[tuple[int, str]]]
    """For each output whose size depends on the data, those axes, each with the new output that has its size."""
    passes: Sequence[str]


def declared_nodes(model: ir.Model, find: FindOperator) -> list[ir.Node]:
    return [node for node in model.graph.all_nodes() if node.domain and find(operator_name(node))]


def operators_in(model: ir.Model, find: FindOperator) -> list[str]:
    """The names of the declared operators that it calls."""
    return list(map(operator_name, declared_nodes(model, find)))


def needs_program(model: ir.Model, find: FindOperator) -> bool:
    return has_bounded_results(model) or bool(
        declared_nodes(model, find) or reducing_scatters(model) or long_float_sorts(model)
    )


def _make_names_unique(model: ir.Model) -> None:
    """A node with no name keeps none, so that a message speaks of its result."""
    unnamed = [node for node in model.graph.all_nodes() if not node.name]
    common.NameFixPass()(model)
    for node in unnamed:
        node.name = None


def lower_operators(
    model: ir.Model, find: FindOperator, origins: Mapping[str, str], *, bounds_sizes: bool = True
) -> Lowered:
    """Leaves a model that TensorRT's parser takes, and that only the runtime can make an engine of.

    Without `bounds_sizes`, NonZero and its like stay. Raises BuildError, with the node's place from `origins`.
    """
    if not needs_program(model, find):
        return Lowered((), {}, ())
    half = half_named(model.graph.metadata_props.get(ASKED_TYPE) or coarsest_type(model))
    passes, lengths = [], {}
    if bounds_sizes and has_bounded_results(model):
        warn_of_looped_experts(model, origins)
        remember_axes(model)
        lengths = run_at_upper_bounds(model, origins)
        passes.append(run_at_upper_bounds.__name__)
        common.RemoveUnusedNodesPass()(model)
    passes += run_passes(model, [scatter_with_kernels, sort_with_kernels])
    # Those that are left are the references of declared operators.
    model.functions.clear()
    editor, calls = Editor(model), []
    for node in declared_nodes(model, find):
        if node.graph is not model.graph:
            raise BuildError(
                f"operator {operator_name(node)!r}, in {describe_node(node, origins)}, is inside an If or a Loop. A "
                "kernel runs between TensorRT's plans, so move it out of there.",
                kind="operator",
            )
        call = declared_call(node, find(operator_name(node)), half, origins, trusts_sizes=False)
        calls.append(cut_out(editor, node, call))
    if calls:
        common.RemoveUnusedNodesPass()(model)
        _make_names_unique(model)
        passes.append(lower_operators.__name__)
    return Lowered(calls, lengths, passes)

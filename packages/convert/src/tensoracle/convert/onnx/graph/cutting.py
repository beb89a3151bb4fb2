"""Cutting a graph at chosen tensors."""

import difflib
from collections.abc import Sequence

import onnx_ir as ir
from onnx_ir.passes import common

from tensoracle.convert.onnx.graph.element_types import infer_types
from tensoracle.core import ArgumentError


def _unknown(name: str, graph: ir.Graph, known: Sequence[str]) -> ArgumentError:
    node = next((node for node in graph if node.name == name), None)
    if node is not None:
        hint = f"that is a node, whose results are {[value.name for value in node.outputs]}"
    elif close := difflib.get_close_matches(name, known):
        hint = f"the nearest names are {close}"
    else:
        hint = f"its outputs are {[value.name for value in graph.outputs]}"
    return ArgumentError(f"outputs names {name!r}, but the model computes no such tensor; {hint}")


def cut_at(model: ir.Model, outputs: Sequence[str]) -> bool:
    """Makes these tensors the outputs, and drops the nodes that they do not need. Every input stays.

    Raises ArgumentError for a name that is no tensor of the main graph.
    """
    graph = model.graph
    infer_types(model)
    values = {value.name or "": value for node in graph for value in node.outputs}
    values |= {value.name or "": value for value in graph.outputs}
    for name in outputs:
        if name not in values:
            raise _unknown(name, graph, list(values))
        if values[name].type is None:
            raise ArgumentError(f"the type of {name!r} is unknown, so it cannot be an output; cut elsewhere")
    changed = [value.name for value in graph.outputs] != list(outputs)
    graph.outputs.clear()
    graph.outputs.extend(values[name] for name in outputs)
    common.RemoveUnusedNodesPass()(model)
    return changed

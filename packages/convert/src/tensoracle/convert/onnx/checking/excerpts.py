"""Parts of a model, as models of their own, for finding the node at fault."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import onnx_ir as ir
from numpy.typing import NDArray
from onnx_ir.passes import common

from tensoracle.convert.onnx.graph.editing import Editor
from tensoracle.convert.onnx.graph.element_types import FLOAT


def values_read(node: ir.Node) -> Iterator[ir.Value]:
    """Its inputs, and what its subgraphs take from the graph around it."""
    yield from (value for value in node.inputs if value is not None)
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH:
            for inner in attribute.as_graph():
                yield from values_read(inner)


def excerpt(
    model: ir.Model,
    outputs: Sequence[str],
    given: Mapping[str, NDArray[Any]] | None = None,
    constant: Collection[str] = (),
) -> ir.Model:
    """A copy with only the nodes, inputs and weights that `outputs` need.

    It starts at the tensors in `given`, which become inputs of their arrays' shapes; those in `constant`, constants.
    """
    copy: ir.Model = model.clone()
    graph, given = copy.graph, given or {}
    values = {value.name: value for node in graph for value in node.outputs}
    needed: set[ir.Node] = set()
    used = {values[name] for name in outputs}
    for node in reversed(graph):
        if any(value in used and value.name not in given for value in node.outputs):
            needed.add(node)
            used.update(values_read(node))

    inputs = [value for value in graph.inputs if value in used]
    graph.outputs.clear()
    graph.inputs.clear()
    for value in inputs:
        if value.name in given:
            value.shape = ir.Shape(given[str(value.name)].shape)
    for name, array in given.items():
        old = values.get(name)
        if old is None or old not in used or old.producer() in needed or old.dtype is None:
            continue
        new = ir.Value(name=name, type=old.type, shape=ir.Shape(array.shape))
        for use in old.uses():
            use.node.replace_input_with(use.idx, new)
        if name in constant:
            new.const_value = ir.tensor(array.astype(old.dtype.numpy()), name=name)
            graph.register_initializer(new)
            used.add(new)
        else:
            inputs.append(new)
    graph.inputs.extend(inputs)
    graph.outputs.extend(values[name] for name in outputs)
    graph.remove([node for node in graph if node not in needed], safe=True)
    for name, value in list(graph.initializers.items()):
        if value not in used:
            del graph.initializers[name]
    if given:
        # Their sizes may be named after axes that are fixed now, or gone.
        for value in (value for node in graph for value in node.outputs):
            rank = None if value.shape is None else len(value.shape)
            value.shape = ir.Shape([None] * rank) if rank is not None and value.is_graph_output() else None
        common.ShapeInferencePass(check_type=False, strict_mode=False, data_prop=True)(copy)
    return copy


def add_measurements(
    model: ir.Model, names: Collection[str], signed: Collection[str]
) -> dict[str, tuple[str, str | None]]:
    """For each tensor, adds outputs for its size and, if it is floating, its largest magnitude. Returns their names.

    For those in `signed` it is the largest value. Each stands right behind its tensor, which can then be freed.
    """
    editor, graph = Editor(model), model.graph
    nodes = list(graph)
    places: list[ir.Node | ir.Graph] = [*nodes[1:], graph]
    added: dict[str, tuple[str, str | None]] = {}
    for node, place in zip(nodes, places, strict=True):
        for value in (value for value in node.outputs if value.name in names and value.dtype is not None):
            size, largest = editor.add(place, "Size", [value], ir.DataType.INT64), None
            if value.dtype is not None and value.dtype.is_floating_point():
                wide = value if value.dtype == FLOAT else editor.cast(place, value, FLOAT)
                wide = wide if value.name in signed else editor.add(place, "Abs", [wide], FLOAT)
                largest = editor.add(place, "ReduceMax", [wide], FLOAT, keepdims=0)
            graph.outputs.extend(filter(None, (size, largest)))
            added[str(value.name)] = (str(size.name), None if largest is None else largest.name)
    return added

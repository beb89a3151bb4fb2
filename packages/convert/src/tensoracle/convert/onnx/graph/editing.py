"""Adding nodes and constants to a model, under names that it does not use yet."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

# As a Slice's end.
TO_THE_END = np.iinfo(np.int64).max
_MAX_STEM = 120


class Editor:
    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self.opset = model.opset_imports.get("", 1)
        self._suffixes: dict[str, Iterator[int]] = defaultdict(lambda: itertools.count(2))
        self.has_added = False
        """Whether it has added a node or a constant. Most passes return this."""

    @functools.cached_property
    def _taken(self) -> set[str | None]:
        names: set[str | None] = set()
        for graph in self._model.graphs():
            names.update(graph.initializers, (value.name for value in graph.inputs))
            names.update(
                (node.name for node in graph), (value.name for node in graph for value in node.outputs)
            )
        return names

    def fresh_name(self, wish: str) -> str:
        """For something that is about to be added: `wish`, with a number behind it if that name is taken."""
        self.has_added = True
        name = wish
        while name in self._taken:
            name = f"{wish}_{next(self._suffixes[wish])}"
        self._taken.add(name)
        return name

    def constant(self, tensor: ir.TensorProtocol, wish: str) -> ir.Value:
        """An initializer of the main graph, which every subgraph can see."""
        tensor.name = self.fresh_name(wish)
        value = ir.Value(
            name=tensor.name,
            type=ir.TensorType(tensor.dtype),
            shape=ir.Shape(tensor.shape.numpy()),
            const_value=tensor,
        )
        self._model.graph.register_initializer(value)
        return value

    def add(
        self,
        where: ir.Node | ir.Graph,
        op: str,
        inputs: Sequence[ir.Value],
        dtype: ir.DataType,
        **attributes: Any,
    ) -> ir.Value:
        """Puts a node before the node `where`, or at the end of the graph `where`. Returns its one output."""
        name = self.fresh_name(f"{(inputs[0].name or '')[:_MAX_STEM]}/{op}")
        output = ir.Value(name=name, type=ir.TensorType(dtype))
        # It joins the module of the node that it serves, so that a profile can say where it belongs.
        served = (where.name or "") if isinstance(where, ir.Node) else ""
        own = f"{served.rpartition('/')[0]}/{name.replace('/', '_')}" if served.startswith("/") else name
        node = ir.node(op, inputs, attributes, outputs=[output], name=own)
        if isinstance(where, ir.Graph):
            where.append(node)
        else:
            where.prepend(node)
        return output

    def apply(self, where: ir.Node, op: str, first: ir.Value, *others: Any, **attributes: Any) -> ir.Value:
        """As `add`, for a result of `first`'s type. Among `others`, a list is integers, and any other number or
        array a constant of that type.
        """
        dtype = first.dtype
        assert dtype is not None

        def operand(given: Any) -> ir.Value:
            if isinstance(given, ir.Value):
                return given
            array = np.array(given, np.int64 if isinstance(given, list) else dtype.numpy(), order="C")
            return self.constant(ir.tensor(array), f"{(first.name or '')[:_MAX_STEM]}/{op}/constant")

        return self.add(where, op, [first, *map(operand, others)], dtype, **attributes)

    def repeat(self, where: ir.Node, node: ir.Node, given: Sequence[Any], **changed: Any) -> ir.Value:
        """As `apply`, with the operator and attributes of `node`, and the type and shape of its result."""
        attributes = {name: own.value for name, own in node.attributes.items()} | changed
        result = self.apply(where, node.op_type, *given, **attributes)
        result.shape, result.type = node.outputs[0].shape, node.outputs[0].type
        return result

    def replace(self, old: ir.Value, new: ir.Value) -> None:
        """`new`, which a new node computes, takes over the name, the shape and the uses of `old`."""
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        old.name, new.name, new.shape = new.name, old.name, old.shape

    def cast(self, where: ir.Node | ir.Graph, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        result = self.add(where, "Cast", [value], dtype, to=int(dtype))
        result.shape = value.shape
        return result

    def follow(self, node: ir.Node, last: ir.Value) -> None:
        """Moves the node of `last`, which is computed from `node`'s first output, behind `node`.

        `last` takes over that output's name and its other uses.
        """
        old, moved, graph = node.outputs[0], last.producer(), node.graph
        assert moved is not None
        assert graph is not None
        graph.remove(moved)
        node.append(moved)
        old.name, last.name, last.shape = last.name, old.name, old.shape
        for use in old.uses():
            if use.node is not moved:
                use.node.replace_input_with(use.idx, last)
        for index, output in enumerate(graph.outputs) if old.is_graph_output() else ():
            if output is old:
                graph.outputs[index] = last

"""Cuts Dynamo's graph into pieces for engines, and writes the graph that calls them.

A piece is a run of consecutive nodes, so the order of effects is kept. An engine's outputs are new tensors, while
PyTorch's may share memory. So a piece returns only tensors that own theirs, and a view that is used later is taken
again outside it. For the same reason a piece writes only to tensors that it has made.
"""

import operator
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from tensoracle.runtime.pytorch.dynamo import nodes as facts
from tensoracle.runtime.pytorch.dynamo.nodes import (
    aliased_operand,
    storages_of,
    tensors_of,
    value_of,
    written_by,
)
from tensoracle.runtime.pytorch.dynamo.symbols import is_formula, sources_in, symbols_in, write_formula

# They compute nothing, and may come at any time.
_NOTES = ("_log_api_usage_once", "_check", "_check_is_size", "_assert_scalar")


@dataclass(frozen=True)
class Region:
    """Some consecutive nodes. As a function it takes its `inputs` and then the values of its `symbols`."""

    nodes: Sequence[Node]
    inputs: Sequence[Node]
    symbols: Sequence[Any]
    outputs: Any
    """Nodes, in any structure."""


class Analysis:
    """What holds for the whole of one graph."""

    def __init__(self, root: GraphModule, *, custom: bool = False) -> None:
        self.root, self._custom = root, custom
        *every, output = root.graph.nodes
        inputs = [node for node in every if node.op == "placeholder"]
        self.sources = sources_in(inputs)
        self._written = {storage for node in every for storage in written_by(node)}
        self.weights = {
            node for node in inputs if facts.is_weight(node) and not storages_of(node) & self._written
        }
        devices = [tensor.device for node in every for tensor in tensors_of(node)]
        self.device = next((device for device in devices if device.type == "cuda"), torch.device("cpu"))
        self.repeatable: set[Node] = set()
        """Sizes, and constants on another device. They are computed wherever they are needed."""
        early: dict[Node, None] = {}
        for node in every:
            if self._is_repeatable(node):
                self.repeatable.add(node)
            elif node.op != "placeholder" and self._can_come_first(node, early):
                early[node] = None
        rest = (
            node
            for node in every
            if node.op != "placeholder" and node not in early and node not in self.repeatable
        )
        self.whole = Region([*early, *rest], inputs, (), output.args[0])

    def _is_repeatable(self, node: Node) -> bool:
        if is_formula(value_of(node), self.sources):
            return True
        return (
            facts.fits_an_engine(node, False)
            and all(tensor.device != self.device for tensor in tensors_of(node))
            and self.repeatable.issuperset(node.all_input_nodes)
            and not storages_of(node) & self._written
            and not written_by(node)
        )

    def _can_come_first(self, node: Node, early: Collection[Node]) -> bool:
        """Left where it is, it would cut a piece in two. Dynamo passes a float that may vary as a tensor on the CPU."""
        if node.op == "get_attr":
            return True
        if not isinstance(value_of(node), float | torch.SymFloat) and facts.name_of(node) not in _NOTES:
            return False
        return all(
            operand in early
            or operand in self.repeatable
            or (operand.op == "placeholder" and not storages_of(operand) & self._written)
            for operand in node.all_input_nodes
        )

    def fits(self, node: Node) -> bool:
        operands = (operand for operand in node.all_input_nodes if operand not in self.repeatable)
        tensors = (tensor for own in (node, *operands) for tensor in tensors_of(own))
        return facts.fits_an_engine(node, self._custom) and all(
            tensor.device == self.device for tensor in tensors
        )

    def operands(self, node: Node) -> list[Node]:
        return [operand for operand in node.all_input_nodes if operand not in self.repeatable]

    def symbols_used_by(self, nodes: Iterable[Node]) -> set[Any]:
        found: set[Any] = set()
        for node in nodes:
            found |= symbols_in(value_of(node))
            inner = node.all_input_nodes if not is_formula(value_of(node), self.sources) else ()
            found |= self.symbols_used_by(operand for operand in inner if operand in self.repeatable)
        return found & self.sources.keys()


class Writer:
    """Writes nodes of Dynamo's graph into a new one."""

    def __init__(self, analysis: Analysis, inputs: Sequence[Node]) -> None:
        self._analysis, self.graph = analysis, Graph()
        self.values: dict[Node, Any] = {node: self.graph.placeholder(node.name) for node in inputs}
        self.symbols: dict[Any, Node] = {}

    def read_symbols(self, inputs: Sequence[Node], wanted: Collection[Any]) -> None:
        for symbol, (node, axis) in sources_in(inputs).items():
            if symbol in wanted and symbol not in self.symbols:
                own = self.values[node]
                self.symbols[symbol] = own if axis is None else self.graph.call_method("size", (own, axis))

    def copy(self, node: Node) -> None:
        args, kwargs = map_arg((node.args, node.kwargs), self.value)
        self.values[node] = self.graph.create_node(node.op, node.target, args, kwargs, node.name)

    def value(self, node: Node) -> Any:
        """If it has not been written, it is a size, a constant, or a view of what a piece has returned."""
        if node not in self.values:
            if is_formula(value_of(node), self._analysis.sources):
                self.values[node] = write_formula(self.graph, value_of(node), self.symbols)
            elif (operand := aliased_operand(node)) is not None and _is_same_tensor(node, operand):
                self.values[node] = self.value(operand)
            else:
                self.copy(node)
        return self.values[node]

    def finish(self, outputs: Any) -> GraphModule:
        self.graph.output(map_arg(outputs, self.value))
        return GraphModule(self._analysis.root, self.graph)


def _is_same_tensor(node: Node, operand: Node) -> bool:
    return value_of(node) is value_of(operand) or bool(written_by(node))


def _runs(
    analysis: Analysis, nodes: Sequence[Node], excluded: Collection[str]
) -> list[tuple[bool, list[Node]]]:
    """Consecutive nodes, and whether an engine can have them."""
    runs: list[tuple[bool, list[Node]]] = []
    made: set[Hashable] = set()
    for node in nodes:
        fits = analysis.fits(node) and written_by(node) <= made and facts.operator_kind(node) not in excluded
        if not runs or runs[-1][0] != fits:
            runs.append((fits, []))
        runs[-1][1].append(node)
        if not fits:
            made.clear()
        elif aliased_operand(node) is None:
            made |= storages_of(node)
    return runs


def _region_of(analysis: Analysis, run: Sequence[Node], used_later: Collection[Node]) -> Region:
    inside = set(run)
    outputs: dict[Node, None] = {}

    def require(node: Node) -> None:
        if node in inside and aliased_operand(node) is None:
            outputs[node] = None
        elif node in inside:
            operand = aliased_operand(node)
            assert operand is not None
            for own in [operand] if _is_same_tensor(node, operand) else analysis.operands(node):
                require(own)

    for node in run:
        if node in used_later:
            require(node)
    inputs = list(dict.fromkeys(one for node in run for one in analysis.operands(node) if one not in inside))
    inputs.sort(key=lambda node: node not in analysis.weights)
    symbols = sorted(analysis.symbols_used_by([*run, *inputs]), key=str)
    return Region(run, inputs, symbols, tuple(outputs))


def cut(
    analysis: Analysis,
    region: Region,
    excluded: Collection[str],
    least_size: int,
    make_piece: Callable[[Region], Callable[..., Any]] | None,
) -> GraphModule:
    """`region` as a function that calls pieces. Operators of the `excluded` kinds stay in PyTorch, as all do with no
    `make_piece`.
    """
    writer = Writer(analysis, region.inputs)
    writer.symbols |= {symbol: writer.graph.placeholder(f"size_{symbol}") for symbol in region.symbols}
    returned: list[Node] = []
    map_arg(region.outputs, returned.append)
    writer.read_symbols(region.inputs, analysis.symbols_used_by([*region.nodes, *region.inputs, *returned]))
    later = set(region.nodes)
    for fits, run in _runs(analysis, region.nodes, excluded):
        later.difference_update(run)
        size = sum(aliased_operand(node) is None or bool(written_by(node)) for node in run)
        used_later = {*returned, *(node for node in run if not later.isdisjoint(node.users))}
        piece = _region_of(analysis, run, used_later) if fits and make_piece and size >= least_size else None
        if (
            make_piece is None
            or piece is None
            or not piece.outputs
            or analysis.weights.issuperset(piece.inputs)
        ):
            for node in run:
                writer.copy(node)
            continue
        arguments = (*map(writer.value, piece.inputs), *(writer.symbols[symbol] for symbol in piece.symbols))
        results = writer.graph.call_function(make_piece(piece), arguments)
        for number, node in enumerate(piece.outputs):
            writer.values[node] = writer.graph.call_function(operator.getitem, (results, number))
    return writer.finish(region.outputs)

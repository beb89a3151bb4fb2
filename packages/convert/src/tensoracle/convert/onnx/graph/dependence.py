"""Which of a model's values depend on the elements of which others, also into and out of subgraphs."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator

import onnx_ir as ir

from tensoracle.convert.onnx.graph.matching import is_op

# They read only the shape of their operand.
_MEASURING = ("Shape", "Size", "EyeLike", "RandomNormalLike", "RandomUniformLike")
# Each element of their first result is an element of an operand.
MOVING = {
    *("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Tile", "Concat"),
    *("Slice", "Split", "Gather", "GatherElements", "GatherND", "Where", "DepthToSpace", "SpaceToDepth"),
}


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    attributes = node.attributes.values()
    return [attribute.as_graph() for attribute in attributes if attribute.type == ir.AttributeType.GRAPH]


def reads_values(node: ir.Node, index: int) -> bool:
    """Whether the node uses more of that operand than its shape or its type."""
    return not is_op(node, *_MEASURING) and not (is_op(node, "CastLike") and index == 1)


def state_count(node: ir.Node) -> int:
    """How many values a Loop or a Scan carries from one turn to the next."""
    others = 2 if node.op_type == "Loop" else node.attributes.get_int("num_scan_inputs", 0)
    return len(subgraphs(node)[0].inputs) - others


def _edges(node: ir.Node) -> Iterator[tuple[ir.Value | None, ir.Value]]:
    """Pairs of a value and one that is computed directly from its elements."""
    if is_op(node, "Loop", "Scan"):
        body, states = subgraphs(node)[0], state_count(node)
        # A Loop's inputs start with its count and its condition, and its body's outputs with the next condition.
        skipped = 2 if node.op_type == "Loop" else 0
        results = body.outputs[skipped // 2 :]
        yield from zip(node.inputs, body.inputs, strict=False)
        yield from zip(node.inputs[skipped:], node.outputs[:states], strict=False)
        yield from zip(results[:states], body.inputs[skipped:], strict=False)
        yield from zip(results, node.outputs, strict=False)
        for control in (*node.inputs[:skipped], *body.outputs[: skipped // 2]):
            yield from ((control, result) for result in node.outputs)
        return
    for branch in subgraphs(node):
        yield from zip(branch.outputs, node.outputs, strict=False)
    for index, operand in enumerate(node.inputs):
        if reads_values(node, index):
            yield from ((operand, result) for result in node.outputs)


def _measures_varying_size(node: ir.Node) -> bool:
    operand = node.inputs[0] if is_op(node, *_MEASURING) else None
    if operand is None or operand.shape is None:
        return operand is not None
    sizes = operand.shape[node.attributes.get_int("start", 0) : node.attributes.get_int("end")]
    return not all(isinstance(size, int) for size in sizes)


class Dataflow:
    """It describes the model as it was when this was made."""

    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self._following: dict[ir.Value | None, list[ir.Value]] = defaultdict(list)
        self._preceding: dict[ir.Value | None, list[ir.Value]] = defaultdict(list)
        for node in model.graph.all_nodes():
            for source, result in _edges(node):
                if source is not None:
                    self._following[source].append(result)
                    self._preceding[result].append(source)

    @staticmethod
    def _reach(start: Iterable[ir.Value], edges: dict[ir.Value | None, list[ir.Value]]) -> set[ir.Value]:
        seen = set(start)
        waiting = list(seen)
        while waiting:
            found = set(edges.get(waiting.pop(), ())) - seen
            seen |= found
            waiting += found
        return seen

    def after(self, values: Iterable[ir.Value]) -> set[ir.Value]:
        """These, and all that are computed from their elements."""
        return self._reach(values, self._following)

    def before(self, values: Iterable[ir.Value]) -> set[ir.Value]:
        """These, and all from whose elements they are computed."""
        return self._reach(values, self._preceding)

    @functools.cached_property
    def from_values(self) -> set[ir.Value]:
        """What depends on the elements of the model's inputs."""
        return self.after(self._model.graph.inputs)

    @functools.cached_property
    def from_sizes(self) -> set[ir.Value]:
        """What depends on a size that the model does not fix."""
        return self.after(
            node.outputs[0] for node in self._model.graph.all_nodes() if _measures_varying_size(node)
        )

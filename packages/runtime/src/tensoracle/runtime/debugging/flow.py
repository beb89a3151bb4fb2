"""A graph as the search sees it: which nodes make and use which tensors."""

from collections import Counter, deque
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

# In ONNX's spelling and in TensorRT's, without case or underscores.
_SIZES = {"shape", "size"}
_SOFTMAXES = {"softmax", "attention", "attentioninput"}
_CARRIERS = {
    *(
        "add",
        "sub",
        "mul",
        "min",
        "max",
        "clip",
        "where",
        "cast",
        "identity",
        "expand",
        "reshape",
        "transpose",
    ),
    *("squeeze", "unsqueeze", "slice", "elementwise", "select", "shuffle"),
}


@dataclass(frozen=True)
class Node:
    position: int
    name: str
    operator: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    module: str = ""
    place: str = ""
    """For a node from PyTorch: its module, file and line, in words."""

    def __hash__(self) -> int:
        return self.position

    @property
    def word(self) -> str:
        return self.operator.lower().replace("_", "")


class Flow:
    def __init__(
        self,
        nodes: Sequence[Node],
        inputs: Collection[str],
        outputs: Sequence[str],
        readable: Collection[str],
    ) -> None:
        """`nodes` are in an order in which they can run. `readable` tensors can be made outputs of an engine."""
        self.nodes, self.inputs = nodes, inputs
        self.producers = {name: node for node in nodes for name in node.outputs}
        self.outputs = [name for name in outputs if name in self.producers]
        self.varying = set(inputs)
        """The tensors that depend on the inputs' values. The rest follow from constants and shapes."""
        for node in nodes:
            if node.word not in _SIZES and not self.varying.isdisjoint(node.inputs):
                self.varying.update(node.outputs)
        self.readable = (self.varying & set(readable) & self.producers.keys()) | set(self.outputs)
        self.scores = self._scores()
        """The tensors that only reach a softmax, to which one very negative number is as good as another."""

    def junctions(self) -> set[str]:
        """The tensors that several nodes use. An engine stores most of them anyway, so a mark splits no kernel."""
        uses = Counter(name for node in self.nodes if node.word not in _SIZES for name in set(node.inputs))
        return {name for name in self.readable if uses[name] > 1}

    def _scores(self) -> set[str]:
        others = set(self.outputs)
        for node in reversed(self.nodes):
            carries = node.word in _CARRIERS and others.isdisjoint(node.outputs)
            if not carries and node.word not in _SOFTMAXES | _SIZES:
                others.update(node.inputs)
        return {*self.producers, *self.inputs} - others

    def in_order(self, tensors: Iterable[str]) -> list[str]:
        return sorted(tensors, key=lambda name: (self.producers[name].position, name))

    def before(self, tensors: Iterable[str]) -> set[str]:
        """The computed tensors from which these come."""
        found: set[str] = set()
        waiting = list(tensors)
        while waiting:
            fresh = {name for name in self.producers[waiting.pop()].inputs if name in self.producers} - found
            found |= fresh
            waiting += fresh
        return found

    def sources(self, node: Node) -> set[str]:
        """The nearest readable tensors from which its results come."""
        found: set[str] = set()
        waiting = [node]
        while waiting:
            fresh = {
                name for name in waiting.pop().inputs if name in self.varying and name in self.producers
            } - found
            found |= fresh
            waiting += [self.producers[name] for name in fresh - self.readable]
        return found & self.readable

    def leading_to(self, node: Node, count: int) -> list[Node]:
        """`node` and the nearest nodes before it: `count` in all, not counting those that work on constants."""
        found, waiting = {node}, deque([node])
        while waiting and count > 0:
            current = waiting.popleft()
            count -= not self.varying.isdisjoint(current.outputs)
            earlier = [self.producers[name] for name in current.inputs if name in self.producers]
            fresh = [one for one in dict.fromkeys(earlier) if one not in found]
            found.update(fresh)
            waiting += fresh
        return sorted(found - set(waiting), key=lambda one: one.position)

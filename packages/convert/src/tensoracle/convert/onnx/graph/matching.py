"""Questions that a rewrite asks about the neighbours of a value."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from tensoracle.convert.onnx.graph.element_types import BFLOAT16, FLOAT16


def nodes_of(model: ir.Model, *ops: str) -> list[ir.Node]:
    """Those of the main graph that compute in 16 bits. What `keep_fp32` names is thus never among them."""
    return [
        node for node in model.graph if is_op(node, *ops) and node.outputs[0].dtype in (FLOAT16, BFLOAT16)
    ]


def is_op(node: ir.Node | None, *ops: str) -> bool:
    return node is not None and not node.domain and node.op_type in ops


def all_nodes_of(model: ir.Model, *ops: str) -> list[ir.Node]:
    """Those of any type, in subgraphs too."""
    return [node for node in model.graph.all_nodes() if is_op(node, *ops)]


def operand(node: ir.Node, index: int) -> ir.Value | None:
    """None if it is left out."""
    return node.inputs[index] if index < len(node.inputs) else None


def required_operand(node: ir.Node, index: int) -> ir.Value:
    value = node.inputs[index]
    assert value is not None
    return value


def operands(node: ir.Node) -> list[ir.Value]:
    """Its inputs, up to the first that is left out."""
    inputs = [*node.inputs, None]
    return [value for value in inputs[: inputs.index(None)] if value is not None]


def constant(value: ir.Value) -> NDArray[Any] | None:
    tensor = ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def is_constant(value: ir.Value) -> bool:
    return ir.convenience.get_const_tensor(value) is not None


def scalar(value: ir.Value) -> float | None:
    tensor = ir.convenience.get_const_tensor(value)
    return None if tensor is None or tensor.size != 1 else float(np.ravel(tensor.numpy())[0])


def made_by(value: ir.Value, *ops: str) -> ir.Node | None:
    return node if is_op(node := value.producer(), *ops) else None


def each_reader(value: ir.Value) -> Iterator[ir.Node]:
    """The nodes that use more of it than its shape, once for each use. Thousands may, so stop early if you can."""
    return (node for node, _ in value.uses() if not is_op(node, "Shape", "Size"))


def readers(value: ir.Value) -> list[ir.Node]:
    """The nodes that use more of it than its shape."""
    return list(dict.fromkeys(each_reader(value)))


def only_reader(value: ir.Value, *ops: str) -> ir.Node | None:
    found = each_reader(value)
    first = next(found, None)
    if first is None or not is_op(first, *ops) or value.is_graph_output() or first.graph is not value.graph:
        return None
    return first if all(node is first for node in found) else None


def reach(start: Iterable[ir.Node], following: Callable[[ir.Node], Iterable[ir.Node]]) -> set[ir.Node]:
    seen = set(start)
    waiting = list(seen)
    while waiting:
        found = set(following(waiting.pop())) - seen
        seen |= found
        waiting += found
    return seen


def depends_on(values: Iterable[ir.Value], earlier: ir.Value) -> bool:
    """Whether the node that computes `earlier` has a part in any of them."""
    # Breadth first, so that finding a near node does not take a walk through all the layers before it.
    wanted, nearest = earlier.producer(), set(filter(None, map(ir.Value.producer, values)))
    seen: set[ir.Node] = set()
    while nearest and wanted not in nearest:
        seen |= nearest
        nearest = {before for node in nearest for before in node.predecessors()} - seen
    return bool(nearest)


def rank(value: ir.Value) -> int | None:
    return None if value.shape is None else len(value.shape)


def size(value: ir.Value, axis: int) -> int | None:
    """None unless it is fixed."""
    found = (
        value.shape[axis]
        if value.shape is not None and -len(value.shape) <= axis < len(value.shape)
        else None
    )
    return found if isinstance(found, int) else None


def same_leading_axes(one: ir.Value, other: ir.Value, count: int) -> bool:
    """Whether the first `count` sizes of the two are known to be equal."""
    if one.shape is None or other.shape is None or min(len(one.shape), len(other.shape)) < count:
        return False
    return all(
        one.shape[axis] == other.shape[axis] and not one.shape.is_unknown_dim(axis) for axis in range(count)
    )


def permutation(node: ir.Node) -> list[int]:
    """That of a Transpose. Empty for the default one."""
    return list(node.attributes.get_ints("perm", ()))


def scaling(node: ir.Node | None) -> tuple[ir.Value, float] | None:
    """The operand and the factor, if the node multiplies or divides by one constant number."""
    if node is None or not is_op(node, "Mul", "Div"):
        return None
    left, right = operands(node)
    if factor := scalar(right):
        return left, factor if node.op_type == "Mul" else 1 / factor
    return (right, factor) if node.op_type == "Mul" and (factor := scalar(left)) else None

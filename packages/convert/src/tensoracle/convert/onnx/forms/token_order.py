"""Transpose elimination: the tokens stay before the batch from one attention to the next.

    before:  [T, B, C] -> Transpose -> linear layers, norms and sums on [B, T, C] -> Transpose -> [T, B, C]
    after:   [T, B, C] -> the same nodes on [T, B, C]

projections.py puts such a Transpose on each side of every attention, and each is a copy. The nodes between them treat
each token alone, so they work in either order, and the Transposes cancel in pairs.
"""

from collections.abc import Iterable, Sequence

import onnx_ir as ir
from onnx_ir.passes import common

from tensoracle.convert.onnx.graph.editing import Editor
from tensoracle.convert.onnx.graph.linear import linear_of
from tensoracle.convert.onnx.graph.matching import is_op, made_by, operands, permutation, rank, reach

TOKENS_FIRST = [1, 0, 2]
_ELEMENTWISE = (
    *("Add", "Sub", "Mul", "Div", "Pow", "Sqrt", "Reciprocal", "Neg", "Clip", "Min", "Max", "Cast"),
    *("Gelu", "Relu", "Erf", "Tanh", "Sigmoid"),
)


def _unturned(value: ir.Value) -> ir.Value | None:
    """What `value` is a swap of the first two axes of, if it is one."""
    node = made_by(value, "Transpose")
    return operands(node)[0] if node and permutation(node) == TOKENS_FIRST else None


def works_on_rows(node: ir.Node) -> bool:
    """Whether its result is [B, T, C], and each token of it depends on that token of its operands alone."""
    if len(node.outputs) != 1 or rank(node.outputs[0]) != 3 or len(operands(node)) != len(node.inputs):
        return False
    if is_op(node, "MatMul"):
        return (layer := linear_of(node)) is not None and rank(layer.source) == 3
    if any(rank(value) not in (0, 1, 3) for value in operands(node)):
        return False
    if is_op(node, "LayerNormalization"):
        return node.attributes.get_int("axis", -1) in (-1, 2)
    return is_op(node, *_ELEMENTWISE)


def _region(model: ir.Model, turns: set[ir.Node]) -> set[ir.Node]:
    """The nodes around these Transposes that are to have the tokens first.

    The model's last product is not among them, or the logits of a whole vocabulary might have to be transposed.
    """
    ends = {node for node in model.graph if is_op(node, "LayerNormalization")}
    ends |= {before for node in model.graph if is_op(node, "MatMul") for before in node.predecessors()}
    allowed = reach(turns | ends, ir.Node.predecessors)

    def neighbours(node: ir.Node) -> Iterable[ir.Node]:
        near = (*node.predecessors(), *node.successors())
        return (one for one in near if one in allowed and one.graph is node.graph and works_on_rows(one))

    return reach(turns, neighbours) - turns


def keep_tokens_first(model: ir.Model, turned: Sequence[ir.Value]) -> None:
    """Moves these Transposes outwards, through the nodes that work on each token alone, so that most cancel."""
    common.RemoveUnusedNodesPass()(model)
    turns = {node for value in turned if (node := value.producer()) and node.graph}
    editor, region = Editor(model), _region(model, turns)
    made: dict[ir.Value, ir.Value] = {}

    def turn(node: ir.Node, value: ir.Value) -> ir.Value:
        if rank(value) == 3 and value not in made:
            made[value] = _unturned(value) or editor.apply(node, "Transpose", value, perm=TOKENS_FIRST)
        return made.get(value, value)

    for node in list(model.graph):
        result = node.outputs[0]
        if node in region:
            for index, value in enumerate(operands(node)):
                node.replace_input_with(index, turn(node, value))
            editor.follow(node, editor.apply(node, "Transpose", result, perm=TOKENS_FIRST))
            result.shape = result.shape and ir.Shape([result.shape[axis] for axis in TOKENS_FIRST])
        elif node in turns and (source := _unturned(operands(node)[0])) and not result.is_graph_output():
            result.replace_all_uses_with(source)

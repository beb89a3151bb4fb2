"""Keeping the tokens before the batch from one attention to the next."""

import onnx_ir as ir

from tensoracle.convert.onnx.editing import Editor
from tensoracle.convert.onnx.linear import linear_of
from tensoracle.convert.onnx.matching import is_op, made_by, operands, permutation, rank

TOKENS_FIRST = [1, 0, 2]
_ELEMENTWISE = (
    *("Add", "Sub", "Mul", "Div", "Pow", "Sqrt", "Reciprocal", "Neg", "Clip", "Min", "Max", "Cast"),
    *("Gelu", "Relu", "Erf", "Tanh", "Sigmoid"),
)


def _turn(node: ir.Node | None) -> bool:
    return node is not None and is_op(node, "Transpose") and permutation(node) == TOKENS_FIRST


def _works_on_rows(node: ir.Node) -> bool:
    if len(node.outputs) != 1 or rank(node.outputs[0]) != 3 or len(operands(node)) != len(node.inputs):
        return False
    if is_op(node, "MatMul"):
        return linear_of(node) is not None
    if is_op(node, "LayerNormalization"):
        return node.attributes.get_int("axis", -1) in (-1, 2)
    return is_op(node, *_ELEMENTWISE) and all(rank(value) in (0, 1, 3) for value in operands(node))


def keep_tokens_first(model: ir.Model) -> None:
    """Moves the transpositions outwards, through each region of nodes that work on rows, so that most cancel."""
    editor = Editor(model)
    waiting = [
        near for node in model.graph if _turn(node) for near in (*node.predecessors(), *node.successors())
    ]
    region: set[ir.Node] = set()
    while waiting:
        if (node := waiting.pop()) not in region and node.graph is model.graph and _works_on_rows(node):
            region.add(node)
            waiting += [*node.predecessors(), *node.successors()]
    turned: dict[ir.Value, ir.Value] = {}

    def turn(node: ir.Node, value: ir.Value) -> ir.Value:
        if rank(value) != 3:
            return value
        if (before := made_by(value, "Transpose")) and _turn(before):
            return operands(before)[0]
        if value not in turned:
            turned[value] = editor.apply(node, "Transpose", value, perm=TOKENS_FIRST)
        return turned[value]

    for node in list(model.graph):
        result = node.outputs[0]
        if node in region:
            for index, value in enumerate(operands(node)):
                node.replace_input_with(index, turn(node, value))
            editor.follow(node, editor.apply(node, "Transpose", result, perm=TOKENS_FIRST))
            result.shape = result.shape and ir.Shape([result.shape[axis] for axis in TOKENS_FIRST])
        elif _turn(node) and _turn(before := operands(node)[0].producer()) and not result.is_graph_output():
            result.replace_all_uses_with(operands(before)[0])  # type: ignore[arg-type]

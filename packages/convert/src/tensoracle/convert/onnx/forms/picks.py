"""Gather pushdown: if only one token is used, such as a class token, the last layers compute only that one.

    before:  Gather(MLP(LayerNorm(x)), 0, axis=1)                          x is [B, T, C], and the result [B, C]
    after:   Squeeze(MLP(LayerNorm(x[:, 0:1])))

The Gather moves up through each node that treats the tokens apart and serves nothing else. Those nodes then do one T-th
of their work. It is moved only if a matrix product is among them.
"""

import onnx_ir as ir

from tensoracle.convert.onnx.forms.token_order import works_on_rows
from tensoracle.convert.onnx.graph.editing import TO_THE_END, Editor
from tensoracle.convert.onnx.graph.matching import (
    constant,
    each_reader,
    is_op,
    nodes_of,
    operands,
    permutation,
    rank,
    size,
)


def _axes_read(node: ir.Node, axis: int) -> dict[ir.Value, int] | None:
    """For tokens along `axis` of the node's result: each operand that has them, and along which of its axes.

    None if the node mixes the tokens.
    """
    if is_op(node, "Transpose") and permutation(node):
        return {operands(node)[0]: permutation(node)[axis]}
    if axis == 2 or not works_on_rows(node) or (shape := node.outputs[0].shape) is None:
        return None
    whole = [one for one in operands(node) if rank(one) == 3 and size(one, axis) != 1]
    # An axis of another name may turn out to be 1, and be broadcast.
    same = not shape.is_unknown_dim(axis) and all(
        one.shape and one.shape[axis] == shape[axis] for one in whole
    )
    return dict.fromkeys(whole, axis) if whole and same else None


def _serving(pick: ir.Node, axis: int) -> dict[ir.Node, dict[ir.Value, int]]:
    """The nodes of whose results only that token is read, with the axes that they read it from.

    Each comes after all of its readers.
    """
    reads = {pick: {operands(pick)[0]: axis}}
    waiting = list(reads[pick].items())
    while waiting:
        result, own = waiting.pop()
        node = result.producer()
        if node is None or node in reads or result is not node.outputs[0] or result.is_graph_output():
            continue
        # A reader that has not joined yet brings `result` back to the list if it ever does.
        if all(reads.get(reader, {}).get(result) == own for reader in each_reader(result)) and (
            found := _axes_read(node, own)
        ):
            reads[node] = found
            waiting += found.items()
    return reads


def _pick_early(editor: Editor, reads: dict[ir.Node, dict[ir.Value, int]], index: int) -> None:
    pick, *others = reads
    made: dict[ir.Value, ir.Value] = {}

    def token(node: ir.Node, value: ir.Value) -> ir.Value:
        if (axis := reads[node].get(value)) is None:
            return value
        # For the index -1, an end of 0 would give nothing.
        picked = made.get(value) or editor.apply(
            node, "Slice", value, [index], [index + 1 or TO_THE_END], [axis]
        )
        picked.shape = value.shape and ir.Shape(
            [1 if own == axis else one for own, one in enumerate(value.shape)]
        )
        return picked

    for node in reversed(others):
        made[node.outputs[0]] = editor.repeat(node, node, [token(node, value) for value in operands(node)])
    ((source, axis),) = reads[pick].items()
    editor.replace(pick.outputs[0], editor.apply(pick, "Squeeze", token(pick, source), [axis]))


def pick_tokens_early(model: ir.Model) -> bool:
    editor = Editor(model)
    for pick in nodes_of(model, "Gather"):
        source, given = operands(pick)
        if rank(source) != 3 or rank(given) != 0 or (index := constant(given)) is None:
            continue
        reads = _serving(pick, pick.attributes.get_int("axis", 0) % 3)
        if any(is_op(node, "MatMul") for node in reads):
            _pick_early(editor, reads, int(index))
    return editor.has_added

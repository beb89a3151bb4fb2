"""A Squeeze says which axes it removes.

    before:  Squeeze(x [B, C, 1, 1])
    after:   Squeeze(x, axes=[2, 3])

With no axes it removes each of size 1, so TensorRT refuses it if any size varies. An axis that varies is kept, since an
engine's tensors have one rank. For the same reason, this form of PyTorch's older exporter becomes one of its branches:

    before:  If(the size of axis 1 of x is 1) Squeeze(x, [1]) else Identity(x)
"""

import onnx_ir as ir

from tensoracle.convert.onnx.graph.inferring import infer_shapes_anew, probed_shapes
from tensoracle.convert.onnx.graph.layout import squeeze
from tensoracle.convert.onnx.graph.matching import all_nodes_of, is_op, made_by, operand, operands, scalar
from tensoracle.convert.onnx.graph.replacing import Replacement, replace_each
from tensoracle.convert.onnx.graph.terms import Term


def _squeezed_if_possible(node: ir.Node) -> tuple[ir.Value, int] | None:
    """The operand and the axis, if the node is such an If."""
    then, otherwise = (node.attributes[f"{name}_branch"].as_graph().outputs for name in ("then", "else"))
    squeezing, keeping = made_by(then[0], "Squeeze"), made_by(otherwise[0], "Identity")
    test = made_by(operands(node)[0], "Equal")
    if (
        len(then) > 1
        or not (squeezing and keeping and test)
        or (x := operands(keeping)[0]) is not operands(squeezing)[0]
    ):
        return None
    given, pick = operand(squeezing, 1), made_by(operands(test)[0], "Gather")
    axis = scalar(given) if given else [*squeezing.attributes.get_ints("axes", ()), None][0]
    shape = pick and made_by(operands(pick)[0], "Shape")
    if axis is None or not (pick and shape) or operands(shape)[0] is not x or shape.attributes:
        return None
    return (x, int(axis)) if (scalar(operands(pick)[1]), scalar(operands(test)[1])) == (axis, 1) else None


def _undecided(model: ir.Model) -> dict[ir.Node, tuple[ir.Value, int | None]]:
    """Each node's operand, and the one axis that it may remove, or None for any."""
    found: dict[ir.Node, tuple[ir.Value, int | None]] = {}
    for node in all_nodes_of(model, "Squeeze", "If"):
        x = operands(node)[0]
        if is_op(node, "If"):
            found |= {node: own} if (own := _squeezed_if_possible(node)) else {}
        elif not operand(node, 1) and "axes" not in node.attributes and not (x.shape and x.shape.is_static()):
            found[node] = x, None
    return found


def _name_known_axes(model: ir.Model) -> bool:
    if not (nodes := _undecided(model)):
        return False
    probed = {value: value.shape for value in model.graph.inputs} | probed_shapes(model)

    def named(new: Replacement) -> Term | None:
        x, only = nodes[new.old]
        if (shape := probed.get(x)) is None or x.dtype is None:
            return None
        sizes = dict(enumerate(shape)) if only is None else {only: shape[only]}
        if not x.is_graph_input() and not all(isinstance(size, int) for size in sizes.values()):
            return None
        return squeeze(Term(new, x, x.dtype), *(axis for axis, size in sizes.items() if size == 1))

    return replace_each(model, nodes, named)


def name_squeezed_axes(model: ir.Model) -> bool:
    changed = False
    # Behind one of them no rank is known, until it has been replaced.
    while _name_known_axes(model):
        infer_shapes_anew(model)
        changed = True
    return changed

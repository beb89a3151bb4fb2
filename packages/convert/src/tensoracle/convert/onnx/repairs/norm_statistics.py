"""A LayerNormalization that also returns its statistics has them computed beside it.

    before:  y, mean, inverse = LayerNormalization(x [B, T, C])
    after:   y = LayerNormalization(x)
             mean = ReduceMean(x)                                          [B, T, 1]
             inverse = 1 / sqrt(ReduceMean((x - mean)^2) + epsilon)        [B, T, 1]

TensorRT's parser takes only the first result. ONNX's own definition computes the variance as mean(x^2) - mean^2, which
loses its digits when the mean is large.
"""

import onnx_ir as ir

from tensoracle.convert.onnx.graph.editing import Editor
from tensoracle.convert.onnx.graph.element_types import FLOAT
from tensoracle.convert.onnx.graph.inserting import Inserter
from tensoracle.convert.onnx.graph.matching import all_nodes_of, operands, rank


def _normalised_axes(node: ir.Node) -> range:
    """Empty if they are not known."""
    first = node.attributes.get_int("axis", -1)
    return range(first, 0 if first < 0 else rank(operands(node)[0]) or 0)


def _separate(new: Inserter, node: ir.Node) -> None:
    axes, wide = _normalised_axes(node), new.cast(operands(node)[0], FLOAT)
    normalised = new.value("normalised", node.outputs[0].dtype)
    new.node(node.op_type, node.inputs, [normalised], **node.attributes)
    mean = new.along("ReduceMean", wide, axes)
    centred = new("Sub", wide, mean)
    variance = new.along("ReduceMean", new("Mul", centred, centred), axes)
    inverse = new("Reciprocal", new("Sqrt", new("Add", variance, node.attributes.get_float("epsilon", 1e-5))))
    stashed = ir.DataType(node.attributes.get_int("stash_type", FLOAT))
    new.replace([normalised, new.cast(mean, stashed), new.cast(inverse, stashed)][: len(node.outputs)])


def separate_norm_statistics(model: ir.Model) -> bool:
    nodes = [
        node
        for node in all_nodes_of(model, "LayerNormalization")
        if any(value.name for value in node.outputs[1:]) and _normalised_axes(node)
    ]
    if nodes:
        editor = Editor(model)
        for node in nodes:
            _separate(Inserter(editor, node), node)
    return bool(nodes)

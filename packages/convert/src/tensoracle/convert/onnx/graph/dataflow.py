"""The values that are computed from given ones, through the operators that the caller chooses."""

from collections.abc import Callable, Iterable

import onnx_ir as ir

PRODUCTS = (
    "Conv",
    "ConvTranspose",
    "DeformConv",
    "Gemm",
    "MatMul",
    "Einsum",
    "Attention",
    "RNN",
    "GRU",
    "LSTM",
)

# What may stand between a layer's product and the end of its activation.
_WITHIN_A_LAYER = {
    *("Add", "Sub", "Mul", "Div", "Neg", "Abs", "BatchNormalization", "Cast", "Identity", "Where"),
    *("Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "Concat", "Split", "Pad"),
    *(
        "Relu",
        "LeakyRelu",
        "PRelu",
        "Clip",
        "Max",
        "Min",
        "Sigmoid",
        "HardSigmoid",
        "Tanh",
        "MaxPool",
        "AveragePool",
    ),
}


def computed_from(start: Iterable[ir.Value], passes: Callable[[ir.Node, int], bool]) -> set[ir.Value]:
    """`start`, and the results of each node that `passes` on such a value from its operand of that index."""
    found = set(start)
    waiting = list(found)
    while waiting:
        for node, index in waiting.pop().uses():
            if passes(node, index):
                waiting += [value for value in node.outputs if value not in found]
                found.update(node.outputs)
    return found


def results_of(model: ir.Model, *ops: str) -> list[ir.Value]:
    return [value for node in model.graph.all_nodes() if node.op_type in ops for value in node.outputs]


def from_inputs(model: ir.Model) -> set[ir.Value]:
    """Those that depend on the elements of an input, and not only on its shape."""
    start = [value for graph in model.graphs() for value in graph.inputs] + results_of(
        model, "If", "Loop", "Scan"
    )
    return computed_from(start, lambda node, _: node.op_type not in ("Shape", "Size"))


def behind_products(model: ir.Model) -> set[ir.Value]:
    """The results of products and convolutions, and of the activations and pools that TensorRT may fuse with them."""
    products = results_of(model, *PRODUCTS, "DequantizeLinear")
    return computed_from(products, lambda node, _: node.op_type in _WITHIN_A_LAYER)

"""Weights of int8 or fp8 that a model scales by itself, as torchao's are, become floats while it is built.

    before:  MatMul(x, Cast<float>(W in int8)) * scales
    after:   MatMul(x, W * scales)

TensorRT takes such a constant only before a DequantizeLinear. forms/quantised_weights.py later writes one where it can.
"""

import numpy as np
import onnx_ir as ir

from tensoracle.convert.onnx.graph.dependence import Dataflow, subgraphs
from tensoracle.convert.onnx.graph.editing import Editor
from tensoracle.convert.onnx.graph.folding import Folder
from tensoracle.convert.onnx.graph.matching import (
    constant,
    is_constant,
    made_by,
    only_reader,
    operands,
)
from tensoracle.convert.onnx.graph.quantised import WAS_QUANTISED, Symmetric

_INT8 = ir.DataType.INT8
# Fewer elements are no weights, and not worth a word.
_LEAST_TOLD_OF = 256


def is_quantised_constant(value: ir.Value | None) -> bool:
    tensor = value.const_value if value else None
    return tensor is not None and (tensor.dtype == _INT8 or tensor.dtype.name.startswith("FLOAT8"))


def _takes_quantised(node: ir.Node) -> bool:
    return bool(node.domain) or any(word in node.op_type for word in ("uantize", "Integer", "QLinear"))


def _last_constants(model: ir.Model) -> list[ir.Value]:
    """Those that are computed from quantised constants and other constants alone, and that other nodes read."""
    found = dict.fromkeys(filter(is_quantised_constant, model.graph.initializers.values()))
    fixed, folded = set(found), set[ir.Node]()
    for node in model.graph if found else ():
        given = [value for value in node.inputs if value is not None]
        if (
            not _takes_quantised(node)
            and not subgraphs(node)
            and all(one in fixed or is_constant(one) for one in given)
        ):
            fixed.update(node.outputs)
            if any(value in found for value in given):
                found |= dict.fromkeys(node.outputs)
                folded.add(node)
    readers = {value: [node for node, _ in value.uses() if node not in folded] for value in found}
    return [value for value, nodes in readers.items() if nodes and not any(map(_takes_quantised, nodes))]


def _as_symmetric(weights: ir.Value) -> tuple[ir.Node, Symmetric] | None:
    """If they are a cast of int8, and their one product is scaled by column: that scaling, and the weights' form."""
    cast, product = made_by(weights, "Cast"), only_reader(weights, "MatMul")
    numbers = constant(operands(cast)[0]) if cast else None
    if (
        numbers is None
        or numbers.dtype != np.int8
        or numbers.ndim != 2
        or not product
        or operands(product)[1] is not weights
    ):
        return None
    scaling = only_reader(product.outputs[0], "Mul")
    scales = constant(operands(scaling)[1]) if scaling else None
    if scaling is None or scales is None or scales.shape != numbers.shape[1:] or not (scales > 0).all():
        return None
    return scaling, Symmetric(lambda: numbers, scales)


def widen_quantised_constants(model: ir.Model) -> bool:
    values = _last_constants(model)
    if not values:
        return False
    editor, flow = Editor(model), Dataflow(model)
    for value in values:
        # A folder of its own, since one keeps every step.
        if (array := Folder(model, flow).value_of(value)) is None or array.dtype.name.startswith("float8"):
            continue
        form = None
        if found := _as_symmetric(value):
            scaling, form = found
            array = (array.astype(np.float32) * form.scales.astype(np.float32)).astype(array.dtype)
            scaling.op_type = "Identity"
            scaling.resize_inputs(1)
        stays_int8 = array.dtype == np.int8
        wide = editor.constant(
            ir.tensor(array.astype(np.int32) if stays_int8 else array), f"{value.name}/wide"
        )
        for node, index in list(value.uses()):
            node.replace_input_with(index, editor.cast(node, wide, _INT8) if stays_int8 else wide)
            if array.size >= _LEAST_TOLD_OF:
                node.meta[WAS_QUANTISED] = form
    return editor.has_added

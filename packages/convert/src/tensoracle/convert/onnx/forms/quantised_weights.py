"""Weights that were quantised are so again, where TensorRT has a kernel for them. The caller is told of the others.

    before:  MatMul(x, W [K, N] as floats)
    after:   MatMul(x, DequantizeLinear(int4 or int8 [K, N], scales))

TensorRT-RTX builds a product of fp32 with int4 blocks, and may then fail to run it. Full TensorRT takes blocks of 64
and 128 only, and positive scales.
"""

import logging

import numpy as np
import onnx_ir as ir

from tensoracle.convert.onnx.graph.editing import Editor
from tensoracle.convert.onnx.graph.element_types import FLOAT, FLOAT16
from tensoracle.convert.onnx.graph.matching import operands
from tensoracle.convert.onnx.graph.origins import describe_node
from tensoracle.convert.onnx.graph.quantised import WAS_QUANTISED, Symmetric
from tensoracle.convert.onnx.graph.target import Target

_log = logging.getLogger("tensoracle")
_ALIGNMENT = 64


def _has_kernel(weights: ir.Value, form: Symmetric, target: Target) -> bool:
    if weights.dtype not in ((FLOAT16,) if form.block else (FLOAT16, FLOAT)) or weights.shape is None:
        return False
    kind = np.float16 if weights.dtype == FLOAT16 else np.float32
    # A smaller scale would lose its digits.
    if form.scales.dtype != kind and np.abs(form.scales).min() < np.finfo(kind).tiny:
        return False
    if not target.is_rtx and form.scales.min() <= 0:
        return False
    is_aligned = all(size % _ALIGNMENT == 0 for size in weights.shape.numpy())
    return not form.block or (is_aligned and form.block in ((32, 64, 128) if target.is_rtx else (64, 128)))


def requantise_weights(model: ir.Model, target: Target) -> bool:
    editor, widened = Editor(model), []
    for node in [node for node in model.graph.all_nodes() if WAS_QUANTISED in node.meta]:
        form = node.meta.pop(WAS_QUANTISED)
        if form is None or not _has_kernel(weights := operands(node)[1], form, target):
            widened.append(node)
            continue
        assert weights.dtype is not None
        numbers, scales = (
            editor.constant(ir.tensor(np.ascontiguousarray(own)), f"{weights.name}/quantised")
            for own in (form.numbers(), form.scales.astype(weights.dtype.numpy()))
        )
        along = {"axis": 0, "block_size": form.block} if form.block else {"axis": 1}
        node.replace_input_with(
            1, editor.add(node, "DequantizeLinear", [numbers, scales], weights.dtype, **along)
        )
    if widened:
        _log.warning(
            "the quantised weights of %s%s are widened to floats, so the engine is larger than the model. TensorRT "
            "keeps symmetric int8 weights, and in fp16 symmetric int4 ones in blocks.",
            describe_node(widened[0], {}),
            f" and of {len(widened) - 1} more nodes" if widened[1:] else "",
        )
    return editor.has_added

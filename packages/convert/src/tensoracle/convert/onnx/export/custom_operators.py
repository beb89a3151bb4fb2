"""Operators that become kernels: torchvision's NMS, masked_select, and custom ones, as nodes of their own names."""

import sys
from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnxscript import evaluator, opset18

from tensoracle.convert.onnx.export.translating import Translation
from tensoracle.convert.onnx.graph.editing import TO_THE_END
from tensoracle.convert.onnx.programs.declared_calls import INPUT_NAMES

# torch.onnx has translations for these, or says that it has none.
_KNOWN_NAMESPACES = {"aten", "prim", "prims", "onnx", "onnx_symbolic", "quantized_decomposed", "torchvision"}
_COUNTING_BOXES = ("batched_nms", "_batched_nms_coordinate_trick")
_FRAMES_TO_THE_CALLER = 8


def _constant(values: Any, dtype: Any) -> Any:
    return opset18.Constant(value=ir.tensor(np.array(values, dtype)))


def _nms(boxes: Any, scores: Any, iou_threshold: float) -> Any:
    """As on torchvision's CPU: a box whose corners are swapped overlaps nothing, where ONNX would sort its corners."""
    op = opset18
    first, second = (op.Gather(boxes, _constant(at, np.int64), axis=1) for at in ([0, 1], [2, 3]))
    corners = op.Cast(op.Concat(first, op.Max(first, second), axis=1), to=ir.DataType.FLOAT)
    # It compares an fp32 overlap with a float64 threshold.
    threshold = np.float32(iou_threshold)
    if float(threshold) > iou_threshold:
        threshold = np.nextafter(threshold, np.float32(-np.inf))
    selected = op.NonMaxSuppression(
        op.Unsqueeze(corners, _constant([0], np.int64)),
        op.Unsqueeze(op.Cast(scores, to=ir.DataType.FLOAT), _constant([0, 1], np.int64)),
        _constant([TO_THE_END], np.int64),
        _constant([min(threshold, 1)], np.float32),
    )
    return op.Gather(selected, _constant(2, np.int64), axis=1)


def _masked_select(tensor: Any, mask: Any) -> Any:
    op, flat = opset18, _constant([-1], np.int64)
    wide, flags = op.Expand(tensor, op.Shape(mask)), op.Expand(mask, op.Shape(tensor))
    return op.Compress(op.Reshape(wide, flat), op.Reshape(flags, flat), axis=0)


def _custom(operator: Any, *args: Any, **kwargs: Any) -> Any:
    """Its tensors become the node's inputs, and its other arguments attributes."""
    schema = operator._schema
    given = {one.name: one.default_value for one in schema.arguments if one.has_default_value()}
    given |= dict(zip((one.name for one in schema.arguments), args, strict=False)) | kwargs
    ordered = {one.name: given[one.name] for one in schema.arguments if given.get(one.name) is not None}
    inputs = {name: value for name, value in ordered.items() if isinstance(value, ir.Value)}
    attributes = {
        name: value if isinstance(value, int | float) else str(value)
        for name, value in ordered.items()
        if name not in inputs
    }
    domain, name = schema.name.split("::")
    node = ir.node(
        name, list(inputs.values()), attributes, domain=domain, version=1, num_outputs=len(schema.returns)
    )
    node.attributes[INPUT_NAMES] = ir.AttrString(INPUT_NAMES, " ".join(inputs))
    recorder: Any = evaluator.default()
    recorder.nodes.append(node)
    return node.outputs[0] if len(node.outputs) == 1 else list(node.outputs)


def _translation(operator: Any) -> Translation:
    def translate(*args: Any, **kwargs: Any) -> Any:
        return _custom(operator, *args, **kwargs)

    return translate


def translations_for(nodes: Iterable[torch.fx.Node]) -> dict[Any, Translation]:
    """For the operators of these calls that torch.onnx lacks, or translates loosely."""
    table: dict[Any, Translation] = {torch.ops.aten.masked_select.default: _masked_select}
    for operator in {node.target for node in nodes if isinstance(node.target, torch._ops.OpOverload)}:
        is_composite = operator.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)
        if operator._schema.name == "torchvision::nms":
            table[operator] = _nms
        elif operator.namespace not in _KNOWN_NAMESPACES and not is_composite:
            table[operator] = _translation(operator)
    return table


def count_elements(tensor: Any) -> Any:
    """Tensor.numel. torchvision's batched_nms branches on it, for speed, and one way suits any number of boxes."""
    frame: Any = sys._getframe(1)
    for _ in range(_FRAMES_TO_THE_CALLER):
        if (
            frame.f_code.co_name in _COUNTING_BOXES
            and frame.f_globals.get("__name__") == "torchvision.ops.boxes"
        ):
            return 1
        frame = frame.f_back or frame
    return tensor.numel()

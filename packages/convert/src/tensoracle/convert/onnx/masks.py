"""Attention masks whose "minus infinity", such as -3.4e38, does not fit a 16-bit type."""

import ml_dtypes
import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from tensoracle.convert.onnx.editing import Editor
from tensoracle.convert.onnx.element_types import FLOAT16, FLOATS

# A smaller constant may mean its value.
SENTINEL = 1e8
_ENDS = {"Softmax", "Attention", "Shape", "Size", "Equal", "IsInf"}
_PASSES = {
    *("Add", "Sub", "Mul", "Neg", "Min", "Max", "Clip", "Where", "Cast", "CastLike", "Identity", "Trilu"),
    *("Expand", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Tile", "Pad", "ConstantOfShape"),
    *("Slice", "Split", "Concat", "Gather", "GatherND", "ScatterND", "ScatterElements"),
}


def _mask_flow(node: ir.Node) -> set[ir.Node] | None:
    """The nodes from `node` up to the softmaxes that it feeds. None if its result matters to anything else."""
    seen, waiting = {node}, [node]
    while waiting:
        current = waiting.pop()
        if current.op_type in _ENDS:
            continue
        if current.op_type not in _PASSES or any(value.is_graph_output() for value in current.outputs):
            return None
        following = set(current.successors()) - seen
        seen |= following
        waiting += following
    ops = {found.op_type for found in seen}
    # A factor that is never added to the scores is a temperature, which makes the softmax pick their greatest.
    if node.op_type == "Mul" and ops.isdisjoint(("Add", "Sub", "Where", "Attention")):
        return None
    return None if ops.isdisjoint(("Softmax", "Attention")) else seen


def are_sentinels(tensor: ir.TensorProtocol) -> NDArray[np.bool_]:
    """For each element, whether it is finite and stands for an infinity. In float16, only the largest number does."""
    sizes = np.abs(tensor.numpy().astype(np.float32, copy=False))
    least = float(np.finfo(np.float16).max) if tensor.dtype == FLOAT16 else SENTINEL
    return np.asarray(np.isfinite(sizes) & (sizes >= least))


def _clamped(tensor: ir.TensorProtocol | None, bound: float) -> ir.TensorProtocol | None:
    """None unless the tensor holds a sentinel beyond `bound`."""
    if tensor is None or tensor.dtype not in FLOATS.values():
        return None
    values = tensor.numpy().astype(np.float32, copy=False)
    beyond = are_sentinels(tensor) & (np.abs(values) >= bound)
    if not beyond.any():
        return None
    return ir.tensor(np.where(beyond, np.copysign(bound, values), values).astype(tensor.dtype.numpy()))


def mask_bound(dtype: ir.DataType) -> float:
    """Half of the type's range, so that a score or a second mask can be added."""
    return float(ml_dtypes.finfo(dtype.numpy()).max) / 2


def clamp_masks(model: ir.Model, bound: float) -> set[ir.Value]:
    """Clamps such constants to `bound`, where they only ever reach a softmax. Returns the values that may hold them.

    Rounded to an infinity, one would make NaN of `0 * mask` and of a row that is wholly masked.
    """
    editor = Editor(model)
    nodes = [node for node in model.graph.all_nodes() if node.op_type in _PASSES | _ENDS]
    masked: set[ir.Node] = set()
    constants: set[ir.Value] = set()
    # A comparison with the sentinel must see it as the mask now has it, so those come last.
    for node in sorted(nodes, key=lambda node: node.op_type == "Equal"):
        flow = set() if node in masked else None if node.op_type == "Equal" else _mask_flow(node)
        if flow is None:
            continue
        filling = node.attributes.get_tensor("value") if node.op_type == "ConstantOfShape" else None
        if (tensor := _clamped(filling, bound)) is not None:
            node.attributes["value"] = ir.AttrTensor("value", tensor)
            masked |= flow
        for index, value in enumerate(node.inputs):
            if value and (tensor := _clamped(ir.convenience.get_const_tensor(value), bound)) is not None:
                constants.add(clamped := editor.constant(tensor, f"{value.name}/clamped"))
                node.replace_input_with(index, clamped)
                masked |= flow
    results = (value for node in masked if node.op_type in _PASSES for value in node.outputs)
    return constants | {value for value in results if value.dtype in FLOATS.values()}

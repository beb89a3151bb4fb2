"""Mask clamping, for an attention mask whose "minus infinity" does not fit a 16-bit type.

    before:  Softmax(scores + Where(visible [B, 1, T, T], 0, -3.4e38))
    after:   Softmax(scores + Where(visible, 0, -32752))                   for float16

A finite number that stands for an infinity in this way is called a *sentinel* here. Rounded to a real infinity, it
would make NaN of `0 * mask`, and of a row that is wholly masked. A constant is clamped only if all that is computed
from it ends in a softmax.
"""

from collections.abc import Iterable, Sequence

import ml_dtypes
import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from tensoracle.convert.onnx.graph.editing import Editor
from tensoracle.convert.onnx.graph.element_types import FLOAT16, FLOATS
from tensoracle.convert.onnx.graph.matching import reach

# A smaller constant may mean its value.
SENTINEL = 1e8
# A mask's way ends at these: they use it as a mask, or do not depend on the size of its sentinel.
_ENDS = {"Softmax", "Attention", "Shape", "Size", "Equal", "IsInf"}
# A mask may go through these on its way.
_ON_THE_WAY = {
    *("Add", "Sub", "Mul", "Neg", "Min", "Max", "Clip", "Where", "Cast", "CastLike", "Identity", "Trilu"),
    *("Expand", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Tile", "Pad", "ConstantOfShape"),
    *("Slice", "Split", "Concat", "Gather", "GatherND", "ScatterND", "ScatterElements"),
}


def _leading_to(ends: Iterable[ir.Node]) -> set[ir.Node]:
    """These, and the nodes whose results reach them before they reach one of _ENDS."""
    return reach(ends, lambda node: (one for one in node.predecessors() if one.op_type not in _ENDS))


def _mask_makers(nodes: Sequence[ir.Node]) -> set[ir.Node]:
    """The nodes whose results go to a softmax, and matter to nothing else."""
    escaping = _leading_to(
        node
        for node in nodes
        if node.op_type not in _ENDS
        and (node.op_type not in _ON_THE_WAY or any(value.is_graph_output() for value in node.outputs))
    )
    softened = _leading_to(node for node in nodes if node.op_type in ("Softmax", "Attention"))
    added = _leading_to(node for node in nodes if node.op_type in ("Add", "Sub", "Where", "Attention"))
    # A factor that is never added to the scores is a temperature, which makes the softmax pick their greatest.
    return {node for node in softened - escaping if node.op_type != "Mul" or node in added}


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
    """Clamps the masks' sentinels to `bound`. Returns the values that may now hold that bound."""
    editor, nodes = Editor(model), list(model.graph.all_nodes())
    makers = _mask_makers(nodes)
    masked: set[ir.Node] = set()
    constants: set[ir.Value] = set()

    def following(node: ir.Node) -> Iterable[ir.Node]:
        return () if node.op_type in _ENDS else (one for one in node.successors() if one not in masked)

    # A comparison with the sentinel must see it as the mask now has it, so those come last.
    for node in sorted(nodes, key=lambda node: node.op_type == "Equal"):
        if node not in makers and node not in masked:
            continue
        has_sentinel = False
        filling = node.attributes.get_tensor("value") if node.op_type == "ConstantOfShape" else None
        if (tensor := _clamped(filling, bound)) is not None:
            node.attributes["value"], has_sentinel = ir.AttrTensor("value", tensor), True
        for index, value in enumerate(node.inputs):
            if value and (tensor := _clamped(ir.convenience.get_const_tensor(value), bound)) is not None:
                clamped, has_sentinel = editor.constant(tensor, f"{value.name}/clamped"), True
                constants.add(clamped)
                node.replace_input_with(index, clamped)
        if has_sentinel:
            masked |= reach([node], following)
    results = (value for node in masked if node.op_type in _ON_THE_WAY for value in node.outputs)
    return constants | {value for value in results if value.dtype in FLOATS.values()}

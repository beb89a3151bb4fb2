"""Which nodes compute in 16 bits. It is a pure decision from a node and what is known of its operands.

Products and convolutions do, since the time and the weights are there, and so does whatever works on their results.
Everything else stays in fp32, where TensorRT fuses it at little cost.
"""

import enum
from collections.abc import Sequence

import ml_dtypes
import numpy as np
import onnx_ir as ir

from tensoracle.convert.onnx.graph.dataflow import PRODUCTS

# The key in a node's `meta` that says it is one step of a function, such as log1p, whose steps need fp32's digits.
PART_OF_A_FORMULA = "tensoracle.part_of_a_formula"


class Need(enum.IntEnum):
    """What a tensor asks of the nodes that use it. The greatest of a node's operands decides."""

    CONSTANT = 0
    """Nothing: it is known at build time, and fits."""
    EXACT = 1
    """It has not been rounded yet, as inputs and positions have not. It stays so until it meets a rounded one."""
    ROUNDED = 2
    """It is in 16 bits."""
    WIDE = 3
    """It may be beyond the 16-bit range, as a sum of squares is, until it is normalised or enters a product."""
    UNFIT = 4
    """It comes from a constant that is beyond that range. Even a product stays in fp32 for it."""


_PRODUCTS = {*PRODUCTS, "QuantizeLinear", "DequantizeLinear"}
_WIDENING = {
    "Exp",
    "Reciprocal",
    "CumSum",
    "ReduceSum",
    "ReduceSumSquare",
    "ReduceProd",
    "ReduceL1",
    "ReduceL2",
}
# Long sums and coordinates, whose results are of an ordinary size.
_DELICATE = {"ReduceMean", "ReduceLogSum", "ReduceLogSumExp", "LpNormalization", "GridSample", "RoiAlign"}
_BOUNDED = {"Softmax", "LogSoftmax", "Sigmoid", "HardSigmoid", "Tanh", "Erf", "Sin", "Cos", "Log", "Sign"}


# TensorRT-RTX 1.6 does not build these in that type. Full TensorRT's plugin for DeformConv takes no bfloat16.
_NOT_IN_16_BITS = {"Celu", "MeanVarianceNormalization", "Range"}
_NOT_IN_BFLOAT16 = {
    "ConvTranspose",
    "DeformConv",
    "GlobalLpPool",
    "LpPool",
    "LpNormalization",
    "GRU",
    "HardSwish",
    "Mish",
    "Shrink",
}


def has_kernel(node: ir.Node, target: ir.DataType) -> bool:
    # Full TensorRT has a plugin for a scatter that combines its updates, which takes bfloat16 on some GPUs only.
    if target == ir.DataType.BFLOAT16 and node.op_type == "ScatterElements":
        return node.attributes.get_string("reduction", "none") == "none"
    lacking = _NOT_IN_16_BITS | _NOT_IN_BFLOAT16 if target == ir.DataType.BFLOAT16 else _NOT_IN_16_BITS
    return node.op_type not in lacking


def constant_need(tensor: ir.TensorProtocol, target: ir.DataType, node: ir.Node, index: int) -> Need:
    """For the constant that is operand `index` of `node`."""
    values = np.abs(tensor.numpy().astype(np.float32, copy=False))
    largest, limits = np.max(values, initial=0, where=np.isfinite(values)), ml_dtypes.finfo(target.numpy())
    if largest > float(limits.max):
        return Need.UNFIT
    is_bias = tensor.size > 1 and (index > 1 or node.op_type in ("Add", "Sub", "Concat"))
    if is_bias or not 0 < largest < float(limits.smallest_normal):
        return Need.CONSTANT
    # An epsilon, or weights that would all lose their digits.
    return Need.UNFIT if node.op_type in _PRODUCTS else Need.WIDE


def _is_product(node: ir.Node, needs: Sequence[Need]) -> bool:
    first = node.inputs[0] if node.inputs else None
    shape = first.shape if first else None
    if node.op_type == "Gather":
        # A look-up in an embedding table.
        return needs == [Need.CONSTANT] and (shape is None or len(shape) > 1)
    if node.op_type == "MatMul" and max(needs, default=Need.EXACT) <= Need.EXACT:
        # Frequencies times positions, as rotary embeddings have it, is no sum. Its angles need every digit.
        if shape is not None and len(shape) and isinstance(shape[-1], int):
            return shape[-1] > 1
        return not _feeds_angles(node, 4)
    if node.op_type == "Einsum":
        return not _feeds_angles(node, 4)
    return node.op_type in _PRODUCTS


def _feeds_angles(node: ir.Node, depth: int) -> bool:
    return depth > 0 and any(
        following.op_type in ("Sin", "Cos")
        or (following.op_type in ("Transpose", "Concat", "Cast") and _feeds_angles(following, depth - 1))
        for following in node.successors()
    )


def _widens(node: ir.Node) -> bool:
    if node.op_type == "Pow":
        exponent = ir.convenience.get_const_tensor(node.inputs[1]) if node.inputs[1] else None
        # The cube of a GELU saturates its tanh harmlessly, and TensorRT knows that pattern only whole.
        return exponent is None or exponent.size != 1 or float(exponent.numpy().item()) not in (0.5, 1, 3)
    if node.op_type == "Mul" and node.inputs[0] is node.inputs[1]:
        return True
    return node.op_type in _WIDENING


def result_need(node: ir.Node, needs: Sequence[Need], *, kept: bool) -> Need:
    """That of the node's results, given those of its floating operands. It computes in 16 bits if it is ROUNDED."""
    op, greatest = node.op_type, max(needs, default=Need.EXACT)
    if kept:
        return max(greatest, Need.WIDE)
    if node.meta.get(PART_OF_A_FORMULA) and greatest != Need.CONSTANT:
        return Need.WIDE if greatest >= Need.WIDE or _widens(node) else Need.EXACT
    if greatest != Need.UNFIT and _is_product(node, needs):
        return Need.ROUNDED
    if greatest < Need.WIDE:
        if greatest != Need.CONSTANT and _widens(node):
            return Need.WIDE
        return min(greatest, Need.EXACT) if op in _DELICATE else greatest
    if op in _BOUNDED or op.endswith("Normalization"):
        return Need.EXACT
    if greatest == Need.UNFIT:
        limited = op in ("Clip", "Min", "Max") and needs[0] != Need.UNFIT
        return Need.WIDE if limited else Need.UNFIT
    # x / norm, and x * (1 / norm).
    scales_back = op == "Div" or (op == "Mul" and Need.CONSTANT < min(needs) < Need.WIDE)
    return Need.EXACT if scales_back else Need.WIDE

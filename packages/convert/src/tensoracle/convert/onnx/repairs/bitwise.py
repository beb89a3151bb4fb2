"""Bitwise operators, which TensorRT lacks, become arithmetic; and a logical one whose result is fixed becomes that.

    before:  BitwiseAnd(a, b)
    after:   ReduceSum(bit k of a * bit k of b * 2^k, along k)             Or and Xor follow from it and a + b

    before:  And(x, false)
    after:   Expand(false, the shape of x)

TensorRT-RTX fails to build And(x, false) and Or(x, true).
"""

import numpy as np
import onnx_ir as ir

from tensoracle.convert.onnx.graph.layout import squeeze, unsqueeze
from tensoracle.convert.onnx.graph.matching import all_nodes_of, constant
from tensoracle.convert.onnx.graph.replacing import Replacement, replace_each
from tensoracle.convert.onnx.graph.shifts import shift_left, shift_right
from tensoracle.convert.onnx.graph.terms import INT64, Term, where

_SUMMED_BITS = 21
_TYPES = (
    INT64,
    ir.DataType.INT32,
    ir.DataType.INT16,
    ir.DataType.INT8,
    ir.DataType.UINT8,
    ir.DataType.UINT16,
)


def _and(a: Term, b: Term, dtype: ir.DataType) -> Term:
    """Of int64 terms that hold values of `dtype`. A negative one is the complement of one that is not."""
    first, second = (where(own < 0, -1 - own, own) for own in (a, b))
    shared, count = a.like(0), int(dtype.max).bit_length()
    # In parts, since a sum of int64 may be taken in a narrower type.
    for start in range(0, count, _SUMMED_BITS):
        weights = 1 << np.arange(min(_SUMMED_BITS, count - start), dtype=np.int64)
        one, other = ((unsqueeze(own, -1) / (weights << start)).apply("Mod", 2) for own in (first, second))
        shared = shared + squeeze((one * other * weights).reduce("ReduceSum", [-1]), -1) * (1 << start)
    return where(
        a < 0, where(b < 0, a - (second - shared), second - shared), where(b < 0, first - shared, shared)
    )


def _narrowed(x: Term, dtype: ir.DataType) -> Term:
    """It wraps around, where a cast may saturate."""
    return (
        x
        if dtype == INT64
        else ((x - int(dtype.min)).apply("Mod", 1 << dtype.bitwidth) + int(dtype.min)).cast(dtype)
    )


def _bitwise(new: Replacement) -> Term | None:
    op, dtype = new.old.op_type, new[0].dtype
    if dtype not in _TYPES:
        return None
    a = new[0].cast(INT64)
    if op == "BitwiseNot":
        return ((-1 if dtype.min else int(dtype.max)) - a).cast(dtype)
    b = new[1].cast(INT64)
    if op == "BitShift":
        return _narrowed((shift_left if new.attribute("direction") == "LEFT" else shift_right)(a, b), dtype)
    both = _and(a, b, dtype)
    return {"BitwiseAnd": both, "BitwiseOr": a - both + b, "BitwiseXor": (a - both) + (b - both)}[op].cast(
        dtype
    )


def _decided(new: Replacement) -> Term | None:
    for fixed, other in ((new[0], new[1]), (new[1], new[0])):
        if (
            (known := constant(fixed.value)) is not None
            and known.size
            and (known == (new.old.op_type == "Or")).all()
        ):
            return fixed.apply("Expand", other.shape())
    return None


def write_out_bitwise_operators(model: ir.Model) -> bool:
    bitwise = all_nodes_of(model, "BitwiseAnd", "BitwiseOr", "BitwiseXor", "BitwiseNot", "BitShift")
    return replace_each(model, bitwise, _bitwise) | replace_each(
        model, all_nodes_of(model, "And", "Or"), _decided
    )

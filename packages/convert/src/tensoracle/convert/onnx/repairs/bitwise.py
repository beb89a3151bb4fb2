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
    """Of int64 terms that hold values of `dtype`. A sign bit weighs the type's least value."""
    least = int(dtype.min)
    first, second = (where(own < 0, own - least, own) for own in (a, b))
    low, count = a.like(0), int(dtype.max).bit_length()
    # In parts, since a sum of int64 may be taken in a narrower type.
    for start in range(0, count, _SUMMED_BITS):
        weights = 1 << np.arange(min(_SUMMED_BITS, count - start), dtype=np.int64)
        one, other = ((unsqueeze(own, -1) / (weights << start)).apply("Mod", 2) for own in (first, second))
        low = low + squeeze((one * other * weights).reduce("ReduceSum", [-1]), -1) * (1 << start)
    return where(a.apply("Max", b) < 0, low + least, low)


def _bitwise(new: Replacement) -> Term | None:
    op, dtype = new.old.op_type, new[0].dtype
    if dtype not in _TYPES:
        return None
    a = new[0].cast(INT64)
    if op == "BitwiseNot":
        return ((-1 if dtype.min else int(dtype.max)) - a).cast(dtype)
    b = new[1].cast(INT64)
    if op == "BitShift":
        factor = a.like(1 << np.arange(dtype.bitwidth + 1, dtype=np.int64)).apply(
            "Gather", b.apply("Min", dtype.bitwidth)
        )
        return (a * factor if new.attribute("direction") == "LEFT" else a / factor).cast(dtype)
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

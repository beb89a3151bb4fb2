"""Formulas for onnxruntime's layers whose weights are quantised in blocks, of 2, 4 or 8 bits."""

from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from tensoracle.convert.onnx.graph.matching import constant
from tensoracle.convert.onnx.graph.quantised import WAS_QUANTISED, Symmetric
from tensoracle.convert.onnx.graph.replacing import Formula, Replacement
from tensoracle.convert.onnx.graph.terms import Term
from tensoracle.convert.onnx.repairs.onnxruntime.layers import Unsupported, plus


def _array(new: Replacement, index: int) -> NDArray[Any] | None:
    term = new.optional(index)
    if term and (known := constant(term.value)) is None:
        raise Unsupported(f"weights that are computed, {term.value.name!r}")
    return known if term else None


def _unpacked(packed: NDArray[Any], bits: int) -> Any:
    """Along the last axis, with each byte's low bits first. Numbers of another type than uint8 are not packed."""
    if packed.dtype != np.uint8:
        return packed.astype(np.int16)
    numbers = packed[..., None] >> np.arange(0, 8, bits, dtype=np.uint8) & (1 << bits) - 1
    return numbers.reshape(*packed.shape[:-1], -1).astype(np.int16)


def _lazily(new: Replacement, compute: Any, dtype: ir.DataType, shape: tuple[int, ...]) -> Term:
    """So that only one widened tensor is in memory while the model is written."""
    tensor = ir.LazyTensor(
        lambda: ir.tensor(np.ascontiguousarray(compute(), dtype.numpy())), dtype, ir.Shape(shape)
    )
    return Term(new, new.editor.constant(tensor, f"{new.old.outputs[0].name}/weights"), dtype)


def _marked(result: Term, form: Symmetric | None) -> Term:
    node = result.value.producer()
    assert node is not None
    node.meta[WAS_QUANTISED] = form
    return result


def _matmul(new: Replacement) -> Term:
    """The weights are [N, blocks, bytes], and the scales and zero points [N, blocks]."""
    x, (depth, width), bits = new[0], map(new.attribute, "KN"), new.attribute("bits", 4)
    packed, scales, zeros, groups = (_array(new, index) for index in range(1, 5))
    assert packed is not None
    assert scales is not None
    if bits not in (2, 4, 8):
        raise Unsupported(f"weights of {bits} bits")
    block = new.attribute("block_size")
    blocks = np.arange(depth) // block if groups is None else groups[:depth]

    def widened() -> Any:
        numbers, zero = _unpacked(packed.reshape(width, -1), bits)[:, :depth], np.array(1 << (bits - 1))
        if zeros is not None:
            own = zeros.reshape(width, -1)
            zero = (_unpacked(own, bits) if own.dtype == np.uint8 else own.astype(np.float32))[:, blocks]
        return (
            (numbers - zero).astype(np.float32) * scales.reshape(width, -1)[:, blocks].astype(np.float32)
        ).T

    def signed() -> Any:
        return (_unpacked(packed.reshape(width, -1), bits) - 8).T.astype(ml_dtypes.int4)

    by_block, form = scales.reshape(width, -1), None
    if bits == 4 and zeros is None and groups is None and depth % block == 0:
        form = Symmetric(signed, by_block.T, block)
    product = x.apply("MatMul", _lazily(new, widened, x.dtype, (depth, width)))
    return plus(_marked(product, form), new.optional(5))


def _gather(new: Replacement) -> Term:
    packed, scales, zeros = (_array(new, index) for index in (0, 2, 3))
    assert packed is not None
    assert scales is not None
    bits, axis = new.attribute("bits", 4), new.attribute("quantize_axis", 1)
    is_packed = packed.dtype == np.uint8
    shape = (*packed.shape[:-1], packed.shape[-1] * (8 // bits if is_packed else 1))
    blocks = np.arange(shape[axis]) // new.attribute("block_size", 128)

    def widened() -> Any:
        zero = is_packed << (bits - 1) if zeros is None else np.take(_unpacked(zeros, bits), blocks, axis)
        return np.asarray((_unpacked(packed, bits) - zero) * np.take(scales, blocks, axis).astype(np.float32))

    table = _lazily(new, widened, new[2].dtype, shape)
    return _marked(table.apply("Gather", new[1], axis=new.attribute("gather_axis", 0)), None)


FORMULAS: dict[str, Formula] = {"MatMulNBits": _matmul, "GatherBlockQuantized": _gather}

"""Giving torch.onnx a translation that is written with terms."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from numpy.typing import NDArray
from onnxscript import opset18

from tensoracle.convert.onnx.graph.element_types import FLOAT
from tensoracle.convert.onnx.graph.terms import BOOL, INT64, Term
from tensoracle.convert.onnx.precision.rules import PART_OF_A_FORMULA

Translation = Callable[..., Any]
# For torch.onnx.export's custom_translation_table.
TRANSLATIONS: dict[Any, Translation] = {}


class _Recorder:
    """Writes into the graph that the exporter is making."""

    opset = 18

    def __init__(self, *, in_fp32: bool) -> None:
        self._in_fp32 = in_fp32

    def constant(self, array: NDArray[Any]) -> ir.Value:
        value: ir.Value = opset18.Constant(value=ir.tensor(array))
        value.dtype = ir.DataType.from_numpy(array.dtype)
        return value

    def node(self, op: str, inputs: Sequence[ir.Value], dtype: ir.DataType, **attributes: Any) -> ir.Value:
        value = getattr(opset18, op)(*inputs, **attributes)
        value.dtype = dtype
        value.producer().meta[PART_OF_A_FORMULA] = self._in_fp32
        result: ir.Value = value
        return result


def term(value: Any, *, in_fp32: bool = False) -> Term:
    """An operand that the exporter has handed over. With `in_fp32`, what is computed from it is never narrowed."""
    return Term(_Recorder(in_fp32=in_fp32), value, value.dtype)


def translates(*names: str) -> Callable[[Translation], Translation]:
    """Registers a translation for ATen's operators, as "div.Tensor_mode". It takes their arguments, in their order."""

    def register(translation: Translation) -> Translation:
        def translate(*args: Any, **kwargs: Any) -> Any:
            result = translation(*args, **kwargs)
            return result.value if isinstance(result, Term) else result

        for name in names:
            packet, _, overload = name.partition(".")
            TRANSLATIONS[getattr(getattr(torch.ops.aten, packet), overload or "default")] = translate
        return translation

    return register


def _promoted(operands: Sequence[Any]) -> ir.DataType:
    """PyTorch's type promotion. A float outranks an integer, and then a tensor with axes one without, or a number."""

    def standing(operand: Any) -> tuple[bool, bool, int, int, ir.DataType]:
        if not isinstance(operand, ir.Value):
            return isinstance(operand, float), True, 0, 0, FLOAT if isinstance(operand, float) else INT64
        dtype = operand.dtype or FLOAT
        return dtype.is_floating_point(), dtype != BOOL, 2 if operand.shape else 1, dtype.bitwidth, dtype

    return max(map(standing, operands))[-1]


def elementwise(
    *names: str, operands: int = 1, integers: bool = False
) -> Callable[[Translation], Translation]:
    """As `translates`, for a formula whose first `operands` arguments are terms of one type.

    They are fp32 even in a 16-bit model, as in PyTorch's own kernels. Integers stay so only with `integers`.
    """

    def register(formula: Translation) -> Translation:
        @functools.wraps(formula)
        def translate(*args: Any, **kwargs: Any) -> Term:
            given, writer = args[:operands], _Recorder(in_fp32=True)
            dtype = _promoted(given)
            if not dtype.is_floating_point() and not integers:
                dtype = FLOAT
            narrow = FLOAT if dtype.is_floating_point() else ir.DataType.INT32
            working = narrow if dtype.bitwidth < 32 else dtype
            values = [
                own if isinstance(own, ir.Value) else writer.constant(np.array(own, working.numpy()))
                for own in given
            ]
            terms = [Term(writer, value, value.dtype or working).cast(working) for value in values]
            result: Term = formula(*terms, *args[operands:], **kwargs)
            return result.cast(dtype) if result.dtype == working else result

        translates(*names)(translate)
        return formula

    return register

"""Translations of interpolation with antialiasing. torch.onnx's ignore a scale factor, and misweigh the edges."""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from tensoracle.convert.onnx.export.translating import Translation, term, translates
from tensoracle.convert.onnx.graph.element_types import FLOAT
from tensoracle.convert.onnx.graph.layout import Size, count_to, length, reshape
from tensoracle.convert.onnx.graph.resampling import antialiased, back_from_float, real
from tensoracle.convert.onnx.graph.terms import INT64, Term, where


def _resize(cubic: float | None) -> Translation:
    def resize(value: ir.Value, sizes: Sequence[Any], align_corners: bool, *scales: float | None) -> Term:
        x = term(value, in_fp32=True)
        result = x.cast(FLOAT)
        for axis, given, scale in zip((2, 3), sizes, (*scales, None, None), strict=False):
            count: Size = given if isinstance(given, int) else reshape(x.like(given).cast(INT64))
            old, new = real(x, length(x, axis)), real(x, count)
            step = real(x, 1 / scale) if scale else old / new
            step = where(new > 1, (old - 1) / (new - 1), 0) if align_corners else step
            centres = (real(x, count_to(x, count)) + 0.5) * step - 0.5
            result = antialiased(result, axis, 4, centres, step, count, cubic=cubic, inside=True)
        return back_from_float(result, x.dtype)

    return resize


translates("_upsample_bilinear2d_aa")(_resize(None))
translates("_upsample_bicubic2d_aa")(_resize(-0.5))

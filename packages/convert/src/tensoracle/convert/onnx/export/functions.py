"""Translations of elementwise operators, whose own in torch.onnx overflow, lose small values or mistake a sign."""

import math

from tensoracle.convert.onnx.export.translating import elementwise
from tensoracle.convert.onnx.graph import formulas
from tensoracle.convert.onnx.graph.element_types import FLOAT
from tensoracle.convert.onnx.graph.formulas import both, either, is_negative, log, log1p
from tensoracle.convert.onnx.graph.shifts import shift_left, shift_right
from tensoracle.convert.onnx.graph.terms import Term, where

# What PyTorch makes of the imaginary part of a conjugate.
elementwise("_neg_view", integers=True)(Term.__neg__)
elementwise("log1p")(formulas.log1p)
elementwise("expm1", "special_expm1")(formulas.expm1)
elementwise("sinc", "special_sinc")(formulas.sinc)
elementwise("erfc", "special_erfc")(formulas.erfc)
elementwise("special_erfcx")(formulas.erfcx)
elementwise("special_log_ndtr")(formulas.log_ndtr)
elementwise("atan2", operands=2)(formulas.atan2)
elementwise("hypot", operands=2)(formulas.hypot)
elementwise("logaddexp", operands=2)(formulas.logaddexp)


@elementwise("logaddexp2", operands=2)
def _logaddexp2(a: Term, b: Term) -> Term:
    return formulas.logaddexp(a, b, base=2)


@elementwise("log_sigmoid")
def _log_sigmoid(x: Term) -> Term:
    return -formulas.softplus(-x)


@elementwise("logit")
def _logit(x: Term, eps: float | None = None) -> Term:
    if eps is not None:
        x = where(x < eps, eps, where(x > 1 - eps, 1 - eps, x))
    # 2 * atanh(2x - 1), where the logarithm would be of a number near 1.
    return formulas.odd_near_zero(2 * (x - 0.5), [2, 2 / 3, 2 / 5], log(x / (1 - x)))


@elementwise("xlogy.Tensor", "xlogy.Scalar_Self", "xlogy.Scalar_Other", operands=2)
def _xlogy(x: Term, y: Term) -> Term:
    return where(both(x.equals(0), ~y.is_nan()), 0, x * log(y))


@elementwise("special_xlog1py", operands=2)
def _xlog1py(x: Term, y: Term) -> Term:
    return where(both(x.equals(0), ~y.is_nan()), 0, x * log1p(y))


@elementwise("signbit")
def _signbit(x: Term) -> Term:
    return is_negative(x)


@elementwise("copysign.Tensor", "copysign.Scalar", operands=2)
def _copysign(size: Term, sign: Term) -> Term:
    return where(is_negative(sign), -abs(size), abs(size))


@elementwise("sign", integers=True)
def _sign(x: Term) -> Term:
    """0 for NaN, as in PyTorch."""
    return (x > 0).cast(x.dtype) - (x < 0).cast(x.dtype)


@elementwise("angle")
def _angle(x: Term) -> Term:
    """Of a real number."""
    return where(x.is_nan(), x, where(x < 0, x.like(math.pi), 0))


@elementwise("heaviside", operands=2, integers=True)
def _heaviside(x: Term, at_zero: Term) -> Term:
    return where(x.equals(0), at_zero, (x > 0).cast(x.dtype))


@elementwise("ldexp.Tensor", operands=2)
def _ldexp(x: Term, exponent: Term) -> Term:
    return x * x.like(2).apply("Pow", exponent)


@elementwise("trunc", integers=True)
def _trunc(x: Term) -> Term:
    return (
        where(x < 0, x.apply("Ceil"), x.apply("Floor"))
        if x.dtype.is_floating_point()
        else x.apply("Identity")
    )


def _fmod(a: Term, b: Term) -> Term:
    """With the sign of `a`. Of floats, the repairs later replace this Mod with an exact formula."""
    return a.apply("Mod", b, fmod=1) if a.dtype.is_floating_point() else a - a / b * b


def _crosses_zero(rest: Term, b: Term) -> Term:
    """Whether a quotient that is rounded towards zero, and leaves `rest`, is above its floor."""
    return either(both(rest < 0, b > 0), both(rest > 0, b < 0))


@elementwise("remainder.Tensor", "remainder.Scalar", "remainder.Scalar_Tensor", operands=2, integers=True)
def _remainder(a: Term, b: Term) -> Term:
    if not a.dtype.is_floating_point():
        return a.apply("Mod", b)
    rest = _fmod(a, b)
    return where(_crosses_zero(rest, b), rest + b, rest)


@elementwise("floor_divide", "floor_divide.Scalar", operands=2, integers=True)
def _floor_divide(a: Term, b: Term) -> Term:
    """As in Python. The floor of a rounded quotient would make 10 of 1 // 0.1, which is 9."""
    rest = _fmod(a, b)
    lower = _crosses_zero(rest, b).cast(a.dtype)
    if not a.dtype.is_floating_point():
        return a / b - lower
    return where(b.equals(0), a / b, ((a - rest) / b).apply("Round") - lower)


@elementwise("div.Tensor_mode", "div.Scalar_mode", operands=2, integers=True)
def _divide(a: Term, b: Term, *, rounding_mode: str | None = None) -> Term:
    """torch.onnx divides integers as float32, which has only 24 binary digits."""
    if rounding_mode == "floor":
        result: Term = _floor_divide(a, b)
        return result
    if not a.dtype.is_floating_point():
        return a / b if rounding_mode else a.cast(FLOAT) / b.cast(FLOAT)
    if rounding_mode is None:
        return a / b
    # An approximate quotient may fall just short of a whole number.
    whole = (a / b).apply("Round")
    return where((whole * b).equals(a), whole, _trunc(a / b))


# torch.onnx shifts unsigned integers, which TensorRT lacks.
for _side, _shift in (("left", shift_left), ("right", shift_right)):
    _names = (f"__{_side[0]}shift__.{kind}" for kind in ("Scalar", "Tensor"))
    _others = (f"bitwise_{_side}_shift.{kind}" for kind in ("Tensor", "Tensor_Scalar"))
    elementwise(*_names, *_others, operands=2, integers=True)(_shift)

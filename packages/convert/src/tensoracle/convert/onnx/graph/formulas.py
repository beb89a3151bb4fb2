"""Formulas for elementary functions that keep their digits over the whole range of float32.

They assume little of TensorRT's compiler: its Log and Exp may have an absolute error near Log(1) and Exp(0), it may
reorder or cancel sums, and its Max and Min may drop NaN. So small arguments get a series, chosen by a Where.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from tensoracle.convert.onnx.graph.terms import BOOL, INT64, Term, where

# Below it a series is used. Above it, an absolute error of 2e-7 is a relative one of 2e-6.
SMALL = 0.1
# Above it, x * x + 1 is x * x.
_LARGE = 1e8
_LN2 = math.log(2)
# The exponents of float32's normal numbers whose inverses are normal too.
_MOST_EXPONENT = 126
_POWERS_OF_TWO = (2.0 ** np.arange(-_MOST_EXPONENT, _MOST_EXPONENT + 1)).astype(np.float32)
# A float32 has 24 binary digits. One more allows for a logarithm that is rounded across a power of two.
_DIGITS = 25


def exp(x: Term) -> Term:
    return x.apply("Exp")


def log(x: Term) -> Term:
    return x.apply("Log")


def either(*conditions: Term) -> Term:
    """For conditions of which some may be constant. TensorRT-RTX fails to build Or(x, true) and And(x, false)."""
    counts = [condition.cast(ir.DataType.INT32) for condition in conditions]
    return functools.reduce(Term.__add__, counts).cast(BOOL)


def both(first: Term, second: Term) -> Term:
    return ~either(~first, ~second)


def polynomial(x: Term, coefficients: Sequence[float]) -> Term:
    """coefficients[0] + coefficients[1] * x + ..."""
    return functools.reduce(
        lambda total, own: total * x + own, coefficients[-2::-1], x.like(coefficients[-1])
    )


def odd_near_zero(x: Term, coefficients: Sequence[float], elsewhere: Term) -> Term:
    """Near zero, coefficients[0] * x + coefficients[1] * x^3 + ..."""
    return where(abs(x) < SMALL, x * polynomial(x * x, coefficients), elsewhere)


def is_negative(x: Term) -> Term:
    """Its sign bit, which tells -0 from 0."""
    return (x < 0) | (1 / x < 0)


def with_sign(x: Term, size: Term) -> Term:
    return where(x < 0, -size, size)


def log1p(x: Term) -> Term:
    return where(abs(x) < SMALL, x * polynomial(x, [(-1) ** n / (n + 1) for n in range(8)]), log(1 + x))


def expm1(x: Term) -> Term:
    return where(abs(x) < SMALL, x * polynomial(x, [1 / math.factorial(n + 1) for n in range(6)]), exp(x) - 1)


def softplus(x: Term) -> Term:
    return x.apply("Max", 0) + log1p(exp(-abs(x)))


def mish(x: Term) -> Term:
    """x * tanh(softplus(x)), which is x * n / (n + 2) for n = e^x * (e^x + 2). From x = 20 that share is 1."""
    grown = exp(x.apply("Min", 20))
    n = grown * (grown + 2)
    return x * (n / (n + 2))


def logaddexp(a: Term, b: Term, base: float = math.e) -> Term:
    # The difference of two equal infinities would be NaN.
    distance = where(a.equals(b), 0, abs(a - b))
    return a.apply("Max", b) + log1p(exp(distance * -math.log(base))) * (1 / math.log(base))


def sinh(x: Term) -> Term:
    half = exp(abs(x) - _LN2)
    return odd_near_zero(x, [1, 1 / 6, 1 / 120], with_sign(x, half - 0.25 / half))


def cosh(x: Term) -> Term:
    half = exp(abs(x) - _LN2)
    return where(abs(x) < SMALL, polynomial(x * x, [1, 1 / 2, 1 / 24]), half + 0.25 / half)


def asinh(x: Term) -> Term:
    size = abs(x)
    result = where(size > _LARGE, log(size) + _LN2, log(size + (x * x + 1).apply("Sqrt")))
    return odd_near_zero(x, [1, -1 / 6, 3 / 40], with_sign(x, result))


def acosh(x: Term) -> Term:
    above = x - 1
    result = where(x > _LARGE, log(x) + _LN2, log1p(above + (above * (x + 1)).apply("Sqrt")))
    return where(x < 1, math.nan, result)


def atanh(x: Term) -> Term:
    return odd_near_zero(x, [1, 1 / 3, 1 / 5], 0.5 * log((1 + x) / (1 - x)))


def atan2(y: Term, x: Term) -> Term:
    """The angle in the first octant, which is then mirrored."""
    rise, run = abs(y), abs(x)
    steep = rise > run
    # Two zeros and two infinities have no quotient.
    slope = where(
        rise.equals(run), (rise > 0).cast(x.dtype), where(steep, run, rise) / where(steep, rise, run)
    )
    angle = slope.apply("Atan")
    angle = where(steep, math.pi / 2 - angle, angle)
    angle = where(is_negative(x), math.pi - angle, angle)
    return where(is_negative(y), -angle, angle)


def hypot(a: Term, b: Term) -> Term:
    """With no square that could overflow or vanish."""
    a, b = abs(a), abs(b)
    longer, shorter = where(a > b, a, b), where(a > b, b, a)
    ratio = where(a.equals(b), 1, shorter / longer)
    return where(
        either(a.is_infinite(), b.is_infinite()), math.inf, longer * (1 + ratio * ratio).apply("Sqrt")
    )


def sinc(x: Term) -> Term:
    """sin(pi * x) / (pi * x). The sine's argument is reduced first, which is exact before it is multiplied by pi."""
    whole = (x + 0.5).apply("Floor")
    odd = ~(2 * (whole * 0.5).apply("Floor")).equals(whole)
    sine = ((x - whole) * math.pi).apply("Sin")
    return where(abs(x) < 1e-5, 1, where(odd, -sine, sine) / (x * math.pi))


@functools.cache
def _erfcx_coefficients() -> list[float]:
    """Of the polynomial p with erfcx(x) = t * p(t) for t = 2 / (2 + x), within 1e-7 for every x from 0 on."""

    def exact(t: float) -> float:
        x = 2 / t - 2
        if x < 25:
            return math.erfc(x) * math.exp(x * x) / t
        return (1 - 1 / (2 * x**2) + 3 / (4 * x**4)) / (x * math.sqrt(math.pi) * t)

    fitted = np.polynomial.Chebyshev.interpolate(np.vectorize(exact), 10, domain=[0, 1])
    return [float(one) for one in fitted.convert(kind=np.polynomial.Polynomial).coef]


def _erfcx_of_size(x: Term) -> Term:
    t = 2 / (2 + abs(x))
    return t * polynomial(t, _erfcx_coefficients())


def erfc(x: Term) -> Term:
    tail = _erfcx_of_size(x) * exp(-(x * x))
    return where(abs(x) < 0.5, 1 - x.apply("Erf"), where(x < 0, 2 - tail, tail))


def erfcx(x: Term) -> Term:
    mirrored = _erfcx_of_size(x)
    return where(x < 0, 2 * exp(x * x) - mirrored, mirrored)


def log_ndtr(x: Term) -> Term:
    """The logarithm of the normal distribution function."""
    z = x * math.sqrt(0.5)
    half = 0.5 * _erfcx_of_size(z)
    return where(x < 0, log(half) - z * z, log1p(-half * exp(-(z * z))))


def power(x: Term, y: Term) -> Term:
    """C's pow. A fast one is exp(y * log(x)), which has no answer for a negative x, for 0^0 or for 1^inf."""
    size = abs(x)
    result = where(
        either(y.equals(0), x.equals(1), both(size.equals(1), ~y.is_nan())), 1, size.apply("Pow", y)
    )
    whole = y.apply("Floor").equals(y)
    odd = whole & ~(2 * (y * 0.5).apply("Floor")).equals(y)
    result = where(both(odd, is_negative(x)), -result, result)
    return where(both((x < 0) & ~x.is_infinite(), ~whole), math.nan, result)


def repeated_product(x: Term, count: int) -> Term:
    """x^count, for a count from 1 on."""
    if count == 1:
        return x
    half = repeated_product(x, count // 2)
    return half * half * x if count % 2 else half * half


def _remainder(a: Term, b: Term | int) -> Term:
    """Of integers, with the sign of `a`."""
    return a - a / b * b


def integer_power(x: Term, y: Term) -> Term:
    """By squaring, with one step for each of six bits: only 0, 1 and -1 have a greater power in 64 bits."""
    size = abs(y)
    rest = size.apply("Min", 62 + _remainder(size, 2))
    result, square = x.like(1), x
    for _ in range(6):
        result = where(_remainder(rest, 2) > 0, result * square, result)
        rest, square = rest / 2, square * square
    return where(both(y < 0, ~abs(x).equals(1)), 0, result)


def power_of_two(exponent: Term) -> Term:
    """Exactly, in float32, for an int64 exponent from -126 to 126."""
    return exponent.like(_POWERS_OF_TWO).apply("Gather", exponent + _MOST_EXPONENT)


def _digits_and_exponent(size: Term) -> tuple[Term, Term]:
    """The integers m and e with size = m * 2^(e - 25), where m is below 2^28."""
    exponent = (log(size) * (1 / _LN2)).apply("Floor").apply("Max", -_MOST_EXPONENT)
    exponent = exponent.apply("Min", _MOST_EXPONENT).cast(INT64)
    return (size * power_of_two(-exponent) * 2.0**_DIGITS).cast(INT64), exponent


def fmod(x: Term, y: Term) -> Term:
    """C's fmod of float32, exactly. `x - trunc(x / y) * y` is off by a whole y where the quotient is rounded up.

    With |x| = a * 2^i and |y| = b * 2^j, it is (a * 2^(i - j) mod b) * 2^j, which int64 computes without rounding.
    """
    undefined = either(x.is_nan(), x.is_infinite(), y.is_nan(), y.equals(0))
    divisor = where(either(y.is_nan(), y.is_infinite(), y.equals(0)), 1, abs(y))
    dividend = where(either(undefined, abs(x) < divisor), divisor, abs(x))
    (a, i), (b, j) = _digits_and_exponent(dividend), _digits_and_exponent(divisor)
    # A divisor below the normal numbers may have been flushed to zero.
    b, shift = where(b < 1, 1, b), where(i < j, 0, i - j)
    # 2^shift is (2^(shift / 8))^8 * 2^(shift mod 8), and each product on the way fits 63 bits.
    factor = _remainder(power_of_two(shift / 8).cast(INT64), b)
    for _ in range(3):
        factor = _remainder(factor * factor, b)
    digits = _remainder(factor * a * power_of_two(_remainder(shift, 8)).cast(INT64), b)
    size = digits.cast(ir.DataType.FLOAT) * 2.0**-_DIGITS * power_of_two(j)
    return where(undefined, math.nan, where(abs(x) < abs(y), x, with_sign(x, size)))

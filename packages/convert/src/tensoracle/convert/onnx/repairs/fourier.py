"""A discrete Fourier transform becomes matrix products, in fp32. TensorRT-RTX has no DFT.

    before:  DFT(x [..., n, 2])
    after:   x @ W, for W[j, k] = exp(-2 pi i j k / n)                     for a fixed n of up to 1,024

An STFT is that of its frames, unless it has a real signal and a constant window, which TensorRT takes.

A longer transform is split into two of about sqrt(n), as Cooley and Tukey do. A length that varies, or has no such
factors, becomes a convolution of a length that has them: Bluestein's algorithm. So no matrix is n x n for a large n.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from tensoracle.convert.onnx.graph.editing import Editor
from tensoracle.convert.onnx.graph.element_types import FLOAT
from tensoracle.convert.onnx.graph.inserting import Inserter
from tensoracle.convert.onnx.graph.layout import (
    Size,
    concat,
    count_to,
    cut,
    integers,
    length,
    reshape,
    squeeze,
    take,
    transpose,
    unsqueeze,
    vector,
)
from tensoracle.convert.onnx.graph.matching import (
    all_nodes_of,
    constant,
    is_constant,
    operand,
    rank,
    scalar,
    size,
)
from tensoracle.convert.onnx.graph.replacing import Replacement, replace_each
from tensoracle.convert.onnx.graph.resampling import real
from tensoracle.convert.onnx.graph.terms import INT64, Term, where
from tensoracle.convert.onnx.precision.rules import PART_OF_A_FORMULA

_LONGEST_MATRIX = 1024
# The fixed factors of the length of Bluestein's convolution. The last one varies.
_FIXED_FACTORS = (16, 16)
# From this operator set on, the axis is an operand.
_AXIS_AS_OPERAND = 20
_IS_HIDDEN = "tensoracle.shape_is_hidden"


@dataclass(frozen=True)
class _Complex:
    re: Term
    im: Term | None
    """None if it is zero."""

    def apply(self, op: str, other: "_Complex") -> "_Complex":
        """A Mul or a MatMul with a number that has both parts."""
        assert other.im is not None
        re, im = self.re.apply(op, other.re), self.re.apply(op, other.im)
        if self.im is None:
            return _Complex(re, im)
        return _Complex(re - self.im.apply(op, other.im), im + self.im.apply(op, other.re))

    def moved(self, function: Callable[..., Term], *arguments: object) -> "_Complex":
        return _Complex(function(self.re, *arguments), self.im and function(self.im, *arguments))

    def conjugate(self) -> "_Complex":
        return _Complex(self.re, self.im and -self.im)


def _roots(steps: Term, period: Size) -> _Complex:
    """exp(-2 pi i steps / period). Whole turns are taken off in integers, so a large angle loses no digits."""
    angles = steps.apply("Mod", period).cast(FLOAT) * (-2 * math.pi / real(steps, period))
    return _Complex(angles.apply("Cos"), angles.apply("Sin"))


def _matrix(beside: Term, rows: Size, columns: Size, period: Size) -> _Complex:
    if isinstance(rows, int) and isinstance(columns, int) and isinstance(period, int):
        exact = np.exp(-2j * np.pi * (np.outer(np.arange(rows), np.arange(columns)) % period) / period)
        # Otherwise sin(pi) would be 1e-16, and a bin that is real would have a phase of either sign.
        re, im = (beside.like((part.round(12) + 0.0).astype(np.float32)) for part in (exact.real, exact.imag))
        return _Complex(re, im)
    return _roots(unsqueeze(count_to(beside, rows), 1) * count_to(beside, columns), period)


def _in_stages(x: _Complex, factors: Sequence[Size]) -> _Complex:
    """The transform of each row of x [rows, product of the factors]."""
    first, *others = factors
    if not others:
        return x.apply("MatMul", _matrix(x.re, first, first, first))
    rest = math.prod(others)
    columns = x.moved(reshape, -1, first, rest).moved(transpose, 0, 2, 1)
    turned = columns.apply("MatMul", _matrix(x.re, first, first, first))
    turned = turned.apply("Mul", _matrix(x.re, rest, first, rest * first))
    rows = _in_stages(turned.moved(transpose, 0, 2, 1).moved(reshape, -1, rest), others)
    return rows.moved(reshape, -1, first, rest).moved(transpose, 0, 2, 1).moved(reshape, -1, rest * first)


def _fitted(x: Term, wanted: Size) -> Term:
    """x [rows, n], cut or padded with zeros."""
    present = length(x, 1)
    if isinstance(present, int) and isinstance(wanted, int) and present >= wanted:
        return x if present == wanted else cut(x, 1, 0, wanted)
    return cut(
        x.apply("Pad", vector(x, [0, 0, 0, (integers(x, wanted) - present).apply("Max", 0)])), 1, 0, wanted
    )


def _by_convolution(x: _Complex, n: Size) -> _Complex:
    """j k = (j^2 + k^2 - (k - j)^2) / 2, so the transform is a chirp times the convolution of two chirped signals."""
    unit = math.prod(_FIXED_FACTORS)
    last = (2 * n + unit - 1) // unit if isinstance(n, int) else (2 * n + (unit - 1)) / unit
    factors, total = [*_FIXED_FACTORS, last], last * unit
    own, places = count_to(x.re, n), count_to(x.re, total)
    distance = places.apply("Min", integers(places, total) - places)
    chirp = _roots(own * own, 2 * n)
    response = _roots(distance * distance, 2 * n).conjugate().moved(unsqueeze, 0)
    spectrum = _in_stages(x.apply("Mul", chirp).moved(_fitted, total), factors)
    # The inverse transform is the conjugate of that of the conjugate.
    product = spectrum.apply("Mul", _in_stages(response, factors)).conjugate()
    result = _in_stages(product, factors).conjugate().moved(cut, 1, 0, n).apply("Mul", chirp)
    return result.moved(Term.__truediv__, real(x.re, total))


def _transform(x: _Complex, n: Size, bins: Size) -> _Complex:
    """The first `bins` of the transform of length `n` of each row of `x`, which may be shorter than that."""
    if isinstance(n, int) and n <= _LONGEST_MATRIX:
        return x.apply("MatMul", _matrix(x.re, length(x.re, 1), bins, n))
    x = x.moved(_fitted, n)
    first = max(own for own in range(1, math.isqrt(n) + 1) if n % own == 0) if isinstance(n, int) else 1
    has_factors = isinstance(n, int) and n // first <= _LONGEST_MATRIX
    result = _in_stages(x, [first, n // first]) if has_factors else _by_convolution(x, n)  # type: ignore[operator]
    return result.moved(cut, 1, 0, bins)


def _half(n: Size) -> Size:
    """The number of bins of a real signal."""
    return n // 2 + 1 if isinstance(n, int) else n / 2 + 1


def _axis(node: ir.Node, opset: int) -> int | None:
    """None if it is computed."""
    if opset < _AXIS_AS_OPERAND:
        return node.attributes.get_int("axis", 1)
    axis = scalar(given) if (given := operand(node, 2)) else -2
    return None if axis is None else int(axis)


def _dft(new: Replacement) -> Term | None:
    x, axis = new[0], _axis(new.old, new.opset)
    count, parts = rank(x.value), size(x.value, -1)
    if count is None or parts is None or axis is None:
        return None
    axis, inverse, onesided = axis % count, new.attribute("inverse"), new.attribute("onesided")
    present, to_real = length(x, axis), inverse and onesided
    n = (present - 1) * 2 if to_real else present
    if given := new.optional(1):
        known, new.old.outputs[0].shape = constant(given.value), None
        n = reshape(given.cast(INT64)) if known is None else int(known.item())

    order = [own for own in range(count - 1) if own != axis] + [axis]
    re, im = (
        transpose(squeeze(cut(x.cast(FLOAT), -1, part, part + 1), count - 1), *order)
        if part < parts
        else None
        for part in (0, 1)
    )
    assert re is not None
    signal = _Complex(re, im).moved(reshape, -1, present)
    if to_real:
        # The bins that are left out mirror those between the first and the middle one, which so count twice.
        signal, bins = signal.moved(_fitted, _half(n)), count_to(x, _half(n))
        twice = where((bins * 2).apply("Mod", n).equals(0), real(x, 1), 2)
        signal = signal.moved(Term.__mul__, twice)
    elif given:
        signal = signal.moved(_fitted, n)
    results = _half(n) if onesided and not inverse else n
    found = _transform(signal.conjugate() if inverse else signal, n, results)
    found = found.conjugate().moved(Term.__truediv__, real(x, n)) if inverse else found
    assert found.im is not None
    joined = concat([unsqueeze(part, 2) for part in ([found.re] if to_real else [found.re, found.im])], 2)
    shaped = reshape(joined, *(length(x, own) for own in order[:-1]), results, 1 if to_real else 2)
    return transpose(shaped, *np.argsort(order).tolist(), count - 1).cast(x.dtype)


def _stft(new: Replacement) -> Term | None:
    """The signal is [B, samples, 1 or 2], and the result [B, frames, bins, 2]."""
    x, window, given = new[0], new.optional(2), new.optional(3)
    parts, step = 1 if rank(x.value) == 2 else size(x.value, -1), reshape(new[1].cast(INT64))
    if parts is None or not (window or given) or (parts == 1 and window and is_constant(window.value)):
        return None
    known = None if given is None else constant(given.value)
    n = length(window, 0) if window else reshape(new[3].cast(INT64)) if known is None else int(known.item())
    frames = (integers(x, length(x, 1)) - n) / step + 1
    places = unsqueeze(count_to(x, frames), 1) * step + count_to(x, n)
    signal = reshape(x.cast(FLOAT), 0, 0, parts)
    re, im = (
        take(take(signal, integers(x, part), 2), places, 1) if part < parts else None for part in (0, 1)
    )
    assert re is not None
    rows = _Complex(re, im).moved(Term.__mul__, window.cast(FLOAT) if window else 1).moved(reshape, -1, n)
    bins = _half(n) if new.attribute("onesided", 1) else n
    found = _transform(rows, n, bins)
    assert found.im is not None
    joined = concat([unsqueeze(found.re, 2), unsqueeze(found.im, 2)], 2)
    return reshape(joined, length(x, 0), -1, bins, 2).cast(x.dtype)


def hide_false_dft_shapes(model: ir.Model) -> None:
    """For a length that is computed, onnx infers the operand's. So a Slice to that length follows, of which it infers
    nothing. Call it before any inference.
    """
    editor = Editor(model)
    for node in all_nodes_of(model, "DFT"):
        given, axis = operand(node, 1), _axis(node, editor.opset)
        if given and not is_constant(given) and axis is not None and not node.meta.get(_IS_HIDDEN):
            new, node.meta[_IS_HIDDEN] = Inserter(editor, node), True
            end, result = new.value("length", INT64), new.value("DFT", node.outputs[0].dtype)
            new.node("Reshape", [new("Cast", given, to=INT64), new.constant([1], INT64)], [end])
            new.node(
                "Slice",
                [node.outputs[0], new.constant([0], INT64), end, new.constant([axis], INT64)],
                [result],
            )
            editor.follow(node, result)


def write_out_fourier_transforms(model: ir.Model) -> bool:
    changes = [
        replace_each(model, all_nodes_of(model, op), formula, [PART_OF_A_FORMULA])
        for op, formula in (("DFT", _dft), ("STFT", _stft))
    ]
    return any(changes)

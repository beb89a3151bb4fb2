"""Operators on complex tensors are computed on their real and imaginary parts. torch.onnx translates only a few."""

import cmath
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.utils import _pytree

from tensoracle.convert.onnx.export.standing_in import stands_in

Parts = tuple[Any, Any]
# Each treats the two parts alike, and is linear in all its floating operands together.
_LINEAR = {
    *(
        "index",
        "index_select",
        "gather",
        "embedding",
        "index_put",
        "index_add",
        "slice_scatter",
        "select_scatter",
    ),
    *(
        "slice",
        "select",
        "narrow",
        "cat",
        "concat",
        "stack",
        "split",
        "split_with_sizes",
        "chunk",
        "unbind",
        "copy",
    ),
    *(
        "view",
        "_unsafe_view",
        "reshape",
        "flatten",
        "unflatten",
        "squeeze",
        "unsqueeze",
        "expand",
        "repeat",
        "tile",
    ),
    *(
        "permute",
        "transpose",
        "t",
        "movedim",
        "flip",
        "roll",
        "fft_fftshift",
        "fft_ifftshift",
        "repeat_interleave",
    ),
    *(
        "clone",
        "contiguous",
        "alias",
        "detach",
        "lift_fresh_copy",
        "resolve_conj",
        "pad",
        "constant_pad_nd",
        "where",
    ),
    *(
        "neg",
        "sum",
        "mean",
        "cumsum",
        "tril",
        "triu",
        "diagonal",
        "unfold",
        "_to_copy",
        "to",
        "numpy_T",
        "mT",
    ),
    *("zeros", "zeros_like", "new_zeros", "empty", "empty_like", "new_empty"),
}
_BILINEAR = {"matmul", "mm", "bmm", "mv", "dot", "outer", "einsum", "tensordot", "linear"}
# The parts are copies, whose strides need not allow a view.
_FOR_COPIES = dict.fromkeys(
    (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default), torch.ops.aten.reshape.default
)


def _parts(x: Any) -> Parts:
    if not isinstance(x, torch.Tensor):
        return (x.real, x.imag) if isinstance(x, complex) else (x, 0)
    if not x.is_complex():
        return x, torch.zeros_like(x)
    pairs = torch.view_as_real(x.resolve_conj())
    return pairs[..., 0], pairs[..., 1]


def _joined(re: Any, im: Any) -> Any:
    if isinstance(re, list | tuple):
        return list(map(_joined, re, im))
    im = im if isinstance(im, torch.Tensor) else torch.full_like(re, im)
    return torch.view_as_complex(torch.stack(torch.broadcast_tensors(re, im.to(re.dtype)), -1))


def _is_complex(x: Any) -> bool:
    return isinstance(x, complex) or (isinstance(x, torch.Tensor) and x.is_complex())


def _product(a: Any, b: Any, times: Callable[[Any, Any], Any] = lambda a, b: a * b) -> Parts:
    if not _is_complex(a) or not _is_complex(b):
        re, im = (
            times(*(_parts(own)[side] if _is_complex(own) else own for own in (a, b))) for side in (0, 1)
        )
        return re, im
    (p, q), (r, s) = _parts(a), _parts(b)
    return times(p, r) - times(q, s), times(p, s) + times(q, r)


def _quotient(a: Any, b: Any) -> Parts:
    (p, q), (r, s) = _parts(a), _parts(b)
    if not _is_complex(b):
        return p / b, q / b
    # Divided twice by the modulus, whose square could overflow.
    size = torch.hypot(r, s) if isinstance(b, torch.Tensor) else abs(b)
    r, s = r / size, s / size
    return (p * r + q * s) / size, (q * r - p * s) / size


def _sum(a: Any, b: Any, alpha: Any = 1) -> Parts:
    (p, q), (r, s) = (
        _parts(a),
        _product(b, alpha) if _is_complex(alpha) else [own * alpha for own in _parts(b)],
    )
    return p + r, q + s


def _polar(size: Any, angle: Any) -> Parts:
    return size * angle.cos(), size * angle.sin()


def _modulus(x: Any) -> Any:
    return torch.hypot(*_parts(x))


def _angle(x: Any) -> Any:
    return torch.atan2(*_parts(x)[::-1])


def _power(x: Any, exponent: Any) -> Parts:
    if _is_complex(exponent):
        re, im = _product(
            _joined(_modulus(x).log(), _angle(x)) if torch.is_tensor(x) else cmath.log(x), exponent
        )
        return _polar(re.exp(), im)
    is_square = isinstance(exponent, int | float) and exponent == 2
    return _product(x, x) if is_square else _polar(_modulus(x) ** exponent, _angle(x) * exponent)


def _conjugate(x: Any) -> Parts:
    return _parts(x)[0], -_parts(x)[1]


_FORMULAS: dict[str, Callable[..., Any]] = {
    "mul": _product,
    "div": _quotient,
    "reciprocal": functools.partial(_quotient, 1),
    "add": _sum,
    "sub": lambda a, b, alpha=1: _sum(a, b, -alpha),
    "rsub": lambda a, b, alpha=1: _sum(b, a, -alpha),
    "square": lambda x: _product(x, x),
    "pow": _power,
    "complex": lambda re, im: (re, im),
    "polar": _polar,
    "exp": lambda x: _polar(_parts(x)[0].exp(), _parts(x)[1]),
    "log": lambda x: (_modulus(x).log(), _angle(x)),
    "sqrt": lambda x: _polar(_modulus(x).sqrt(), _angle(x) / 2),
    "abs": _modulus,
    "angle": _angle,
    "real": lambda x: _parts(x)[0],
    "imag": lambda x: _parts(x)[1],
    **dict.fromkeys(("conj", "_conj", "conj_physical", "_conj_physical"), _conjugate),
}


def _side(value: Any, side: int) -> Any:
    if isinstance(value, torch.dtype):
        return value.to_real()
    is_data = _is_complex(value) or (isinstance(value, torch.Tensor) and value.is_floating_point())
    # A float among the arguments is a value to fill in.
    return _parts(value)[side] if is_data or isinstance(value, float) else value


def _linear(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Parts:
    re, im = (
        operator(*own[0], **own[1])
        for side in (0, 1)
        for own in [_pytree.tree_map(functools.partial(_side, side=side), (args, dict(kwargs)))]
    )
    return re, im


def _bilinear(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Parts:
    leaves, structure = _pytree.tree_flatten((args, dict(kwargs)))
    first, second = (index for index, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor))

    def times(a: Any, b: Any) -> Any:
        given = [{first: a, second: b}.get(index, leaf) for index, leaf in enumerate(leaves)]
        positional, named = _pytree.tree_unflatten(given, structure)
        return operator(*positional, **named)

    return _product(leaves[first], leaves[second], times)


def _formula(node: Node) -> Callable[..., Any] | None:
    if not isinstance(operator := node.target, torch._ops.OpOverload) or operator.namespace != "aten":
        return None
    name, results = operator.overloadpacket.__name__, _pytree.tree_leaves(node.meta.get("val"))
    if not any(map(_is_complex, [*results, *(one.meta.get("val") for one in node.all_input_nodes)])):
        return None
    if name in _LINEAR and all(map(_is_complex, results)):
        return lambda *args, **kwargs: _linear(_FOR_COPIES.get(operator, operator), args, kwargs)
    operands = [leaf for leaf in _pytree.tree_leaves((node.args, node.kwargs)) if isinstance(leaf, Node)]
    if name in _BILINEAR and len(operands) == 2:
        return lambda *args, **kwargs: _bilinear(operator, args, kwargs)
    return _FORMULAS.get(name)


def is_on_complex(node: Node) -> bool:
    return _formula(node) is not None


def compute_on_parts(node: Node) -> None:
    """For a node that `is_on_complex`, in a graph with no writes in place."""
    formula = _formula(node)
    assert formula is not None

    def on_parts(*args: Any, **kwargs: Any) -> Any:
        result = formula(*args, **kwargs)
        return _joined(*result) if isinstance(result, tuple) else result

    node.target = on_parts


def _centred(window: Any, size: int) -> Any:
    before = (size - len(window)) // 2
    return torch.nn.functional.pad(window, (before, size - len(window) - before))


@stands_in("istft")
def _istft(
    input: Any,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Any = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: Any = None,
    return_complex: bool = False,
) -> Any:
    """PyTorch's decomposition adds the frames up with a scatter, at a fixed number of them."""
    if return_complex or (window is not None and window.is_complex()):
        return NotImplemented
    hop, spectra = hop_length or n_fft // 4, input if input.ndim == 3 else input[None]
    frames = torch.fft.irfft(spectra[:, : n_fft // 2 + 1], n_fft, 1, "ortho" if normalized else None)
    window = _centred(frames.new_ones(win_length or n_fft) if window is None else window, n_fft)[:, None]
    total = n_fft + hop * (frames.shape[2] - 1)
    signal, envelope = (
        torch.nn.functional.fold(own, (1, total), (1, n_fft), stride=(1, hop))[:, 0, 0]
        for own in (frames * window, (window * window).expand(1, -1, frames.shape[2]))
    )
    start, signal = n_fft // 2 if center else 0, signal / envelope
    end = total - start if length is None else start + length
    # A negative padding cuts.
    signal = torch.nn.functional.pad(signal, (-start, end - total))
    return signal if input.ndim == 3 else signal[0]

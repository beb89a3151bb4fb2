"""Whether an engine's answer is PyTorch's, element by element."""

import numpy as np
import torch
from torch_cases import convolves, is_elementwise, resamples

RELATIVE = 1e-3
# A GPU may flush what is below the least normal number, in a result or on the way to it.
_FLUSHED = 1e-36
# How far another order of the same arithmetic may move an operand. Convolutions may use TF32, as PyTorch's do.
_ROUNDING, _ROUNDING_IN_SUMS, _ROUNDING_IN_TF32 = 5e-7, 4e-6, 2e-3
_NEARBY, _DRAWS, _MARGIN = 3e-2, 6, 4
# PyTorch's manual leaves open which of several equal elements these point to.
_ANY_OF_EQUALS = {"sort", "argsort", "topk", "kthvalue", "median", "nanmedian", "mode"}
_INTEGER_CASTS = {"byte": torch.uint8, "char": torch.int8, "int": torch.int32, "long": torch.int64}
_SHOWN = 24


def _is_uninitialised(case):
    return "empty" in case.info.name or case.info.name.startswith("resize_")


def _has_ties(tensor):
    return tensor.nan_to_num(0).unique().numel() < tensor.numel()


def _answer(case, tensors, *, wide=False):
    """None if PyTorch refuses these values."""
    try:
        results = case([one.double() if wide and one.dtype == torch.float32 else one for one in tensors])
        return [(one.float() if one.dtype == torch.bfloat16 else one).detach().numpy() for one in results]
    except Exception:
        return None


def _is_undefined(case, tensors):
    """Whether PyTorch's own answer depends on its device, or on the order of its work."""
    if case.info.name in _INTEGER_CASTS and tensors[0].is_floating_point():
        bounds = torch.iinfo(_INTEGER_CASTS[case.info.name])
        return not ((tensors[0] >= bounds.min) & (tensors[0] < bounds.max)).all()
    if "max_unpool" in case.info.name:
        # Several values may be written to one place, and any of them may stay.
        values, places = (one.flatten(-int(case.info.name[-2])) for one in tensors)
        collide = places[..., None] == places[..., None, :]
        pairs = torch.broadcast_tensors(values[..., None], values[..., None, :])
        return (collide & ~torch.isclose(*pairs, rtol=0, atol=0, equal_nan=True)).any()
    # One order overflows before it meets a zero, and another does not.
    has_zero = case.info.name.endswith("prod") and (tensors[0] == 0).any()
    return has_zero and tensors[0].float().abs().clamp(min=1).prod().isinf()


def expected_answer(case, tensors):
    """None if PyTorch has none."""
    return None if _is_undefined(case, tensors) else _answer(case, tensors)


def _moved(tensors, distance, generator):
    return [
        one * (1 + distance * (2 * torch.rand(one.shape, generator=generator) - 1))
        if one.dtype == torch.float32
        else one
        for one in tensors
    ]


def _own_error(case, tensors, index, exact):
    """How far PyTorch's float32 is from its float64: for operands that differ by their rounding, and nearby."""
    rounding = _ROUNDING if is_elementwise(case.info) else _ROUNDING_IN_SUMS
    rounding = _ROUNDING_IN_TF32 if convolves(case.info) else rounding
    generator, error = torch.Generator().manual_seed(0), np.zeros(exact.shape)
    for _ in range(_DRAWS):
        rounded, nearby = _moved(tensors, rounding, generator), _moved(tensors, _NEARBY, generator)
        single, double = _answer(case, nearby), _answer(case, nearby, wide=True)
        for one, other in ((_answer(case, rounded), {index: exact}), (single, double)):
            if one and other and one[index].shape == other[index].shape == exact.shape:
                off = np.abs(one[index].astype(np.float64) - other[index])
                error = np.maximum(error, np.where(np.isfinite(off), off, 0))
    if resamples(case.info) or case.info.name == "stft":
        # A rounded coordinate or angle lets in that much of a neighbouring element, however large.
        error += rounding * tensors[0].abs().max().item()
    if "trapezoid" in case.info.name or case.info.name == "trapz":
        # Two large products may cancel exactly, or leave a rounding error if one is in a fused multiply-add.
        error += _ROUNDING * np.prod([one.abs().max().item() for one in tensors])
    return error


def _close(found, expected):
    return np.isclose(found, expected.astype(np.float64), rtol=RELATIVE, atol=_FLUSHED, equal_nan=True)


def _wrong_places(case, tensors, index, found, single):
    floats = single.dtype.kind == "f"
    wrong = ~_close(found, single) if floats else found != single
    if not wrong.any():
        return wrong
    if not floats and case.info.name in _ANY_OF_EQUALS and _has_ties(tensors[0]):
        is_index = index > 0 or case.info.name == "argsort"
        return wrong & (not is_index)
    double = _answer(case, tensors, wide=True)
    exact = double[index] if double and double[index].shape == single.shape else single
    if not floats:
        # An integer that overflows is undefined.
        in_floats = _answer(case, [one.double() if one.dtype == case.dtype else one for one in tensors])
        return wrong & (found != exact) & (np.abs(in_floats[index]) < 2.0**63 if in_floats else True)
    # Where float32 overflows on the way, PyTorch has no answer to hold the engine to.
    limit = exact.astype(single.dtype) if is_elementwise(case.info) else exact
    wrong &= np.isfinite(single) | _close(single, limit)
    wrong &= ~_close(found, exact)
    if not is_elementwise(case.info):
        # PyTorch's running means subtract one infinity from another.
        wrong &= ~(np.isnan(single) & np.isinf(found))
    allowed = np.maximum(np.abs(single - exact), _own_error(case, tensors, index, exact))
    if is_elementwise(case.info):
        # An operator that does not round, such as floor or fmod, has no such excuse.
        allowed = np.where(single == exact, 0, allowed)
    return wrong & ~(np.abs(found - exact) <= _MARGIN * allowed)


def _show(tensor, shape, place):
    array = tensor.numpy()
    if array.shape == shape:
        return f"{array[place]!s} there"
    return f"{array.ravel()[:_SHOWN].tolist()}{'...' if array.size > _SHOWN else ''}"


def fault(case, tensors, found, expected):
    """What is wrong with the arrays `found`, in words. Empty if nothing is."""
    for index, (own, single) in enumerate(zip(found, expected, strict=True)):
        own = own.astype(np.float32) if own.dtype.name == "bfloat16" else own
        if own.shape != single.shape or own.dtype.kind != single.dtype.kind:
            return f"result {index} is {own.dtype}{list(own.shape)}, not {single.dtype}{list(single.shape)}"
        if _is_uninitialised(case):
            continue
        with np.errstate(all="ignore"):
            wrong = np.asarray(_wrong_places(case, tensors, index, own, single))
        if wrong.any():
            place = tuple(np.argwhere(wrong)[0].tolist())
            spread = torch.broadcast_tensors(*tensors) if is_elementwise(case.info) else tensors
            return (
                f"{wrong.sum()} of {wrong.size} in result {index}; at {list(place)} found {own[place]!s}, expected "
                f"{single[place]!s}; inputs {', '.join(_show(one, own.shape, place) for one in spread)}"
            )
    return ""

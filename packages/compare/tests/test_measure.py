"""Every code path against exact arithmetic, over every pair of types."""

import dataclasses
import functools
import itertools
import math
import subprocess
import sys
import threading
import time
from decimal import Decimal, localcontext

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

import tensoracle
from tensoracle.compare import Element, compare_outputs
from tensoracle.core import TensoracleError, _native

FLOAT8 = ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu"]
FLOATS = ["float16", "bfloat16", "float32", "float64", *FLOAT8]
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
# Around the vector width and the block size.
LENGTHS = [1, 3, 7, 8, 9, 31, 2047, 2048, 2049, 4096, 6151]
SEEDED = settings(derandomize=True, deadline=None, database=None, max_examples=120)


@pytest.fixture(params=["vector", "portable"], scope="module", autouse=True)
def code_path(request):
    with pytest.MonkeyPatch.context() as patch:
        chosen = functools.partial(_native.compare_arrays, portable=request.param == "portable")
        patch.setattr(_native, "compare_arrays", chosen)
        yield


def element(candidate, reference, flat):
    index = tuple(map(int, np.unravel_index(flat, candidate.shape)))
    return Element(index, candidate[index].item(), reference[index].item())


def check_against_float64(candidate, reference, atol, rtol):
    result = compare_outputs(candidate, reference, atol=atol, rtol=rtol)
    c, r = candidate.astype(np.float64), reference.astype(np.float64)
    error = np.abs(c - r)
    outside = error > atol + rtol * np.abs(r)
    norm_c, norm_r, norm_error = (math.sqrt(math.fsum((x * x).ravel())) for x in (c, r, error))
    assert result.max_absolute_error == error.max()
    assert result.outside_tolerance_count == outside.sum()
    assert result.outside_tolerance_fraction == outside.mean()
    assert result.worst == (element(c, r, error.argmax()) if error.any() else None)
    assert result.first_mismatch == (element(c, r, outside.argmax()) if outside.any() else None)
    assert result.relative_l2_error == (
        pytest.approx(norm_error / norm_r, rel=1e-13, abs=0) if norm_r else None
    )
    if norm_c and norm_r:
        assert result.cosine_similarity == pytest.approx(
            math.fsum((c * r).ravel()) / norm_c / norm_r, abs=1e-13
        )
    assert result.mismatch_count is result.first_nonfinite is None
    return result


@pytest.mark.parametrize("left", FLOATS)
def test_every_floating_pair_matches_float64_and_sees_the_last_element(left):
    random = np.random.default_rng(FLOATS.index(left))
    for right, length in itertools.product(FLOATS, LENGTHS):
        values = random.uniform(0.1, 4, length)
        if "float8_e8m0fnu" not in (left, right):
            values *= random.choice([-1, 1], length)
        candidate, reference = (values * random.normal(1, 0.02, length)).astype(left), values.astype(right)
        check_against_float64(candidate, reference, 0.01, 0.02)
        candidate[-1] = 128
        assert check_against_float64(candidate, reference, 0.01, 0.02).worst.index == (length - 1,)
        candidate[-1] = np.nan
        result = compare_outputs(candidate, reference)
        assert (result.candidate_nonfinite_count, result.first_nonfinite.index) == (1, (length - 1,))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", *FLOAT8])
def test_every_bit_pattern_of_the_narrow_types_is_decoded(dtype):
    size = np.dtype(dtype).itemsize
    patterns = np.arange(256**size, dtype=f"u{size}").view(dtype)
    with np.errstate(invalid="ignore"):
        wide = patterns.astype(np.float64)
    result = compare_outputs(patterns, wide, allow_matching_nonfinite=True)
    assert result.max_absolute_error == 0
    assert result.matching_nonfinite_count == np.count_nonzero(~np.isfinite(wide)) > 0


@pytest.mark.parametrize("left", INTEGERS)
def test_every_integer_pair_is_exact(left):
    random = np.random.default_rng(INTEGERS.index(left))
    for right, length in itertools.product(INTEGERS, [1, 7, 2049]):
        shared = random.integers(0, 127, length)
        candidate, reference = shared.astype(left), shared.astype(right)
        assert compare_outputs(candidate, reference).mismatch_count == 0
        candidate[-1] += 1
        assert compare_outputs(candidate, reference).first_mismatch.index == (length - 1,)
        candidate = random.integers(np.iinfo(left).min, np.iinfo(left).max, length, left, endpoint=True)
        reference = candidate.astype(right)
        reference[::3] //= 2
        errors = [abs(c - r) for c, r in zip(candidate.tolist(), reference.tolist(), strict=True)]
        result = compare_outputs(candidate, reference, atol=9, rtol=9)
        assert result.mismatch_count == sum(map(bool, errors))
        assert result.mismatch_fraction == result.mismatch_count / length
        assert result.worst == (
            element(candidate, reference, errors.index(max(errors))) if any(errors) else None
        )
        assert result.max_absolute_error is result.outside_tolerance_count is None


def test_integers_that_float64_confuses_differ():
    result = compare_outputs(np.array([2**53 + 1, 2**64 - 1], np.uint64), np.array([2**53, -1], np.int64))
    assert result.mismatch_count == 2
    assert result.worst == Element((1,), 2**64 - 1, -1)


def test_booleans_compare_by_truth():
    result = compare_outputs(np.array([2, 0, 1], np.uint8).view(bool), np.array([True, False, False]))
    assert (result.mismatch_count, result.worst) == (1, Element((2,), True, False))


@SEEDED
@given(st.data())
def test_any_finite_float64_values_match_exact_arithmetic(data):
    finite = st.floats(allow_nan=False, allow_infinity=False)
    pairs = data.draw(st.lists(st.tuples(finite, finite), min_size=1, max_size=16))
    candidate, reference = np.array(pairs * data.draw(st.sampled_from([1, 8]))).T
    result = compare_outputs(candidate, reference)
    with localcontext(prec=60):
        c, r = ([Decimal(x) for x in side] for side in zip(*pairs, strict=True))
        errors = [a - b for a, b in zip(c, r, strict=True)]
        norm_c, norm_r, norm_error = (sum(x * x for x in side).sqrt() for side in (c, r, errors))
        relative = pytest.approx(float(norm_error / norm_r), rel=1e-13, abs=1e-320) if norm_r else None
        product = sum(a * b for a, b in zip(c, r, strict=True))
        cosine = pytest.approx(float(product / norm_c / norm_r), abs=1e-13) if norm_c and norm_r else None
    assert result.max_absolute_error == max(abs(a - b) for a, b in pairs)
    assert (result.relative_l2_error, result.cosine_similarity) == (relative, cosine)
    assert cosine is None or -1 <= result.cosine_similarity <= 1


@pytest.mark.parametrize(
    ("dtype", "scale"),
    [("f2", 60_000), ("f4", 3e38), ("f8", 1e200), ("f8", 1e-200), ("f8", 1.7e308), ("f8", 1e-323)],
)
def test_extreme_magnitudes_neither_overflow_nor_underflow(dtype, scale):
    reference = np.full(5000, scale, dtype)
    opposite = compare_outputs(-reference, reference, atol=0, rtol=1.5)
    assert (opposite.relative_l2_error, opposite.cosine_similarity) == pytest.approx((2, -1), rel=1e-14)
    assert opposite.outside_tolerance_count == 5000
    same = compare_outputs(reference, reference)
    assert (same.relative_l2_error, same.cosine_similarity) == (0, 1)


def test_an_element_exactly_on_its_limit_is_within_it():
    reference = np.random.default_rng(0).uniform(1, 2, 4096)
    # Rounding leaves these on both sides of the limit, and many on it.
    result = check_against_float64(reference - (0.3 + 0.7 * reference), reference, 0.3, 0.7)
    assert result.outside_tolerance_count < 4096


@SEEDED
@given(st.data())
def test_layout_and_byte_order_change_nothing(data):
    shape = data.draw(npst.array_shapes(min_dims=1, max_dims=4, max_side=11))
    random = np.random.default_rng(data.draw(st.integers(0, 1000)))
    dtypes = data.draw(st.sampled_from([["f2", "f4", "f8"], ["i1", "u2", "i4", "u8"]]))

    def scattered():
        dtype = np.dtype(data.draw(st.sampled_from("<>")) + data.draw(st.sampled_from(dtypes)))
        order = data.draw(st.permutations(range(len(shape))))
        steps = [data.draw(st.sampled_from([1, 2, -1])) for _ in shape]
        padded = [shape[axis] * abs(steps[axis]) for axis in order]
        unaligned = np.zeros(1 + math.prod(padded) * dtype.itemsize, np.uint8)[1:].view(dtype).reshape(padded)
        view = unaligned.transpose(np.argsort(order))[tuple(slice(None, None, step) for step in steps)]
        view[...] = random.uniform(0, 5, shape)
        return np.broadcast_to(view[:1], shape) if data.draw(st.booleans()) else view

    pair = scattered(), scattered()
    dense = [side.astype(side.dtype.newbyteorder("="), order="C") for side in pair]
    assert compare_outputs(*pair, atol=1, rtol=0.1) == compare_outputs(*dense, atol=1, rtol=0.1)


def test_threads_change_nothing_and_the_first_of_equal_errors_is_the_worst():
    random = np.random.default_rng(1)
    reference = random.standard_normal((1111, 1501), np.float32)
    candidate = reference.astype(np.float16)
    for index in [(400, 3), (900, 7), (1110, 1500)]:
        candidate[index], reference[index] = 9, 1
    result = check_against_float64(candidate, reference, 1e-4, 1e-4)
    assert result.worst.index == (400, 3)
    for threads in (1, 2, 7):
        assert compare_outputs(candidate, reference, atol=1e-4, rtol=1e-4, threads=threads) == result
    assert compare_outputs(np.asfortranarray(candidate), reference, atol=1e-4, rtol=1e-4) == result


def test_nonfinite_values_are_counted_and_void_the_measurements():
    candidate, reference = np.ones((2, 3, 3000), np.float32)
    candidate[1, 5], candidate[2, 2999], reference[1, 5], reference[0, 2500] = np.inf, np.nan, np.inf, -np.inf
    for allow in (False, True):
        result = compare_outputs(candidate, reference, atol=1, rtol=1, allow_matching_nonfinite=allow)
        assert (result.candidate_nonfinite_count, result.reference_nonfinite_count) == (2, 2)
        assert result.matching_nonfinite_count == int(allow)
        assert result.first_nonfinite == Element((0, 2500), 1, -math.inf)
        assert result.max_absolute_error is result.relative_l2_error is result.cosine_similarity is None
        assert result.outside_tolerance_count is result.outside_tolerance_fraction is result.worst is None


@pytest.mark.parametrize(("dtype", "scale"), [("f2", 1), ("f8", 1e-200)])
def test_matching_nonfinite_values_are_left_out_on_request(dtype, scale):
    values = np.random.default_rng(2).standard_normal((99, 99))
    candidate, reference = (values.astype("f2").astype(dtype) * scale), values * scale
    masked = np.triu(np.ones((99, 99), bool), 1)
    rest = compare_outputs(candidate[~masked], reference[~masked], atol=1e-4 * scale, rtol=0)
    candidate[masked] = reference[masked] = -np.inf
    candidate[0, 1] = reference[0, 1] = np.nan
    result = compare_outputs(candidate, reference, atol=1e-4 * scale, rtol=0, allow_matching_nonfinite=True)
    assert result.matching_nonfinite_count == masked.sum()
    assert result.outside_tolerance_count == rest.outside_tolerance_count > 0
    assert result.worst.candidate == rest.worst.candidate
    assert result.relative_l2_error == pytest.approx(rest.relative_l2_error, rel=1e-13)
    for intruder in (np.inf, np.nan, 0):
        candidate[97, 98] = intruder
        result = compare_outputs(candidate, reference, allow_matching_nonfinite=True)
        assert (result.first_nonfinite.index, result.max_absolute_error) == ((97, 98), None)


def test_zero_norms_leave_the_ratios_undefined():
    zeros, ones = np.zeros(8), np.ones(8)
    ratios = [
        (r.relative_l2_error, r.cosine_similarity) for r in map(compare_outputs, [ones, zeros], [zeros, ones])
    ]
    assert ratios == [(None, None), (1, None)]


def test_scalars_lists_and_rare_types_are_accepted():
    assert compare_outputs(np.float32(2), 1.5).worst == Element((), 2, 1.5)
    assert compare_outputs([[1, 2]], [[1, 3]]).mismatch_count == 1
    for dtype in (
        np.longdouble,
        ml_dtypes.float8_e4m3,
        ml_dtypes.float4_e2m1fn,
        np.dtype("bfloat16").newbyteorder(),
    ):
        assert compare_outputs(np.array([1.0, 3.0]).astype(dtype), [1.0, 2.5]).max_absolute_error == 0.5
    assert compare_outputs(np.array([-8, 7], ml_dtypes.int4), [-8, 6]).worst == Element((1,), 7, 6)


@pytest.mark.parametrize(
    ("candidate", "reference", "options", "message"),
    [
        (np.ones((2, 1)), np.ones((2, 3)), {}, r"shape \(2, 1\) and the reference \(2, 3\)"),
        (np.ones((2, 0)), np.ones((2, 0)), {}, "nothing to compare"),
        ([1.0], [1], {}, "float64 and the reference is int64"),
        ([True], [1], {}, "bool and the reference is int64"),
        (np.ones(1, np.complex64), [1.0], {}, "complex64"),
        (np.ones(1), np.ones(1, complex), {}, "reference is complex128"),
        (np.array(["a"]), [1], {}, "candidate is str"),
        ({"a": 1}, [1], {}, "candidate is a dict"),
        ([[1], [1, 2]], [1], {}, "not an array"),
        (np.ma.masked_equal([1, 2], 2), [1, 2], {}, "masked"),
        (np.array([np.longdouble("1e400")]), [1.0], {}, "float64 cannot hold"),
        ([1.0], [1.0], {"atol": 1}, "atol was given without rtol"),
        ([1], [1], {"rtol": 1}, "rtol was given without atol"),
        ([1.0], [1.0], {"atol": -1, "rtol": 0}, "atol is -1"),
        ([1.0], [1.0], {"atol": 0, "rtol": math.nan}, "rtol is nan"),
        ([1.0], [1.0], {"atol": math.inf, "rtol": 0}, "atol is inf"),
        ([1.0], [1.0], {"atol": "1", "rtol": 0}, "atol is '1'"),
        ([1.0], [1.0], {"threads": 0}, "threads is 0"),
    ],
)
def test_bad_arguments_are_named(candidate, reference, options, message):
    with pytest.raises(ValueError, match=message) as caught:
        compare_outputs(candidate, reference, **options)
    assert isinstance(caught.value, TensoracleError)


def test_the_result_is_frozen_and_exported_at_the_top():
    result = tensoracle.compare_outputs([1.0], [2.0])
    assert isinstance(result, tensoracle.OutputComparison)
    assert result.outside_tolerance_count is result.outside_tolerance_fraction is None
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.max_absolute_error = 0


def test_other_threads_run_during_a_comparison():
    large = np.broadcast_to(np.ones(4096, np.float32), (16384, 4096))
    worker = threading.Thread(target=compare_outputs, args=(large, large), kwargs={"threads": 1})
    interval, turns = sys.getswitchinterval(), 0
    # With this interval, a thread gets the GIL only if another gives it up.
    sys.setswitchinterval(100)
    try:
        worker.start()
        while worker.is_alive():
            turns += 1
            time.sleep(0.001)
    finally:
        sys.setswitchinterval(interval)
    assert turns > 0


def test_no_temporary_is_the_size_of_the_input():
    script = """
import re, numpy as np
from tensoracle.compare import compare_outputs
peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
candidate, reference = np.ones((4096, 8192), ">f2")[:, ::2], np.ones((4096, 4096), "f4")
before = peak()
assert compare_outputs(candidate, reference, atol=0, rtol=0).outside_tolerance_count == 0
print(peak() - before)
"""
    assert int(subprocess.check_output([sys.executable, "-c", script])) < 16 * 1024

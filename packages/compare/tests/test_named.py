import numpy as np
import pytest

from tensoracle.compare import Tolerance, assert_outputs_close, compare_named_outputs

ONES = np.ones(100)
OFF = np.r_[np.ones(99), 1.5]


def test_a_name_beats_a_pattern_which_beats_the_default():
    names = ["hidden.0", "hidden.1", "out[0]", "logits"]
    result = compare_named_outputs(
        dict.fromkeys(names, OFF),
        dict.fromkeys(names, ONES),
        atol=0.1,
        rtol=0,
        tolerances={"hidden.*": Tolerance(1, 0), "hidden.1": Tolerance(0, 0), "out[0]": Tolerance(0, 0.5)},
    )
    assert [result.outputs[name].passed for name in names] == [True, False, True, False]
    assert not result


@pytest.mark.parametrize(
    ("candidate", "reference", "limits", "failure"),
    [
        (OFF, ONES, Tolerance(), None),
        (OFF, ONES, Tolerance(0, 0, max_outside_fraction=0.01), None),
        (OFF, ONES, Tolerance(0, 0, max_outside_fraction=0.009), "1 of 100 elements (1%, 0.9% allowed)"),
        (OFF, ONES, Tolerance(max_relative_l2=0.051), None),
        (OFF, ONES, Tolerance(max_relative_l2=0.049), "relative L2 error 0.05 is above"),
        (OFF, ONES, Tolerance(min_cosine=0.998), None),
        (OFF, ONES, Tolerance(min_cosine=0.999), "cosine similarity 0.99"),
        (ONES * 0, ONES * 0, Tolerance(min_cosine=1, max_relative_l2=0), None),
        (ONES * 0, ONES, Tolerance(min_cosine=-1), "no cosine"),
        (ONES, ONES * 0, Tolerance(max_relative_l2=9), "all zeros"),
        (ONES * np.nan, ONES, Tolerance(), "100 in the candidate, 0 in the reference"),
        ([1, 2], [1, 3], Tolerance(5, 5), "differ; the first at [1]: 2, reference 3"),
        ([1, 2], [1, 3], Tolerance(max_outside_fraction=0.5), None),
        (np.ones((0, 4)), np.ones((0, 4)), Tolerance(0, 0), None),
        (np.ones((0, 4)), np.ones((1, 4)), Tolerance(), "shape (0, 4)"),
        ([1], [1.0], Tolerance(), "int64 and the reference is float64"),
    ],
)
def test_each_limit_passes_and_fails(candidate, reference, limits, failure):
    result = compare_named_outputs({"x": candidate}, {"x": reference}, tolerance=limits)
    assert result.passed == (failure is None)
    assert (failure or "") in "".join(result.outputs["x"].failures)


def test_missing_names_fail_unless_allowed_and_comparing_nothing_always_fails():
    candidate, reference = {"a": ONES, "b": ONES}, {"a": ONES, "c": ONES}
    result = compare_named_outputs(candidate, reference)
    assert (result.only_in_candidate, result.only_in_reference, result.passed) == (("b",), ("c",), False)
    assert compare_named_outputs(candidate, reference, allow_missing=True).passed
    assert not compare_named_outputs({"b": ONES}, reference, allow_missing=True).passed


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tolerances": {"logit": Tolerance(0, 0)}}, "'logit', but no such output among 'logits'"),
        ({"tolerances": {"logits": (0, 0)}}, "pass Tolerance"),
        ({"tolerance": 0.1}, "pass a Tolerance"),
        ({"tolerance": Tolerance(), "atol": 0, "rtol": 0}, "not both"),
        ({"atol": 0}, "without rtol"),
    ],
)
def test_mistaken_limits_are_refused(options, message):
    for function in (compare_named_outputs, assert_outputs_close):
        with pytest.raises(ValueError, match=message):
            function({"logits": ONES}, {"logits": ONES}, **options)


def test_limits_out_of_range_are_refused():
    for name, value in [("min_cosine", 1.1), ("max_outside_fraction", 5), ("max_relative_l2", -1)]:
        with pytest.raises(ValueError, match=f"{name} is {value}"):
            Tolerance(**{name: value})


def test_the_assertion_says_where_and_by_how_much():
    assert_outputs_close([0.1, 101.0], [0.0, 100.0], atol=0.2, rtol=0.01)
    with pytest.raises(AssertionError) as caught:
        assert_outputs_close([0.1, 101.0], [0.0, 100.0], atol=0, rtol=0.02)
    assert str(caught.value).splitlines() == [
        "the output is not close",
        "  1 of 2 elements (50%) are outside atol=0, rtol=0.02; the first at [0]: 0.1, reference 0.0",
        "  the largest error is at [1]: 101.0, reference 100.0",
        "  float64 against float64, shape (2,): max error 1, relative L2 0.01, cosine 0.99999951",
    ]


def test_the_assertion_demands_equality_where_no_limit_is_set():
    assert_outputs_close(ONES, ONES.astype(np.float16))
    with pytest.raises(AssertionError, match="atol=0, rtol=0"):
        assert_outputs_close(OFF, ONES)
    with pytest.raises(AssertionError, match=r"(?s)^the outputs are not close\nb:.*only in the reference: c"):
        assert_outputs_close(
            {"a": OFF, "b": OFF}, dict.fromkeys("abc", ONES), tolerances={"a": Tolerance(1, 0)}
        )
    with pytest.raises(ValueError, match="pass a mapping"):
        assert_outputs_close({"a": ONES}, ONES)

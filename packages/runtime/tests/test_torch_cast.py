import numpy as np

from tensoracle.core import ArgumentError
from tensoracle.runtime.running.call_hooks import cast, make_allocator


def test_torch_tensors_are_cast_by_the_rule_for_numpy_arrays(torch):
    values = [0, 1, -1, 200, 2.5, 70000, 2**31, 2**24 + 1, float("inf"), float("nan")]
    types = ["bool", "uint8", "int8", "int32", "int64", "float16", "float32", "float64"]

    def outcome(array, dtype):
        try:
            return repr(np.asarray(cast(array, dtype, "x")))
        except ArgumentError:
            return None

    with np.errstate(all="ignore"):
        sources = [np.float64([value]).astype(source) for value in values for source in types]
    cases = [(one, dtype) for one in sources for dtype in types]
    outcomes = [(outcome(torch.from_numpy(one), dtype), outcome(one, dtype)) for one, dtype in cases]
    assert [case for case, (found, expected) in zip(cases, outcomes, strict=True) if found != expected] == []
    assert 100 < sum(found is None for found, _ in outcomes) < 400


def test_an_output_is_made_on_the_examples_device_in_any_shape(torch):
    allocate = make_allocator(torch.zeros(1, device="meta"), "bfloat16")
    for shape in [(), (0,), (3,), (2, 0, 4)]:
        made = allocate(shape)
        assert (made.shape, made.dtype, made.device.type) == (shape, torch.bfloat16, "meta")

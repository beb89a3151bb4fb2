"""A Batcher answers torch tensors with torch tensors."""

import numpy as np
import pytest
from stand_in_engine import Engine, is_right, tokens

from tensoracle.core import ArgumentError
from tensoracle.core.dtypes import numpy_dtype
from tensoracle.runtime import Batcher
from tensoracle.runtime.serving.array_kinds import to_numpy

torch = pytest.importorskip("torch", reason="torch is not installed")


def test_results_are_tensors():
    request = {name: torch.from_numpy(array).long().T.contiguous().T for name, array in tokens(2, 9).items()}
    with Batcher(Engine(), pad={"*": 0}, cast=True) as batcher:
        results = batcher.submit(request).result()
    assert is_right({name: tensor.numpy() for name, tensor in results.items()}, tokens(2, 9))
    with Batcher(Engine()) as batcher, pytest.raises(ArgumentError, match="is int64"):
        batcher.submit(request)


def test_a_request_is_a_copy_of_the_values_that_a_tensor_shows():
    plain = torch.ones(2, 3)
    negated = torch.complex(plain, plain).conj().imag
    arrays = [to_numpy(tensor, np.dtype("float32"), "x", False)[0] for tensor in (plain, negated)]
    plain.zero_()
    assert [array.sum() for array in arrays] == [6, -6]


@pytest.mark.parametrize("shape", [(), (0, 2), (2, 3)])
@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "bool"])
def test_types_that_numpy_lacks_go_there_and_back(dtype, shape):
    tensor = torch.randn(shape).to(getattr(torch, dtype))
    array, restore = to_numpy(tensor, numpy_dtype(dtype), "x", False)
    assert np.array_equal(array.astype(np.float32), tensor.float().numpy())
    assert (restore(array).dtype, restore(array).float().tolist()) == (tensor.dtype, tensor.float().tolist())

"""Other libraries' arrays must give what their NumPy copies give."""

import numpy as np
import pytest

from tensoracle.compare import compare_outputs
from tensoracle.core.dtypes import numpy_dtype

LIMITS = {"atol": 1e-4, "rtol": 1e-4}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
VIEWS = [np.s_[:], np.s_[5:], np.s_[:, 1::3], np.s_[7, 9]]


@pytest.fixture(scope="module")
def values():
    """Several tasks and several transfers from a GPU, and an odd tail."""
    return np.random.default_rng(3).standard_normal((1201, 1003), np.float32)


class OnlyDlpack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_an_array_that_offers_only_dlpack_is_read(values):
    halves = values.astype(np.float16)
    for view in (np.s_[:], np.s_[::-1, 1::3]):
        expected = compare_outputs(halves[view], values[view], **LIMITS)
        assert compare_outputs(OnlyDlpack(halves[view]), OnlyDlpack(values[view]), **LIMITS) == expected
    with pytest.raises(ValueError, match="cannot be read through DLPack"):
        compare_outputs(OnlyDlpack(values.astype(">f4")), values)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64", "float8_e4m3fn", "int64", "bool"])
def test_torch_tensors(values, device, dtype):
    torch = pytest.importorskip("torch")
    tensor = torch.from_numpy(values).to(getattr(torch, dtype))
    copy = tensor.view(torch.uint8).numpy().view(numpy_dtype(dtype))
    reference = values if "float" in dtype else copy[::-1]
    tensor = tensor.to(device)
    for view in VIEWS:
        expected = compare_outputs(copy[view], reference[view], **LIMITS)
        assert compare_outputs(tensor[view], reference[view], **LIMITS) == expected, view
    assert compare_outputs(reference.T, tensor.T) == compare_outputs(reference.T, copy.T)


@pytest.mark.parametrize("device", DEVICES)
def test_torch_gradients_lazy_views_and_refusals(device):
    torch = pytest.importorskip("torch")
    weight = torch.nn.Parameter(torch.ones(3, device=device))
    assert compare_outputs(weight * 2, weight).max_absolute_error == 1
    negated = torch.tensor([1 + 2j]).to(device).conj().imag
    assert compare_outputs(negated, [-2.0]).max_absolute_error == 0
    for unreadable in (torch.eye(2).to_sparse(), torch.ones(2, 2, device="meta"), torch.eye(2) * 1j):
        with pytest.raises(ValueError, match="the candidate"):
            compare_outputs(unreadable, np.eye(2))


@pytest.mark.gpu
def test_pending_torch_work_on_a_side_stream_is_waited_for():
    torch = pytest.importorskip("torch")
    tensor, ones = torch.zeros(1 << 21, device="cuda"), torch.ones(1 << 21, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(400_000_000)
        tensor.fill_(1)
        assert compare_outputs(tensor, ones).max_absolute_error == 0


@pytest.mark.gpu
def test_cupy_arrays(values):
    cupy = pytest.importorskip("cupy")
    halves = values.astype(np.float16)
    halves[-1, -1] = 99
    with cupy.cuda.Stream(non_blocking=True):
        left, right = cupy.asarray(halves), cupy.asarray(values)
        for view in [*VIEWS, np.s_[::-1, ::-2]]:
            expected = compare_outputs(halves[view], values[view], **LIMITS)
            assert compare_outputs(left[view], right[view], **LIMITS) == expected, view


@pytest.mark.parametrize("device", DEVICES)
def test_jax_arrays(values, device, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    try:
        place = jax.devices(device)[0]
    except RuntimeError as error:
        pytest.skip(f"JAX has no such device: {error}")
    for dtype in ("float32", "bfloat16"):
        array = jax.device_put(values[::-1].astype(dtype), place)
        assert compare_outputs(array, values, **LIMITS) == compare_outputs(
            np.asarray(array), values, **LIMITS
        )

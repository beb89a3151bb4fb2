"""A build among other threads."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from torch_engines import Does, device, onnxruntime_for_a_gpu  # noqa: F401
from torch_models import torch

from tensoracle.runtime import build_engine, compile_module, from_torch

nn = torch.nn


def kernel_settings():
    backends = torch.backends
    return (
        *(backends.cudnn.enabled, backends.mkldnn.enabled, torch._C._get_nnpack_enabled()),
        *(backends.cudnn.allow_tf32, backends.cuda.matmul.allow_tf32, backends.mha.get_fastpath_enabled()),
    )


def settings():
    functions = nn.Module.__call__, nn.Module.__getattr__, nn.functional.scaled_dot_product_attention, max
    return kernel_settings(), functions, torch.compiler.is_compiling(), torch.compiler.is_exporting()


def test_threads_build_at_once_get_the_keys_of_one_thread_and_leave_torch_as_it_was():
    layers = [nn.TransformerEncoderLayer(width, 2, 16, batch_first=True).eval() for width in (8, 16, 32)]

    def build(layer):
        return build_engine(from_torch(layer, torch.ones(2, 4, layer.linear1.in_features)), name="layer")

    before = settings()
    with ThreadPoolExecutor(len(layers)) as pool:
        entries = list(pool.map(build, layers))
    assert settings() == before
    assert all(entry.built for entry in entries)
    assert [(again.key, again.built) for again in map(build, layers)] == [(own.key, False) for own in entries]


def sample(module, x):
    grid = module.convolve(x).permute(0, 2, 3, 1).tanh()
    sampled = nn.functional.grid_sample(module.normalise(x), grid, align_corners=True)
    return module.recur(sampled.flatten(2))[0]


@pytest.mark.timeout(300)
def test_another_threads_model_answers_bit_for_bit_as_before(device):  # noqa: F811
    other = (
        nn.Sequential(nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), nn.Flatten(2), nn.LSTM(196, 8)).to(device).eval()
    )
    x, done, seen = torch.randn(20, 8, 16, 16, device=device), threading.Event(), set()

    @torch.no_grad()
    def observe():
        return kernel_settings(), other(x)[0].cpu().numpy().tobytes()

    def keep_running():
        while not done.wait(0.01):
            seen.add(observe())

    parts = {
        "convolve": nn.Conv2d(8, 2, 5, 4),
        "normalise": nn.BatchNorm2d(8),
        "recur": nn.GRU(9, 4, batch_first=True),
    }
    module, expected = Does(sample, **parts).to(device), observe()
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(keep_running)
        try:
            fast = compile_module(module, x[:4], dims={"batch": (1, 4, 32)})
        finally:
            done.set()
    running.result()
    assert seen == {expected}
    torch.testing.assert_close(fast(x), module(x), atol=1e-2, rtol=1e-2)

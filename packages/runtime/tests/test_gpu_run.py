import functools
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from small_graphs import (
    MILLISECOND,
    PAIR_OPTIONS,
    WIDTH,
    affine,
    close_to_mlp,
    random_rows,
    sum_and_difference,
)

from tensoracle.core import ArgumentError, StateError
from tensoracle.runtime import open_engine

pytestmark = pytest.mark.gpu


@pytest.fixture
def execution(affine_engine):
    with affine_engine.create_execution() as execution:
        yield execution


def test_numpy_results_are_never_overwritten(execution):
    inputs = [random_rows(4, seed) for seed in range(8)]
    results = [execution.run({"x": x})["y"] for x in inputs]
    for x, y in zip(inputs, results, strict=True):
        assert isinstance(y, np.ndarray)
        np.testing.assert_array_equal(y, 2 * x + 1)


def test_large_host_arrays_are_copied_whole(options):
    x = random_rows(20_001)
    engine = open_engine(affine, **options | {"inputs": {"x": x.shape}})
    np.testing.assert_array_equal(engine.create_execution().run({"x": x})["y"], 2 * x + 1)


def test_strided_numpy_inputs_are_read_right(execution):
    x = random_rows(WIDTH)
    for view in (x.T, x[::2], x[::-1], np.broadcast_to(x[0], (3, WIDTH))):
        np.testing.assert_array_equal(execution.run({"x": view})["y"], 2 * view + 1)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "int32", "int64"])
def test_several_tensors_of_each_type_and_none_at_all(dtype, torch):
    a, b = ((np.arange(12).reshape(3, 4) * n).astype(getattr(ml_dtypes, dtype, dtype)) for n in (1, 2))
    with open_engine(
        functools.partial(sum_and_difference, dtype=dtype), **PAIR_OPTIONS
    ).create_execution() as execution:
        results = execution.run({"b": b, "a": a})
        np.testing.assert_array_equal(results["sum"], a + b)
        np.testing.assert_array_equal(results["difference"], a - b)
        assert results["sum"].dtype == a.dtype
        assert execution.run({"a": a[:0], "b": b[:0]})["sum"].shape == (0, 4)

        on_gpu = torch.ones(3, 4, dtype=getattr(torch, dtype), device="cuda")
        mixed = execution.run({"a": a, "b": on_gpu})["sum"]
        assert mixed.is_cuda
        np.testing.assert_array_equal(mixed.double().cpu(), a.astype(np.float64) + 1)

        with pytest.raises(
            ArgumentError, match=r"does not accept the input shapes 'a' \(3, 4\), 'b' \(2, 4\) together"
        ):
            execution.run({"a": a, "b": b[:2]})
        np.testing.assert_array_equal(execution.run({"a": a, "b": b})["sum"], a + b)


def test_torch_tensors_come_back_as_torch_tensors(execution, torch):
    for device in ("cuda", "cpu", "cuda"):
        inputs = [torch.rand(5, WIDTH, device=device, requires_grad=True) for _ in range(8)]
        results = [execution.run({"x": x})["y"] for x in inputs]
        for x, y in zip(inputs, results, strict=True):
            assert y.device == x.device
            assert torch.equal(y, 2 * x + 1)


def test_cupy_arrays_come_back_as_cupy_arrays(execution):
    cupy = pytest.importorskip("cupy", reason="CuPy is not installed")
    for stream in (cupy.cuda.Stream.null, cupy.cuda.Stream(non_blocking=True)):
        with stream:
            for seed in range(6):
                y = execution.run({"x": cupy.asarray(random_rows(5, seed))})["y"]
                assert isinstance(y, cupy.ndarray)
                np.testing.assert_array_equal(y.get(), 2 * random_rows(5, seed) + 1)


def test_jax_arrays_come_back_as_jax_arrays(execution, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax", reason="JAX is not installed")
    results = [execution.run({"x": jax.numpy.asarray(random_rows(5, seed)) * 1})["y"] for seed in range(6)]
    for seed, y in enumerate(results):
        assert isinstance(y, jax.Array)
        np.testing.assert_array_equal(y + 0, 2 * random_rows(5, seed) + 1)
    with pytest.raises(ArgumentError, match="output 'y' is read-only"):
        execution.run({"x": results[0]}, out={"y": results[1]})


def test_out_is_filled(execution, torch):
    x = torch.rand(3, WIDTH, device="cuda")
    for out in (torch.empty_like(x), torch.empty(3, WIDTH), np.empty((3, WIDTH), np.float32)):
        assert execution.run({"x": x}, out={"y": out})["y"] is out
        assert torch.equal(torch.as_tensor(out).cuda(), 2 * x + 1)


def test_misaligned_gpu_memory_is_read_and_written_right(execution, torch):
    x, y = (torch.rand(3 * WIDTH + 1, device="cuda")[1:].view(3, WIDTH) for _ in range(2))
    for _ in range(6):
        execution.run({"x": x.normal_()}, out={"y": y})
        assert torch.equal(y, 2 * x + 1)


def test_bad_arguments_are_refused_and_the_next_call_works(execution, torch):
    x = random_rows(2)
    gpu = torch.from_numpy(x).cuda()
    frozen = np.broadcast_to(np.float32(0), x.shape)
    for inputs, keywords, message in [
        ({"x": x.astype(np.float64)}, {}, "input 'x' is float64; this engine takes float32"),
        ({"x": gpu.half()}, {}, "input 'x' is float16"),
        ({"x": x.astype(">f4")}, {}, "byte order"),
        ({"x": x.astype(object)}, {}, "input 'x' is object"),
        ({"x": x[0]}, {}, r"has shape \(64,\)"),
        ({"x": x.reshape(2, 64, *[1] * 8)}, {}, "has 10 dimensions"),
        ({"x": random_rows(257)}, {}, r"\(257, 64\); this engine accepts \(1, 64\) to \(256, 64\). Widen"),
        ({"x": torch.rand(WIDTH, WIDTH, device="cuda").T}, {}, "strided view"),
        ({"x": x.tolist()}, {}, "input 'x' is a list"),
        ({"x": None}, {}, "input 'x' is a NoneType"),
        ({}, {}, "input 'x' is missing"),
        ({"x": x, "z": x}, {}, "no tensor 'z'; it has 'x', 'y'"),
        ({"x": x, "y": x}, {}, "output 'y' does not belong in inputs"),
        (x, {}, "pass a mapping"),
        (
            {"x": x},
            {"out": {"y": random_rows(3)}},
            r"output 'y' has shape \(3, 64\); these inputs give \(2, 64\)",
        ),
        ({"x": x}, {"out": {"y": gpu.half()}}, "output 'y' is float16"),
        ({"x": x}, {"out": {"y": frozen}}, "read-only"),
        ({"x": gpu}, {"out": {"y": gpu}}, "shares memory with 'x'"),
        ({"x": x}, {"stream": "default"}, "pass a CUDA stream"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            execution.run(inputs, **keywords)
        np.testing.assert_array_equal(execution.run({"x": x})["y"], 2 * x + 1)


def test_close_twice_is_fine_and_use_after_it_is_not(execution):
    execution.close()
    execution.close()
    for use in (
        lambda: execution.run({}),
        lambda: execution.set_input_shapes({}),
        lambda: execution.enqueue({}, 0),
    ):
        with pytest.raises(StateError, match="closed"):
            use()


@pytest.mark.parametrize("how", ["current stream", "stream argument", "cupy"])
def test_an_input_filled_behind_a_slow_kernel_is_waited_for(mlp_engine, torch, how):
    producer, other = torch.cuda.Stream(), torch.cuda.Stream()
    sources = [torch.from_numpy(random_rows(4, seed)).cuda() for seed in range(7)]
    x, results = torch.zeros(4, WIDTH, device="cuda"), torch.zeros(1000, 4, WIDTH, device="cuda")
    torch.cuda.synchronize()
    with mlp_engine.create_execution() as execution, torch.cuda.stream(producer):
        for call in range(1000):
            torch.cuda._sleep(MILLISECOND // 4)
            x.copy_(sources[call % 7])
            if how == "cupy":
                cupy = pytest.importorskip("cupy", reason="CuPy is not installed")
                with cupy.cuda.Stream.from_external(producer):
                    y = torch.from_dlpack(execution.run({"x": cupy.from_dlpack(x)}, stream=other)["y"])
            else:
                y = execution.run({"x": x}, stream=other if how == "stream argument" else None)["y"]
            results[call].copy_(y)
        found = results.cpu()
    assert all(close_to_mlp(found[call], random_rows(4, call % 7)) for call in range(1000))


def test_run_waits_neither_for_its_stream_nor_for_the_device(execution, torch):
    x, busy = torch.rand(4, WIDTH, device="cuda"), torch.cuda.Stream()
    for rows in [1, 2, 3, *[4] * 6]:
        execution.run({"x": x[:rows]})
    execution.run({"x": random_rows(4)})
    with torch.cuda.stream(busy):
        torch.cuda._sleep(500 * MILLISECOND)
    execution.run({"x": random_rows(4)})
    execution.run({"x": x[:3]})["y"].cpu()  # a plain enqueue on the default stream
    y = execution.run({"x": x}, stream=busy)["y"]
    assert not busy.query()
    assert torch.equal(y, 2 * x + 1)
    assert busy.query(), "the result came before the stream's earlier work"


def test_other_threads_run_while_a_call_waits(execution, torch):
    busy, x = torch.cuda.Stream(), random_rows(4)
    execution.run({"x": x})
    with torch.cuda.stream(busy):
        torch.cuda._sleep(500 * MILLISECOND)
    caller = threading.Thread(target=lambda: execution.run({"x": x}, stream=busy))
    caller.start()
    time.sleep(0.05)
    assert caller.is_alive()
    assert not busy.query()
    caller.join()


def test_threads_run_at_once_with_their_own_execution_or_a_shared_one(mlp_engine):
    shared = mlp_engine.create_execution()

    def work(seed):
        with mlp_engine.create_execution() as own:
            inputs = [random_rows(1 + seed % 2, seed * 1000 + call) for call in range(100)]
            return all(
                close_to_mlp(execution.run({"x": x})["y"], x) for x in inputs for execution in (own, shared)
            )

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(4)))

import functools

import numpy as np
import pytest
from small_graphs import PAIR_OPTIONS, WIDTH, affine, mlp_answer, mlp_options, sum_and_difference

from tensoracle.core import ArgumentError, StateError
from tensoracle.runtime import open_engine

pytestmark = pytest.mark.gpu


def addresses(**tensors):
    return {name: tensor.data_ptr() for name, tensor in tensors.items()}


def test_enqueue_uses_the_callers_buffers_and_does_not_wait(affine_engine, torch):
    x, y, stream = (
        torch.rand(5, WIDTH, device="cuda"),
        torch.zeros(5, WIDTH, device="cuda"),
        torch.cuda.Stream(),
    )
    torch.cuda.synchronize()
    with affine_engine.create_execution(specialization="eager") as execution, torch.cuda.stream(stream):
        with pytest.raises(StateError, match="call set_input_shapes first"):
            execution.get_tensor_shape("y")
        execution.set_input_shapes({"x": x.shape})
        assert execution.get_tensor_shape("y") == (5, WIDTH)
        assert execution.get_tensor_dtype("y") == np.float32
        execution.enqueue(addresses(x=x, y=y), stream=stream.cuda_stream)
        x.normal_()
        torch.cuda._sleep(400_000_000)
        execution.enqueue(addresses(x=x, y=y), stream=stream)
        assert not stream.query()
        assert torch.equal(y, 2 * x + 1)


def test_a_fixed_shape_needs_no_setting(options, torch):
    engine = open_engine(functools.partial(affine, rows=2), **options | {"inputs": {"x": (2, WIDTH)}})
    x, y = torch.rand(2, WIDTH, device="cuda"), torch.zeros(2, WIDTH, device="cuda")
    with engine.create_execution() as execution:
        assert execution.get_tensor_shape("y") == (2, WIDTH)
        execution.enqueue(addresses(x=x, y=y), stream=torch.cuda.current_stream())
        assert torch.equal(y, 2 * x + 1)
        assert all(torch.equal(execution.run({"x": x})["y"], y) for _ in range(6))


def test_after_a_failed_setting_nothing_runs_until_a_complete_one(torch):
    tensors = {name: torch.rand(3, 4, device="cuda") for name in ("a", "b", "sum", "difference")}
    good = {"a": (3, 4), "b": (3, 4)}
    with open_engine(sum_and_difference, **PAIR_OPTIONS).create_execution() as execution:
        for bad, message in [
            ({"a": (3, 4)}, "input 'b' has no shape"),
            (good | {"b": (65, 4)}, "input 'b' has shape"),
            (good | {"b": (2, 4)}, "together"),
            (good | {"sum": (3, 4)}, "'sum' is an output"),
            (good | {"b": "34"}, "a shape is a tuple of integers"),
        ]:
            execution.set_input_shapes(good)
            with pytest.raises(ArgumentError, match=message):
                execution.set_input_shapes(bad)
            with pytest.raises(StateError, match="set_input_shapes must succeed"):
                execution.enqueue(addresses(**tensors), stream=0)
        execution.set_input_shapes(good)
        for bad, message in [
            ({"a": 256}, "'b' has no address"),
            (addresses(**tensors) | {"sum": 0}, "'sum' has no address"),
            (tensors, "as integers"),
        ]:
            with pytest.raises(ArgumentError, match=message):
                execution.enqueue(bad, stream=0)
        execution.enqueue(addresses(**tensors), stream=0)
        assert torch.equal(tensors["sum"], tensors["a"] + tensors["b"])


@pytest.mark.parametrize("specialization", ["auto", "eager"])
def test_enqueue_is_capturable_in_the_callers_graph(mlp_engine, torch, specialization):
    x, y, graph = (
        torch.rand(6, WIDTH, device="cuda"),
        torch.zeros(6, WIDTH, device="cuda"),
        torch.cuda.CUDAGraph(),
    )
    with mlp_engine.create_execution(specialization=specialization) as execution:
        execution.set_input_shapes({"x": x.shape})
        execution.enqueue(addresses(x=x, y=y), stream=torch.cuda.Stream())
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            execution.enqueue(addresses(x=x, y=y), stream=torch.cuda.current_stream())
            with pytest.raises(StateError, match="not warmed up"):
                execution.run({"x": x[:1]})
        for _ in range(3):
            x.uniform_(-1, 1)
            graph.replay()
            assert np.abs(y.cpu().numpy() - mlp_answer(x.cpu())).max() < 5e-3


@pytest.mark.parametrize("ending", ["execution.close()", "pass"])
def test_ending_during_background_compilation_does_not_hang(
    tmp_path, run_python, private_cache, torch, ending
):
    code = f"""
        from cuda.bindings import driver
        from tensoracle.core.gpu import DeviceScope
        execution = open_engine(mlp, **options).create_execution()
        with DeviceScope(0):
            buffers = dict(x=int(driver.cuMemAlloc(1 << 20)[1]), y=int(driver.cuMemAlloc(1 << 20)[1]))
            stream = driver.cuStreamCreate(1)[1]
        for rows in (3, 77, 200):
            execution.set_input_shapes(dict(x=(rows, WIDTH)))
            execution.enqueue(buffers, stream)
        {ending}
    """
    _, err = run_python(code, options=mlp_options(tmp_path))
    assert "ERROR" not in err
    assert "Traceback" not in err

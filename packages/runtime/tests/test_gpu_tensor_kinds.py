"""Shape tensors, aliased tensors, scalars, casts and the arrays of other libraries, on a real engine."""

import functools

import numpy as np
import pytest
from small_graphs import WIDTH, cache_update, close_to_mlp, finish, random_rows, reshaped

from tensoracle.core import ArgumentError
from tensoracle.runtime import ActivationMemory, Range, Sample, open_engine, tensorrt_dtype, trt

pytestmark = pytest.mark.gpu

SIZES = Range((1, -1), (2, -1), (8, -1))
X = np.arange(24, dtype=np.float32).reshape(4, 6)


@pytest.mark.parametrize("dtype", ["int64", "int32"])
def test_a_shape_tensors_values_choose_the_shape_and_the_graph(dtype, torch):
    sample = Sample({"x": X, "sizes": np.array([3, -1], dtype)}, {"y": -X.reshape(3, 8)})
    engine = open_engine(
        functools.partial(reshaped, dtype=dtype), name="r", inputs={"sizes": SIZES}, samples=[sample]
    )
    assert (engine.shape_inputs, engine.profiles) == (["sizes"], [{"sizes": SIZES}])
    kinds = [
        list,
        lambda sizes: np.array(sizes, dtype),
        lambda sizes: torch.from_numpy(np.array(sizes, dtype)).cuda(),
    ]
    with engine.create_execution() as execution:
        x, y = torch.empty(4, 6, device="cuda"), torch.empty(24, device="cuda")
        for call in range(30):
            sizes = (2 + call // 5 % 2, -1)
            execution.run({"x": x.normal_(), "sizes": kinds[call % 3](sizes)}, out={"y": y.view(sizes)})
            assert torch.equal(y, -x.ravel())
        assert execution.statistics.replays == 24
        with pytest.raises(
            ArgumentError, match=r"'sizes' holds \(12, -1\); this engine accepts \(1, -1\) to \(8, -1\)"
        ):
            execution.run({"x": X, "sizes": [12, -1]})
        with pytest.raises(ArgumentError, match="and the values of 'sizes' together"):
            execution.run({"x": X, "sizes": [5, -1]})

        execution.set_input_shapes({"sizes": (8, -1)})
        y = torch.empty(execution.get_tensor_shape("y"), device="cuda")
        execution.enqueue({"x": x.data_ptr(), "y": y.data_ptr()}, torch.cuda.current_stream())
        assert torch.equal(y, -x.reshape(8, 3))


def test_a_cache_is_copied_or_updated_in_place_also_in_graphs(torch):
    engine = open_engine(cache_update, name="cache")
    assert engine.aliases == {"present": "past"}
    expected = np.zeros((1, 2, 16, 4), np.float32)
    in_place, copied, on_host, kept = (
        torch.zeros(1, 2, 16, 4, device="cuda"),
        torch.from_numpy(expected).cuda(),
        expected.copy(),
        [],
    )
    executions = [engine.create_execution() for _ in range(3)]
    for position in range(16):
        new, at = np.full((1, 2, 1, 4), position + 1, np.float32), np.int32([position])
        before = copied.clone()
        kept.append(step := {"new": torch.from_numpy(new).cuda(), "at": torch.from_numpy(at).cuda()})
        assert executions[0].run(step | {"past": in_place}, out={"present": in_place})["present"] is in_place
        kept.append(past := copied)
        copied = executions[1].run(step | {"past": past})["present"]
        assert torch.equal(past, before)
        on_host = executions[2].run({"past": on_host, "new": new, "at": at})["present"]
        expected[:, :, position] = position + 1
        for found in (in_place.cpu(), copied.cpu(), on_host):
            np.testing.assert_array_equal(found, expected)
    assert [execution.statistics.replays for execution in executions] == [13] * 3


def noise(network, weights):
    layer = network.add_fill((4, WIDTH), trt.FillOperation.RANDOM_UNIFORM, trt.float32)
    x = network.add_input("x", trt.float32, (4, WIDTH))
    finish(
        network, network.add_elementwise(x, layer.get_output(0), trt.ElementWiseOperation.SUM).get_output(0)
    )


def test_random_numbers_are_not_frozen_by_a_replay():
    engine, x = open_engine(noise, name="noise"), np.zeros((4, WIDTH), np.float32)
    graphed, plain = (engine.create_execution(cuda_graphs=on) for on in (True, False))
    draws = [
        len({execution.run({"x": x})["y"].tobytes() for _ in range(12)}) for execution in (graphed, plain)
    ]
    assert draws[0] == draws[1], graphed.statistics


def scaled(network, weights, dtype="float32"):
    x, s = (
        network.add_input("x", tensorrt_dtype(dtype), (4,)),
        network.add_input("cast", tensorrt_dtype(dtype), ()),
    )
    layer = network.add_shuffle(s)
    layer.reshape_dims = (1,)
    finish(
        network, network.add_elementwise(x, layer.get_output(0), trt.ElementWiseOperation.PROD).get_output(0)
    )


def test_scalars_are_inputs_whatever_their_name(torch):
    engine, x = open_engine(scaled, name="scaled"), np.float32([1, 2, 3, 4])
    for scalar in (2, 2.0, np.float32(2), np.array(2, np.float32)) * 2:
        np.testing.assert_array_equal(engine(x=x, cast=scalar)["y"], 2 * x)
    for device in ("cpu", "cuda"):
        y = engine({"cast": 3, "x": torch.from_numpy(x).double().to(device)}, cast=True)["y"]
        assert (y.device.type, y.tolist()) == (device, [3, 6, 9, 12])


def test_a_tokenizers_int64_is_cast_for_an_int32_engine(torch):
    cupy = pytest.importorskip("cupy", reason="CuPy is not installed")
    engine = open_engine(functools.partial(scaled, dtype="int32"), name="scaled")
    for make in (np.array, cupy.array, functools.partial(torch.tensor, device="cuda")):
        y = engine({"x": make([1, 2, 3, 4]), "cast": 2}, cast=True)["y"]
        assert (type(y), y.tolist()) == (type(make([1])), [2, 4, 6, 8])
        with pytest.raises(ArgumentError, match="input 'x' holds 4294967297, which int32 cannot represent"):
            engine({"x": make([1, 2, 3, 2**32 + 1]), "cast": 2}, cast=True)


def test_the_advice_on_jax_and_int64_works(run_python):
    pytest.importorskip("jax", reason="JAX is not installed")
    code = """
        import functools, jax, pytest
        from test_gpu_tensor_kinds import scaled
        engine = open_engine(functools.partial(scaled, dtype="int64"), name="scaled")
        inputs = {"x": jax.numpy.arange(4), "cast": 2}
        with pytest.raises(ArgumentError, match="or pass cast=True. JAX has no int64 by default. Call jax.config.update"):
            engine(inputs)
        with pytest.raises(ArgumentError, match="or pass a NumPy array for that output in out="):
            engine(inputs, cast=True)
        print(engine(inputs, cast=True, out={"y": np.empty(4, np.int64)})["y"])
        jax.config.update("jax_enable_x64", True)
        print(engine({"x": jax.numpy.arange(4), "cast": 2})["y"])
    """
    assert (
        run_python(code, env={"XLA_PYTHON_CLIENT_PREALLOCATE": "false"})[0].splitlines() == ["[0 2 4 6]"] * 2
    )


def test_torchs_odd_tensors_are_right_or_refused(affine_engine, torch):
    x = torch.rand(4, WIDTH, device="cuda")
    for negated in (torch._neg_view(x), torch._neg_view(x.cpu())):
        assert torch.equal(affine_engine(x=negated)["y"].cuda(), 1 - 2 * x)
        with pytest.raises(ArgumentError, match="output 'y' is a lazily negated view"):
            affine_engine(x=x.clone(), out={"y": negated})
    for odd in (x.to("meta"), x.to_sparse()):
        with pytest.raises(ArgumentError, match="input 'x' cannot be read as dense memory"):
            affine_engine(x=odd)


def test_torchs_generic_stream_is_a_stream(affine_engine, torch):
    x, stream = torch.rand(4, WIDTH, device="cuda"), torch.Stream(device="cuda")
    for _ in range(6):
        affine_engine(x=x)
    with stream:
        torch.cuda._sleep(10**9)
    y = affine_engine(x=x, stream=stream)["y"]
    assert torch.equal(y, 2 * x + 1)
    assert stream.query(), "the result came before the stream's earlier work"
    with pytest.raises(ArgumentError, match="pass a CUDA stream"):
        affine_engine(x=x, stream=torch.Stream(device="cpu"))


def test_engines_that_share_activation_memory_stay_right_on_two_streams(mlp_engine, affine_engine, torch):
    memory = ActivationMemory(mlp_engine, affine_engine)
    assert memory.size == mlp_engine.activation_bytes > 0
    executions = [
        engine.create_execution(activations=memory) for engine in (mlp_engine, mlp_engine, affine_engine)
    ]
    streams, inputs = [torch.cuda.Stream() for _ in range(3)], [random_rows(256, seed) for seed in range(90)]
    on_gpu, results = [torch.from_numpy(x).cuda() for x in inputs], []
    for call, x in enumerate(on_gpu):
        with torch.cuda.stream(streams[call % 3]):
            results.append(executions[call % 3].run({"x": x})["y"])
    for stream in streams:
        stream.synchronize()
    for call, (x, y) in enumerate(zip(inputs, results, strict=True)):
        assert np.array_equal(y.cpu(), 2 * x + 1) if call % 3 == 2 else close_to_mlp(y.cpu(), x)
    with pytest.raises(ArgumentError, match="Make it for all the engines"):
        mlp_engine.create_execution(activations=ActivationMemory(affine_engine))

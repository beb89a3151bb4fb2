"""Running programs: all that an engine does, with kernels between its plans."""

import numpy as np
import pytest
from program_graphs import (
    LAYER_NORM,
    LOOPING,
    ROWS,
    SOURCES,
    WEIGHTS,
    WIDTH,
    alone,
    attending,
    between,
    between_answer,
    build_bundle,
    bundle,
    deep,
    deep_answer,
    mark,
    model_of,
    plus,
    product,
    rows_input,
    rows_of,
)

from tensoracle.cache import Cache
from tensoracle.core import ArgumentError, IncompatibleEngineError, SampleCheckError, describe_gpu
from tensoracle.runtime import (
    Batcher,
    Buckets,
    Range,
    Sample,
    add_operator,
    constant,
    debug,
    from_onnx,
    load_engine,
    open_engine,
    trt,
)

pytestmark = pytest.mark.gpu


def open_program(graph, **options):
    return open_engine(graph, **{"name": "m", "kernels": [bundle()], "dims": ROWS} | options)


def test_every_size_is_right_when_enqueued_and_when_replayed():
    with open_program(between).create_execution() as execution:
        for seed, rows in enumerate([1, 16, 3, *[5] * 8]):
            x = rows_of(rows, seed)
            np.testing.assert_array_equal(execution.run({"x": x})["y"], between_answer(x))
        assert execution.statistics.replays >= 4


def test_one_graph_is_moved_to_new_tensors(torch):
    with open_program(between).create_execution() as execution:
        inputs = [torch.from_numpy(rows_of(4, seed)).cuda() for seed in range(40)]
        results = [execution.run({"x": x})["y"] for x in inputs]
        assert execution.statistics.replays >= 30
    for x, y in zip(inputs, results, strict=True):
        np.testing.assert_array_equal(y.cpu(), between_answer(x.cpu().numpy()))


def test_a_kernel_alone_and_tensors_that_cross_several_cuts():
    x = rows_of(7)
    np.testing.assert_array_equal(open_program(alone)(x=x)["y"], 3 * x)
    np.testing.assert_equal(open_program(deep)(x=x), deep_answer(x))


def test_buckets_padding_and_the_batcher():
    engine = open_program(between, dims={"rows": Buckets(2, 8)})
    with engine.create_execution(pad=0) as execution:
        execution.warm_up()
        for rows in (1, 2, 5, 8):
            np.testing.assert_array_equal(
                execution.run({"x": rows_of(rows)})["y"], between_answer(rows_of(rows))
            )
        assert execution.statistics.enqueues <= 3
    with Batcher(engine) as batcher:
        futures = [batcher.submit({"x": rows_of(1, seed)}) for seed in range(20)]
        for seed, future in enumerate(futures):
            np.testing.assert_array_equal(future.result()["y"], between_answer(rows_of(1, seed)))


def test_state_passes_through_a_kernel():
    def graph(network, _):
        x, total = (network.add_input(name, trt.float32, (1, WIDTH)) for name in ("x", "total"))
        mark(network, next=add_operator(network, "mylib::scale", plus(network, x, total), factor=2))

    with open_program(graph, dims=None).create_execution(state={"total": "next"}) as execution:
        out = {"next": np.empty((1, WIDTH), np.float32)}
        for expected in (2, 6, 14, 30, 62, 126, 254):
            assert execution.run({"x": np.ones((1, WIDTH), np.float32)}, out=out)["next"][0, 0] == expected


def test_a_kv_cache_is_updated_once_in_place():
    def graph(network, _):
        cache = network.add_input("cache", trt.float32, (1, 1, 4, WIDTH))
        position = network.add_input("position", trt.int32, (1,))
        x = product(network, network.add_input("x", trt.float32, (1, WIDTH)), WEIGHTS[0])
        row = network.add_shuffle(add_operator(network, "mylib::scale", x, factor=2))
        row.reshape_dims = (1, 1, 1, WIDTH)
        updated = network.add_kv_cache_update(
            cache, row.get_output(0), position, trt.KVCacheMode.LINEAR
        ).get_output(0)
        total = network.add_reduce(updated, trt.ReduceOperation.SUM, 0b110, False).get_output(0)
        halved = add_operator(network, "mylib::scale", total, factor=0.5)
        mark(network, updated=updated, y=plus(network, halved, halved))

    with open_program(graph, dims=None).create_execution(state={"cache": "updated"}) as execution:
        rows = rows_of(4)
        for position in range(4):
            y = execution.run(
                {"x": rows[position : position + 1], "position": np.array([position], np.int32)}
            )["y"]
            np.testing.assert_array_equal(y[0], 2 * rows[: position + 1].sum(0) @ WEIGHTS[0])


def test_a_shape_tensor_decides_a_kernels_size():
    def graph(network, _):
        first = network.add_slice(network.add_input("x", trt.float32, (8, WIDTH)), (0, 0), (1, WIDTH), (1, 1))
        first.set_input(2, network.add_input("size", trt.int32, (2,)))
        scaled = add_operator(network, "mylib::scale", first.get_output(0), factor=2)
        mark(network, y=plus(network, scaled, scaled))

    engine = open_program(graph, dims=None, inputs={"size": Range((1, 1), (4, 4), (8, 8))})
    np.testing.assert_array_equal(engine(x=rows_of(8), size=[3, 5])["y"], 4 * rows_of(8)[:3, :5])


def test_the_variant_is_chosen_by_each_calls_sizes():
    def graph(network, _):
        x = network.add_input("x", trt.float32, (-1, 2))
        x.set_dimension_name(0, "rows")
        mark(network, y=add_operator(network, "mylib::variant", x))

    engine = open_program(graph)
    for rows, variant in ((2, 4), (3, 1), (16, 4)):
        assert engine(x=np.zeros((rows, 2), np.float32))["y"].tolist() == [variant] * 2 * rows


def test_outputs_start_as_zeros_or_as_a_copy_on_every_call():
    table = rows_of(3)

    def graph(network, _):
        places = network.add_input("places", trt.int64, (-1,))
        total, counts = add_operator(
            network, "mylib::add_rows", constant(network, table), rows_input(network), places
        )
        mark(network, total=total, counts=counts)

    engine = open_program(graph, inputs={"places": Range((1,), (4,), (16,))})
    places, expected = np.array([2, 0, 2, 1]), table.copy()
    np.add.at(expected, places, rows_of(4))
    with engine.create_execution() as execution:
        for _ in range(8):
            np.testing.assert_equal(
                execution.run({"x": rows_of(4), "places": places}), {"total": expected, "counts": [3, 1]}
            )
        assert execution.statistics.replays
    with pytest.raises(ArgumentError, match="axis 0 of its input 'places' is 4 instead of 5"):
        engine(x=rows_of(5), places=places)


def test_samples_check_a_program():
    x = rows_of(4)
    open_program(between, samples=[Sample({"x": x}, {"y": between_answer(x)})]).close()
    with pytest.raises(SampleCheckError, match="output 'y' is wrong"):
        open_program(between, samples=[Sample({"x": x}, {"y": between_answer(x) + 1})])


def test_a_profile_has_the_kernel_between_the_plans_layers():
    with open_program(between).create_execution() as execution:
        layers = execution.profile({"x": rows_of(4)}, runs=3).layers
    kinds = [layer.kind for layer in layers]
    assert kinds.count("kernel") == 1
    assert 0 < kinds.index("kernel") < len(kinds) - 1
    assert layers[kinds.index("kernel")].nodes == ("mylib::scale",)
    assert 0 < layers[kinds.index("kernel")].microseconds < 1000


def test_saved_kernels_serve_every_plan():
    engine = open_program(between)
    engine.warm_up()
    engine.close()
    assert list(engine.entry.path.parent.glob("*.kernels"))
    np.testing.assert_array_equal(
        load_engine(engine.entry.path)(x=rows_of(4))["y"], between_answer(rows_of(4))
    )


def test_a_gpu_that_no_cubin_fits_is_incompatible(tmp_path):
    other = "sm80" if describe_gpu()["kind"]["compute_capability"] >= 90 else "sm90"
    with pytest.raises(IncompatibleEngineError, match=f"its kernel 'scale' has code for '{other}'"):
        open_program(between, kernels=build_bundle(SOURCES, tmp_path / "bundle", [other]))


def layer_norm_inputs(rows, columns):
    random = np.random.default_rng(rows)
    shapes = {
        "x": (2, rows, columns),
        "residual": (2, rows, columns),
        "gamma": (columns,),
        "beta": (columns,),
    }
    return {name: random.standard_normal(shape).astype(np.float16) for name, shape in shapes.items()}


def layer_norm_answer(torch, inputs):
    x, residual, gamma, beta = (torch.from_numpy(array).float() for array in inputs.values())
    return torch.nn.functional.layer_norm(x.relu() + residual, gamma.shape, gamma, beta).neg().numpy()


def layer_norm_function(columns):
    def graph(network, _):
        x, residual = (network.add_input(name, trt.float16, (2, -1, columns)) for name in ("x", "residual"))
        gamma, beta = (network.add_input(name, trt.float16, (columns,)) for name in ("gamma", "beta"))
        for tensor in (x, residual):
            tensor.set_dimension_name(1, "rows")
        x = network.add_activation(x, trt.ActivationType.RELU).get_output(0)
        out = add_operator(
            network, "example::residual_layer_norm", x=x, residual=residual, gamma=gamma, beta=beta
        )
        mark(network, y=network.add_unary(out, trt.UnaryOperation.NEG).get_output(0))

    return graph


def layer_norm_model(columns):
    rows, row = f"float16[2, rows, {columns}]", f"float16[{columns}]"
    nodes = "r = Relu(x) n = example.residual_layer_norm(r, residual, gamma, beta) y = Neg(n)"
    return from_onnx(
        model_of(f"g ({rows} x, {rows} residual, {row} gamma, {row} beta) => ({rows} y) {{ {nodes} }}")
    )


@pytest.mark.parametrize("columns", [768, 1027])
@pytest.mark.parametrize("graph", [layer_norm_function, layer_norm_model])
def test_the_examples_layer_norm_gives_pytorchs_answers(graph, columns, torch):
    engine = open_program(graph(columns), kernels=bundle(LAYER_NORM))
    for rows in (1, 13):
        inputs = layer_norm_inputs(rows, columns)
        np.testing.assert_allclose(engine(inputs)["y"], layer_norm_answer(torch, inputs), 2e-3, 2e-3)


def test_an_exported_program_runs_with_the_runtime_alone(torch, tmp_path, run_python):
    entry = open_program(layer_norm_function(768), kernels=bundle(LAYER_NORM)).entry
    Cache(entry.path.parents[1]).export_archive(tmp_path / "m.toa")
    Cache(tmp_path / "shipped").import_archive(tmp_path / "m.toa")
    inputs = layer_norm_inputs(5, 768)
    np.savez(tmp_path / "inputs.npz", **inputs)
    lacking = [
        "onnx",
        "torch",
        "cuda.bindings",
        *(f"tensoracle.{name}" for name in ("producer", "bundle", "convert")),
    ]
    run_python(
        """
        import numpy
        from tensoracle.runtime import load_engine
        engine = load_engine(name="m", cache_dir=folder + "/shipped")
        numpy.save(folder + "/y.npy", engine(dict(numpy.load(folder + "/inputs.npz")))["y"])
        """,
        first=f"import sys; sys.modules.update(dict.fromkeys({lacking}))\n",
        folder=str(tmp_path),
    )
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), layer_norm_answer(torch, inputs), 2e-3, 2e-3)


def overflowing(network, _):
    """After the kernel, a square passes fp16's range, and is scaled back."""
    x = network.add_input("x", trt.float16, (2, WIDTH))
    gamma = np.full(WIDTH, 300, np.float16)
    norm = add_operator(network, "example::residual_layer_norm", x, x, gamma, gamma)
    square = network.add_elementwise(norm, norm, trt.ElementWiseOperation.PROD)
    square.name = "square"
    mark(network, y=network.add_unary(square.get_output(0), trt.UnaryOperation.SQRT).get_output(0))


def test_debug_follows_a_graph_function_through_its_kernel():
    diagnosis = debug(overflowing, {"x": rows_of(2).astype(np.float16)}, kernels=bundle(LAYER_NORM))
    assert diagnosis.faults[0].node == "square", str(diagnosis)


def test_debug_finds_a_kernel_that_differs_from_its_local_function():
    model = model_of(
        """g (float[4, 8] x) => (float[n, 8] y) <bool[4] m = {1, 0, 1, 1}>
        { r = Relu(x) s = mylib.scale<factor = 3.0>(r) y = Compress<axis = 0>(s, m) }
        <domain: "mylib", opset_import: ["" : 18]> scale <factor> (x) => (y) { y = Neg(x) }"""
    )
    assert debug(from_onnx(model), {"x": rows_of(4)}, kernels=bundle()).faults[0].operator == "scale"


def test_attentions_run_on_both_sides_of_a_kernel(torch):
    def attend(x):
        return (-x @ x.mT).softmax(-1) @ x.abs()

    engine = open_program(attending, kernels=bundle(LAYER_NORM))
    for rows in (1, 5):
        x = (torch.randn(rows, 2, 16, 64, device="cuda") / 4).half()
        expected = attend(torch.nn.functional.layer_norm(attend(x.float()) + x, (64,)) / 4)
        torch.testing.assert_close(engine(x=x)["y"].float(), expected, rtol=0.02, atol=0.01)


def test_loops_and_conditionals_run_on_both_sides_of_a_kernel():
    engine, x = open_program(from_onnx(model_of(LOOPING)), verify=False), rows_of(3)
    for condition, factor in [(True, 27), (False, -12)] * 4:
        np.testing.assert_array_equal(engine(x=x, c=condition)["y"], factor * x.clip(0))

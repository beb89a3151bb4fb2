import numpy as np
import pytest
from small_graphs import (
    MILLISECOND,
    PAIR_OPTIONS,
    ROWS,
    WIDTH,
    close_to_mlp,
    finish,
    mlp,
    mlp_options,
    random_rows,
    sum_and_difference,
)

from tensoracle.runtime import Range, constant, open_engine, trt

pytestmark = pytest.mark.gpu


def test_graph_replays_equal_plain_enqueues(mlp_engine, torch):
    graphed = mlp_engine.create_execution(specialization="never")
    plain = mlp_engine.create_execution(specialization="never", cuda_graphs=False)
    fixed = {
        rows: (torch.empty(rows, WIDTH, device="cuda"), torch.empty(rows, WIDTH, device="cuda"))
        for rows in (4, 9)
    }
    kept = []
    for rows in (4, 9, 4, 9):
        x, y = fixed[rows]
        for _ in range(8):  # new values at the same addresses
            graphed.run({"x": x.uniform_(-1, 1)}, out={"y": y})
            assert torch.equal(y, plain.run({"x": x})["y"])
        for _ in range(8):  # new addresses
            kept += [new := torch.rand(rows, WIDTH, device="cuda"), result := graphed.run({"x": new})["y"]]
            assert torch.equal(result, plain.run({"x": new})["y"])
            assert close_to_mlp(result.cpu(), new.cpu())
    assert graphed.statistics.replays >= 56
    assert graphed.statistics.moved_replays >= 28
    assert plain.statistics.replays == plain.statistics.captures == 0


def test_every_call_runs_the_engine_once_and_leaves_its_inputs_alone(mlp_engine, torch):
    x = torch.from_numpy(random_rows(4)).cuda()
    with mlp_engine.create_execution() as execution:
        for call in range(1, 10):
            assert close_to_mlp(execution.run({"x": x})["y"].cpu(), random_rows(4))
            assert execution.statistics.enqueues + execution.statistics.replays == call
    np.testing.assert_array_equal(x.cpu(), random_rows(4))


def test_moving_a_graph_neither_waits_for_nor_disturbs_the_launches_in_flight(affine_engine, torch):
    inputs = torch.rand(206, 4, WIDTH, device="cuda")
    outputs, stream = torch.zeros_like(inputs), torch.cuda.Stream()
    torch.cuda.synchronize()
    with affine_engine.create_execution() as execution, torch.cuda.stream(stream):
        for call, (x, y) in enumerate(zip(inputs, outputs, strict=True)):
            if call == 6:
                torch.cuda._sleep(500 * MILLISECOND)
            execution.run({"x": x}, out={"y": y})
        assert not stream.query()
        assert torch.equal(outputs, 2 * inputs + 1)
        assert execution.statistics.moved_replays >= 200
        assert execution.statistics.graphs == 1


@pytest.mark.parametrize("places", [2, 3, 4])
def test_calls_that_take_turns_between_places_run_in_order(affine_engine, torch, places):
    arrays, expected = torch.zeros(places, 4, WIDTH, device="cuda"), 0.0
    with affine_engine.create_execution() as execution:
        for x in torch.rand(8, 4, WIDTH, device="cuda"):
            execution.run({"x": x})
        torch.cuda._sleep(50 * MILLISECOND)
        for call in range(20):
            execution.run({"x": arrays[call % places]}, out={"y": arrays[(call + 1) % places]})
            expected = 2 * expected + 1
        assert (arrays[20 % places] == expected).all()
        assert execution.statistics.moved_replays >= 20


def test_a_graph_that_was_captured_with_one_array_for_two_inputs_tells_them_apart(torch):
    arrays = [torch.rand(3, 4, device="cuda") for _ in range(20)]
    pairs = [(a, a) for a in arrays[:8]] + list(zip(arrays[8:], arrays, strict=False))
    with open_engine(sum_and_difference, **PAIR_OPTIONS).create_execution() as execution:
        results = [execution.run({"a": a, "b": b}) for a, b in pairs]
        assert execution.statistics.moved_replays >= 16
    for (a, b), result in zip(pairs, results, strict=True):
        assert torch.equal(result["sum"], a + b)
        assert torch.equal(result["difference"], a - b)


def with_an_unused_input(network, weights):
    mlp(network, weights)
    network.add_input("unused", trt.float32, (1,))


def test_tensors_are_staged_for_a_graph_that_cannot_be_moved(tmp_path, torch):
    unused = torch.zeros(1, device="cuda")
    inputs = [torch.from_numpy(random_rows(4, seed)).cuda() for seed in range(20)]
    with open_engine(with_an_unused_input, **mlp_options(tmp_path)).create_execution() as execution:
        results = [execution.run({"x": x, "unused": unused})["y"] for x in inputs]
        assert execution.statistics.staged_replays >= 15
        assert execution.statistics.moved_replays == 0
    assert all(close_to_mlp(y.cpu(), x.cpu()) for x, y in zip(inputs, results, strict=True))


def product(network, weights):
    none, x = trt.MatrixOperation.NONE, network.add_input("x", trt.float16, (256, 1024))
    other = network.add_input("other", trt.float16, (1024, 1024))
    finish(network, network.add_matrix_multiply(x, none, other, none).get_output(0))


def convolution(network, weights):
    kernel = np.random.default_rng(0).normal(0, 0.1, (64, 64, 3, 3)).astype(np.float16)
    x = network.add_input("x", trt.float16, (4, 64, 32, 32))
    finish(network, network.add_convolution_nd(x, 64, (3, 3), kernel).get_output(0))


def copy(network, weights):
    finish(network, network.add_identity(network.add_input("x", trt.float32, (4, WIDTH))).get_output(0))


def halves_swapped(network, weights):
    x = network.add_input("x", trt.float32, (4, WIDTH))
    joined = network.add_concatenation(
        [network.add_slice(x, (start, 0), (2, WIDTH), (1, 1)).get_output(0) for start in (2, 0)]
    )
    joined.axis = 0
    finish(network, joined.get_output(0))


def with_a_constant_output(network, weights):
    copy(network, weights)
    finish(network, constant(network, np.ones(8, np.float32)), "ones")


def with_its_shape(network, weights):
    x = network.add_input("x", trt.float32, (-1, WIDTH))
    finish(network, network.add_activation(x, trt.ActivationType.RELU).get_output(0))
    finish(network, network.add_shape(x).get_output(0), "size")


@pytest.mark.parametrize(
    "graph", [product, convolution, copy, halves_swapped, with_a_constant_output, with_its_shape]
)
def test_new_addresses_equal_a_plain_enqueue_however_the_engine_touches_its_tensors(graph, torch):
    engine = open_engine(graph, name="edges", inputs={"x": ROWS} if graph is with_its_shape else {})
    graphed, plain = (engine.create_execution(specialization="never", cuda_graphs=on) for on in (True, False))
    calls = [
        {
            name: torch.randn(
                [4 if size < 0 else size for size in spec.shape],
                dtype=getattr(torch, spec.dtype.name),
                device="cuda",
            )
            for name, spec in engine.inputs.items()
        }
        for _ in range(12)
    ]
    results = [graphed.run(inputs) for inputs in calls]
    counts = graphed.statistics
    assert counts.enqueues + counts.replays == 12
    # A copy or a fill has no argument to rewrite, and too few kernels to be worth staging.
    assert counts.moved_replays == 9 or graph not in (product, convolution, halves_swapped)
    for inputs, result in zip(calls, results, strict=True):
        for name, expected in plain.run(inputs).items():
            assert torch.equal(result[name], expected)


def branching(network, weights):
    """y = -x where the sum of x is positive, else tanh(x)."""
    x = network.add_input("x", trt.float32, (4, WIDTH))
    total = network.add_reduce(x, trt.ReduceOperation.SUM, 0b11, False).get_output(0)
    positive = network.add_elementwise(
        total, constant(network, 0.0, "float32"), trt.ElementWiseOperation.GREATER
    )
    choice = network.add_if_conditional()
    choice.set_condition(positive.get_output(0))
    inner = choice.add_input(x).get_output(0)
    negated = network.add_unary(inner, trt.UnaryOperation.NEG).get_output(0)
    squashed = network.add_activation(inner, trt.ActivationType.TANH).get_output(0)
    finish(network, choice.add_output(negated, squashed).get_output(0))


def looping(network, weights):
    """Doubles x until its largest magnitude reaches 100."""
    loop = network.add_loop()
    state = loop.add_recurrence(network.add_input("x", trt.float32, (4, WIDTH)))
    value = state.get_output(0)
    magnitude = network.add_unary(value, trt.UnaryOperation.ABS).get_output(0)
    largest = network.add_reduce(magnitude, trt.ReduceOperation.MAX, 0b11, False).get_output(0)
    small = network.add_elementwise(
        largest, constant(network, 100.0, "float32"), trt.ElementWiseOperation.LESS
    )
    loop.add_trip_limit(small.get_output(0), trt.TripLimit.WHILE)
    state.set_input(1, network.add_elementwise(value, value, trt.ElementWiseOperation.SUM).get_output(0))
    finish(network, loop.add_loop_output(value, trt.LoopOutput.LAST_VALUE).get_output(0))


def branching_answer(x):
    return -x if x.sum() > 0 else x.tanh()


def looping_answer(x):
    return x if x.abs().max() >= 100 else looping_answer(2 * x)


@pytest.mark.parametrize("same_buffers", [True, False])
@pytest.mark.parametrize(("graph", "answer"), [(branching, branching_answer), (looping, looping_answer)])
def test_control_flow_follows_the_data_of_each_call(graph, answer, same_buffers, torch):
    inputs = [(torch.rand(4, WIDTH, device="cuda") + 1) * (-1.5) ** (call % 5) for call in range(16)]
    x, y, kept = torch.empty_like(inputs[0]), torch.empty_like(inputs[0]), []
    with open_engine(graph, name="flow").create_execution() as execution:
        for values in inputs:
            arguments = ({"x": x.copy_(values)}, {"y": y}) if same_buffers else ({"x": values}, None)
            kept.append(execution.run(arguments[0], out=arguments[1])["y"])
            torch.testing.assert_close(kept[-1], answer(values), atol=1e-3, rtol=0)
        assert execution.statistics.replays == 0
        assert execution.statistics.captures <= 3


def test_an_engine_that_allocates_while_it_runs_gives_right_answers():
    """At the top of its range the scores take 64 GiB, so TensorRT-RTX does not plan their memory."""

    def scores(network, weights):
        x, plain = network.add_input("x", trt.float32, (-1, WIDTH)), trt.MatrixOperation.NONE
        pairs = network.add_matrix_multiply(x, plain, x, trt.MatrixOperation.TRANSPOSE).get_output(0)
        bounded = network.add_activation(pairs, trt.ActivationType.TANH).get_output(0)
        finish(network, network.add_matrix_multiply(bounded, plain, x, plain).get_output(0))

    rows = Range((1, WIDTH), (8, WIDTH), (1 << 17, WIDTH))
    with open_engine(scores, name="wide", inputs={"x": rows}).create_execution() as execution:
        for seed, count in enumerate([8] * 5 + [2048] * 5 + [8] * 5):
            x = random_rows(count, seed)
            expected = np.tanh(x.astype(np.float64) @ x.T) @ x
            assert np.abs(execution.run({"x": x})["y"] - expected).max() < 0.01 * np.abs(expected).max()
        print(execution.statistics)

"""Buckets, padding, warming up and state, with the real TensorRT-RTX."""

import numpy as np
import pytest
from safetensors.numpy import save_file
from small_graphs import cache_update, close_to_mlp, finish, mlp, mlp_options, mlp_weights, random_rows

from tensoracle.core import ArgumentError
from tensoracle.core.frame import UsageError
from tensoracle.runtime import Buckets, build_engine, constant, open_engine, tensorrt_dtype, trt
from tensoracle.runtime.commands import shapes
from tensoracle.runtime.declaring.dims import parse_dims

DIMS = {"batch": Buckets(2, 8), "length": Buckets(4, 16)}


def totals(network, weights, dtype="float32", neutral=0):
    """`pairs` has two bucket axes of one size. `total` sums x - neutral over the length, so other padding shows."""
    x = network.add_input("x", tensorrt_dtype(dtype), (-1, -1))
    x.set_dimension_name(0, "batch")
    x.set_dimension_name(1, "length")
    x = network.add_cast(x, trt.float32).get_output(0)
    column, row = network.add_shuffle(x), network.add_shuffle(x)
    column.reshape_dims = row.reshape_dims = (0, 0, 1)
    row.second_transpose = (0, 2, 1)
    pairs = network.add_elementwise(column.get_output(0), row.get_output(0), trt.ElementWiseOperation.SUB)
    finish(network, pairs.get_output(0), "pairs")
    x = network.add_elementwise(
        x, constant(network, [[neutral]], "float32"), trt.ElementWiseOperation.SUB
    ).get_output(0)
    finish(network, network.add_reduce(x, trt.ReduceOperation.SUM, 2, False).get_output(0), "total")


def flattened(network, weights):
    layer = network.add_shuffle(network.add_input("x", trt.float32, (-1, 3)))
    layer.reshape_dims = (-1,)
    finish(network, network.add_unary(layer.get_output(0), trt.UnaryOperation.NEG).get_output(0))


def running_sum(network, weights):
    """The state has the batch's size, and is not updated in place."""
    x, past = (network.add_input(name, trt.float32, (-1, 4)) for name in ("x", "past.sum"))
    present = network.add_elementwise(x, past, trt.ElementWiseOperation.SUM).get_output(0)
    finish(network, present, "present.sum")
    twice = network.add_elementwise(
        present, constant(network, [[2.0]], "float32"), trt.ElementWiseOperation.PROD
    )
    finish(network, twice.get_output(0))


def history(network, weights):
    """The state grows by one row with each call."""
    x, past = network.add_input("x", trt.float32, (1, 4)), network.add_input("past", trt.float32, (-1, 4))
    joined = network.add_concatenation([past, x])
    joined.axis = 0
    finish(network, joined.get_output(0), "present")
    finish(network, network.add_reduce(joined.get_output(0), trt.ReduceOperation.SUM, 1, True).get_output(0))


def test_buckets_give_a_range_and_then_every_combination():
    assert parse_dims({"length": Buckets(16, 4, 4, min=2), "batch": Buckets(1, 8), "width": (1, 2, 3)}) == [
        {"length": (2, 16, 16), "batch": (1, 8, 8), "width": (1, 2, 3)},
        *({"batch": (b,) * 3, "length": (n,) * 3, "width": (1, 2, 3)} for b in (1, 8) for n in (4, 16)),
    ]
    assert parse_dims({"batch": Buckets(1)}) == parse_dims({"batch": 1})


@pytest.mark.parametrize("sizes", [(), (0,), (1.5,), ("8",), ([1, 8],), (-1, 4)])
def test_sizes_that_are_no_buckets_are_refused(sizes):
    with pytest.raises(ArgumentError, match=r"as in Buckets\(1, 8, 32\)"):
        Buckets(*sizes)


def test_the_number_of_buckets_has_a_limit():
    with pytest.raises(ArgumentError, match="72 combinations of buckets; the most is 64"):
        parse_dims({"a": Buckets(*range(1, 10)), "b": Buckets(*range(1, 9))})


def test_the_command_line_joins_buckets_with_plus():
    assert shapes.parse_dims(["batch=1+8+32,length=7"]) == {"batch": Buckets(1, 8, 32), "length": (7, 7, 7)}
    with pytest.raises(UsageError, match=r"buckets are batch=1\+8\+32"):
        shapes.parse_dims(["batch=1+"])


def test_other_buckets_are_another_entry():
    first = build_engine(totals, name="m", dims=DIMS)
    assert not build_engine(totals, name="m", dims=dict(reversed(DIMS.items()))).built
    assert build_engine(totals, name="m", dims=DIMS | {"batch": Buckets(2, 4, 8)}).key != first.key


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("pad={'x': 'zero'}", "maps inputs' names to numbers"),
        ("pad=float('-inf')", "no buckets"),
        ("state=['x']", "maps inputs to outputs"),
        ("state={'y': 'x'}", "state names 'y'"),
    ],
)
def test_a_wrong_pad_or_state_is_refused(run_affine, given, message):
    out, _ = run_affine(f"""
        try:
            open_engine(affine, **options).create_execution({given})
        except ArgumentError as error:
            print(error)
    """)
    assert message in out


def test_state_is_neither_given_nor_returned(run_affine):
    out, _ = run_affine("""
        execution = open_engine(affine, **options).create_execution(state={"x": "y"})
        execution.warm_up()
        assert execution.run({"x": np.ones((2, WIDTH), np.float32)}) == {} == execution.run({})
        print(execution.run({}, out={"y": np.empty((2, WIDTH), np.float32)})["y"].mean())
        execution.reset()
        print(execution.run({}, out={"y": np.empty(ROWS.min, np.float32)})["y"].mean())
    """)
    assert out.split() == ["15.0", "1.0"]


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "value"), [("float32", 0.5), ("float16", -3), ("int32", 7), ("int64", 2)])
def test_padded_calls_are_replays_with_the_callers_shapes(dtype, value, torch):
    engine = open_engine(lambda *given: totals(*given, dtype, value), name="m", dims=DIMS)
    assert engine.buckets == [{"x": shape} for shape in [(2, 4), (2, 16), (8, 4), (8, 16)]]
    execution, random = engine.create_execution(pad={"x": value}), np.random.default_rng(0)
    execution.warm_up()
    for batch in range(1, 9):
        for length in range(1, 17):
            x = random.integers(-9, 9, (batch, length)).astype(dtype)
            for given in (x, torch.from_numpy(x).cuda()):
                found = {
                    name: torch.as_tensor(y).cpu().numpy() for name, y in execution.run({"x": given}).items()
                }
                np.testing.assert_array_equal(found["pairs"], x[:, :, None] - x[:, None])
                np.testing.assert_array_equal(found["total"], (x - value).sum(1))
    assert (execution.statistics.enqueues, execution.statistics.replays) == (0, 256)
    with pytest.raises(ArgumentError, match=r"axis 1 of 'x'.*output 'total'"):
        engine.create_execution(pad={"x": value + 1})


@pytest.mark.gpu
def test_without_pad_nothing_is_padded_and_a_range_may_stand_beside_buckets():
    x = np.ones((3, 5), np.float32)
    assert open_engine(totals, name="m", dims=DIMS)(x=x)["total"].tolist() == [5] * 3
    mixed = open_engine(totals, name="m", dims=DIMS | {"length": (1, 4, 16)}).create_execution(pad=9)
    for _ in range(6):
        assert mixed.run({"x": x})["total"].tolist() == [5] * 3
    with pytest.raises(
        ArgumentError, match=r"has shape \(9, 5\); this engine accepts \(1, 1\) to \(8, 16\)\."
    ):
        mixed.run({"x": np.ones((9, 5), np.float32)})


@pytest.mark.gpu
def test_an_output_that_cannot_be_cut_back_is_refused():
    with pytest.raises(ArgumentError, match="cannot cut output 'y' back"):
        open_engine(flattened, name="m", dims={"batch": Buckets(2, 8)}).create_execution(pad=0)


@pytest.mark.gpu
def test_warmed_kernels_serve_the_next_process_and_the_next_checkpoint(tmp_path, run_python, private_cache):
    options = mlp_options(tmp_path) | {"inputs": None}
    sizes = tuple(range(1, 11))
    with open_engine(mlp, **options, dims={"batch": Buckets(*sizes)}) as engine:
        engine.warm_up()
        assert all(close_to_mlp(engine(x=random_rows(rows))["y"], random_rows(rows)) for rows in sizes)
        (saved,) = private_cache.glob("engines/*.kernels")
    save_file({name: -matrix for name, matrix in mlp_weights().items()}, tmp_path / "other.safetensors")
    code = """
        engine = open_engine(mlp, **options, dims={"batch": Buckets(*sizes)})
        engine(x=random_rows(1))
        os._exit(0)
    """
    run_python(code, options=options | {"weights": str(tmp_path / "other.safetensors")}, sizes=sizes)
    (other,) = set(private_cache.glob("engines/*.kernels")) - {saved}
    # It ran one bucket, and has the kernels of all.
    assert other.stat().st_size == pytest.approx(saved.stat().st_size, rel=0.02)


@pytest.mark.gpu
def test_state_in_two_buffers_follows_the_batch_and_is_replayed():
    engine = open_engine(running_sum, name="m", dims={"batch": Buckets(2, 8)})
    execution = engine.create_execution(state={"past.*": "present.*"}, pad=0)
    execution.warm_up()
    for rows in (3, 2, 8):
        x = np.arange(rows * 4, dtype=np.float32).reshape(rows, 4)
        execution.reset()
        for step in range(1, 6):
            ((name, y),) = execution.run({"x": x}).items()
            assert (name, y.tolist()) == ("y", (2 * step * x).tolist())
    assert (execution.statistics.enqueues, execution.statistics.replays) == (0, 15)


@pytest.mark.gpu
def test_state_is_updated_in_place():
    execution = open_engine(cache_update, name="m").create_execution(state={"past": "present"})
    execution.warm_up()
    expected = np.zeros((1, 2, 16, 4), np.float32)
    for at in range(10):
        expected[:, :, at] = at + 1
        out = {"present": np.empty_like(expected)} if at == 9 else None
        found = execution.run({"new": expected[:, :, at : at + 1], "at": np.array([at], np.int32)}, out=out)
    np.testing.assert_array_equal(found["present"], expected)
    assert (execution.statistics.replays, execution.statistics.graphs) == (10, 1)


@pytest.mark.gpu
def test_state_may_grow():
    execution = open_engine(history, name="m", dims={"batch": (0, 4, 8)}).create_execution(
        state={"past": "present"}
    )
    x = np.ones((1, 4), np.float32)
    assert [execution.run({"x": x})["y"][0, 0] for _ in range(9)] == list(range(1, 10))
    with pytest.raises(ArgumentError, match=r"'past' has shape \(9, 4\)"):
        execution.run({"x": x})

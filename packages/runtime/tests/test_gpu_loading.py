import functools
import gc
import shutil

import numpy as np
import pytest
from small_graphs import (
    ROWS,
    WIDTH,
    affine,
    affine_options,
    finish,
    mlp,
    mlp_answer,
    mlp_options,
    random_rows,
)

from tensoracle.core import (
    ArgumentError,
    IncompatibleEngineError,
    SampleCheckError,
    SignatureError,
    StateError,
)
from tensoracle.runtime import (
    Range,
    Sample,
    TensorSpec,
    active_backend,
    build_engine,
    load_engine,
    open_engine,
    trt,
)

pytestmark = pytest.mark.gpu


@pytest.fixture
def rtx():
    if not active_backend().is_rtx:
        pytest.skip("only TensorRT-RTX has this")


def answer(engine, x):
    with engine.create_execution() as execution:
        return execution.run({"x": x})["y"]


def test_a_second_process_runs_the_saved_engine_without_the_graph(options, run_python):
    first = open_engine(affine, **options).entry
    assert first.built
    assert first.timings.building > 0
    code = """
        engine = open_engine(lambda *_: 1 / 0, **options)
        assert engine.entry.timings.loading > 0 and engine.entry.timings.building == 0
        print(engine.entry.built, engine.create_execution().run({"x": np.ones((1, WIDTH), np.float32)})["y"][0, 0])
        assert not {"torch", "cupy", "jax"} & set(sys.modules)
    """
    assert run_python(code, options=options)[0] == "False 3.0"


def test_an_engine_file_loads_anywhere_without_weights(options, tmp_path):
    entry = build_engine(affine, **options)
    shutil.copy(entry.path, tmp_path / "copy.engine")
    (tmp_path / "affine.safetensors").unlink()
    x = random_rows(3)
    for engine in (
        load_engine(tmp_path / "copy.engine"),
        load_engine(name="affine"),
        load_engine(key=entry.key[:8]),
    ):
        np.testing.assert_array_equal(answer(engine, x), 2 * x + 1)
    assert engine.inputs == {"x": TensorSpec(np.dtype("float32"), (-1, WIDTH))}
    assert engine.profiles == [{"x": ROWS}]


def test_a_name_with_two_entries_is_not_guessed(options):
    keys = [build_engine(affine, **options | {"graph_version": version}).key for version in "12"]
    with pytest.raises(ArgumentError, match=f"2 entries named 'affine'.*{keys[0][:12]}"):
        load_engine(name="affine")
    assert load_engine(name="affine", key=keys[1][:6]).entry.key == keys[1]


def test_io_is_checked_on_load(options):
    path = build_engine(affine, **options).path
    assert load_engine(path, io={"y": ("float32", (None, WIDTH))}).outputs["y"].shape == (-1, WIDTH)
    with pytest.raises(SignatureError, match="'y' as float16, but in the engine it is float32"):
        load_engine(path, io={"y": "float16"})


def test_the_wrong_gpu_is_named_before_loading(options, rtx):
    from tensoracle.core import describe_gpu

    other = 75 if describe_gpu()["kind"]["compute_capability"] != 75 else 80
    with pytest.raises(IncompatibleEngineError, match=rf"compute capabilities \[{other}\], and this GPU"):
        open_engine(affine, **options, compute_capabilities=[other])


def test_a_device_is_chosen_by_number(options):
    assert open_engine(affine, **options, device=0).device == 0
    with pytest.raises(ArgumentError, match="there is no device 99"):
        open_engine(affine, **options, device=99)


def test_an_engine_that_cannot_be_saved_still_runs(options, tmp_path, caplog):
    (tmp_path / "file").touch()
    engine = open_engine(affine, **options, cache_dir=tmp_path / "file" / "cache")
    assert engine.entry.path is None
    assert "could not be saved" in caplog.text
    assert answer(engine, np.ones((1, WIDTH), np.float32))[0, 0] == 3


def test_a_full_disk_keeps_the_older_entry_and_returns_the_engine(options, run_python):
    entry = build_engine(affine, **options)
    before = entry.path.read_bytes()
    code = """
        import resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (20000, 20000))
        engine = open_engine(affine, **options, force_rebuild=True)
        print(engine.entry.path, engine.create_execution().run({"x": np.ones((1, WIDTH), np.float32)})["y"][0, 0])
    """
    out, err = run_python(code, options=options)
    assert out == "None 3.0"
    assert str(entry.path) in err
    assert "File too large" in err
    assert entry.path.read_bytes() == before


def test_an_execution_keeps_its_engine_alive(options):
    with open_engine(affine, **options) as engine:
        execution = engine.create_execution()
    with pytest.raises(StateError, match="closed"):
        engine.create_execution()
    del engine
    gc.collect()
    assert execution.run({"x": np.ones((1, WIDTH), np.float32)})["y"][0, 0] == 3


def shape_output(network, weights):
    layer = network.add_shuffle(network.add_input("x", trt.float32, (4, 4)))
    network.mark_output_for_shapes(size := network.add_shape(layer.get_output(0)).get_output(0))
    size.name = "size"
    finish(network, layer.get_output(0))


def test_a_shape_tensor_is_refused_by_name():
    engine = open_engine(shape_output, name="shapes", graph_version="1")
    with pytest.raises(SignatureError, match="output 'size' is a shape tensor"):
        engine.create_execution()


def test_kernels_are_saved_updated_and_dropped_when_damaged(tmp_path, private_cache, run_python, rtx):
    code = """
        execution = open_engine(mlp, **options).create_execution()
        for _ in range(calls):
            assert np.abs(execution.run({"x": random_rows(rows)})["y"] - mlp_answer(random_rows(rows))).max() < 0.01
    """
    run = functools.partial(run_python, code, options=mlp_options(tmp_path))
    run(calls=1, rows=3)
    (kernels,) = private_cache.glob("engines/*.kernels")
    first = kernels.stat()
    run(calls=1, rows=3)
    assert kernels.stat().st_ino == first.st_ino, "nothing new was compiled, so nothing is written"
    run(calls=5, rows=200)
    assert kernels.stat().st_size > first.st_size

    damaged = bytearray(kernels.read_bytes())
    damaged[-100] ^= 1
    kernels.write_bytes(damaged)
    assert "fails its checksum; going on without it" in run(calls=1, rows=3)[1]
    assert "checksum" not in run(calls=1, rows=3)[1]


def test_processes_save_kernels_at_once(tmp_path, private_cache, start_python, run_python, rtx):
    code = """
        with open_engine(mlp, **options).create_execution(specialization="eager") as execution:
            assert np.abs(execution.run({"x": random_rows(rows)})["y"] - mlp_answer(random_rows(rows))).max() < 0.01
    """
    options = mlp_options(tmp_path)
    processes = [start_python(code, options=options, rows=rows) for rows in (1, 7, 64, 256)]
    assert [(process.communicate()[1], process.returncode)[1] for process in processes] == [0] * 4
    assert "WARNING" not in run_python(code, options=options, rows=7)[1]
    assert sorted(path.suffix for path in (private_cache / "engines").iterdir()) == [".engine", ".kernels"]


def test_saved_kernels_stop_growing_with_one_warning(tmp_path, private_cache, caplog, rtx):
    with open_engine(mlp, **mlp_options(tmp_path)) as engine:
        for first in range(1, 257, 32):
            with engine.create_execution(specialization="eager") as execution:
                for rows in range(first, first + 32):
                    y = execution.run({"x": random_rows(rows)})["y"]
                assert np.abs(y - mlp_answer(random_rows(rows))).max() < 0.01
    assert caplog.text.count("Pad the inputs to fewer shapes") == 1
    (kernels,) = private_cache.glob("engines/*.kernels")
    assert 6 << 20 < kernels.stat().st_size < (8 << 20) + 8192


def test_a_layer_is_never_written(options, tmp_path, private_cache, rtx):
    entry = build_engine(affine, **options, cache_dir=tmp_path / "layer")
    before = entry.path.stat().st_mtime_ns
    engine = open_engine(affine, **options, cache_layers=[tmp_path / "layer"], no_build=True)
    assert answer(engine, np.ones((1, WIDTH), np.float32))[0, 0] == 3
    assert list(entry.path.parent.iterdir()) == [entry.path]
    assert entry.path.stat().st_mtime_ns == before
    assert len(list(private_cache.glob("engines/*.kernels"))) == 1


def test_samples_run_once_for_each_kind_of_gpu(options, private_cache):
    x = random_rows(2)
    samples = [Sample({"x": x}, {"y": 2 * x.astype(np.float64) + 1}, atol=1e-6)]
    entry = open_engine(affine, **options, samples=samples).entry
    (verdict,) = private_cache.glob("engines/*.check")
    written = verdict.stat().st_ino
    load_engine(entry.path)
    assert verdict.stat().st_ino == written


def test_an_engine_that_fails_its_samples_is_never_served(tmp_path):
    x = random_rows(2)
    options = affine_options(tmp_path, scale=2.5) | {
        "samples": [Sample({"x": x}, {"y": 2 * x + 1}, atol=1e-3)]
    }
    entry = build_engine(affine, **options)
    for attempt in (lambda: open_engine(affine, **options), lambda: load_engine(entry.path)):
        with pytest.raises(SampleCheckError, match="in sample 0, output 'y' is wrong in"):
            attempt()


@pytest.mark.parametrize(
    ("precision", "quantized", "limit"),
    [
        ("float32", None, 2e-3),
        ("float16", None, 2e-3),
        ("bfloat16", None, 2e-2),
        ("float16", "int8", 4e-2),
        ("float16", "float8_e4m3fn", 1e-1),
    ],
)
def test_each_precision_matches_float64_within_its_own_error(tmp_path, precision, quantized, limit):
    graph = functools.partial(mlp, precision=precision, quantized=quantized)
    engine = open_engine(graph, **mlp_options(tmp_path, layers=2), tf32=True)
    x = random_rows(64)
    expected = mlp_answer(x, layers=2)
    error = np.linalg.norm(answer(engine, x) - expected) / np.linalg.norm(expected)
    print(f"relative error of {quantized or precision}: {error:.1e}")
    # The lower bound shows that the narrow type was really used.
    assert (limit / 20 if precision != "float32" else 0) < error < limit


@pytest.mark.parametrize("override", [None, "0"])
def test_products_are_in_full_fp32_with_or_without_nvidias_override(override, tmp_path, run_python):
    code = """
        import functools
        engine = open_engine(functools.partial(mlp, precision="float32"), **options)
        print(np.abs(engine.create_execution().run({"x": random_rows(64)})["y"] - mlp_answer(random_rows(64), 2)).max())
    """
    out, err = run_python(
        code, options=mlp_options(tmp_path, layers=2), env={"NVIDIA_TF32_OVERRIDE": override}
    )
    assert float(out) < 2e-5
    assert "TF32" not in err


def test_a_shape_picks_its_profile(options):
    small, large = Range((1, WIDTH), (2, WIDTH), (8, WIDTH)), Range((64, WIDTH), (100, WIDTH), (128, WIDTH))
    with open_engine(
        affine, **options | {"inputs": [{"x": small}, {"x": large}]}
    ).create_execution() as execution:
        for rows in [100] * 5 + [2, 128, 8, 64] * 20:
            x = random_rows(rows, seed=rows)
            np.testing.assert_array_equal(execution.run({"x": x})["y"], 2 * x + 1)
        execution.set_input_shapes({"x": (70, WIDTH)})
        assert execution.get_tensor_shape("y") == (70, WIDTH)
        with pytest.raises(ArgumentError, match=r"\(1, 64\) to \(8, 64\), or \(64, 64\) to \(128, 64\)"):
            execution.run({"x": random_rows(9)})


def test_use_after_a_fork_is_a_clear_error(options, run_python):
    code = """
        engine = open_engine(affine, **options)
        execution = engine.create_execution()
        x = np.ones((1, WIDTH), np.float32)
        execution.run({"x": x})
        if os.fork() == 0:
            for attempt in (lambda: execution.run({"x": x}), engine.create_execution, lambda: open_engine(affine, **options)):
                try:
                    attempt()
                except StateError as error:
                    print(error.kind)
            execution.close()
            sys.exit()
        print(os.wait()[1], execution.run({"x": x})["y"][0, 0])
    """
    assert run_python(code, options=options)[0].split() == ["forked"] * 3 + ["0", "3.0"]


def test_importing_before_a_fork_is_harmless(options, run_python):
    code = """
        trt.float32
        if os.fork() == 0:
            print(open_engine(affine, **options).create_execution().run({"x": np.ones((1, WIDTH), np.float32)})["y"][0, 0])
            sys.exit()
        print(os.wait()[1])
    """
    assert run_python(code, options=options)[0].split() == ["3.0", "0"]

import contextlib
import functools
import gc
import logging
import subprocess
import sys
import weakref

import ml_dtypes
import numpy as np
import pytest
from small_graphs import ROWS, WIDTH, affine, finish, mlp, mlp_options, random_rows, reshaped

from tensoracle.core import (
    ArgumentError,
    BackendError,
    BuildError,
    MissingTensorError,
    SignatureError,
)
from tensoracle.runtime import (
    Range,
    Sample,
    TensorSpec,
    active_backend,
    as_weights,
    build_engine,
    constant,
    trt,
)


def files(folder):
    return [path for path in folder.rglob("*") if path.is_file() and path.parent.name != "digests"]


def test_an_exception_from_the_graph_reaches_the_caller_and_leaves_nothing(options, private_cache):
    kept = []

    def graph(network, weights):
        kept.append(weights["scale"])
        weights["scael"]

    with pytest.raises(MissingTensorError, match="nearest names are 'scale'"):
        build_engine(graph, **options)
    assert files(private_cache) == []
    gc.collect()
    assert kept[0].sum() == 2 * WIDTH


def mismatched(network, weights):
    x = network.add_input("x", trt.float32, (-1, WIDTH))
    finish(
        network,
        network.add_elementwise(
            x, constant(network, np.ones((1, 3), np.float32)), trt.ElementWiseOperation.SUM
        ).get_output(0),
    )


def unbuildable(network, weights):
    finish(network, network.add_non_zero(network.add_input("x", trt.float32, (-1, WIDTH))).get_output(0))


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        (mismatched, "(?s)Error Code.*broadcast"),
        (unbuildable, "(?s)could not build 'affine'.*Error Code"),
        (lambda *_: None, "marked no output"),
    ],
)
def test_a_failed_build_has_tensorrts_words_and_leaves_nothing(options, private_cache, graph, message):
    with pytest.raises(BuildError, match=message):
        build_engine(graph, **options)
    assert files(private_cache) == []


def test_a_refused_layer_explains_the_exception_that_follows(options):
    with pytest.raises(AttributeError) as raised:
        build_engine(
            lambda network, _: [network.add_input("x", trt.float32, (1,)).name for _ in range(2)], **options
        )
    assert "TensorRT: " in raised.value.__notes__[0]


def test_tensorrts_log_goes_to_logging(options, caplog, capfd):
    caplog.set_level(logging.DEBUG, "tensoracle.tensorrt")
    build_engine(affine, **options)
    assert any(record.name == "tensoracle.tensorrt" for record in caplog.records)
    assert "[TRT]" not in "".join(capfd.readouterr())


def test_force_rebuild_replaces_an_entry_only_after_success(options):
    path = build_engine(affine, **options).path
    inode = path.stat().st_ino
    with pytest.raises(BuildError):
        build_engine(unbuildable, **options, force_rebuild=True)
    assert path.stat().st_ino == inode
    assert build_engine(affine, **options, force_rebuild=True).reason == "force_rebuild"
    assert path.stat().st_ino != inode


X = {"x": random_rows(1)}


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"inputs": {}}, SignatureError, r"input 'x' has the shape \(-1, 64\); give its Range"),
        (
            {"inputs": {"x": ROWS, "z": (1,)}},
            SignatureError,
            "declares 'z', but the network's inputs are 'x'",
        ),
        ({"inputs": {"x": (1, 65)}}, SignatureError, r"\(1, 65\), but the network defines it as \(-1, 64\)"),
        ({"inputs": {"x": (-1, 64)}}, ArgumentError, "give a Range"),
        ({"inputs": {"x": ((1, 64), (2, 64), (3, 64))}}, ArgumentError, "which is not a Range"),
        ({"inputs": {"x": Range((4, 64), (2, 64), (8, 64))}}, ArgumentError, "min <= opt <= max"),
        ({"inputs": [{"x": ROWS}, {}]}, ArgumentError, "profile 1 does not name the same inputs"),
        ({"io": {"y": "float16"}}, SignatureError, "'y' as float16, but in the engine it is float32"),
        (
            {"io": {"y": TensorSpec(shape=(None, 3))}},
            SignatureError,
            r"shape \(-1, 3\), but in the engine it has \(-1, 64\)",
        ),
        ({"io": {"x": np.float32}}, SignatureError, "output 'y', which io does not declare"),
        (
            {"io": {"out": np.float32}},
            SignatureError,
            "declares 'out', but the engine's tensors are 'x', 'y'",
        ),
        ({"io": {"y": "float17"}}, ArgumentError, "not a tensor type"),
        ({"samples": [Sample(X, {})]}, SignatureError, "sample 0 has no expected output"),
        ({"samples": [Sample({}, {"y": X["x"]})]}, SignatureError, "lacks the input 'x'"),
        (
            {"samples": [Sample({"x": random_rows(999)}, {"y": X["x"]})]},
            SignatureError,
            r"the shape \(999, 64\)",
        ),
        ({"samples": [Sample({"x": np.ones((1, 64))}, {"y": X["x"]})]}, SignatureError, "as float64"),
        ({"samples": [Sample(X, {"y": X["x"]}, atol=-1)]}, ArgumentError, "tolerances"),
        ({"name": ""}, ArgumentError, "name must have"),
        ({"graph_version": 1}, ArgumentError, "graph_version is 1; it must be a string"),
        ({"optimization_level": 6}, ArgumentError, "from 0 to 5"),
        ({"workspace_limit": "1GB"}, ArgumentError, "must be an integer"),
        ({"compute_capabilities": [90]}, ArgumentError, "cannot build for compute capability 90"),
        ({"version_compatible": True}, BackendError, "TensorRT-RTX has no version_compatible"),
        ({"force_rebuild": True, "no_build": True}, ArgumentError, "forbids building"),
        ({"weight": "w"}, TypeError, "unexpected keyword argument 'weight'"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_a_wrong_declaration_is_refused_before_building(options, private_cache, change, error, message):
    with pytest.raises(error, match=message):
        build_engine(affine, **options | change)
    assert files(private_cache) == []


def test_a_shape_tensor_input_is_declared_by_the_range_of_its_values():
    with pytest.raises(
        SignatureError, match=r"input 'sizes' is a shape tensor.*Give the Range of those values"
    ):
        build_engine(reshaped, name="shapes")
    with pytest.raises(
        SignatureError, match=r"with 2 values, but inputs gives it \(2,\); give the Range of its values"
    ):
        build_engine(reshaped, name="shapes", inputs={"sizes": (2,)})
    entries = [
        build_engine(reshaped, name="shapes", inputs={"sizes": Range((1, -1), (2, -1), (most, -1))})
        for most in (4, 8)
    ]
    assert entries[1].reason == "inputs.sizes.max: (4, -1) -> (8, -1)"


def test_io_is_checked_on_a_hit_too(options):
    build_engine(
        affine, **options, io={"x": ("float32", (-1, WIDTH)), "y": TensorSpec(trt.float32, (None, WIDTH))}
    )
    with pytest.raises(SignatureError, match="'y' as int32"):
        build_engine(affine, **options, io={"y": "int32"})


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn])
def test_a_temporary_constant_reaches_the_plan_intact(dtype):
    def values():
        return np.random.default_rng(0).uniform(1, 8, (WIDTH, WIDTH)).astype(dtype)

    def graph(network, weights):
        scratch = values()
        table = constant(network, scratch)
        scratch[...] = 0
        del scratch
        litter = [np.zeros((WIDTH, WIDTH), dtype) for _ in range(100)]
        if dtype is ml_dtypes.float8_e4m3fn:
            table = network.add_dequantize(table, constant(network, 1, "float16"), trt.float16).get_output(0)
        finish(network, network.add_gather(table, network.add_input("ids", trt.int32, (4,)), 0).get_output(0))
        return litter

    assert values().tobytes() in build_engine(graph, name="table", graph_version="1").path.read_bytes()


def test_arrays_given_straight_to_tensorrt_live_through_the_build_and_no_longer():
    references = []

    def temporary():
        array = np.random.default_rng(0).standard_normal((8, 8, 1, 1)).astype(np.float32)
        references.append(weakref.ref(array))
        return array

    def graph(network, weights):
        x = network.add_convolution_nd(
            network.add_input("x", trt.float32, (1, 8, 8, 8)), 8, (1, 1), temporary()
        ).get_output(0)
        x = network.add_elementwise(
            x, network.add_constant((1, 8, 8, 1), temporary()).get_output(0), trt.ElementWiseOperation.SUM
        )
        second = network.add_convolution_nd(x.get_output(0), 8, (1, 1), as_weights(network, temporary().T))
        second.kernel = temporary()
        finish(network, second.get_output(0))
        del x, second
        gc.collect()
        assert [reference() is not None for reference in references] == [True, True, False, True]

    build_engine(graph, name="temporaries", graph_version="1", tf32=True)
    assert not any(reference() is not None for reference in references)


def test_the_network_serves_wherever_tensorrt_wants_one(options):
    def graph(network, weights):
        assert isinstance(network, trt.INetworkDefinition)
        assert trt.OnnxParser(network, active_backend().logger).num_errors == 0
        network.name = "named"
        affine(network, weights)
        assert (network.name, len(list(network))) == ("named", network.num_layers)

    assert build_engine(graph, **options).built


@pytest.mark.parametrize(
    ("values", "dtype", "message"),
    [
        (np.ones(2), None, "TensorRT has no float64"),
        ([1e6], "float16", "float16 cannot represent"),
        ([2**40], "int32", "int32 cannot"),
        ([0.5], "int8", "0.5"),
        (np.uint8([200]), "int8", "holds 200, which int8 cannot"),
        (np.int8([-1]), "uint8", "holds -1, which uint8 cannot"),
    ],
)
def test_a_constant_is_never_changed_silently(values, dtype, message):
    with pytest.raises(ArgumentError, match=message):
        build_engine(lambda network, _: constant(network, values, dtype), name="constant", graph_version="1")


def test_builder_memory_goes_back_to_the_system(options, run_python):
    code = """
        def anonymous():
            return int(open("/proc/self/status").read().partition("RssAnon:")[2].split()[0]) // 1024
        def graph(network, weights):
            table = constant(network, np.random.default_rng(0).random((1 << 19, 64), np.float32))
            finish(network, network.add_gather(table, network.add_input("ids", trt.int32, (4,)), 0).get_output(0))
        build_engine(affine, **options)
        before = anonymous()
        print(build_engine(graph, name="large", graph_version="1").size >> 20, anonymous() - before)
    """
    size, kept = map(int, run_python(code, options=options)[0].split())
    assert size >= 128
    assert kept < 16


@pytest.mark.parametrize(
    ("precision", "quantized"), [("bfloat16", None), ("float16", "int8"), ("float16", "float8_e4m3fn")]
)
def test_narrow_precisions_build_without_a_warning(tmp_path, precision, quantized, caplog):
    assert build_engine(
        functools.partial(mlp, precision=precision, quantized=quantized), **mlp_options(tmp_path, 2)
    ).built
    assert "TF32" not in caplog.text


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_timings_are_shared_among_entries_of_one_target(options, private_cache, monkeypatch):
    """TensorRT-RTX times nothing, but it has the same interface, so the code for TensorRT can run on it."""
    from tensoracle.runtime.backend import builder

    seen = []
    attach = builder.TimedBuild.attach
    monkeypatch.setattr(
        builder.TimedBuild, "attach", lambda self, saved: seen.append(saved) or attach(self, saved)
    )
    monkeypatch.setattr(builder.Backend, "is_rtx", False)
    monkeypatch.setattr("tensoracle.runtime.resolving.entries.DeviceScope", contextlib.nullcontext)
    build_engine(affine, **options)
    (file,) = private_cache.glob("timings/*.timings")
    assert seen == [b""]
    seen.clear()
    build_engine(affine, **options | {"name": "other"})
    assert seen[0]
    file.write_bytes(b"damaged")
    assert build_engine(affine, **options | {"name": "third"}).built
    assert file.stat().st_size > 4096


def test_importing_the_runtime_leaves_out_what_a_first_result_does_not_need():
    code = "import sys, numpy; before = set(sys.modules); import tensoracle.runtime; print(*set(sys.modules) - before)"
    added = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    late = ("asyncio", "concurrent", "numpy.random", ".serving", ".profiling", ".diagnosis", ".commands")
    assert [name for name in added if any(part in name for part in late)] == []


def test_tensorrt_is_imported_at_first_use_and_its_absence_names_the_extras(run_python):
    code = """
        assert not any(name.startswith("tensorrt") for name in sys.modules)
        sys.modules.update(dict.fromkeys(["tensorrt", "tensorrt_rtx", "tensorrt_lean"]))
        for wanted in ("", "lean", "onnx"):
            os.environ["TENSORACLE_BACKEND"] = wanted
            try:
                build_engine(affine, name="a")
            except BackendError as error:
                print(error)
    """
    none, absent, unknown = run_python(code)[0].splitlines()
    assert all(f"[{extra}]" in none for extra in ("tensorrt", "rtx", "lean"))
    assert "install tensoracle-runtime[lean]" in absent
    assert "choose from tensorrt, tensorrt_rtx, tensorrt_lean" in unknown

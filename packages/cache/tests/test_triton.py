"""Model repositories, read with Triton's own schema."""

import importlib.metadata
import importlib.util

import numpy as np
import pytest
from google.protobuf import text_format

from tensoracle.cache.triton_config import model_config
from tensoracle.core import ArgumentError, SampleCheckError, SignatureError
from tensoracle.runtime import Sample


@pytest.fixture(scope="module")
def schema():
    # Importing it through its package would need grpc.
    path = importlib.metadata.distribution("tritonclient").locate_file(
        "tritonclient/grpc/model_config_pb2.py"
    )
    spec = importlib.util.spec_from_file_location("model_config_pb2", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture
def parse(schema):
    return lambda text: text_format.Parse(text, schema.ModelConfig())


@pytest.fixture
def proved(build, verdict):
    """Builds an entry whose rows a Batcher has proved independent."""

    def build_proved(name, **options):
        entry = build(name, **options)
        verdict(entry, True, proofs={"rows": ""})
        return entry

    return build_proved


def header(tensors, *batches):
    """The first tensor is the input. Each of `batches` is a profile's (min, max) for its first axis."""
    io = [
        {"name": name, "input": not index, "dtype": dtype, "shape": shape}
        for index, (name, dtype, shape) in enumerate(tensors)
    ]
    first, *more = [{io[0]["name"]: {"min": [low], "max": [high]}} for low, high in batches] or [{}]
    return {"io": io, "build": {}, "identity": {"inputs": first, "more_profiles": more}}


def test_an_export_holds_the_plan_and_a_config_that_triton_reads(proved, run, tmp_path, parse, schema):
    entry = proved("org/scale")
    done = run("export", "org/scale", "--triton", tmp_path / "models", "--json")
    assert (done.code, done.json()["entries"][0]["version"]) == (0, 1)
    assert "TensorRT-RTX" in done.err
    folder = tmp_path / "models/org_scale"
    assert sorted(path.name for path in folder.rglob("*")) == ["1", "config.pbtxt", "model.plan"]
    plan = (folder / "1/model.plan").read_bytes()
    assert plan[1:4] == b"trt"
    assert plan in entry.path.read_bytes()
    config = parse((folder / "config.pbtxt").read_text())
    assert (config.name, config.platform, config.max_batch_size) == ("org_scale", "tensorrt_plan", 8)
    assert [(one.name, one.data_type, one.dims) for one in (*config.input, *config.output)] == [
        (name, schema.TYPE_FP32, [4]) for name in "xy"
    ]
    assert config.HasField("dynamic_batching")


def test_sizes_from_dims_give_the_batch(proved, cache, tmp_path, parse):
    proved("m", inputs=None, dims={"batch": (1, 2, 24)})
    cache.export_triton(tmp_path)
    assert parse((tmp_path / "m/config.pbtxt").read_text()).max_batch_size == 24


@pytest.mark.parametrize("proofs", [{}, {"rows": "output 'y' differs"}], ids=["unproved", "mixed"])
def test_requests_are_not_batched_without_a_proof(build, verdict, cache, tmp_path, parse, warnings, proofs):
    verdict(build("m"), True, proofs=proofs)
    cache.export_triton(tmp_path)
    config = parse((tmp_path / "m/config.pbtxt").read_text())
    assert (config.max_batch_size, config.input[0].dims) == (0, [-1, 4])
    assert not config.HasField("dynamic_batching")
    assert any("not proved independent" in line for line in warnings())


@pytest.mark.parametrize(("body", "batch"), [("Softmax<axis=1>(x)", 8), ("Softmax<axis=0>(x)", 0)])
def test_a_models_own_answers_decide_whether_it_is_batched(worker, cache, tmp_path, parse, body, batch):
    import onnx.parser

    from tensoracle.runtime import build_engine, from_onnx

    text = f'<ir_version: 9, opset_import: ["" : 19]> g (float[n,4] x) => (float[n,4] y) {{ y = {body} }}'
    build_engine(from_onnx(onnx.parser.parse_model(text)), name="m", dims={"n": (1, 4, 8)})
    cache.export_triton(tmp_path, unchecked=True)
    assert parse((tmp_path / "m/config.pbtxt").read_text()).max_batch_size == batch


def test_a_plan_whose_samples_never_ran_is_exported_only_on_request(build, run, tmp_path):
    ones = np.ones((2, 4), np.float32)
    build("m", samples=[Sample({"x": ones}, {"y": 2 * ones})])
    refused = run("export", "m", "--triton", tmp_path / "models")
    assert refused.code != 0
    assert "--unchecked" in refused.err
    assert not (tmp_path / "models").exists()
    done = run("export", "m", "--triton", tmp_path / "models", "--unchecked")
    assert done.code == 0
    assert "never been checked" in done.err


def test_an_engine_that_updates_a_cache_in_place_is_refused(build, cache, tmp_path):
    def update(network, weights):
        from tensoracle.runtime import trt

        past, new = (
            network.add_input(name, trt.float32, (1, 2, size, 4)) for name, size in [("past", 8), ("new", 1)]
        )
        at = network.add_input("at", trt.int32, (1,))
        network.mark_output(network.add_kv_cache_update(past, new, at, trt.KVCacheMode.LINEAR).get_output(0))

    build("m", graph=update, inputs=None)
    with pytest.raises(SignatureError, match="KV cache"):
        cache.export_triton(tmp_path)


def test_another_export_adds_a_version_and_keeps_edits(proved, cache, tmp_path):
    first = proved("m")
    cache.export_triton(tmp_path, first.key)
    config = tmp_path / "m/config.pbtxt"
    config.write_text(edited := config.read_text() + "version_policy { all {} }\n", newline="\r\n")
    assert cache.export_triton(tmp_path, first.key)[0].version == 1
    (tmp_path / "m/1/model.plan").write_bytes(b"an earlier plan")
    assert cache.export_triton(tmp_path, first.key)[0].plan == tmp_path / "m/2/model.plan"
    wider = proved("m", batch=16)
    with pytest.raises(ArgumentError, match="was not written for this engine"):
        cache.export_triton(tmp_path, wider.key)
    with pytest.raises(ArgumentError, match="would both be the model 'm'"):
        cache.export_triton(tmp_path, "m")
    assert config.read_text() == edited
    assert sorted(path.name for path in config.parent.iterdir()) == ["1", "2", "config.pbtxt"]


def test_plugins_travel_and_a_wrong_engine_does_not(plugin_entry, cache, verdict, tmp_path, caplog):
    library = tmp_path / "plugin.so"
    library.write_bytes(b"a library")
    entry = plugin_entry("m", library)
    cache.export_triton(tmp_path / "models")
    (copy,) = (tmp_path / "models/m").glob("*.so")
    assert copy.read_bytes() == b"a library"
    assert f'plugins="{copy}"' in caplog.text
    verdict(entry, False)
    with pytest.raises(SampleCheckError):
        cache.export_triton(tmp_path / "other")
    assert not (tmp_path / "other").exists()


def test_odd_names_one_value_a_row_and_several_profiles(parse, schema):
    name = 'a "b"\\\né'
    config = parse(
        model_config(
            "m", header([(name, "int64", [-1, -1]), ("y", "bfloat16", [-1])], (1, 4), (5, 9)), joins_rows=True
        )
    )
    assert (config.input[0].name, config.input[0].dims, config.max_batch_size) == (name, [-1], 9)
    assert (config.output[0].data_type, config.output[0].dims) == (schema.TYPE_BF16, [1])
    assert config.output[0].HasField("reshape")
    assert config.instance_group[0].profile == ["0", "1"]
    assert config.parameters["execution_context_allocation_strategy"].string_value == "ON_PROFILE_CHANGE"


@pytest.mark.parametrize(("output", "batches"), [([3], (1, 8)), ([-1], (2, 8))])
def test_triton_does_not_batch_what_cannot_be(parse, output, batches):
    config = parse(
        model_config("m", header([("x", "bool", [-1, 2]), ("y", "int8", output)], batches), joins_rows=True)
    )
    assert (config.max_batch_size, config.input[0].dims, config.output[0].dims) == (0, [-1, 2], output)


@pytest.mark.parametrize(
    ("dtype", "shape", "words"), [("float8_e4m3fn", [2], "no type"), ("int8", [], "scalars")]
)
def test_what_triton_cannot_serve_is_named(dtype, shape, words):
    with pytest.raises(SignatureError, match=f"output 'y'.*{words}"):
        model_config("m", header([("x", "int8", [2]), ("y", dtype, shape)]), joins_rows=True)

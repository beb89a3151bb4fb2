"""Models with the traits of files in public bug reports."""

import logging
import re
import shlex
import textwrap

import numpy as np
import pytest
from onnx_models import decoder, onnx, relative_error, tensoracle, weights, written

from tensoracle.core import ArgumentError, BuildError, MissingFileError
from tensoracle.runtime import (
    Range,
    Sample,
    active_backend,
    build_engine,
    from_onnx,
    load_engine,
    open_engine,
    trt,
)

PASSTHROUGH = "g (float[b,4] x, float[b,2] state) => (float[b,4] y, float[b,2] state) { y = Relu(x) }"
DETERMINANT = 'g (float[4,2,2] x) => (float[4] y) { m = Abs(x)  ["/post/det"] y = Det(m) }'
CONVOLUTION = (
    'g (float["batch",3,"H","W"] x) => (float[?,?,?,?] y) { a = Conv(x, w)  b = Relu(a)  y = Conv(b, w) }'
)
SIDES = {"x": Range((1, 3, 2, 2), (1, 3, 4, 8), (1, 3, 16, 32))}


@pytest.fixture
def rtx():
    if not active_backend().is_rtx:
        pytest.skip("needs TensorRT-RTX")


def unnamed(path, name="?"):
    model = onnx.load(written(path, "g (float[1,3,h,w] x) => (float[1,3,h,w] y) { y = Relu(x) }"))
    for axis in model.graph.input[0].type.tensor_type.shape.dim[2:]:
        axis.dim_param = name
    onnx.save(model, path)
    return path


def test_an_input_that_is_an_output_too_has_its_own_name(tmp_path):
    graph = from_onnx(written(tmp_path / "m.onnx", PASSTHROUGH))
    entry = build_engine(graph, name="m", inputs={"x": (2, 4), "state": (2, 2)})
    for options in ({"dims": {"b": 2}}, {"inputs": {"x": (2, 4), "__state": (2, 2)}}):
        assert build_engine(graph, name="m", no_build=True, **options).key == entry.key
    inputs = {"x": np.ones((2, 4), np.float32), "state": np.ones((2, 2), np.float32)}
    assert build_engine(
        graph, name="m", dims={"b": 2}, samples=[Sample(inputs, {"state": inputs["state"]})], verify=[inputs]
    ).built


@pytest.mark.gpu
def test_an_input_that_is_an_output_too_runs_by_its_own_name(tmp_path):
    engine = open_engine(
        from_onnx(written(tmp_path / "m.onnx", PASSTHROUGH)), name="m", dims={"b": (1, 2, 4)}, verify=True
    )
    assert (list(engine.inputs), list(engine.outputs)) == (["x", "state"], ["y", "state"])
    assert (engine(x=weights(3, 4), state=weights(3, 2))["state"] == weights(3, 2)).all()


@pytest.mark.parametrize("name", ["?", "None", "unk", ""])
def test_axes_with_a_placeholder_for_a_name_are_independent(tmp_path, name):
    graph = from_onnx(unnamed(tmp_path / "m.onnx", name))
    entry = build_engine(graph, name="m", inputs=SIDES)
    network = trt.Builder(active_backend().logger).create_network(
        1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
    )
    _parser = graph(network)
    assert (tuple(network.get_input(0).shape), network.get_input(0).get_dimension_name(3)) == (
        (1, 3, -1, -1),
        None,
    )
    # Only the engines that were wrong get another key.
    assert ("unnamed_axes" in entry.identity["model"]) == bool(name)
    assert "unnamed_axes" not in build_engine(graph, name="m", inputs={"x": (1, 3, 4, 4)}).identity["model"]


@pytest.mark.gpu
def test_axes_named_with_a_question_mark_run_at_different_sizes(tmp_path):
    x = weights(1, 3, 5, 9)
    assert (
        open_engine(from_onnx(unnamed(tmp_path / "m.onnx")), name="m", inputs=SIDES)(x=x)["y"] == x.clip(0)
    ).all()


@pytest.mark.parametrize("dtype", [None, "float16"])
@pytest.mark.usefixtures("rtx")
def test_an_operator_that_the_backend_lacks_is_named_with_its_node_and_the_ways_out(tmp_path, dtype):
    named = written(tmp_path / "a.onnx", DETERMINANT)
    unnamed = written(tmp_path / "b.onnx", DETERMINANT.replace('["/post/det"]', ""))
    for path, words in [(named, "no Det: node '/post/det'"), (unnamed, "no Det: the node that computes 'y'")]:
        with pytest.raises(BuildError, match=rf"(?s){words}.*outputs=.*'m'.*kernels=") as caught:
            build_engine(from_onnx(path, dtype=dtype), name="m")
        assert "Assertion" not in str(caught.value)
        assert build_engine(from_onnx(path, dtype=dtype, outputs=["m"]), name="m", io={"m": None}).built


def test_a_node_that_needs_a_kernel_makes_no_program_if_no_output_needs_it(tmp_path):
    text = "g (float[4,4] x) => (float[4,4] y) { y = Abs(x)  where = NonZero(y) }"
    assert build_engine(from_onnx(written(tmp_path / "m.onnx", text)), name="m").launches == ()


@pytest.mark.parametrize(("shape", "warned"), [("[]", True), ("", False), ("[1]", False)])
def test_an_input_with_no_declared_shape_is_named_in_a_warning(tmp_path, caplog, shape, warned):
    path = written(
        tmp_path / "m.onnx", f"g (float[2] x, float{shape} by) => (float[] y) {{ y = Mul(x, by) }}"
    )
    words = "declares no shape for 'by', and TensorRT takes such an input to be one number"
    assert build_engine(from_onnx(path), name="m").built
    found = [level for _, level, text in caplog.record_tuples if "declares no shape" in text]
    assert (found, words in caplog.text) == ([logging.WARNING] * warned, warned)
    assert (words in tensoracle("inspect", path).out) == warned


@pytest.mark.parametrize(("dtype", "instead"), [("int16", "int32"), ("uint32", "int64")])
def test_an_input_of_a_type_that_tensorrt_lacks_is_named(tmp_path, dtype, instead):
    path = written(tmp_path / "m.onnx", f"g ({dtype}[1,8] pcm) => (float[1,8] y) {{ y = Cast<to=1>(pcm) }}")
    with pytest.raises(
        BuildError, match=f"input 'pcm' is {dtype}, which TensorRT lacks; export the model with {instead}"
    ):
        build_engine(from_onnx(path), name="m")


def test_the_reminder_about_int64_is_logged_as_debugging(tmp_path, caplog):
    caplog.set_level(logging.DEBUG, "tensoracle")
    build_engine(
        from_onnx(written(tmp_path / "m.onnx", "g (int64[2] ids) => (int64[2] y) { y = Abs(ids) }")), name="m"
    )
    assert {level for _, level, text in caplog.record_tuples if "Int64 binding" in text} == {logging.DEBUG}


def test_an_attention_in_fp32_builds(tmp_path):
    text = """<ir_version: 10, opset_import: ["" : 23]>
    g (float[1,2,8,16] q, float[1,2,8,16] k, float[1,2,8,16] v) => (float[1,2,8,16] y) { y = Attention(q, k, v) }"""
    assert build_engine(from_onnx(written(tmp_path / "m.onnx", text)), name="m").built


def quantised(folder, how):
    """Quantises a model wrongly, and then by the recipe in the error. Returns the reference's inputs."""
    quantization = pytest.importorskip("onnxruntime.quantization", reason="onnxruntime is not installed")
    text = "g (float[2,16,8,8] x) => (float[2,10] y) { a = Conv(x, w, b)  r = Relu(a)  f = Flatten(r)  y = MatMul(f, m) }"
    written(folder / "fp32.onnx", text, w=weights(16, 16, 3, 3, scale=0.1), b=weights(16), m=weights(576, 10))
    inputs = {"x": weights(2, 16, 8, 8, scale=1)}

    class Reader(quantization.CalibrationDataReader):
        def __init__(self):
            self.left = [None, inputs]

        def get_next(self):
            return self.left.pop()

    if how == "dynamic":
        quantization.quantize_dynamic("fp32.onnx", "wrong.onnx")
    else:
        quantization.quantize_static(
            "fp32.onnx", "wrong.onnx", Reader(), activation_type=quantization.QuantType[how]
        )
    with pytest.raises(BuildError, match="only symmetric int8") as caught:
        build_engine(from_onnx("wrong.onnx"), name="m")
    assert "DLA" not in str(caught.value)
    exec(
        textwrap.dedent(
            "\n".join(line for line in str(caught.value).splitlines() if line.startswith("    "))
        ),
        {"reader": Reader()},
    )
    return inputs


@pytest.mark.parametrize("how", ["QInt8", "QUInt8", "dynamic"])
def test_an_asymmetric_model_gets_a_recipe_that_builds(tmp_path, monkeypatch, how):
    monkeypatch.chdir(tmp_path)
    quantised(tmp_path, how)
    assert build_engine(from_onnx("int8.onnx"), name="m").built


def test_uint8_with_no_offset_is_not_taken_for_int8(tmp_path):
    text = (
        "g (float[2,16] x) => (float[2,16] y) { q = QuantizeLinear(x, s, z)  y = DequantizeLinear(q, s, z) }"
    )
    with pytest.raises(BuildError, match=r"(?s)quantised to uint8.*quantize_static"):
        build_engine(
            from_onnx(written(tmp_path / "m.onnx", text, s=np.float32(0.1), z=np.uint8(0))), name="m"
        )


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [None, "float16"])
def test_the_int8_recipe_gives_the_models_answers(tmp_path, monkeypatch, dtype):
    monkeypatch.chdir(tmp_path)
    inputs = quantised(tmp_path, "QUInt8")
    found = open_engine(from_onnx("int8.onnx", dtype=dtype), name="m", verify=[inputs])(inputs)["y"]
    error = relative_error(
        found, pytest.importorskip("onnxruntime").InferenceSession("fp32.onnx").run(None, inputs)[0]
    )
    print(f"MEASURED int8 recipe with {dtype}: {error:.2e}")
    assert error < 5e-2


def test_a_model_in_place_of_its_graph_is_told_what_to_call(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = unnamed(tmp_path / "m.onnx")
    for graph, words in [
        ("m.onnx", r"from_onnx\('m.onnx'\)"),
        (onnx.load(path), r"from_onnx\(model\)"),
        ("a.engine", "load_engine"),
    ]:
        with pytest.raises(ArgumentError, match=words):
            build_engine(graph, name="m")
    with pytest.raises(ArgumentError, match=r"from_onnx\('m.onnx'\)"):
        build_engine("m.onnx")
    with pytest.raises(MissingFileError, match=r"load_engine\(name='encoder'\)"):
        load_engine("encoder")
    with pytest.raises(ArgumentError, match=r"open_engine\(from_onnx"):
        load_engine("m.onnx")


MODELS = {
    "a decoder": lambda path: decoder(path, layers=1),
    "a total length": lambda path: written(
        path,
        "g (float[sequence_length] a, float[past_sequence_length] b, float[total_sequence_length] c) => (float[?] y) { j = Concat<axis=0>(a, b)  y = Add(j, c) }",
    ),
    "images": lambda path: written(
        path, CONVOLUTION.replace('3,"H"', '"num_channels","H"'), w=weights(3, 3, 5, 5)
    ),
    "one size only": lambda path: written(
        path, "g (float[b,n] x) => (float[?,?] y) { y = MatMul(x, w) }", w=weights(64, 2)
    ),
    "unnamed axes": unnamed,
    "a passthrough": lambda path: written(path, PASSTHROUGH),
    "an operator that is lacking": lambda path: written(path, DETERMINANT),
}


@pytest.mark.parametrize("model", MODELS)
def test_inspect_prints_a_build_line_that_works(tmp_path, model):
    line = tensoracle("inspect", MODELS[model](tmp_path / "my model.onnx")).out.splitlines()[-1]
    program, *arguments = shlex.split(line)
    assert program == "tensoracle"
    assert tensoracle(*arguments, "--json").json["built"]


@pytest.mark.usefixtures("rtx")
def test_inspect_shows_the_signature_and_what_the_backend_lacks(tmp_path):
    path = written(tmp_path / "m.onnx", DETERMINANT.replace("[4", "[rows"))
    found = tensoracle("inspect", path, "--json").json
    assert found["inputs"] == [{"name": "x", "dtype": "float32", "axes": ["rows", 2, 2]}]
    assert (found["opset"], found["operators"], found["lacking"]) == (
        19,
        {"Abs": 1, "Det": 1},
        ["Det"],
    )
    assert found["build"].endswith("--outputs m --dims rows=1/8/32")
    assert re.search(r"output +y +float32 +\(rows,?\)", tensoracle("inspect", path).out)
    selecting = written(tmp_path / "s.onnx", "g (bool[rows,4] x) => (int64[2,n] y) { y = NonZero(x) }")
    found = tensoracle("inspect", selecting, "--json").json
    assert (found["lacking"], found["build"].endswith("s.onnx --dims rows=1/8/32")) == ([], True)
    audio = written(tmp_path / "a.onnx", "g (int16[8] pcm) => (float[8] y) { y = Cast<to=1>(pcm) }")
    assert tensoracle("inspect", audio, "--json").json["build"] is None
    assert "'pcm' is int16" in tensoracle("inspect", audio).out


def test_inspect_tells_a_scalar_from_a_tensor_with_no_declared_shape(tmp_path):
    text = "g (float[2] x) => (float[] y, float z) { y = Relu(x)  z = ReduceSum<keepdims=0>(x) }"
    path = written(tmp_path / "m.onnx", text)
    assert (
        "output   y  float32  no declared shape\noutput   z  float32  ()" in tensoracle("inspect", path).out
    )
    assert [port["axes"] for port in tensoracle("inspect", path, "--json").json["outputs"]] == [None, []]

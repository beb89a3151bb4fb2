"""The options of from_onnx that ask for a rewrite: their place in the key, and their errors."""

import json

import numpy as np
import pytest
from onnx_models import onnx, scattered, tensoracle, weights, written

from tensoracle.core import ArgumentError, BuildError, _native
from tensoracle.runtime import build_engine, from_onnx

W = weights(16, 16)
HEAD = "g (float[4,16] x) => (float[?,?] y)"
LAYERS = (
    HEAD
    + """{
    ["/body/MatMul"] a = MatMul(x, w)
    ["/body/Softmax"] b = Softmax(a)
    ["/head/0/MatMul"] y = MatMul(b, w)
}"""
)


def test_each_rewrite_is_in_the_key_and_the_command_agrees(tmp_path):
    path = written(tmp_path / "m.onnx", LAYERS, w=W)
    assert "rewrite_versions" not in build_engine(from_onnx(path), name="m").identity["model"]
    for flags, rewrites in [
        ("--fp16", {"dtype": np.float16}),
        ("--bf16", {"dtype": "bfloat16"}),
        (
            "--dtype fp16 --keep-fp32 Softmax,/head/*",
            {"dtype": "float16", "keep_fp32": ["/head/*", "Softmax"]},
        ),
        ("--fp16 --accumulate float32", {"dtype": "float16", "accumulate": "float32"}),
        ("--outputs b", {"outputs": "b"}),
    ]:
        entry = build_engine(from_onnx(path, **rewrites), name="m")
        assert f"model.{list(rewrites)[-1]}" in entry.reason
        assert tensoracle("build", path, *flags.split(), "--no-build", "--json").json["key"] == entry.key


@pytest.mark.parametrize(
    ("rewrites", "words"),
    [
        ({"dtype": "int8"}, "dtype is 'int8'; give 'float16' or 'bfloat16'"),
        ({"accumulate": "float16"}, "give 'float32'"),
        ({"dtype": "float16", "keep_fp32": ["/haed/*"]}, "matches no operator, node or module.*head"),
        ({"outputs": ["/body/Softmax"]}, r"that is a node, whose results are \['b'\]"),
        ({"outputs": ["z"]}, "no such tensor"),
        ({"outputs": []}, "outputs is empty"),
        ({"keep_fp32": 3}, "a list of names"),
    ],
)
def test_a_wrong_rewrite_is_named(tmp_path, rewrites, words):
    with pytest.raises(ArgumentError, match=words):
        build_engine(from_onnx(written(tmp_path / "m.onnx", LAYERS, w=W), **rewrites), name="m")


@pytest.mark.parametrize("in_memory", [False, True])
@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("y = MatMul(x, absent)", "reads 'absent'"),
        ("z = MatMul(x, w)", "nothing computes the output 'y'"),
        ("a = MatMul(x, w)  y = MatMul(a)", "1 of its 2 operands"),
        ("a = Add(x, y)  y = Relu(a)", "cycle"),
        ("y = Relu(x)  y = Neg(x)", "'y' is redeclared"),
        ("y = MatMul(x, short)", "the data of 'short'"),
    ],
)
def test_an_invalid_model_is_refused_with_its_fault(tmp_path, body, words, in_memory):
    path = written(tmp_path / "m.onnx", f"{HEAD} {{ {body} }}", w=W)
    model = onnx.load(path)
    if "short" in body:
        model.graph.initializer.add(name="short", dims=W.shape, data_type=1, raw_data=W.tobytes()[:-4])
        onnx.save(model, path)
    with pytest.raises(BuildError, match=f"not valid: .*{words}"):
        build_engine(from_onnx(model if in_memory else path, dtype="float16"), name="m")


def test_a_model_in_memory_is_known_by_its_content(tmp_path):
    model = onnx.load(written(tmp_path / "m.onnx", LAYERS, w=W))
    graph = from_onnx(model, dtype="float16")
    entry = build_engine(graph, name="m")
    assert build_engine(from_onnx(model, dtype="float16"), name="m", no_build=True).key == entry.key
    model.graph.initializer[0].raw_data = (W * 2).tobytes()
    assert build_engine(from_onnx(model, dtype="float16"), name="m").built
    assert build_engine(graph, name="m").key == entry.key
    copy = graph.path
    del graph
    assert not copy.exists()
    with pytest.raises(ArgumentError, match="give from_onnx the model's path"):
        from_onnx(onnx.load(scattered(tmp_path), load_external_data=False))


@pytest.mark.parametrize(
    ("node", "dtype", "tune", "passes"),
    [
        ("y = Neg(a)", None, False, []),
        ("y = Trilu(a)", None, False, ["name_triangles"]),
        (
            "y = Trilu(a)",
            "float16",
            "fp32_sums",
            ["name_triangles", "change_precision", "accumulate_in_fp32"],
        ),
    ],
)
def test_the_entry_records_the_passes_that_changed_the_model(tmp_path, node, dtype, tune, passes):
    path = written(tmp_path / "m.onnx", f"{HEAD} {{ a = MatMul(x, w)  {node} }}", w=W)
    entry = build_engine(from_onnx(path, dtype=dtype), name="m", tune=tune)
    header = json.loads(_native.open_entry(json.dumps({"path": str(entry.path)})).describe())
    assert header["build"]["notes"]["passes"] == passes
    assert "passes" not in str(entry.identity)


def test_a_files_build_imports_neither_torch_nor_onnxscript(tmp_path, run_python):
    code = """
        sys.modules.update(dict.fromkeys(["torch", "onnxscript"]))
        print(build_engine(from_onnx(path, dtype="float16"), name="m").built)
    """
    assert run_python(code, path=str(written(tmp_path / "m.onnx", LAYERS, w=W)))[0] == "True"


def test_a_hit_needs_no_onnx_library_and_a_miss_names_the_extra(tmp_path, run_python):
    path = written(tmp_path / "m.onnx", LAYERS, w=W)
    build_engine(from_onnx(path, dtype="float16"), name="m", verify=True)
    code = """
        sys.modules.update(dict.fromkeys(["onnx", "onnx_ir", "onnxruntime", "tensoracle.convert"]))
        print(build_engine(from_onnx(path, dtype="float16"), name="m", verify=True).reason)
        try:
            build_engine(from_onnx(path, dtype="bfloat16"), name="m")
        except BackendError as error:
            print(error)
    """
    hit, miss = run_python(code, path=str(path))[0].splitlines()
    assert hit == "hit"
    assert "install tensoracle-runtime[onnx]" in miss

"""Files that TensorRT alone refuses or gets wrong give onnxruntime's answers, at sizes other than the tuned ones."""

import logging

import numpy as np
import pytest
from exported_files import FILES, SCATTERS, File, assert_right, noise, onnxruntime
from onnx_models import onnx, written

from tensoracle.convert.onnx import load_model, reference_session, reform, rewrite
from tensoracle.core import BuildError
from tensoracle.runtime import build_engine, from_onnx, open_engine

BUILT = [
    *(
        "fused layers",
        "bits",
        "sums with an ellipsis",
        "a squeeze behind a test of its axis",
        "a squeeze of all axes",
        "TensorFlow's nearest pixel",
        "an antialiased resize",
    ),
    *(
        "a sequence of parts",
        "a camera's bytes",
        "a real transform",
        "a small scatter that adds",
        "a long sort",
    ),
]
ATTENTIONS = [name for name in FILES if "BERT" in name or "attention" in name or "queries" in name]


def rewritten(path, dtype=None):
    model = load_model(path)
    passes = rewrite(model, dtype=dtype)
    reform(model, "default")
    return model, passes


@pytest.mark.parametrize("name", FILES)
def test_the_graph_that_tensorrt_is_given(tmp_path, name):
    case, path = FILES[name], FILES[name].write(tmp_path)
    model, passes = rewritten(path)
    assert passes
    assert not any(node.domain for node in model.graph.all_nodes())
    with reference_session(model) as run:
        for inputs, expected in case.calls(path):
            assert_right(run(inputs), expected, case.tolerance)
    # The others have operators of the same kinds, or take seconds to build.
    if name in BUILT:
        build_engine(from_onnx(path), name="m", dims=case.dims, verify=False)


def test_a_loop_over_experts_builds_and_says_what_it_costs(tmp_path, caplog):
    nodes = """best = ReduceMax<keepdims=0>(x, last)  mine = Greater(best, one)  at = NonZero(mine)  rows = Transpose(at)
        picked = GatherND(x, rows)  h = MatMul(picked, w)  y = ScatterND<reduction="add">(x, rows, h)"""
    case = File("float[t,8] x", nodes, {"w": noise(8, 8), "last": [1], "one": np.float32(1)})
    build_engine(from_onnx(case.write(tmp_path)), name="m", dims=case.dims, compute_capabilities=[89])
    assert "every expert for every token" in caplog.text


def test_a_large_scatter_becomes_a_program(tmp_path):
    case = SCATTERS["ScatterND add float"]
    entry = build_engine(from_onnx(case.write(tmp_path)), name="m", dims=case.dims, compute_capabilities=[89])
    assert ["scatter_rows" in name for name in entry.launches] == [True]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "dtype"),
    [*((name, None) for name in FILES | SCATTERS), *((name, "float16") for name in ATTENTIONS)],
)
def test_the_engine(tmp_path, name, dtype):
    case = (FILES | SCATTERS)[name]
    path = case.write(tmp_path)
    with open_engine(from_onnx(path, dtype=dtype), name="m", dims=case.dims) as engine:
        for inputs, expected in case.calls(path):
            assert_right(engine(inputs), expected, 2e-2 if dtype else max(case.tolerance, 2e-3))


def test_the_check_makes_up_ids_for_a_fused_table_and_fp16_attention_builds(tmp_path):
    case = FILES["a fused BERT"]
    assert build_engine(from_onnx(case.write(tmp_path), dtype="float16"), name="m", dims=case.dims).built


@pytest.mark.parametrize(
    ("name", "is_kept"),
    [
        ("4-bit weights in fp16", True),
        ("int8 weights with their own scales", True),
        ("4-bit weights", False),
        ("asymmetric 4-bit weights", False),
        ("int8 weights in groups", False),
    ],
)
def test_quantised_weights_stay_so_or_the_caller_is_told(tmp_path, caplog, name, is_kept):
    case = FILES[name]
    with caplog.at_level(logging.WARNING, "tensoracle"):
        entry = build_engine(from_onnx(case.write(tmp_path)), name="m", dims=case.dims, verify=False)
    assert (b"DEQUANTIZE" in entry.path.read_bytes()) == is_kept
    assert ("widened to floats" in caplog.text) != is_kept


@pytest.mark.parametrize("stride", [1, 2])
def test_inner_shapes_from_before_the_inputs_were_edited_are_not_built_in(tmp_path, stride):
    case = File(
        "float[1,8,t,u] x",
        f"""a = Conv<strides=[{stride},{stride}]>(x, w)  b = Transpose<perm=[0,2,3,1]>(a)  c = LayerNormalization(b, s)
        e = Transpose<perm=[0,3,1,2]>(c)  y = Conv(e, w)""",
        {"w": noise(8, 8, 1, 1), "s": noise(8)},
    )
    calls, model = list(case.calls(path := case.write(tmp_path))), onnx.load(path)
    for name, shape in {"a": [1, 8, 4, 4], "b": [1, 4, 4, 8], "c": [1, 4, 4, 8], "e": [1, 8, 4, 4]}.items():
        model.graph.value_info.append(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape))
    onnx.save(model, path)
    with reference_session(rewritten(path, "float16")[0]) as run:
        for inputs, expected in calls:
            assert_right(run(inputs), expected, 1e-2)


def test_true_inner_shapes_are_kept(tmp_path):
    text = '<ir_version: 9, opset_import: ["" : 19]> g (float[b,8] x) => (float y) <float[twice,4] r> {'
    text += "r = Reshape(x, s)  y = ReduceSum<keepdims=0>(r) }"
    assert (
        str(load_model(written(tmp_path / "m.onnx", text, s=[-1, 4])).graph[0].outputs[0].shape)
        == "[twice,4]"
    )


def test_a_file_saved_for_one_cpu_is_refused_with_advice_that_works(tmp_path):
    case = File("float[1,32,8,8] x", "c = Conv(x, w)  y = Relu(c)", {"w": noise(32, 32, 3, 3)})

    def saved(level):
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
        options.optimized_model_filepath, options.log_severity_level = str(tmp_path / f"{level}.onnx"), 3
        onnxruntime.InferenceSession(case.write(tmp_path), options)
        return options.optimized_model_filepath

    with pytest.raises(BuildError, match=r"nchwc.*suits only the CPU.*ORT_ENABLE_EXTENDED"):
        build_engine(from_onnx(saved("ORT_ENABLE_ALL")), name="m")
    assert build_engine(from_onnx(saved("ORT_ENABLE_EXTENDED")), name="m").built


def test_a_foreign_operator_is_not_taken_for_onnxs_of_that_name(tmp_path):
    text = '<ir_version: 9, opset_import: ["" : 19, "acme" : 1]> g (float[4] x) => (float[4] y) { y = acme.Relu(x) }'
    with pytest.raises(BuildError, match=r"no acme\.Relu"):
        build_engine(from_onnx(written(tmp_path / "m.onnx", text)), name="m", verify=False)


def test_a_named_and_an_unnamed_batch_may_both_start_above_one(tmp_path):
    text = '<ir_version: 9, opset_import: ["" : 19]> g (float[rows,3] a, float[?,3] b) => (float[?,3] y) { y = Mul(a, b) }'
    dims = {"rows": (2, 3, 5), "batch": (2, 3, 5)}
    assert build_engine(from_onnx(written(tmp_path / "m.onnx", text)), name="m", dims=dims).built


@pytest.mark.parametrize("dtype", [None, "float16"])
def test_sizes_of_minus_one_and_external_data_with_no_length(tmp_path, dtype):
    case = File(
        "float[b,32] x",
        "h = MatMul(x, w)  y = MatMul(h, v)",
        {"w": noise(32, 32), "v": noise(32, 32, seed=1)},
    )
    model = onnx.load(path := case.write(tmp_path))
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = -1
    onnx.save(model, path, save_as_external_data=True, location="data", size_threshold=0)
    for tensor in model.graph.initializer:
        del tensor.external_data[[entry.key for entry in tensor.external_data].index("length")]
    path.write_bytes(model.SerializeToString())
    assert build_engine(from_onnx(path, dtype=dtype), name="m", dims={"batch": (1, 2, 4)}).built
    np.testing.assert_array_equal(
        load_model(path).graph.initializers["v"].const_value.numpy(), case.constants["v"]
    )

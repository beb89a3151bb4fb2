"""What TensorRT would get wrong in an ONNX graph is repaired or refused, with or without the check."""

import numpy as np
import pytest
from onnx_models import onnx, tensoracle, written
from repaired_models import (
    DOUBLES,
    GRUS,
    LENGTHS,
    OPERATORS,
    STAMPS,
    Case,
    attention,
    by_evaluator,
    gru,
    noise,
    pooling,
    repairs_among,
)

from tensoracle.convert.onnx import load_model, rewrite
from tensoracle.core import BuildError
from tensoracle.runtime import build_engine, from_onnx, trt
from tensoracle.runtime.backend.shape_probe import empty_network
from tensoracle.runtime.graphs.onnx import model as onnx_model


def operators(path, **rewrites):
    model = load_model(path)
    rewrite(model, **rewrites)
    return [node.op_type for node in model.graph.all_nodes()]


@pytest.mark.parametrize("dtype", [None, "float16"])
@pytest.mark.parametrize("name", OPERATORS)
def test_a_repaired_operator_gives_the_sources_answer_and_builds(tmp_path, name, dtype):
    OPERATORS[name].assert_right_without_a_gpu(tmp_path, dtype)


@pytest.mark.parametrize("dtype", [None, "float16"])
@pytest.mark.parametrize("name", GRUS)
def test_a_gru_is_written_out(tmp_path, name, dtype):
    GRUS[name].assert_right_without_a_gpu(tmp_path, dtype)
    assert "GRU" not in operators(GRUS[name].write(tmp_path))


@pytest.mark.parametrize(
    "case",
    [
        gru(
            None,
            ', activations=["HardSigmoid","Relu"], activation_alpha=[0.3], activation_beta=[0.4], clip=1.5',
        ),
        gru(4, rest=", lengths", lengths=np.minimum(LENGTHS, 4)),
        gru(None, opset=7),
        gru(None, ', direction="reverse"', ", lengths", opset=12, lengths=LENGTHS),
    ],
    ids=["other activations", "short with lengths", "operator set 7", "operator set 12"],
)
def test_a_grus_rarer_forms(tmp_path, case):
    case.assert_right_without_a_gpu(tmp_path)


def test_a_gru_that_cannot_be_written_out_is_refused_by_name(tmp_path):
    case = gru(3, ', activations=["Sigmoid","Affine"]')
    with pytest.raises(
        BuildError,
        match=r"the GRU that computes 'y' .* its activation is Affine. Export the model with one of",
    ):
        build_engine(from_onnx(case.write(tmp_path)), name="m", dims=case.dims, verify=False)


@pytest.mark.parametrize("operator", ["MaxPool<", "AveragePool<", "AveragePool<count_include_pad=1,"])
def test_a_pooling_in_ceil_mode_is_right_at_every_size(tmp_path, operator):
    for side in range(2, 9):
        node = operator + "ceil_mode=1, kernel_shape=[2,3], strides=[2,3], pads=[1,1,1,1]>"
        pooling(node, side, side + 1).assert_right_without_a_gpu(tmp_path)


def test_tensorrt_is_told_which_triangle_through_the_callers_own_function(tmp_path):
    _builder, network = empty_network()
    _parser = from_onnx(OPERATORS["an upper triangle"].write(tmp_path))(network)
    comparisons = set()
    for layer in map(network.get_layer, range(network.num_layers)):
        if layer.type == trt.LayerType.ELEMENTWISE:
            layer.__class__ = trt.IElementWiseLayer
            comparisons.add(layer.op.name)
    # An element stays if its row is less than its column.
    assert comparisons & {"LESS", "GREATER"} == {"LESS"}


def test_a_subgraph_is_repaired_too(tmp_path):
    text = """g (float[1,1,2,2] x, bool c) => (float[1,1,?,?] y) { y = If(c) <
        then_branch = a () => (float[1,1,?,?] p) { p = MaxPool<ceil_mode=1, kernel_shape=[1,1], strides=[2,2]>(x) },
        else_branch = b () => (float[1,1,1,1] q) { q = GlobalMaxPool(x) }> }"""
    Case(text, {"x": noise(1, 1, 2, 2), "c": np.array(True)}, opset=22).assert_right_without_a_gpu(tmp_path)


def test_a_where_that_is_not_the_masks_own_does_not_stand_for_it(tmp_path):
    case = OPERATORS["a query that sees no key"]
    text = case.text.replace(
        "y = Attention(q, k, v, m)", "a = Attention(q, k, v, m)  c = Less(q, zero)  y = Where(c, a, zero)"
    )
    other = Case(text, case.inputs, {"zero": np.array(0, "f4")}, dims=case.dims, opset=23)
    by_evaluator(other).assert_right_without_a_gpu(tmp_path, "float16")


def test_an_operator_that_the_backend_lacks_is_written_out_and_inspect_knows(tmp_path):
    text = (
        "g (float[3,5] x, int64[3] t) => (float y) { y = NegativeLogLikelihoodLoss<ignore_index=-100>(x, t) }"
    )
    case = Case(text, {"x": noise(3, 5), "t": np.array([4, -100, 0])})
    case.assert_right_without_a_gpu(tmp_path)
    found = tensoracle("inspect", case.write(tmp_path), "--json").json
    assert (found["lacking"], "--outputs" in found["build"]) == ([], False)


def test_keep_fp32_names_a_node_that_a_repair_has_replaced(tmp_path):
    for pattern in ("GRU", "y"):
        model = load_model(GRUS["as PyTorch's"].write(tmp_path))
        rewrite(model, dtype="float16", keep_fp32=[pattern])
        products = [node for node in model.graph.all_nodes() if node.op_type == "MatMul"]
        assert {node.outputs[0].dtype.name for node in products} == {"FLOAT"}


@pytest.mark.parametrize(("dtype", "stays"), [("float16", True), (None, False)])
def test_a_plain_attention_stays_one_node_in_16_bits_only(tmp_path, dtype, stays):
    model = load_model(attention(attributes="<is_causal=1>").write(tmp_path))
    assert repairs_among(rewrite(model, dtype=dtype)) == ([] if stays else ["write_out_fp32_attention"])
    assert ("Attention" in [node.op_type for node in model.graph]) == stays


@pytest.mark.parametrize(
    "nodes",
    [
        "m = MatMul(x, x)  y = MaxPool<ceil_mode=1, kernel_shape=[3,3], strides=[2,2]>(m)",
        "y = Trilu<upper=0>(x)",
        "unused = RandomNormalLike(x)  wide = Cast<to=11>(x)  square = Mul(wide, wide)  y = Neg(x)",
        "n = RandomNormalLike(x)  s = Shape(n)  y = Reshape(x, s)",
    ],
    ids=["a common pooling", "a lower triangle", "dead nodes", "the shape of a draw"],
)
def test_a_file_that_needs_no_repair_is_parsed_as_it_is(tmp_path, monkeypatch, nodes):
    path = written(tmp_path / "m.onnx", f"g (float[1,1,8,8] x) => (float[1,1,?,?] y) {{ {nodes} }}")
    parsed, parse = [], onnx_model.parse_model
    monkeypatch.setattr(onnx_model, "parse_model", lambda *given: parsed.append(given[1]) or parse(*given))
    assert build_engine(from_onnx(path), name="m").built
    assert parsed == [path]


def test_a_size_of_minus_one_varies(tmp_path):
    model = onnx.load(
        written(tmp_path / "m.onnx", "g (int64[b] i) => (float[b,4] y) { y = Gather(t, i) }", t=noise(9, 4))
    )
    for port in (*model.graph.input, *model.graph.output):
        port.type.tensor_type.shape.dim[0].dim_value = -1
    onnx.save(model, tmp_path / "m.onnx")
    assert build_engine(
        from_onnx(tmp_path / "m.onnx", dtype="float16"), name="m", dims={"batch": (1, 2, 4)}
    ).built


@pytest.mark.parametrize(
    ("nodes", "operator"),
    [
        ('["/noise"] n = RandomUniformLike(x)', "RandomUniformLike"),
        ('["/noise"] n = RandomNormal<shape=[2,4]>()', "RandomNormal"),
        ('["/noise"] n = Bernoulli(x)', "Bernoulli"),
        ('["/noise"] m = Multinomial<sample_size=4>(x)  n = Cast<to=1>(m)', "Multinomial"),
        ('["/noise"] n = Dropout(x, half, yes)', "Dropout"),
        (
            """n = If(yes) <then_branch = a () => (float[2,4] p) { ["/noise"] p = RandomNormalLike(x) },
                else_branch = b () => (float[2,4] q) { q = Neg(x) }>""",
            "RandomNormalLike",
        ),
    ],
)
def test_a_random_draw_is_refused(tmp_path, nodes, operator):
    text = f"g (float[2,4] x) => (float[2,4] y) {{ {nodes}  y = Add(x, n) }}"
    path = written(tmp_path / "m.onnx", text, half=np.float32(0.5), yes=True)
    with pytest.raises(BuildError, match=f"the {operator} node '/noise' draws random numbers") as caught:
        build_engine(from_onnx(path), name="m", verify=False)
    assert caught.value.kind == "random"


def test_a_dropout_that_drops_nothing_is_no_draw(tmp_path):
    text = "g (float[2,4] x) => (float[2,4] y) { y = Dropout(x, none, yes) }"
    case = Case(text, {"x": noise(2, 4)}, {"none": np.float32(0), "yes": True}, [noise(2, 4)])
    case.assert_right_without_a_gpu(tmp_path)


@pytest.mark.parametrize("name", DOUBLES)
def test_float64_that_loses_nothing_just_works(tmp_path, name):
    DOUBLES[name].assert_right_without_a_gpu(tmp_path)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("(double[4] t) => (double[4] y) { y = Sub(t, start) }", "the Sub that computes 'y'"),
        (
            "(int64[4] t) => (float[4] y) { d = Cast<to=11>(t)  s = Sub(d, start)  y = Cast<to=1>(s) }",
            "the Sub",
        ),
        ("(int64[4] t) => (bool[4] y) { d = Cast<to=11>(t)  y = Less(d, start) }", "the Less"),
        ("(double[4] t) => (int64[4] y) { y = Cast<to=7>(t) }", "the Cast"),
        ("(double[4] t) => (double[4] y) { y = Neg(t) }", "the output 'y' is float64"),
        (
            "(float[b] x) => (float[4] y) { s = Shape(x)  d = Cast<to=11>(s)  e = Add(d, start)  y = Cast<to=1>(e) }",
            "the Add",
        ),
    ],
)
def test_float64_work_on_the_inputs_needs_a_dtype(tmp_path, text, words):
    path = written(tmp_path / "m.onnx", f"g {text}", start=STAMPS)
    options = {"name": "m", "verify": False, "dims": {"b": (1, 2, 4)} if "[b]" in text else None}
    with pytest.raises(BuildError, match=f"{words}.*no float64.*dtype='float32'") as caught:
        build_engine(from_onnx(path), **options)
    assert caught.value.kind == "float64"
    assert build_engine(from_onnx(path, dtype="float32"), **options).built


def test_with_a_dtype_float64_products_are_computed_in_it(tmp_path):
    path = written(
        tmp_path / "m.onnx", "g (double[2,4] x) => (double[2,4] y) { y = MatMul(x, w) }", w=np.eye(4)
    )
    model = load_model(path)
    rewrite(model, dtype="float16")
    assert [node.outputs[0].dtype.name for node in model.graph if node.op_type == "MatMul"] == ["FLOAT16"]
    with pytest.raises(BuildError, match="no float64"):
        rewrite(load_model(path), default_dtype="float16")

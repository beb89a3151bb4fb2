"""The rewrites, run by ONNX's reference evaluator, which computes in each tensor's own type and so does overflow."""

import numpy as np
import pytest
from onnx_models import onnx, relative_error, scattered, weights, written

from tensoracle.runtime import build_engine, from_onnx

convert = pytest.importorskip("tensoracle.convert.onnx", reason="tensoracle-convert[onnx] is not installed")
reference = pytest.importorskip("onnx.reference", reason="onnx is not installed")

X, W = weights(4, 16, scale=1, seed=1), weights(16, 16)
LOWEST = np.finfo(np.float32).min
HEAD = "g (float[4,16] x) => (float[?,?] y)"
LAYERS = (
    HEAD
    + """{
    ["/body/MatMul"] a = MatMul(x, w)
    ["/body/Softmax"] b = Softmax(a)
    ["/head/0/MatMul"] y = MatMul(b, w)
}"""
)


def rewritten(path, accumulate=None, **rewrites):
    model = convert.load_model(path)
    convert.rewrite(model, **rewrites)
    convert.reform(model, "as_written", accumulate=accumulate)
    (path.parent / "out").mkdir(exist_ok=True)
    result = onnx.load(convert.save_model(model, path.parent / "out"))
    return onnx.shape_inference.infer_shapes(result, check_type=True, strict_mode=True)


def run(model, inputs):
    with np.errstate(all="ignore"):
        return reference.ReferenceEvaluator(model).run(None, inputs)[0]


def types(graph, operator):
    """Those of the operator's results, in subgraphs too."""
    known = {info.name: info.type.tensor_type.elem_type for info in (*graph.value_info, *graph.output)}
    found = [
        onnx.TensorProto.DataType.Name(known[node.output[0]])
        for node in graph.node
        if node.op_type == operator
    ]
    inner = (attribute.g for node in graph.node for attribute in node.attribute if attribute.HasField("g"))
    return found + [name for subgraph in inner for name in types(subgraph, operator)]


def agrees(path, inputs=None, limit=5e-3, **rewrites):
    """The rewritten model, once it has given the original's answer and TensorRT has built it."""
    inputs, rewrites = inputs or {"x": X}, {"dtype": "float16"} | rewrites
    model = rewritten(path, **rewrites)
    found, expected = run(model, inputs), run(onnx.load(path), inputs)
    assert found.dtype == expected.dtype
    assert relative_error(found, expected) < limit
    assert build_engine(from_onnx(path, **rewrites), name="m").built
    return model.graph


@pytest.mark.parametrize(("dtype", "limit"), [("float16", 5e-3), ("bfloat16", 3e-2)])
def test_products_are_in_16_bits_and_the_ends_keep_their_types(tmp_path, dtype, limit):
    graph = agrees(written(tmp_path / "m.onnx", LAYERS, w=W), dtype=dtype, limit=limit)
    assert types(graph, "MatMul") + types(graph, "Softmax") == [dtype.upper()] * 3
    assert [(one.name, one.type.tensor_type.elem_type) for one in (*graph.input, *graph.output)] == [
        ("x", 1),
        ("y", 1),
    ]
    assert [len(tensor.raw_data) for tensor in graph.initializer] == [W.nbytes // 2]


def test_subgraphs_and_functions_are_covered(tmp_path):
    text = """<ir_version: 9, opset_import: ["" : 19, "local" : 1]>
    g (float[4,16] x, bool c) => (float[4,16] y) {
        a = local.Layer(x, w)
        b = If(c) <then_branch = t () => (float[4,16] p) { p = MatMul(a, w) }, else_branch = e () => (float[4,16] q) { q = Neg(a) }>
        y = Loop(turns, always, b) <body = l (int64 i, bool go, float[4,16] s) => (bool on, float[4,16] next) {
            on = Identity(go)
            m = MatMul(s, w)
            next = Add(m, a)
        }>
    }
    <domain: "local", opset_import: ["" : 19]> Layer (i, k) => (o) { o = MatMul(i, k) }"""
    path = written(tmp_path / "m.onnx", text, w=W, turns=np.array(3), always=np.array(True))
    assert types(agrees(path, {"x": X, "c": np.array(True)}), "MatMul") == ["FLOAT16"] * 3


def test_external_data_is_read_wherever_it_is_and_through_links(tmp_path):
    (tmp_path / "blobs").mkdir()
    (tmp_path / "snapshot").mkdir()
    scattered(tmp_path / "blobs")
    for file in (tmp_path / "blobs").iterdir():
        (tmp_path / "snapshot" / file.name).symlink_to(file)
    path = tmp_path / "snapshot/scattered.onnx"
    assert (run(rewritten(path, dtype="float16"), {"x": np.ones((2, 64), np.float32)}) == 17).all()
    assert build_engine(from_onnx(path, dtype="float16"), name="m", verify=True).built


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    "masking",
    [
        "f = Cast<to=1>(hidden)  m = Mul(f, lowest)  s = Add(a, m)",
        "s = Where(hidden, lowest, a)",
        "n = Shape(a)  f = ConstantOfShape<value=float[1] {-3.4e38}>(n)  m = Where(hidden, f, zero)  s = Add(a, m)",
        "m = Where(hidden, lowest, zero)  same = Equal(m, lowest)  s = Where(same, lowest, a)",
    ],
)
def test_a_masks_lowest_value_makes_no_nan_and_keeps_the_softmax_in_16_bits(tmp_path, masking, dtype):
    text = f"g (float[4,16] x, bool[4,16] hidden) => (float[4,16] y) {{ a = MatMul(x, w)  {masking}  y = Softmax(s) }}"
    hidden = np.arange(16) >= np.array([[0], [3], [9], [16]])
    path = written(tmp_path / "m.onnx", text, w=W, lowest=LOWEST, zero=np.float32(0))
    assert types(agrees(path, {"x": X, "hidden": hidden}, 2e-2, dtype=dtype), "Softmax") == [dtype.upper()]


@pytest.mark.parametrize(
    ("rest", "constant"),
    [
        pytest.param("b = Less(a, zero)  y = Where(b, k, a)", LOWEST, id="a sentinel in the output"),
        pytest.param("b = Mul(a, k)  c = Relu(b)  y = Div(c, k)", 1e6, id="a large scale"),
        pytest.param("b = Add(a, a)  c = Mul(b, k)  y = Softmax(c)", 1e10, id="a temperature"),
        pytest.param("b = Mul(a, zero)  c = Add(b, k)  y = Div(k, c)", 1e-12, id="an epsilon"),
        pytest.param(
            "b = Mul(a, k)  p = Pow(b, two)  m = ReduceMean(p, last)  r = Sqrt(m)  y = Div(b, r)",
            1e3,
            id="an RMS norm",
        ),
        pytest.param(
            "b = Mul(a, k)  p = Mul(b, b)  m = ReduceSum(p, last)  r = Sqrt(m)  i = Reciprocal(r)  y = Mul(b, i)",
            1e3,
            id="an L2 norm",
        ),
        pytest.param(
            "b = Add(a, k)  e = Exp(b)  s = ReduceSum(e, last)  y = Div(e, s)", 12, id="a softmax by hand"
        ),
    ],
)
def test_what_does_not_fit_stays_in_fp32(tmp_path, rest, constant):
    constants = {
        "k": np.float32(constant),
        "zero": np.float32(0),
        "two": np.float32(2),
        "last": np.array([-1]),
    }
    path = written(tmp_path / "m.onnx", f"{HEAD} {{ a = MatMul(x, w)  {rest} }}", w=W, **constants)
    assert types(agrees(path, limit=1e-2), "MatMul") == ["FLOAT16"]


@pytest.mark.parametrize("scale", [1e6, 1e-8])
def test_a_product_whose_weights_do_not_fit_stays_in_fp32_until_a_normalisation(tmp_path, scale):
    text = (
        f"{HEAD} {{ a = MatMul(x, odd)  n = LayerNormalization<epsilon=1e-30>(a, ones)  y = MatMul(n, w) }}"
    )
    path = written(tmp_path / "m.onnx", text, w=W, odd=W * np.float32(scale), ones=np.ones(16, np.float32))
    assert types(agrees(path), "MatMul") == ["FLOAT", "FLOAT16"]


def test_positions_keep_their_digits_up_to_their_sine(tmp_path):
    text = """g (float[4,16] x, int64[4,1] at) => (float[4,16] y) {
        p = Cast<to=1>(at)  angles = MatMul(p, rates)  s = Sin(angles)  a = MatMul(x, w)  y = Mul(a, s) }"""
    path = written(tmp_path / "m.onnx", text, w=W, rates=np.linspace(0.1, 1, 16, dtype=np.float32)[None])
    assert types(agrees(path, {"x": X, "at": np.array([[1], [2049], [30001], [70001]])}), "Mul") == [
        "FLOAT16"
    ]


def test_an_operand_of_a_fixed_type_keeps_it(tmp_path):
    text = 'g (float[1,1,4,16] x) => (float[?,?,?,?] y) { a = MatMul(x, w)  y = Resize(a, "", scales) }'
    path = written(tmp_path / "m.onnx", text, w=W, scales=np.array([1, 1, 2, 2], np.float32))
    assert types(agrees(path, {"x": X[None, None]}), "Resize") == ["FLOAT16"]


def test_an_operator_with_no_bfloat16_kernel_stays_in_fp32(tmp_path):
    text = "g (float[1,4,4,4] x) => (float[?,?,?,?] y) { a = ConvTranspose(x, w)  b = HardSwish(a)  y = Mish(b) }"
    assert build_engine(
        from_onnx(written(tmp_path / "m.onnx", text, w=weights(4, 4, 2, 2)), dtype="bfloat16"), name="m"
    ).built


def test_a_custom_operator_keeps_its_types_and_what_follows_it_is_converted(tmp_path):
    text = (
        '<ir_version: 9, opset_import: ["" : 19, "mine" : 1]>'
        + HEAD
        + "{ a = MatMul(x, w)  b = mine.Op(a)  y = MatMul(b, w) }"
    )
    model = convert.load_model(written(tmp_path / "m.onnx", text, w=W))
    convert.rewrite(model, dtype="float16")
    steps = [node.attributes["to"].value if node.op_type == "Cast" else node.op_type for node in model.graph]
    assert steps == [10, "MatMul", 1, "Op", 10, "MatMul", 1]


@pytest.mark.parametrize(
    ("patterns", "expected"),
    [
        (["Softmax"], ["FLOAT16", "FLOAT16", "FLOAT"]),
        (["/head/*"], ["FLOAT16", "FLOAT", "FLOAT16"]),
        (["head"], ["FLOAT16", "FLOAT", "FLOAT16"]),
        (["MatMul", "Conv"], ["FLOAT", "FLOAT", "FLOAT"]),
    ],
)
def test_keep_fp32_takes_operators_and_patterns(tmp_path, patterns, expected):
    graph = agrees(written(tmp_path / "m.onnx", LAYERS, w=W), keep_fp32=patterns)
    assert types(graph, "MatMul") + types(graph, "Softmax") == expected


def test_accumulate_puts_casts_around_products_and_the_weights_stay_small(tmp_path, caplog):
    big = weights(1024, 1024)
    path = written(
        tmp_path / "m.onnx",
        "g (float[4,1024] x) => (float[4,1024] y) { a = MatMul(x, w)  y = Relu(a) }",
        w=big,
    )
    graph = agrees(path, {"x": big[:4]}, accumulate="float32")
    assert (types(graph, "MatMul"), types(graph, "Relu")) == (["FLOAT"], ["FLOAT16"])
    assert "TF32" not in caplog.text
    sizes = [
        build_engine(from_onnx(path, dtype="float16", accumulate=how), name="m").size
        for how in (None, "float32")
    ]
    assert sizes[1] < sizes[0] + big.nbytes / 4


@pytest.mark.network
def test_minilm_in_fp16_agrees_with_its_fp32_self_in_half_the_bytes(tmp_path):
    hub = pytest.importorskip("huggingface_hub", reason="huggingface_hub is not installed")
    onnxruntime = pytest.importorskip("onnxruntime", reason="onnxruntime is not installed")
    path = from_onnx(hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")).path
    model = convert.load_model(path)
    convert.rewrite(model, dtype="float16")
    ids = np.random.default_rng(0).integers(1000, 20000, (3, 24))
    mask = (np.arange(24) < np.array([[24], [9], [2]])).astype(np.int64)
    inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
    found, expected = (
        onnxruntime.InferenceSession(file).run(None, inputs)[0]
        for file in (convert.save_model(model, tmp_path), path)
    )
    assert 1e-5 < relative_error(found, expected) < 5e-3
    dims = {"batch_size": (1, 8, 16), "sequence_length": (1, 64, 128)}
    half, full = (
        build_engine(from_onnx(path, dtype=dtype), name="m", dims=dims, tf32=True).size
        for dtype in ("float16", None)
    )
    assert 0.48 < half / full < 0.54

"""The forms of a 16-bit graph. onnxruntime tells whether each computes what the fp32 model does."""

import math

import numpy as np
import onnx.reference
import onnx_ir as ir
import pytest
from formed_models import checked_form, count
from onnx_models import relative_error, weights, written

from tensoracle.convert.onnx import Target, cut_at, load_model, reference_session, reform, rewrite
from tensoracle.runtime import Buckets, build_engine, from_onnx, open_engine
from tensoracle.runtime.graphs.onnx.forms import FORMS

pytest.importorskip("onnxruntime", reason="onnxruntime is not installed")

WIDTH = 64
X = weights(3, 5, WIDTH, scale=1) + 2
SEES = np.tril(np.ones((3, 1, 5, 5), bool))
SEES[1, :, :, :2] = False
CONSTANTS = {
    **{f"w{name}": weights(WIDTH, WIDTH, seed=seed) for seed, name in enumerate("qkvo")},
    **{f"b{name}": weights(WIDTH, scale=0.5, seed=seed) for seed, name in enumerate("qkvo", 4)},
    "wide": weights(WIDTH, 3 * WIDTH),
    "bwide": weights(3 * WIDTH, scale=0.5),
    "gain": 1 + weights(WIDTH, scale=0.3, seed=8),
    "shift": weights(WIDTH, scale=0.3, seed=9),
    "heads": np.array([0, 0, 2, 32]),
    "packed": np.array([0, 0, 3, 2, 32]),
    "interleaved": np.array([0, 0, 2, 96]),
    "joined": np.array([0, 0, WIDTH]),
    "zero": np.float32(0),
    "last": np.array([-1]),
    **{name: np.array(number) for number, name in enumerate(("first", "second", "third"))},
}
NORMALISED = "n = LayerNormalization(x, gain, shift)"
SEPARATE = " ".join(
    f"{p}0 = MatMul(n, w{p})  {p}1 = Add({p}0, b{p})  {p}2 = Reshape({p}1, heads)  {p} = Transpose<perm=[0,2,1,3]>({p}2)"
    for p in "qkv"
)
WIDE = "p0 = MatMul(n, wide)  p1 = Add(bwide, p0)"
PACKED = f"""{WIDE}  p2 = Reshape(p1, packed)  p3 = Transpose<perm=[2,0,3,1,4]>(p2)
    q = Gather(p3, first)  k = Gather(p3, second)  v = Gather(p3, third)"""
INTERLEAVED = f"""{WIDE}  p2 = Reshape(p1, interleaved)  p3 = Transpose<perm=[0,2,1,3]>(p2)
    v, q, k = Split<axis=3, num_outputs=3>(p3)"""
MASKED = """a0 = Attention(q, k, v, sees)  s0 = Cast<to=6>(sees)  s1 = ReduceMax(s0, last)  s2 = Cast<to=9>(s1)
    a = Where(s2, a0, zero)"""
PLAIN = "a = Attention<scale=0.3>(q, k, v)"
WRITTEN = """t = Transpose<perm=[0,1,3,2]>(k)  s0 = MatMul(q, t)  root = Constant<value=float {5.0}>()
    s1 = Div(s0, root)  s2 = Softmax<axis=-1>(s1)  a = MatMul(s2, v)"""


def block(folder, *, before=NORMALISED, projections=SEPARATE, attention=MASKED, outputs="", **changed):
    text = f"""<ir_version: 10, opset_import: ["" : 23]>
    g (float[batch,length,64] x, bool[batch,1,length,length] sees) => (float[batch,length,64] y {outputs}) {{
        {before}  {projections}  {attention}
        m0 = Transpose<perm=[0,2,1,3]>(a)  m1 = Reshape(m0, joined)  o0 = MatMul(m1, wo)  o1 = Add(o0, bo)
        y = Add(o1, n)
    }}"""
    return written(folder / "block.onnx", text, **CONSTANTS | changed)


def formed(path, form="default", inputs=None, **rewrites):
    return checked_form(path, inputs or {"x": X, "sees": SEES}, form, **rewrites)


def biases_of(model):
    additions = (node for node in model.graph if node.op_type == "Add")
    return sum(any(value.is_initializer() for value in node.inputs) for node in additions)


@pytest.mark.parametrize(
    "attention",
    [MASKED, PLAIN, WRITTEN, "a = Attention<is_causal=1>(q, k, v)"],
    ids=["masked", "plain", "written", "causal"],
)
@pytest.mark.parametrize(
    "projections", [SEPARATE, PACKED, INTERLEAVED], ids=["separate", "packed", "interleaved"]
)
def test_however_heads_are_cut_only_the_outputs_bias_is_left(tmp_path, projections, attention):
    model = formed(block(tmp_path, projections=projections, attention=attention))
    assert biases_of(model) == 1
    assert "Attention" not in {node.op_type for node in model.graph}


@pytest.mark.parametrize(
    "changes",
    [
        {"before": "n = Mul(x, gain)"},
        {"before": "n0 = LayerNormalization(x, gain, shift)  n = Relu(n0)"},
        {
            "before": "n0 = LayerNormalization(x, gain, shift)  n = Gather<axis=2>(n0, one)",
            "one": np.arange(64) // 2,
        },
        {"outputs": ", float[batch,2,length,32] k"},
        {"bv": CONSTANTS["bv"] * 100},
        {"wk": CONSTANTS["wk"] / 500, "gain": CONSTANTS["gain"] / 500},
    ],
    ids=["no normalisation", "an activation", "moved columns", "a cache", "a huge bias", "tiny weights"],
)
def test_biases_stay_where_weights_cannot_stand_for_them(tmp_path, changes):
    assert biases_of(formed(block(tmp_path, **changes))) == 4


@pytest.mark.parametrize(
    "attention",
    [
        "a = Attention(q, k, v, sees)",
        "bias = Where(sees, zero, never)  a = Attention(q, k, v, bias)",
        "ever = ReduceMax(sees, queries)  all = Or(ever, blank)  a = Attention<is_causal=1>(q, k, v, all)",
    ],
    ids=["boolean", "infinite", "causal"],
)
def test_a_query_that_may_see_no_key_gets_zeros(tmp_path, attention):
    path = block(
        tmp_path,
        before=f"{NORMALISED}  blank = Xor(sees, sees)",
        attention=attention,
        never=np.float32(-np.inf),
        queries=np.array([2]),
    )
    assert "Attention" not in {node.op_type for node in formed(path).graph}


@pytest.mark.parametrize(
    ("bias", "searches"),
    [
        ("bias = MatMul(q, turned)", 0),
        ("s = MatMul(q, turned)  bias = Where(sees, s, never)", 1),
        ("s = MatMul(q, turned)  e = Abs(s)  bias = Log(e)", 1),
        ("m = Where(sees, zero, lowest)  s = MatMul(q, turned)  bias = Add(s, m)", 1),
    ],
    ids=["a product", "a mask", "a logarithm", "a mask's level"],
)
def test_only_a_bias_that_can_be_infinite_is_searched_for_masked_rows(tmp_path, bias, searches):
    attention = f"turned = Transpose<perm=[0,1,3,2]>(k)  {bias}  a = Attention(q, k, v, bias)"
    path = block(tmp_path, attention=attention, never=np.float32(-np.inf), lowest=np.float32(-1e4))
    model = load_model(path)
    rewrite(model, dtype="float16")
    assert ("trust_finite_biases" not in reform(model, "default")) == searches


@pytest.mark.parametrize(("length", "kept"), [(256, 0), (2048, 1)])
def test_a_long_causal_attention_keeps_its_flag(tmp_path, length, kept):
    model = load_model(block(tmp_path, attention="a = Attention<is_causal=1>(q, k, v)"))
    rewrite(model, dtype="float16")
    reform(model, "default", target=Target(usual={"x": (128, length, WIDTH)}))
    assert count(model, "Attention") == kept


def test_rows_may_be_moved_after_their_normalisation(tmp_path):
    before = """n0 = LayerNormalization(x, gain, shift)  back = Constant<value=int64[1] {-99}>()
        axis = Constant<value=int64[1] {1}>()  n = Slice(n0, last, back, axis, last)"""
    path = block(tmp_path, before=before, attention=PLAIN)
    assert biases_of(formed(path)) == 1


def test_keys_and_values_may_be_shared_by_heads(tmp_path):
    shared = {f"{kind}{name}": CONSTANTS[f"{kind}{name}"][..., :32] for kind in "wb" for name in "kv"}
    model = formed(block(tmp_path, heads=np.array([0, 0, -1, 16]), **shared))
    assert "Attention" not in {node.op_type for node in model.graph}


def test_the_query_may_be_one_token_of_a_long_sequence(tmp_path):
    picked = "far = Gather<axis=1>(q1, twentieth)  one = Unsqueeze(far, tokens)  q2 = Reshape(one, heads)"
    projections = SEPARATE.replace("q2 = Reshape(q1, heads)", picked)
    path = block(
        tmp_path, projections=projections, attention=WRITTEN, twentieth=np.array(20), tokens=np.array([1])
    )
    inputs = {"x": weights(3, 25, WIDTH, scale=1), "sees": np.ones((3, 1, 25, 25), bool)}
    assert biases_of(formed(path, inputs=inputs)) == 4


def test_scaled_scores_that_are_an_output_keep_their_name(tmp_path):
    model = load_model(block(tmp_path, attention=WRITTEN))
    rewrite(model, dtype="float16")
    # As in a model that is 16-bit from the start, where no cast stands before an output.
    cut_at(model, ["y", "s1"])
    reform(model, "default")
    assert [value.name for value in model.graph.outputs] == ["y", "s1"]


def test_patches_with_no_bias_and_no_class_token_keep_their_order(tmp_path):
    text = f"""<ir_version: 10, opset_import: ["" : 23]>
    g (float[batch,3,8,8] image) => (float[batch,4,64] y) {{
        c = Conv<strides=[4,4]>(image, patch)  f = Reshape(c, flat)  x = Transpose<perm=[0,2,1]>(f)
        {NORMALISED}  {SEPARATE}  {PLAIN}
        m0 = Transpose<perm=[0,2,1,3]>(a)  m1 = Reshape(m0, joined)  y = MatMul(m1, wo)
    }}"""
    constants = CONSTANTS | {"patch": weights(WIDTH, 3, 4, 4), "flat": np.array([0, 0, 4])}
    model = formed(written(tmp_path / "m.onnx", text, **constants), inputs={"image": weights(3, 3, 8, 8)})
    assert "Conv" not in {node.op_type for node in model.graph}


def test_what_stays_in_fp32_keeps_its_form(tmp_path):
    model = formed(block(tmp_path, attention=WRITTEN), keep_fp32=["q0"])
    assert "wq" in model.graph.initializers


def test_an_attention_that_is_kept_in_fp32_builds(tmp_path):
    graph = from_onnx(block(tmp_path, attention=PLAIN), dtype="float16", keep_fp32="Attention")
    assert build_engine(graph, name="block", dims={"batch": 2, "length": 16}).built


@pytest.mark.parametrize(("tokens", "is_large"), [(100, False), (8000, True)])
@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_a_feed_forward_layer_gives_its_answer(tmp_path, form, tokens, is_large):
    text = """<ir_version: 10, opset_import: ["" : 20]>
    g (float[batch,length,64] x) => (float[batch,length,64] y) {
        p = MatMul(x, wq)  b = Add(p, bq)  a = Gelu(b)  d = MatMul(a, wo)  e = Add(bo, d)  y = Add(x, e)
    }"""
    model = formed(
        written(tmp_path / "m.onnx", text, **CONSTANTS), form, {"x": X}, usual={"x": (1, tokens, 64)}
    )
    is_unfused = is_large and form not in ("as_written", "joined")
    assert (count(model, "Reshape") > 0, count(model, "Gelu")) == (is_unfused, int(not is_unfused))


@pytest.mark.parametrize("shape", ["1,?,8", "1,1,?,8"])
def test_a_gelu_without_erf_is_nearer_the_exact_one_than_fp16s_own_at_every_number(tmp_path, shape):
    text = f"""<ir_version: 10, opset_import: ["" : 20]>
    g (float16[{shape}] x) => (float16[{shape}] y) {{ p = MatMul(x, w)  y = Gelu(p) }}"""
    model = load_model(written(tmp_path / "m.onnx", text, w=np.eye(8, dtype=np.float16)))
    rewrite(model)
    reform(model, "default")
    assert count(model, "Gelu") == 0
    x = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    x = x[np.isfinite(x)]
    erf = np.vectorize(math.erf)(x.astype(float) / math.sqrt(2))
    exact = x.astype(float) / 2 * (1 + erf)
    with np.errstate(all="ignore"):
        # This evaluator rounds to fp16 after each operator.
        evaluator = onnx.reference.ReferenceEvaluator(ir.to_proto(model))
        found = evaluator.run(None, {"x": x.reshape([1] * shape.count("1") + [-1, 8])})[0].ravel()
    np.testing.assert_allclose(found, exact, rtol=2e-3, atol=2e-4)
    own, usual = x / 2 * (1 + erf.astype(np.float16)), (x < -0.5) & (x > -6)
    assert np.linalg.norm((found - exact)[usual]) < np.linalg.norm((own - exact)[usual])


def test_a_gelu_with_tanh_is_unfused_from_a_wide_layer_but_not_approximated(tmp_path):
    text = """<ir_version: 10, opset_import: ["" : 20]>
    g (float[3,5,64] x) => (float[3,5,4096] y) { p = MatMul(x, w)  y = Gelu<approximate="tanh">(p) }"""
    model = formed(written(tmp_path / "m.onnx", text, w=weights(64, 4096)), inputs={"x": X})
    assert (count(model, "Reshape"), count(model, "Gelu")) == (2, 1)


def long_layer(folder, rows, terms, results=64, opset=14):
    text = f"""<ir_version: 10, opset_import: ["" : {opset}]>
    g (float[{rows},{terms}] x) => (float[{rows},{results}] y) {{ p = MatMul(x, w)  y = Add(p, b) }}"""
    return written(folder / "m.onnx", text, w=weights(terms, results), b=weights(results))


@pytest.mark.parametrize(
    ("rows", "terms", "settings", "parts"),
    [
        ("2,5", 3072, {}, 6),
        ("2,5", 2816, {}, 4),
        ("2,200", 3072, {}, 6),
        ("batch,length", 1536, {}, 3),
        ("2,300", 1536, {"results": 760}, 3),
        ("2,350", 1536, {"results": 760}, 2),
        ("2,5", 1540, {}, 1),
        ("2,5", 1024, {}, 1),
        ("2,5", 1536, {"results": 768}, 1),
        ("2,5", 1536, {"opset": 13}, 1),
        ("10", 1536, {}, 1),
    ],
)
def test_long_sums_are_split_into_more_parts_for_few_rows(tmp_path, rows, terms, settings, parts):
    shape = [int(size) if size.isdigit() else 3 for size in rows.split(",")]
    model = formed(
        long_layer(tmp_path, rows, terms, **settings), inputs={"x": weights(*shape, terms, scale=1)}
    )
    (product,) = (node for node in model.graph if node.op_type == "MatMul")
    assert product.inputs[1].shape[-2] == terms // parts


@pytest.mark.parametrize(
    ("rows", "terms", "capability", "in_fp32"),
    [
        (100, 64, 90, True),
        (5000, 64, 90, False),
        (5000, 1536, 90, True),
        (100, 64, None, False),
        (100, 64, 89, False),
    ],
)
def test_sums_are_in_fp32_where_that_is_known_to_be_cheap(tmp_path, rows, terms, capability, in_fp32):
    model = load_model(long_layer(tmp_path, f"1,{rows}", terms))
    rewrite(model, dtype="float16")
    reform(model, "default", target=Target(capability=capability))
    (product,) = (node for node in model.graph if node.op_type == "MatMul")
    assert (product.outputs[0].dtype == ir.DataType.FLOAT) == in_fp32


@pytest.mark.parametrize(
    ("dtype", "form", "accumulate"),
    [("bfloat16", "default", None), ("float16", "default", "float32"), ("float16", "fp32_sums", None)],
)
def test_sums_in_fp32_are_not_split(tmp_path, dtype, form, accumulate):
    model = load_model(long_layer(tmp_path, "2,5", 3072))
    rewrite(model, dtype=dtype)
    reform(model, form, accumulate=accumulate)
    assert count(model, "Slice") == 0


@pytest.mark.parametrize(
    ("rows", "mark", "multiplies"),
    [
        ("g = Gemm(x, w, b)  r = Tanh(g)", np.nan, True),
        ("r = MatMul(x, w)", np.nan, True),
        ("g = Gemm(x, w, b)  r = Tanh(g)", 0.0, False),
        ("r = Relu(x)", np.nan, False),
    ],
)
def test_only_a_nan_behind_a_linear_layer_is_set_by_multiplying(tmp_path, rows, mark, multiplies):
    text = f"""<ir_version: 10, opset_import: ["" : 20]>
    g (float[3,8] x, bool[3,1] bad) => (float[3,8] y) {{ {rows}  y = Where(bad, mark, r) }}"""
    path = written(tmp_path / "m.onnx", text, w=weights(8, 8), b=weights(8), mark=np.float32(mark))
    model = load_model(path)
    rewrite(model, dtype="float16")
    reform(model, "default")
    assert count(model, "Mul") == multiplies
    inputs = {"x": weights(3, 8, scale=1), "bad": np.array([[False], [True], [False]])}
    with reference_session(load_model(path)) as source, reference_session(model) as changed:
        np.testing.assert_allclose(changed(inputs)["y"], source(inputs)["y"], atol=3e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("product", ["y = Gemm(m, w, b)", "y = MatMul(m, w)"])
@pytest.mark.parametrize("accumulate", [None, "float32"])
def test_a_product_may_be_the_last_node(tmp_path, product, accumulate):
    text = f"""<ir_version: 10, opset_import: ["" : 20]>
    g (float[4,8,512] x) => (float[4,400] y) {{ m = ReduceMean<keepdims=0>(x, tokens)  {product} }}"""
    path = written(tmp_path / "m.onnx", text, w=weights(512, 400), b=weights(400), tokens=[1])
    with (
        open_engine(
            from_onnx(path, dtype="float16", accumulate=accumulate), name="m", verify=False
        ) as engine,
        reference_session(load_model(path)) as source,
    ):
        inputs = {"x": weights(4, 8, 512, scale=1)}
        assert relative_error(engine(inputs)["y"], source(inputs)["y"]) < 3e-3


@pytest.mark.gpu
def test_split_sums_run_in_buckets_between_them_and_with_no_rows(tmp_path):
    path, dims = long_layer(tmp_path, "batch,length", 1536), {"batch": Buckets(1, 4), "length": (0, 8, 16)}
    with (
        open_engine(from_onnx(path, dtype="float16"), name="m", dims=dims) as engine,
        reference_session(load_model(path)) as source,
    ):
        for shape in [(1, 8), (4, 16), (3, 5)]:
            inputs = {"x": weights(*shape, 1536, scale=1)}
            assert relative_error(engine(inputs)["y"], source(inputs)["y"]) < 3e-3
        assert engine(x=np.zeros((4, 0, 1536), np.float32))["y"].shape == (4, 0, 64)


def test_each_form_builds_and_the_default_needs_no_copy_around_the_attention(tmp_path):
    graph, dims = from_onnx(block(tmp_path), dtype="float16"), {"batch": 4, "length": 128}
    entries = {form: build_engine(graph, name="block", dims=dims, tune=form) for form in FORMS}
    assert len({entry.key for entry in entries.values()}) == len(FORMS)
    assert build_engine(graph, name="block", dims=dims, no_build=True).key == entries["default"].key
    # A plan of TensorRT-RTX names each kernel by what it does.
    copies = {form: b"TranReshMove" in entry.path.read_bytes() for form, entry in entries.items()}
    assert (copies["as_written"], copies["default"]) == (True, False)


def test_a_tiny_class_token_does_not_keep_what_follows_in_fp32(tmp_path):
    text = "g (float[1,4,64] x) => (float[1,5,64] y) { p = MatMul(x, wq)  c = Concat<axis=1>(token, p)  y = Relu(c) }"
    path = written(tmp_path / "m.onnx", text, wq=CONSTANTS["wq"], token=weights(1, 1, WIDTH, scale=1e-6))
    model = formed(path, inputs={"x": X[:1, :4]})
    assert [node.outputs[0].dtype.name for node in model.graph if node.op_type == "Relu"] == ["FLOAT16"]

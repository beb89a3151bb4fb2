"""Masks, biases and placeholders in 16-bit attention, against the same file in fp32."""

import numpy as np
import pytest
from careless_evaluator import built_graph, reference, run_carelessly
from onnx_models import onnx, relative_error, weights, written

from tensoracle.runtime import from_onnx

LENGTH = 16
X = weights(2, 2, LENGTH, 16, scale=1)
CAUSAL = np.tri(LENGTH, dtype=bool)
# The second sequence is padded on the left.
REAL = np.arange(LENGTH) >= np.array([0, 5]).reshape(2, 1, 1, 1)
LOWEST = np.finfo(np.float32).min
CONSTANTS = {
    **{name: weights(16, 16, seed=seed) for seed, name in enumerate(["wq", "wk", "wv"], 1)},
    "lowest": LOWEST,
    "infinite": np.float32(-np.inf),
    "zero": np.float32(0),
    "quarter": np.float32(0.25),
    "heads": np.array([2, LENGTH, 2, 16]),
    "second": np.array([1]),
    "gain": np.ones(16, np.float32),
    **{f"wide_{name}": weights(16, 32, seed=seed) for seed, name in enumerate("qkv", 5)},
    "causal": CAUSAL,
    "learned": 20 * weights(2, LENGTH, LENGTH, scale=1, seed=4),
    "slopes": np.float32([0.71, 0.35]).reshape(2, 1, 1),
}
PROJECTIONS = "q = MatMul(x, wq)  k = MatMul(x, wk)  v = MatMul(x, wv)"
SOFTMAX = "p = Softmax(s)  y = MatMul(p, v)"
ADDITIVE = "both = And(real, causal)  m = Where(both, zero, lowest)"
ALIBI = "f = Cast<to=1>(places)  b = Mul(slopes, f)"
MASKED = {
    "added": f"{ADDITIVE}  s = Add(scores, m)  {SOFTMAX}",
    "subtracted": f"{ADDITIVE}  n = Neg(m)  s = Sub(scores, n)  {SOFTMAX}",
    "chosen": f"both = And(real, causal)  s = Where(both, scores, lowest)  {SOFTMAX}",
    "in two steps": f"c = Where(causal, scores, lowest)  m = Where(real, zero, lowest)  s = Add(c, m)  {SOFTMAX}",
    "with a bias": f"{ADDITIVE}  b = Add(learned, m)  s = Add(scores, b)  {SOFTMAX}",
    "an input": f"s = Add(scores, given)  {SOFTMAX}",
    "by Einsum": f'{ADDITIVE}  s = Add(scores, m)  p = Softmax(s)  y = Einsum<equation="bhij,bhjd->bhid">(p, v)',
    "the operator": f"{ADDITIVE}  y = Attention(q, k, v, m)",
    "the operator with an input": "y = Attention(q, k, v, given)",
}
HIDDEN = {
    "infinite": f"m = Where(real, zero, infinite)  s = Add(scores, m)  {SOFTMAX}",
    "the operator with truths": "both = Or(real, real)  y = Attention(q, k, v, both)",
}
BIASED = {
    "alone": f"{ALIBI}  s = Add(scores, b)  {SOFTMAX}",
    "before a mask": f"{ALIBI}  {ADDITIVE}  t = Add(scores, b)  s = Add(t, m)  {SOFTMAX}",
    "within a mask": f"{ALIBI}  {ADDITIVE}  t = Add(b, m)  s = Add(scores, t)  {SOFTMAX}",
    "the operator": f"{ALIBI}  {ADDITIVE}  t = Add(b, m)  y = Attention(q, k, v, t)",
}
INPUTS = {
    "real": ("bool[2,1,1,16]", REAL),
    "given": ("float[2,1,16,16]", np.where(REAL & CAUSAL, np.float32(0), LOWEST)),
    "places": ("int64[16]", 4000 + np.arange(LENGTH)),
}


def model_of(tmp_path, body, before=PROJECTIONS):
    """Its path, and its inputs beside `x`."""
    given = {name: own for name, own in INPUTS.items() if name in body}
    text = f"""<ir_version: 10, opset_import: ["" : 23]>
    g (float[2,2,16,16] x{"".join(f", {kind} {name}" for name, (kind, _) in given.items())}) => (float[2,2,16,16] y) {{
        {before}
        turned = Transpose<perm=[0,1,3,2]>(k)  raw = MatMul(q, turned)  scores = Mul(raw, quarter)
        {body}
    }}"""
    path = written(
        tmp_path / "m.onnx", text, **{name: own for name, own in CONSTANTS.items() if name in text}
    )
    return path, {name: array for name, (_, array) in given.items()}


def answers(tmp_path, body, x=X, dtype="float16", before=PROJECTIONS):
    """That of the 16-bit graph, and that of the file."""
    path, others = model_of(tmp_path, body, before)
    entry, model = built_graph(from_onnx(path, dtype=dtype))
    is_fused = b"_gemm_mha" in entry.path.read_bytes()
    assert is_fused
    inputs = {"x": x} | others
    with np.errstate(all="ignore"):
        return run_carelessly(model, inputs)[0], reference.ReferenceEvaluator(onnx.load(path)).run(
            None, inputs
        )[0]


@pytest.mark.parametrize("masking", MASKED)
def test_a_query_that_sees_no_key_gets_the_answer_of_fp32(tmp_path, masking):
    found, expected = answers(tmp_path, MASKED[masking])
    assert relative_error(found[1, :, :5], expected[1, :, :5]) < 3e-3
    assert relative_error(found, expected) < 5e-3


@pytest.mark.parametrize("placeholder", [-99999, -9999])
@pytest.mark.parametrize("masking", MASKED | HIDDEN)
def test_a_masked_placeholder_does_not_reach_the_real_tokens(tmp_path, masking, placeholder):
    x = np.where(REAL.swapaxes(2, 3), X, np.float32(placeholder))
    found, expected = answers(tmp_path, (MASKED | HIDDEN)[masking], x)
    assert relative_error(found[:, :, 5:], expected[:, :, 5:]) < 5e-3


@pytest.mark.parametrize("masking", ["added", "chosen", "the operator", "the operator with truths"])
def test_nor_does_it_through_a_normalised_layer(tmp_path, masking):
    projections = " ".join(
        f"{p}0 = MatMul(n, wide_{p})  {p}1 = Reshape({p}0, heads)  {p} = Transpose<perm=[0,2,1,3]>({p}1)"
        for p in "qkv"
    )
    before = f"f = ReduceMax<keepdims=0>(x, second)  h = MatMul(f, wv)  n = LayerNormalization(h, gain)  {projections}"
    x = np.where(REAL.swapaxes(2, 3), X, np.float32(-99999))
    found, expected = answers(tmp_path, (MASKED | HIDDEN)[masking], x, before=before)
    assert relative_error(found[:, :, 5:], expected[:, :, 5:]) < 5e-3


@pytest.mark.parametrize("masking", ["added", "the operator"])
def test_an_overflow_at_a_real_token_still_shows(tmp_path, masking):
    x = X.copy()
    x[1, :, 7] = 1e6
    assert not np.isfinite(answers(tmp_path, MASKED[masking], x)[0][1, :, 7:]).any()


@pytest.mark.parametrize(("dtype", "limit"), [("float16", 3e-3), ("bfloat16", 2e-2)])
@pytest.mark.parametrize("bias", BIASED)
def test_a_bias_that_grows_with_the_position_keeps_its_differences(tmp_path, bias, dtype, limit):
    assert relative_error(*answers(tmp_path, BIASED[bias], dtype=dtype)) < limit

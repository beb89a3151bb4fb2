"""With tf32 off, fp32 matrix products have fp32's precision on TensorRT-RTX too."""

import functools
import json
import os
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

from tensoracle.core import BuildError, _native
from tensoracle.runtime import Range, build_engine, constant, from_onnx, load_engine, open_engine, trt

K = 96
RANDOM = np.random.default_rng(0)
A, B, V = (RANDOM.standard_normal(shape).astype("f4") for shape in ((2, 40, K), (2, K, 24), (K,)))
PLAIN, TURNED, VECTOR = (getattr(trt.MatrixOperation, name) for name in ("NONE", "TRANSPOSE", "VECTOR"))


def products(network, weights):
    a, b = network.add_input("a", trt.float32, (2, -1, K)), network.add_input("b", trt.float32, B.shape)
    layers = {
        "plain": network.add_matrix_multiply(a, PLAIN, b, PLAIN),
        "turned": network.add_matrix_multiply(b, TURNED, a, TURNED),
        "weights": network.add_matrix_multiply(a, PLAIN, constant(network, B), PLAIN),
        "vector": network.add_matrix_multiply(a, PLAIN, constant(network, V[None]), VECTOR),
        "einsum": network.add_einsum([b, a], "xkn,xmk->xmn"),
    }
    for name, layer in layers.items():
        layer.get_output(0).name = name
        network.mark_output(layer.get_output(0))


OPTIONS = {"name": "products", "inputs": {"a": Range((2, 1, K), A.shape, A.shape)}}


def errors(found):
    exact = A.astype("f8") @ B
    expected = {"turned": exact.swapaxes(1, 2), "vector": A.astype("f8") @ V}
    return {
        name: np.linalg.norm(array - expected.get(name, exact)) / np.linalg.norm(expected.get(name, exact))
        for name, array in found.items()
    }


@pytest.mark.gpu
def test_each_kind_of_product_is_exact_unless_tf32_is_on():
    environment = dict(os.environ)
    assert max(errors(open_engine(products, **OPTIONS)(a=A, b=B)).values()) < 2e-6
    assert errors(open_engine(products, **OPTIONS, tf32=True)(a=A, b=B))["plain"] > 1e-4
    assert dict(os.environ) == environment


@pytest.mark.gpu
def test_infinities_and_huge_values_stay_what_they_are():
    a, b = np.ones_like(A), np.ones_like(B)
    a[0, :4, 0], b[1, 0, 0] = [np.inf, -np.inf, np.nan, -3.3e38], np.inf
    np.testing.assert_allclose(open_engine(products, **OPTIONS)(a=a, b=b)["plain"], a @ b, rtol=1e-5)


@pytest.mark.gpu
def test_an_onnx_models_products_attention_and_recurrence_are_exact():
    text = """<ir_version: 10, opset_import: ["" : 23]>
    g (float[2,40,96] a, float[96,96] w, float[1,32,96] r, float[1,32,32] h) => (float[2,40,96] y, float[96,96] z, float[2,1,40,32] s) {
        q = MatMul(a, w)  n = Softsign(q)  m = Neg(a)  y = Attention<q_num_heads=2, kv_num_heads=2>(n, a, m)
        z = Gemm<transA=1>(w, w)  s = RNN<hidden_size=32>(a, r, h)
    }"""
    model = onnx.parser.parse_model(text)
    shapes = {"w": (K, K), "r": (1, 32, K), "h": (1, 32, 32)}
    inputs = {"a": A} | {
        name: RANDOM.standard_normal(shape).astype("f4") / 10 for name, shape in shapes.items()
    }
    found = open_engine(from_onnx(model), name="m")(inputs)
    session = pytest.importorskip("onnxruntime").InferenceSession(model.SerializeToString())
    for array, expected in zip(found.values(), session.run(list(found), inputs), strict=True):
        assert np.linalg.norm(array - expected) < 1e-5 * np.linalg.norm(expected)


def plan_size(entry):
    return len(_native.open_entry(json.dumps({"path": str(entry.path)})).plan())


def large_product(network, weights, *, dtype="float32"):
    """Whatever `dtype`, the layer's operands are fp32."""
    x = network.add_input("x", getattr(trt, dtype), (8, 512))
    w = constant(network, np.random.default_rng(0).standard_normal((512, 512)), dtype)
    if dtype != "float32":
        x, w = (network.add_cast(one, trt.float32).get_output(0) for one in (x, w))
    network.mark_output(network.add_matrix_multiply(x, PLAIN, w, PLAIN).get_output(0))


@pytest.mark.parametrize(("dtype", "split"), [("float32", True), ("float16", False)])
def test_only_operands_that_tf32_would_round_are_split(dtype, split, caplog):
    graph = functools.partial(large_product, dtype=dtype)
    exact, rounded = (build_engine(graph, name="m", tf32=tf32) for tf32 in (False, True))
    assert (plan_size(exact) > plan_size(rounded) + (1 << 20)) == split
    assert ("products" in exact.identity["graph"]) == split
    assert "TF32" not in caplog.text


def test_an_attention_layer_in_fp32_is_refused_unless_tf32_is_on():
    def attention(network, weights):
        operands = [network.add_input(name, trt.float32, (1, 2, 8, 16)) for name in "qkv"]
        layer = network.add_attention(*operands, trt.AttentionNormalizationOp.SOFTMAX, False)
        layer.decomposable = True
        network.mark_output(layer.get_output(0))

    with pytest.raises(BuildError, match=r"an attention in fp32.*two matrix products.*set tf32"):
        build_engine(attention, name="m")
    assert build_engine(attention, name="m", tf32=True).built


def one_product(network, weights):
    a, b = (network.add_input(name, trt.float32, array.shape) for name, array in (("a", A), ("b", B)))
    layer = network.add_matrix_multiply(a, PLAIN, b, PLAIN)
    layer.get_output(0).name = "plain"
    network.mark_output(layer.get_output(0))


def test_a_versioned_entry_of_release_0_2_stays_a_hit_and_says_how_to_get_exact_products(
    private_cache, caplog
):
    shutil.copytree(Path(__file__).parent / "data/release_0_2", private_cache)
    options = {"name": "products", "graph_version": "1"}
    assert build_engine(one_product, **options).reason == "hit"
    assert "Build it again with force_rebuild" in caplog.text
    caplog.clear()
    assert build_engine(one_product, **options, force_rebuild=True).built
    assert build_engine(one_product, **options).reason == "hit"
    assert "TF32" not in caplog.text


@pytest.mark.gpu
def test_entries_of_release_0_2_load_and_run(private_cache):
    shutil.copytree(Path(__file__).parent / "data/release_0_2", private_cache)
    assert max(errors(load_engine(name="products")(a=A, b=B)).values()) < 1e-3
    x = RANDOM.standard_normal((5, 8)).astype("f4")
    np.testing.assert_allclose(load_engine(name="module")(input=x)["output"], np.tanh(x), atol=1e-6)

"""The C++ SDK on a GPU. The scenarios' engine computes y = x * (1, 2, 3, 4) + (10, 20, 30, 40)."""

from pathlib import Path

import numpy as np
import pytest

from tensoracle.runtime import build_engine, from_onnx, load_engine

pytestmark = pytest.mark.gpu


def answer(x):
    return [x * scale + 10 * scale for scale in (1, 2, 3, 4)]


def test_run_follows_shapes_and_profiles_and_replays_graphs(scenario, weights, private_cache):
    found = scenario("run_on_the_host", weights)
    assert (found["built"], found["shape"], found["largest"]) == (True, [-1, 4], [32, 4])
    assert found["results"] == [answer(x) for x in range(10)]
    assert found["replays"] > 0
    assert (found["returned"], found["filled"]) == (0, answer(1))
    assert "has shape (33, 4); this engine accepts" in found["too large"]
    assert "is int32; this engine takes float32" in found["wrong type"]
    assert "input 'x' is missing" in found["missing"]
    assert "these inputs give (3, 4)" in found["small output"]
    assert list(private_cache.rglob("*.kernels"))

    again = scenario("run_on_the_host", weights, TENSORACLE_LOG="info")
    assert (again["built"], again["results"]) == (False, found["results"])
    assert "refused the saved kernels" not in again["log"]


def test_enqueue_uses_the_callers_buffers_once_shapes_are_set(scenario, weights):
    found = scenario("enqueue_own_buffers", weights)
    assert (found["shape 2"], found["last 2"]) == ([2, 4], [0, 0, 0, 0])
    assert (found["shape 16"], found["last 16"]) == ([16, 4], answer(2))
    assert (found["dtype"], found["run"]) == ("float32", answer(2))
    assert "call set_input_shapes first" in found["early shape"]
    assert "'y' has no address" in found["no address"]
    assert "has shape (12, 4)" in found["between profiles"]
    assert "set_input_shapes must succeed" in found["early enqueue"]
    assert "set_input_shapes must succeed" in found["late enqueue"]


def test_an_engine_loads_by_path_name_and_key(scenario, weights):
    found = scenario("load_three_ways", weights)
    assert found["results"] == [answer(1)] * 3
    assert "'y' as float16, but in the engine it is float32" in found["wrong io"]


def test_the_latest_entry_is_saved_and_run_as_a_bare_plan(scenario, weights):
    found = scenario("run_the_latest_and_its_bare_plan", weights)
    assert (found["latest"], found["y"]) == (found["key"], answer(1))
    assert "is a bare TensorRT plan" in found["as an engine"]


def test_calls_are_padded_and_state_is_kept(scenario, weights):
    found = scenario("pad_and_keep_state", weights)
    assert (found["padded"], found["elements"], found["replays"]) == (answer(2), 12, 1)
    assert (found["returned"], found["second step"]) == (0, [20, 60, 120, 200])


def test_samples_are_checked(scenario, weights):
    found = scenario("check_samples", weights)
    assert found["right"] == "no error"
    assert "element 3 is 44 instead of 400" in found["wrong"]


def test_threads_share_an_engine(scenario, weights):
    assert scenario("run_on_threads", weights)["right"] == [200] * 4


def test_a_shape_tensor_output_is_refused(scenario, weights):
    assert "output 'size' is a shape tensor" in scenario("refuse_a_shape_tensor", weights)["execution"]


def test_shape_tensors_and_aliased_tensors_run(scenario):
    found = scenario("run_shape_tensors_and_aliases")
    assert (found["aliases"], found["largest"], found["raw"]) == ({"present": "past"}, [8, -1], [8, 1])
    assert found["shapes"] == [[4, 2]] * 6 + [[1, 8]] * 2
    assert (found["cache"], found["replays"]) == (list(range(10, 18)), 3)


def test_a_forked_child_gets_an_error_and_spares_the_parent(scenario, weights):
    found = scenario("use_after_a_fork", weights)
    assert (found["child"], found["parent"]) == (17, answer(1))


def test_fp32_products_are_not_rounded_to_tf32(scenario):
    a, b = np.split(np.random.default_rng(0).standard_normal((96, 64), np.float32), [40], 1)
    exact = a.T.astype("f8") @ b
    for found in load_engine(scenario("build_products")["path"])(a=a, b=b).values():
        assert np.linalg.norm(found - exact) < 2e-6 * np.linalg.norm(exact)


def test_a_program_runs_from_cpp(scenario, tmp_path):
    """The layer norm of examples/cubin_plugin between two plans, and an output of true length."""
    from onnx import parser

    from tensoracle.producer.command import main

    source = Path(__file__).parents[2] / "cubin_plugin/kernels/kernels.toml"
    assert main(["build", str(source), "--output", str(tmp_path / "bundle")]) == 0
    model = parser.parse_model(
        """<ir_version: 9, opset_import: ["" : 18, "example" : 1]>
        g (float16[1, 4] x) => (float[1, 4] y, int64[2, n] where)
        <float[4] ones = {1, 1, 1, 1}, float[4] zeros = {0, 0, 0, 0}, float zero = {0}> {
            r = Relu(x) gamma = Cast<to = 10>(ones) beta = Cast<to = 10>(zeros)
            n = example.residual_layer_norm(r, x, gamma, beta)
            y = Cast<to = 1>(n) positive = Greater(y, zero) where = NonZero(positive) }"""
    )
    entry = build_engine(from_onnx(model), name="m", kernels=tmp_path / "bundle", verify=False)
    found = scenario("run_a_program", entry.path)
    assert found["replays"] > 0
    for call, result in enumerate(found["results"]):
        x = np.roll([1, 2, 4, 8], -call)
        np.testing.assert_allclose(result.pop("y"), (x - x.mean()) / x.std(), atol=2e-3)
        assert result == {"outputs": 2, "shape": [2, 2], "where": [0, 0, *np.flatnonzero(x > x.mean())]}

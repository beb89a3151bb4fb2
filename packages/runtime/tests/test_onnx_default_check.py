"""An ONNX model's engine is checked by default, on made-up inputs that a sound model passes."""

import os

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from onnx_models import relative_error, stored, weights, written
from planted_models import NumpyEngine

from tensoracle.convert.onnx import save_model
from tensoracle.core import BuildError, SampleCheckError
from tensoracle.runtime import Range, Sample, build_engine, from_onnx, open_engine
from tensoracle.runtime.graphs.made_up import Draw
from tensoracle.runtime.graphs.onnx.model import OpenedOnnx

onnxruntime = pytest.importorskip("onnxruntime", reason="onnxruntime is not installed")

W = weights(16, 16)
PRODUCT = "g (float[rows,16] x) => (float[rows,16] y) { y = MatMul(x, w) }"
ROWS = {"rows": (1, 4, 8)}
DETECTOR = """g (float[rows,300,16] x) => (float[rows,300,1] scores, int64[rows,20,1] best, float[rows,20,16] boxes) {
    features = MatMul(x, w)  logits = MatMul(features, head)  scores = Sigmoid(logits)
    top, best = TopK<axis=1>(scores, k)  all = Expand(best, wide)  boxes = GatherElements<axis=1>(features, all) }"""
WITHOUT_THE_EXTRA = "import sys\nsys.modules.update(dict.fromkeys(['onnx', 'onnx_ir', 'onnxruntime']))\n"


def references(path, **options):
    return OpenedOnnx(from_onnx(path), {"name": "m", **options}).references()


def detector(folder):
    constants = {"w": W, "head": weights(16, 1, seed=1), "k": np.array([20]), "wide": np.array([1, 1, 16])}
    return written(folder / "m.onnx", DETECTOR, **constants)


def test_the_models_answers_are_stored_unless_verify_is_false(tmp_path):
    graph = from_onnx(written(tmp_path / "m.onnx", PRODUCT, w=W))
    assert stored(build_engine(graph, name="m", dims=ROWS, verify=False)) == []
    samples = [tensors for _, tensors in stored(build_engine(graph, name="m", dims=ROWS))]
    assert len(samples) == 4
    for tensors in samples:
        assert relative_error(tensors["y"], (tensors["x"].reshape(-1, 16) @ W).ravel()) < 1e-6
        assert len(np.unique(tensors["x"])) == tensors["x"].size


def test_a_miss_needs_the_extra_and_a_hit_and_the_self_test_do_not(tmp_path, run_python):
    path = written(tmp_path / "m.onnx", PRODUCT, w=W)
    build_engine(from_onnx(path), name="m", dims=ROWS)
    code = """
        from pathlib import Path
        from tensoracle.runtime.commands.self_test import cases, steps
        print(steps.build(cases.all_cases()["onnx"], Path(path).parent, {"name": "onnx"})["status"])
        print(build_engine(from_onnx(path), name="m", dims=dims).reason)
        try:
            build_engine(from_onnx(path), name="m", dims=dims, verify=False)
        except BackendError as error:
            print(error)
    """
    status, reason, error = run_python(code, first=WITHOUT_THE_EXTRA, path=str(path), dims=ROWS)[
        0
    ].splitlines()
    assert (status, reason) == ("passed", "hit")
    assert "install tensoracle-runtime[onnx]" in error


def test_only_the_callers_own_version_keeps_the_key_from_before_the_repairs(tmp_path):
    graph = from_onnx(written(tmp_path / "m.onnx", PRODUCT, w=W))
    options = {"name": "m", "inputs": {"x": (2, 16)}}

    def as_earlier(version):
        """Such an entry had the file's content and a version in its key, and nothing else of the model."""
        return build_engine(
            lambda *both: graph(*both), **options, graph_version=version, graph_files=graph.graph_files
        )

    as_earlier(graph.graph_version)
    earlier = as_earlier("1")
    for verify in (None, False):
        assert build_engine(graph, **options, verify=verify).built
        assert (
            build_engine(graph, **options, verify=verify, graph_version="1", no_build=True).key == earlier.key
        )


@pytest.mark.parametrize("order", [(None, False), (False, None)])
def test_with_the_callers_own_version_a_new_entry_is_checked_as_its_open_asks(tmp_path, order):
    graph = from_onnx(written(tmp_path / "m.onnx", PRODUCT, w=W))
    for built in (True, False):
        for verify in order:
            entry = build_engine(graph, name="m", dims=ROWS, graph_version="1", verify=verify)
            assert (entry.built, bool(stored(entry))) == (built, verify is None)


def test_the_evaluator_answers_where_onnxruntime_cannot(tmp_path):
    text = "g (float[3,4,2] x) => (float[3,4,1,5] y) { y = RNN<hidden_size=5, layout=1>(x, w, r) }"
    w, r = weights(1, 5, 2), weights(1, 5, 5, scale=0.3)
    found = references(written(tmp_path / "m.onnx", text, w=w, r=r))
    ((x,), (y,)) = found.samples[0].inputs.values(), found.samples[0].outputs.values()
    assert found.source == "the model in onnx's reference evaluator"
    assert relative_error(y[:, 1, 0], np.tanh(x[:, 1] @ w[0].T + np.tanh(x[:, 0] @ w[0].T) @ r[0].T)) < 1e-6


def test_a_custom_operator_needs_samples_or_no_check(tmp_path):
    text = '<ir_version: 9, opset_import: ["" : 19, "mine" : 1]> g (float[4] x) => (float[4] y) { y = mine.Twice(x) }'
    path, samples = (
        written(tmp_path / "m.onnx", text),
        [Sample({"x": np.ones(4, "f4")}, {"y": np.full(4, 2, "f4")})],
    )
    for options in ({}, {"samples": samples, "verify": True}):
        with pytest.raises(
            BuildError, match=r"(?s)neither onnxruntime nor .* Give samples .* verify=False.*Twice"
        ):
            references(path, **options)
    assert references(path, samples=samples) is references(path, verify=False) is None


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("(float[8] x) => (float[8] y) { y = Log(x) }", {}),
        ("(float[64] x) => (float[64] y) { y = Acos(x) }", {}),
        ("(float[64] x) => (float[64] y) { y = Acosh(x) }", {}),
        ("(int64[64] a, int64[64] b) => (int64[64] y) { y = Div(a, b) }", {}),
        ("(int64[64] i) => (float[64,16] y) { k = Sub(i, one)  j = Add(k, last)  y = Gather(w, j) }", {}),
        ("(float[n,2] x, int64[64] i) => (float[64,2] y) { y = Gather(x, i) }", {"dims": {"n": (1, 4, 8)}}),
        (
            "(float[t,9] x, int64[9] n) => (float[t,9] y) { y = ReverseSequence(x, n) }",
            {"dims": {"t": (1, 4, 8)}},
        ),
        (
            "(float[12] x, int64[2] to) => (float[?,?] y) { y = Reshape(x, to) }",
            {"inputs": {"to": Range((3, 4), (3, 4), (3, 4))}},
        ),
    ],
    ids=["log", "acos", "acosh", "a divisor", "an offset", "a varying table", "lengths", "a shape tensor"],
)
def test_made_up_values_are_such_as_the_model_takes(tmp_path, caplog, text, options):
    path = written(tmp_path / "m.onnx", f"g {text}", w=W, one=1, last=16)
    assert all(np.isfinite(sample.outputs["y"]).all() for sample in references(path, **options).samples)
    assert "the model itself fails" not in caplog.text


def test_a_drawn_tensor_follows_splitmix64_however_many_threads_fill_it():
    pool, seed, count = np.arange(1000, dtype=np.int16), 7, (2 << 20) + 3
    bits = seed + np.arange(1, count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    np.testing.assert_array_equal(Draw(pool, seed).tensor((count,)), pool[(bits >> 32) * len(pool) >> 32])


def test_made_up_ids_cover_the_table_and_a_scatters_do_not_collide(tmp_path):
    text = """g (int64[200] ids, int64[5,16] places) => (float[200,16] y, float[16,16] z) {
        y = Gather(w, ids)  u = Slice(y, start, end)  z = ScatterElements(w, places, u) }"""
    inputs = references(written(tmp_path / "m.onnx", text, w=W, start=[0], end=[5])).samples[0].inputs
    assert set(inputs["ids"]) == set(range(16))
    assert all(len(set(column)) == 5 for column in inputs["places"].T)


def test_an_answer_at_any_shape_has_fresh_values_that_its_seed_decides(tmp_path):
    opened = OpenedOnnx(from_onnx(written(tmp_path / "m.onnx", PRODUCT, w=W)), {"name": "m", "dims": ROWS})
    with opened.source() as run:
        first, again, other = (opened.verification.answer_at(run, {"x": (7, 16)}, seed) for seed in (1, 1, 2))
    assert len(np.unique([first.inputs["x"], other.inputs["x"]])) == 2 * 7 * 16
    assert (first.inputs["x"] == again.inputs["x"]).all()
    assert relative_error(first.outputs["y"], first.inputs["x"] @ W) < 1e-6


def test_near_ties_loosen_the_limits_of_the_outputs_that_they_decide_and_no_others(tmp_path):
    opened = OpenedOnnx(
        from_onnx(detector(tmp_path), dtype="float16"), {"name": "m", "dims": {"rows": (1, 16, 32)}}
    )
    (tmp_path / "half").mkdir()
    engine, needed = NumpyEngine(save_model(opened.rewritten().model, tmp_path / "half")), False
    for sample in opened.references().samples:
        assert sample.slack.keys() == {"best", "boxes"}
        found = engine.run(sample.inputs)
        errors = {name: relative_error(found[name], sample.outputs[name]) for name in ("scores", "boxes")}
        errors["best"] = np.mean(found["best"] != sample.outputs["best"])
        assert all(error < 0.03 + sample.slack.get(name, 0) for name, error in errors.items())
        needed |= errors["boxes"] > 0.03
    assert needed


@pytest.mark.parametrize(
    "nodes",
    [
        "p = MatMul(x, w)  r = Relu(p)  c = Less(r, zero)  y = Where(c, x, p)",
        "m = Sub(one, mask)  c = Greater(m, zero)  y = Where(c, zero, x)",
        "c = Greater(x, zero)  y = Where(c, one, x)",
    ],
    ids=["exact zeros", "a mask", "an input"],
)
def test_a_comparison_that_an_engine_makes_exactly_gets_no_slack(tmp_path, nodes):
    text = f"g (float[64,16] x, float[64,16] mask) => (float[64,16] y) {{ {nodes} }}"
    path = written(tmp_path / "m.onnx", text, w=W, zero=np.float32(0), one=np.float32(1))
    assert references(path).samples[0].slack == {}


@pytest.mark.gpu
def test_a_detector_passes_the_default_check(tmp_path):
    with open_engine(
        from_onnx(detector(tmp_path), dtype="float16"), name="m", dims={"rows": (1, 16, 32)}
    ) as engine:
        x = weights(2, 300, 16, scale=1)
        assert relative_error(engine(x=x)["scores"], 1 / (1 + np.exp(-x @ W @ weights(16, 1, seed=1)))) < 1e-2


@pytest.mark.gpu
@pytest.mark.network
@pytest.mark.parametrize("dtype", [None, "float16"])
def test_a_public_model_passes_the_default_check(dtype):
    path = os.environ.get("TEST_MINILM_ONNX") or hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    dims = {"batch_size": (1, 8, 16), "sequence_length": (1, 64, 512)}
    ids = np.random.default_rng(0).integers(1000, 20000, (3, 24))
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
    with open_engine(from_onnx(path, dtype=dtype), name="m", dims=dims) as engine:
        found = engine(inputs)["last_hidden_state"]
    expected = onnxruntime.InferenceSession(path).run(None, inputs)[0]
    assert relative_error(found, expected) < (1e-2 if dtype else 5e-5)


@pytest.mark.gpu
def test_a_fault_that_no_repair_knows_is_refused_by_default(tmp_path, monkeypatch):
    monkeypatch.setattr("tensoracle.convert.onnx.repairs.name_triangles", lambda _: False)
    graph = from_onnx(written(tmp_path / "m.onnx", "g (float[4,5] x) => (float[4,5] y) { y = Trilu(x) }"))
    with pytest.raises(SampleCheckError, match="gives wrong answers"):
        open_engine(graph, name="m")


def test_a_shape_tensor_whose_value_looks_like_its_shape_keeps_that_value(tmp_path):
    text = "g (float[4] x, int64[1] k) => (float[?] y, int64[?] i) { y, i = TopK(x, k) }"
    opened = OpenedOnnx(from_onnx(written(tmp_path / "m.onnx", text)), {"name": "m", "inputs": {"k": (1,)}})
    assert {opened.verification.make_up(seed=seed).inputs["k"].item() for seed in range(8)} == {1}

import logging
import re
import textwrap

import numpy as np
import pytest
from onnx_models import relative_error, stored, tensoracle, weights, written
from small_graphs import ROWS as AFFINE_ROWS
from small_graphs import affine

from tensoracle.core import ArgumentError, BuildError, SampleCheckError
from tensoracle.runtime import build_engine, from_onnx, load_engine, open_engine

onnxruntime = pytest.importorskip("onnxruntime", reason="onnxruntime is not installed")

W = weights(16, 16)
PRODUCT = "g (float[rows,16] x) => (float[rows,16] y) { y = MatMul(x, w) }"
ROWS = {"rows": (1, 4, 8)}


def test_the_fp32_models_answers_are_stored_for_the_inputs_and_three_more_shapes(tmp_path):
    graph, x = from_onnx(written(tmp_path / "m.onnx", PRODUCT, w=W), dtype="float16"), weights(3, 16)
    samples = stored(build_engine(graph, name="m", dims=ROWS, verify=[{"x": x}]))
    assert [record["tensors"]["x"]["shape"] for record, _ in samples] == [[3, 16], [1, 16], [4, 16], [8, 16]]
    assert (samples[0][1]["x"] == x.ravel()).all()
    for record, tensors in samples:
        assert relative_error(tensors["y"], (tensors["x"].reshape(-1, 16) @ W).ravel()) < 1e-6
        assert record["rule"]["outputs"]["y"]["limit"] == 3e-2


def test_the_samples_reach_both_declared_ends(tmp_path):
    graph = from_onnx(written(tmp_path / "m.onnx", PRODUCT, w=W))
    samples = stored(build_engine(graph, name="m", dims={"rows": (1, 100, 1000)}, verify=True))
    assert [record["tensors"]["x"]["shape"][0] for record, _ in samples] == [100, 1, 101, 325, 1000]


def test_the_inputs_and_the_tolerance_are_in_the_key(tmp_path):
    path, x = written(tmp_path / "m.onnx", PRODUCT, w=W), weights(3, 16)
    np.savez(tmp_path / "inputs.npz", x=x)
    choices = [
        {"verify": False},
        {},
        {"verify": {"x": x}},
        {"verify": [{"x": 2 * x}]},
        {"tolerance": 0.5},
    ]
    entries = [build_engine(from_onnx(path), name="m", dims=ROWS, **options) for options in choices]
    assert len({entry.key for entry in entries}) == 5
    assert [stored(entries[index])[0][0]["rule"]["outputs"]["y"]["limit"] for index in (1, 4)] == [1e-2, 0.5]
    for index, arguments in [
        (0, ["--no-verify", path]),
        (1, [path]),
        (1, ["--verify", path]),
        (2, [path, "--verify", tmp_path / "inputs.npz"]),
        (4, [path, "--tolerance=0.5"]),
    ]:
        assert (
            tensoracle("build", "--dims=rows=1/4/8", *arguments, "--no-build", "--json").json["key"]
            == entries[index].key
        )


def test_a_large_output_is_stored_in_part(tmp_path):
    path = written(
        tmp_path / "m.onnx",
        "g (float[1024,1] x) => (float[1024,4096] y) { y = Mul(x, w) }",
        w=weights(1, 4096),
    )
    ((record, tensors),) = stored(build_engine(from_onnx(path), name="m", verify=True))
    whole = (tensors["x"][:, None] * weights(1, 4096)).ravel()
    assert tensors["y"].size < whole.size / 10
    assert (tensors["y"] == whole[:: record["tensors"]["y"]["step"]]).all()


def test_a_half_model_is_checked_against_itself_in_fp32(tmp_path):
    path = written(tmp_path / "m.onnx", PRODUCT.replace("float", "float16"), w=W.astype(np.float16))
    record, tensors = stored(build_engine(from_onnx(path), name="m", dims=ROWS, verify=True))[0]
    assert (tensors["x"].dtype, tensors["y"].dtype, record["rule"]["outputs"]["y"]["limit"]) == (
        "float16",
        "float32",
        3e-2,
    )
    assert (
        relative_error(tensors["y"], (tensors["x"].reshape(-1, 16).astype("f8") @ W.astype("f2")).ravel())
        < 1e-6
    )


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"verify": [{"z": W}]}, r"has \['z'\], but the model's inputs are \['x'\]"),
        ({"verify": [{"x": W[:2, :3]}]}, r"the model takes \(rows, 16\)"),
        ({"verify": [{"x": W}]}, "outside dims"),
        ({"verify": [{"x": [[1], [1, 2]]}]}, "is no array"),
        ({"verify": W}, "a list of inputs by name"),
        ({"verify": False, "tolerance": 0.1}, "which verify=False turns off"),
        ({"verify": True, "tolerance": -1}, "a relative error"),
        ({"verify": True, "tolerance": {"z": 1}}, "the outputs are 'y'"),
    ],
)
def test_wrong_options_are_named(tmp_path, options, words):
    with pytest.raises(ArgumentError, match=words):
        build_engine(from_onnx(written(tmp_path / "m.onnx", PRODUCT, w=W)), name="m", dims=ROWS, **options)


def test_a_graph_function_has_nothing_to_be_verified_against(options):
    with pytest.raises(ArgumentError, match="give samples"):
        build_engine(affine, **options, verify=True)


def test_made_up_inputs_that_the_model_refuses_ask_for_real_ones(tmp_path):
    text = "g (int64[4] ids) => (float[4,16] y) { far = Add(ids, k)  y = Gather(w, far) }"
    with pytest.raises(BuildError, match=r"(?s)onnxruntime fails.*out of data bounds.*Give real ones"):
        build_engine(
            from_onnx(written(tmp_path / "m.onnx", text, w=W, k=np.array(100))), name="m", verify=True
        )


def test_the_stored_answers_decide_whether_an_engine_is_served(tmp_path, stand_in, run_python):
    """The stand-in computes 2x + 1, whatever the model says."""
    text = "g (float[rows,64] x) => (float[rows,64] y) { a = Mul(x, two)  y = Add(a, shift) }"
    paths = []
    for shift, tolerance in [(1.01, None), (1.1, None), (1.1, 0.1)]:
        graph = from_onnx(written(tmp_path / "m.onnx", text, two=np.float32(2), shift=np.float32(shift)))
        paths.append(
            str(
                build_engine(
                    graph, name="m", inputs={"x": AFFINE_ROWS}, verify=True, tolerance=tolerance
                ).path
            )
        )
    code = """
        for path in paths * 2:
            try:
                print(load_engine(path).entry.reason)
            except SampleCheckError as error:
                print(error)
    """
    out, log = run_python(stand_in + textwrap.dedent(code), paths=paths)
    close, wrong, tolerated, *again = out.splitlines()
    assert (close, tolerated, again) == ("loaded", "loaded", [close, wrong, tolerated])
    assert re.search(
        r"output 'y' .* relative error of 0.04\d* against the model in onnxruntime; the limit is 0.01.* Try ",
        wrong,
    )
    assert log.count("passed its check") == 2


@pytest.mark.gpu
def test_an_overflow_is_refused_and_not_pushed_and_the_advice_mends_it(tmp_path, caplog):
    caplog.set_level(logging.INFO, "tensoracle")
    text = "g (float[rows,16] x) => (float[rows,16] y) { a = MatMul(x, big)  b = MatMul(a, big)  c = Relu(b)  y = MatMul(c, w) }"
    path, remote = written(tmp_path / "m.onnx", text, big=W * 1000, w=W), tmp_path / "remote"
    remote.mkdir()
    options = {"name": "m", "dims": ROWS, "verify": True, "remote": remote, "push": True}
    for attempt in (build_engine, open_engine):
        with pytest.raises(SampleCheckError, match=r"output 'y' .*not finite.*limit is 0.03.*bfloat16"):
            attempt(from_onnx(path, dtype="float16"), **options)
    with pytest.raises(SampleCheckError):
        load_engine(name="m")
    assert not list(remote.rglob("*.engine"))
    for mended in (from_onnx(path, dtype="bfloat16"), from_onnx(path, dtype="float16", keep_fp32="MatMul")):
        assert (
            relative_error(
                open_engine(mended, **options)(x=W[:5])["y"], np.maximum(W[:5] @ W @ W * 1e6, 0) @ W
            )
            < 2e-2
        )
    with pytest.raises(
        SampleCheckError,
        match=r"relative error of [0-9.e-]+ against the model in onnxruntime; the limit is 1e-05",
    ):
        open_engine(from_onnx(path, dtype="bfloat16"), **options, tolerance=1e-5)

from unittest import mock

import numpy as np
import pytest
from onnx_models import relative_error, stored, tensoracle, weights, written
from small_graphs import affine

from tensoracle.core import ArgumentError, SampleCheckError, describe_gpu
from tensoracle.runtime import Buckets, build_engine, from_onnx, open_engine
from tensoracle.runtime.opening import tuning
from tensoracle.runtime.resolving import loading
from tensoracle.runtime.running.entry import describe_entry

pytest.importorskip("onnxruntime", reason="onnxruntime is not installed")

LAYER = "g (float[rows,64] x) => (float[rows,64] y) { a = MatMul(x, w)  y = Add(a, b) }"


@pytest.fixture
def doubling(tmp_path):
    return written(tmp_path / "m.onnx", LAYER, w=2 * np.eye(64, dtype="f4"), b=np.ones(64, "f4"))


@pytest.mark.parametrize(
    ("times", "kept"),
    [
        ({"default": 100, "other": 90, "third": 95}, "other"),
        ({"default": 100, "other": 99.5}, "default"),
        ({"default": None, "other": 200}, "other"),
        ({"default": None, "other": None}, "default"),
    ],
)
def test_the_fastest_form_that_passed_is_kept(times, kept):
    assert tuning.fastest(times) == kept


def test_wrong_uses_are_named(doubling, options):
    with pytest.raises(ArgumentError, match="give True, or one form: 'default', 'as_written'"):
        build_engine(from_onnx(doubling), name="m", tune="fast")
    with pytest.raises(ArgumentError, match="cannot have verify=False"):
        build_engine(from_onnx(doubling), name="m", dims={"rows": 2}, tune=True, verify=False)
    with pytest.raises(ArgumentError, match="a graph function has one"):
        build_engine(affine, **options, tune=True)


def test_without_a_gpu_a_form_can_only_be_named(doubling, run_python):
    code = """
        try:
            build_engine(from_onnx(path, dtype="float16"), name="m", dims={"rows": 2}, tune=True)
        except NoGpuError as error:
            print(error)
    """
    out, _ = run_python(code, path=str(doubling), env={"CUDA_VISIBLE_DEVICES": ""})
    assert out.startswith("tune=True times the engine on a GPU")
    named = build_engine(from_onnx(doubling, dtype="float16"), name="m", dims={"rows": 2}, tune="as_written")
    command = ["build", doubling, "--fp16", "--dims=rows=2", "--form=as_written", "--no-build", "--json"]
    assert tensoracle(*command).json["key"] == named.key


def test_a_form_that_fails_its_check_is_passed_over_and_a_hit_times_nothing(doubling, monkeypatch):
    """The engines are built, and their loading and timing are planted."""
    loaded = []

    def load(native, *_):
        loaded.append(describe_entry(native))
        assert stored(loaded[-1])
        if len(loaded) == 1:
            raise SampleCheckError("planted")
        return mock.MagicMock(_plan=None)

    monkeypatch.setattr(loading, "load", load)
    monkeypatch.setattr(tuning, "describe_gpu", lambda _: {"kind": {"name": "a GPU"}})
    monkeypatch.setattr(tuning, "_microseconds", lambda *_: 7.0)
    graph, options = from_onnx(doubling, dtype="float16"), {"name": "m", "dims": {"rows": 2}, "tune": True}
    entry = build_engine(graph, **options)
    (form,) = entry.tuning["microseconds"].keys() - {"default"}
    assert entry.tuning == {"form": form, "gpu": "a GPU", "microseconds": {"default": None, form: 7.0}}
    assert list(entry.path.parent.glob("*.engine")) == [entry.path]
    again = build_engine(graph, **options, check_graph=True)
    assert (again.built, again.tuning, len(loaded)) == (False, entry.tuning, 2)


def test_forms_that_differ_only_in_an_attribute_are_both_timed(tmp_path, monkeypatch):
    """The default form gives this convolution a dilation, and changes no operator."""
    monkeypatch.setattr(loading, "load", lambda *_: mock.MagicMock(_plan=None))
    monkeypatch.setattr(tuning, "describe_gpu", lambda _: {"kind": {"name": "a GPU"}})
    monkeypatch.setattr(tuning, "_microseconds", lambda *_: 7.0)
    text = "g (float[1,256,4,4] x) => (float[1,8,4,4] y) { y = Conv(x, w) }"
    graph = from_onnx(written(tmp_path / "m.onnx", text, w=weights(8, 256, 1, 1)), dtype="float16")
    timed = build_engine(graph, name="m", tune=True).tuning["microseconds"]
    assert timed.keys() == {"default", "as_written"}


@pytest.mark.gpu
def test_tuning_on_a_gpu_records_each_forms_time(tmp_path):
    w, b = weights(64, 64), weights(64)
    graph = from_onnx(written(tmp_path / "m.onnx", LAYER, w=w, b=b), dtype="float16")
    options = {"name": "m", "dims": {"rows": Buckets(2, 8)}, "tune": True}
    engine = open_engine(graph, **options)
    found, x = engine.entry.tuning, weights(5, 64)
    assert found["gpu"] == describe_gpu()["kind"]["name"]
    assert len(found["microseconds"]) > 1
    assert found["microseconds"][found["form"]] <= 1.02 * min(found["microseconds"].values())
    assert relative_error(engine(x=x)["y"], x @ w + b) < 3e-3
    assert open_engine(graph, **options, no_build=True, check_graph=True).entry.tuning == found

"""A pass is a default only where it is known to pay, and the GPU at hand never decides a hit."""

import json

import pytest
import test_forms as blocks
from onnx_models import weights, written

from tensoracle.convert.onnx import Target, load_model, reform, rewrite
from tensoracle.convert.onnx.graph.usual_sizes import UsualSizes
from tensoracle.core import NoGpuError, _native
from tensoracle.runtime import Buckets, build_engine, from_onnx
from tensoracle.runtime.declaring.options import parse_profiles
from tensoracle.runtime.graphs.onnx import forms, targets

FULL = Target(False, (11, 3), 90, may_launch=True)
DIMS = {"batch": 2, "length": 16}


def feed_forward(folder):
    text = """<ir_version: 10, opset_import: ["" : 20]>
    g (float[batch,length,64] x) => (float[batch,length,4096] y) { p = MatMul(x, w)  y = Gelu(p) }"""
    return written(folder / "m.onnx", text, w=weights(64, 4096))


def passes_for(path, target, form="default"):
    model = load_model(path)
    rewrite(model, dtype="float16")
    return reform(model, form, target=target)


def notes_of(entry):
    return json.loads(_native.open_entry(json.dumps({"path": str(entry.path)})).describe())["build"]["notes"]


def put_gpu(monkeypatch, capability, driver=13000):
    def describe(device):
        if capability is None:
            raise NoGpuError("there is none")
        return {"kind": {"compute_capability": capability}, "driver": driver}

    monkeypatch.setattr(targets, "describe_gpu", describe)


@pytest.mark.parametrize(
    ("target", "joins", "steers"),
    [
        (Target(capability=90), True, True),
        (Target(), True, True),
        (Target(capability=89, may_launch=True), True, False),
        (FULL, False, False),
    ],
    ids=["measured", "no GPU", "another GPU", "full TensorRT"],
)
def test_the_default_form_follows_the_target(tmp_path, target, joins, steers):
    assert ("fuse_qkv_projections" in passes_for(blocks.block(tmp_path), target)) == joins
    assert ("unfuse_gelus" in passes_for(feed_forward(tmp_path), target)) == steers
    assert "unfuse_gelus" in passes_for(feed_forward(tmp_path), target, "one_plan")


@pytest.mark.parametrize(("built_on", "opened_on"), [(None, 89), (89, 90)])
def test_an_entry_is_a_hit_on_any_gpu_even_if_its_graph_is_checked(
    tmp_path, monkeypatch, built_on, opened_on
):
    graph = from_onnx(feed_forward(tmp_path), dtype="float16")
    put_gpu(monkeypatch, built_on)
    built = build_engine(graph, name="m", dims=DIMS)
    assert ("unfuse_gelus" in notes_of(built)["passes"]) == (built_on is None)
    put_gpu(monkeypatch, opened_on)
    assert build_engine(graph, name="m", dims=DIMS, no_build=True, check_graph=True).key == built.key


@pytest.mark.parametrize(
    ("options", "live", "machine"),
    [
        ({}, False, (90, True)),
        ({}, True, (90, False)),
        ({"compute_capabilities": [89, 86]}, False, (86, False)),
        ({"refittable": True}, False, (None, False)),
    ],
)
def test_the_options_may_rule_out_the_gpu_at_hand_and_a_program(monkeypatch, options, live, machine):
    put_gpu(monkeypatch, 90)
    assert targets.Machine.at_hand(options, has_live_weights=live) == targets.Machine(*machine)


def test_an_older_driver_gets_none_of_our_kernels(monkeypatch):
    put_gpu(monkeypatch, 90, driver=12080)
    assert targets.Machine.at_hand({}, has_live_weights=False) == targets.Machine(90, False)


def test_an_entry_with_a_version_of_its_own_outlasts_new_forms(tmp_path, monkeypatch):
    graph, options = from_onnx(feed_forward(tmp_path), dtype="float16"), {"name": "m", "graph_version": "1"}
    with monkeypatch.context() as earlier:
        earlier.setattr(forms, "_VERSION", 5)
        built = build_engine(graph, dims={"batch": Buckets(2), "length": 16}, **options)
    assert built.identity["model"]["form_version"] == 5
    assert not build_engine(graph, dims={"batch": Buckets(2), "length": 16}, **options).built


def test_the_usual_sizes_are_those_of_the_largest_profile(tmp_path):
    model = load_model(feed_forward(tmp_path))
    profiles = parse_profiles([{"x": (1, 8, 64)}, {"x": (4, 9, 64)}, {"x": (2, 8, 64)}])
    result = model.graph.outputs[0]
    assert UsualSizes(model, targets.target_of(None, profiles)).shape(result) == (4, 9, 4096)
    assert UsualSizes(model, Target()).shape(result) is None

"""`debug` and the profile of layers, with TensorRT. Each test prints its report."""

import json

import numpy as np
import onnx
import pytest
from onnx_models import tensoracle
from planted_models import TRIU, WIDTH, X, fused_pair_loses_its_sign, layered, plant_overflow, residual

from tensoracle.core import SampleCheckError
from tensoracle.runtime import Buckets, compile_module, debug, from_onnx, from_torch, open_engine
from tensoracle.runtime.debugging import subjects

pytestmark = pytest.mark.gpu


@pytest.fixture
def architecture(torch):
    from torch_models import make_case

    def make(name, *, small=False):
        case = make_case(name, small=small)
        return case, case.make_inputs(1, 64)

    return make


@pytest.mark.parametrize(("name", "seed"), [("bert", 1), ("resnet", 2), ("llama", 3)])
def test_a_planted_overflow_is_found_and_cured(architecture, private_cache, name, seed):
    case, example = architecture(name)
    path = plant_overflow(case.module, example, seed)
    found = debug(from_torch(case.module, example, dtype="float16"))
    print(found)
    assert (found.faults[0].kind, found.faults[0].module) == ("overflow", path)
    assert path in found.cure.keep_fp32
    assert found.cure.nodes < found.nodes / 10
    assert not private_cache.exists()


def test_a_sound_model_is_sound(architecture):
    case, example = architecture("vit")
    found = debug(from_torch(case.module, example, dtype="float16"))
    print(found)
    assert (found.sound, found.faults, len(found.readings) > 20) == (True, (), True)


@pytest.mark.parametrize("dtype", [None, "float16"])
def test_triu_pos_in_a_larger_model_is_tensorrts_fault(tmp_path, monkeypatch, dtype):
    # Without its repair, the parser takes the lower triangle.
    monkeypatch.setattr("tensoracle.convert.onnx.repairs.name_triangles", lambda _: False)
    found = debug(
        from_onnx(residual(tmp_path / "m.onnx", {6: "triu"}), dtype=dtype), X | TRIU, fault_dir=tmp_path
    )
    print(found)
    (fault,) = found.faults
    assert (fault.kind, fault.node, found.cure) == ("operator", "/block6/upper", None)
    result = tensoracle("build", fault.files[0], "--verify", fault.files[1])
    assert (result.status, "gives wrong answers" in result.err) == (1, True), result.err


def test_drift_is_told_from_overflow_and_cured(tmp_path):
    found = debug(from_onnx(residual(tmp_path / "m.onnx", {5: "drift"}), dtype="float16"), X)
    print(found)
    assert [(fault.kind, fault.module) for fault in found.faults] == [("drift", "block5")]
    assert (found.cure.nodes < found.nodes / 10, found.cure.error < 0.01) == (True, True)


def test_a_fault_that_marking_hides_is_found_by_cutting(tmp_path, monkeypatch):
    """The fault is put into each model on its way to TensorRT, which builds and runs every cut."""
    parse, outputs = subjects.parse_model, []

    def parse_spoilt(network, path, source):
        model, spoilt = onnx.load(path), tmp_path / "spoilt.onnx"
        fused_pair_loses_its_sign(model)
        onnx.save(model, spoilt)
        outputs.append(len(model.graph.output))
        return parse(network, spoilt, source)

    monkeypatch.setattr(subjects, "parse_model", parse_spoilt)
    found = debug(from_onnx(residual(tmp_path / "m.onnx", {7: "pair"})), X, fault_dir=tmp_path)
    print(found)
    (fault,) = found.faults
    assert (fault.kind, fault.node, fault.hidden) == ("operator", "/block7/r", True)
    assert [node.op_type for node in onnx.load(fault.files[0]).graph.node] == ["Sin", "Neg"]
    assert sum(count > 1 for count in outputs) == 1


def test_an_overflow_in_a_graph_function_is_found_by_its_layers_name():
    found = debug(layered(overflow_at=5, rows=-1), X, dims={"batch": (1, 4, 8)})
    print(found)
    assert [(fault.kind, fault.node) for fault in found.faults] == [("overflow", "up")]
    assert found.cure.keep_fp32 == ("up", "down")
    assert debug(layered(), X).sound


def test_auto_cures_an_onnx_model_with_varying_sizes(tmp_path):
    path, options = (
        residual(tmp_path / "m.onnx", {4: "overflow"}, rows="n"),
        {"name": "m", "dims": {"n": (1, 4, 8)}},
    )
    with pytest.raises(SampleCheckError):
        open_engine(from_onnx(path, dtype="float16"), verify=True, **options)
    with open_engine(from_onnx(path, dtype="float16", keep_fp32="auto"), **options) as engine:
        assert engine.entry.keep_fp32 == ("/block4/big", "/block4/back")
        assert np.isfinite(engine(X)["y"]).all()
    with open_engine(from_onnx(path, dtype="float16", keep_fp32="auto"), no_build=True, **options) as again:
        assert (again.entry.built, again.entry.keep_fp32) == (False, engine.entry.keep_fp32)


def test_auto_cures_a_module(architecture, torch):
    case, example = architecture("bert", small=True)
    path = plant_overflow(case.module, example, 1)
    with compile_module(case.module, example, dtype="float16", keep_fp32="auto", **case.options) as fast:
        assert path in fast.engine.entry.keep_fp32
        expected = case.module(**example).last_hidden_state
        torch.testing.assert_close(fast(**example).last_hidden_state, expected, atol=0.05, rtol=0.05)


def test_a_planted_slow_layer_tops_the_profile(tmp_path):
    # So large that the turns of other processes on the GPU do not outweigh it.
    inputs = {"x": np.tile(X["x"], (4096, 1))}
    open_engine(layered(rows=16384), name="plain").close()
    with open_engine(layered(slow_at=5, rows=-1), name="slow", dims={"batch": (1, 16384, 16384)}) as engine:
        with engine.create_execution() as execution:
            before = execution.run(inputs)["y"]
            profile = execution.profile(inputs)
            np.testing.assert_allclose(execution.run(inputs)["y"], before, atol=0.02)
        shown = json.loads(tensoracle("cache", "show", "slow", "--json").out)
        assert shown["activation_bytes"] == engine.activation_bytes
        assert 2 * 4096 * 4096 < shown["weight_bytes"] < 2.2 * 4096 * 4096
    print(profile)
    (top,) = profile.slowest(1)
    assert ("slow" in top.nodes, top.kind, profile.replayed) == (True, "matrix product", True)
    assert (top.outputs[0].dtype, top.outputs[0].shape[-1]) == ("float16", 4096)
    result = tensoracle(
        "bench", "slow", "--against", "plain", "--shapes", f"x:16384x{WIDTH}", "--trace", tmp_path / "t.json"
    )
    print(result.out)
    assert "slow" in result.out.split("made of\n")[1].splitlines()[0]
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    assert {event["tid"] for event in events if event["ph"] == "X"} == {1, 2}


def test_a_modules_profile_names_its_submodules(architecture):
    case, example = architecture("bert", small=True)
    with (
        compile_module(case.module, example, dtype="float16") as fast,
        fast.engine.create_execution() as execution,
    ):
        profile = execution.profile({name: tensor.cuda() for name, tensor in example.items()})
    print(profile)
    assert "encoder.layer.0.intermediate.dense" in {
        module for layer in profile.layers for module in layer.modules
    }


def test_a_padded_call_is_profiled_in_its_bucket():
    engine = open_engine(layered(rows=-1), name="m", dims={"batch": Buckets(2, 8)})
    with engine, engine.create_execution(pad=0) as execution:
        profile = execution.profile(X)
    print(profile)
    (layer,) = (layer for layer in profile.layers if "dense3" in layer.nodes)
    assert layer.outputs[0].shape in ((8, WIDTH), (-1, WIDTH))

"""The search, with NumPy in fp16 as the engine. test_gpu_debugging.py has TensorRT."""

import contextlib
import json
import math

import numpy as np
import onnx
import pytest
from onnx_models import tensoracle, weights, written
from planted_models import TRIU, NumpyEngine, X, fused_pair_loses_its_sign, layered, numpy_runner, residual
from safetensors.numpy import load_file

from tensoracle.core import ArgumentError, NoGpuError, SampleCheckError, describe_gpu
from tensoracle.runtime import build_engine, debug, from_onnx
from tensoracle.runtime.debugging import entry_point, locating, subjects, trial_engines
from tensoracle.runtime.debugging.errors import Measurement, measure
from tensoracle.runtime.debugging.flow import Flow, Node
from tensoracle.runtime.graphs.references import stored_references
from tensoracle.runtime.opening import engines as opening
from tensoracle.runtime.resolving import entries, loading
from tensoracle.runtime.running.entry import describe_entry


@pytest.fixture
def engines(monkeypatch, tmp_path):
    """`engines(spoil)` makes NumPy the engine of every trial, and returns the list of their models."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(entry_point, "require_gpu", lambda device: None)

    def install(spoil=None):
        built = []
        monkeypatch.setattr(subjects, "tensorrt_runner", lambda *_: numpy_runner(spoil, built))
        return built

    install()
    return install


def in_fp16(tmp_path, plants=None, keep=None, **shape):
    return from_onnx(residual(tmp_path / "m.onnx", plants, **shape), dtype="float16", keep_fp32=keep)


def lower_for_upper(model):
    for node in model.graph.node:
        if node.op_type == "Trilu":
            node.attribute[0].i = 0


def test_a_sound_model_is_sound_although_its_mask_is_beyond_fp16(engines, tmp_path):
    found = debug(in_fp16(tmp_path, {3: "mask"}), X)
    assert (found.sound, found.faults, found.cure, found.trials) == (True, (), None, 2)
    assert len(found.readings) > 60
    assert 0 < max(reading.error for reading in found.readings) < 0.01
    assert "The float16 engine is sound" in str(found)


def test_the_reference_hides_masked_scores_however_large_they_are(engines, tmp_path):
    text = "g (float[2,4] x) => (float[2,4] y) { s = MatMul(x, w)  m = Add(s, mask)  y = Softmax(m) }"
    constants = {"w": np.eye(4, dtype="f4"), "mask": np.float32([0, 0, 0, -3e38])}
    graph = from_onnx(written(tmp_path / "m.onnx", text, **constants), dtype="float16")
    found = debug(graph, {"x": np.float32([[1, 2, 3, 30], [3, 2, 1, 20]])})
    assert found.sound
    assert max(reading.error for reading in found.readings) < 0.01


@pytest.mark.parametrize("block", [0, 17, 39])
def test_an_overflow_is_found_and_cured_in_three_trials(engines, tmp_path, block):
    found = debug(in_fp16(tmp_path, {block: "overflow", 5: "mask"}, blocks=40), X)
    (fault,) = found.faults
    assert (fault.kind, fault.node, fault.module) == ("overflow", f"/block{block}/big", f"block{block}")
    assert (fault.error, fault.input_error < 0.01, 65504 < fault.largest <= 131072) == (math.inf, True, True)
    assert found.cure.keep_fp32 == (f"/block{block}/big", f"/block{block}/back")
    assert (found.trials, found.cure.nodes < found.nodes / 10, found.cure.error < 0.01) == (3, True, True)


def test_drift_is_told_from_overflow_and_faults_behind_the_first_are_cured_too(engines, tmp_path):
    found = debug(in_fp16(tmp_path, {2: "overflow", 5: "drift", 9: "overflow"}), X)
    assert [(fault.kind, fault.node) for fault in found.faults] == [
        ("overflow", "/block2/big"),
        ("drift", "/block5/r"),
    ]
    assert len(found.cure.keep_fp32) <= 7
    assert debug(in_fp16(tmp_path, {2: "overflow", 5: "drift", 9: "overflow"}, found.cure.keep_fp32), X).sound


def test_an_error_that_creeps_up_is_cured_by_ever_more_nodes(engines, tmp_path):
    before = debug(in_fp16(tmp_path), X).outputs["y"].error
    found = debug(in_fp16(tmp_path), X, tolerance=before / 2)
    assert ({fault.kind for fault in found.faults}, found.cure.error <= before / 2) == ({"drift"}, True)


@pytest.mark.parametrize("dtype", [None, "float16"])
def test_a_wrong_operator_is_named_and_written_out(engines, tmp_path, dtype):
    engines(lower_for_upper)
    (tmp_path / "model-fault.onnx").write_text("the user's")
    found = debug(from_onnx(residual(tmp_path / "m.onnx", {6: "triu"}), dtype=dtype), X | TRIU)
    (fault,) = found.faults
    assert (fault.kind, fault.operator, fault.in_fp32, found.cure) == ("operator", "Trilu", True, None)
    assert (tmp_path / "model-fault.onnx").read_text() == "the user's"
    model, inputs = fault.files[0], load_file(fault.files[1])
    onnx.checker.check_model(model, full_check=True)
    assert [node.op_type for node in onnx.load(model).graph.node] == ["Trilu"]
    np.testing.assert_array_equal(NumpyEngine(model).run(inputs)["upper6"], np.triu(TRIU["t"], 2))


def test_a_fault_that_marking_hides_is_found_by_cutting(engines, tmp_path):
    built = engines(fused_pair_loses_its_sign)
    found = debug(from_onnx(residual(tmp_path / "m.onnx", {7: "pair"})), X)
    (fault,) = found.faults
    assert (fault.kind, fault.node, fault.hidden) == ("operator", "/block7/r", True)
    assert [node.op_type for node in onnx.load(fault.files[0]).graph.node] == ["Sin", "Neg"]
    assert [len(model.graph.output) > 1 for model in built].count(True) == 1
    assert found.trials == len(built) < 16


def test_a_kernel_that_is_wrong_only_in_fp16_is_tensorrts_fault_and_is_cured(engines, tmp_path):
    def spoil(model):
        types = {
            value.name: value.type.tensor_type.elem_type
            for value in (*model.graph.value_info, *model.graph.output)
        }
        for node in model.graph.node:
            if node.op_type == "Sin" and types[node.output[0]] == onnx.TensorProto.FLOAT16:
                node.op_type = "Cos"

    engines(spoil)
    found = debug(in_fp16(tmp_path, {4: "pair"}), X, fault_dir=None)
    assert [(one.kind, one.node, one.in_fp32, one.files) for one in found.faults] == [
        ("operator", "/block4/sin", False, ())
    ]
    assert "/block4/sin" in found.cure.keep_fp32


def test_the_engine_under_test_is_in_the_form_that_the_user_gets(engines, tmp_path):
    def spoil(model):
        for node in model.graph.node:
            if node.op_type == "Sigmoid":
                node.op_type = "Cos"
                del node.attribute[:]

    engines(spoil)
    text = """<ir_version: 9, opset_import: ["" : 20]> g (float[1, 4, 64] x) => (float[1, 4, 64] y) {
        a = MatMul(x, w)  b = Gelu(a)  y = MatMul(b, back) }"""
    # The default form leaves a small layer's GELU as it is.
    path = written(tmp_path / "m.onnx", text, w=weights(64, 4096), back=weights(4096, 64))
    graph, inputs = from_onnx(path, dtype="float16"), {"x": X["x"][None]}
    found = debug(graph, inputs)
    assert ([(fault.kind, fault.node) for fault in found.faults], found.cure.tune) == (
        [("form", "b")],
        "as_written",
    )
    assert "Cure: tune='as_written'" in str(found)
    assert debug(graph, inputs, tune="as_written").sound


def test_a_trial_holds_no_more_than_its_share_of_memory(engines, tmp_path, monkeypatch, private_cache):
    monkeypatch.setattr(locating, "MOST_BYTES", 4 * X["x"].nbytes)
    built = engines()
    (fault,) = debug(in_fp16(tmp_path, {9: "drift"}), X, cure=False).faults
    assert (fault.kind, fault.node) == ("drift", "/block9/r")
    assert max(len(model.graph.output) for model in built) <= 5
    assert not private_cache.exists()


def test_the_inputs_that_fail_are_found_among_several_and_subgraphs_stay_whole(engines, tmp_path):
    path = written(
        tmp_path / "m.onnx",
        """g (float[n, 2] x, bool c) => (float[n, 2] y) <float[2, 2] w = {300, 0, 0, 300}, float k = {0.001}> {
            a = MatMul(x, w)  b = MatMul(a, w)  s = Mul(b, k)
            y = If(c) <then_branch = t () => (float[n, 2] p) { p = Neg(s) }, else_branch = e () => (float[n, 2] q) { q = Abs(s) }>
        }""",
    )
    cases = [{"x": np.full((rows, 2), fill), "c": True} for rows, fill in ((1, 0.1), (3, 2.0))]
    assert debug(from_onnx(path, dtype="float16"), cases[0]).sound
    assert debug(from_onnx(path, dtype="float16"), cases).cure.keep_fp32 == ("b", "s")


def test_a_nan_of_the_models_own_is_traced_to_its_node(engines, tmp_path):
    text = "g (float[2] x) => (float[2] y) { a = Neg(x) b = Relu(a) c = Log(b) d = Sub(c, c) y = Abs(d) }"
    found = debug(from_onnx(written(tmp_path / "m.onnx", text)), {"x": [1, -1]})
    assert (found.sound, found.nan_in_reference.node) == (True, "c")
    assert "The model itself gives NaN" in str(found)


def test_a_mask_at_the_end_of_fp16_is_not_taken_into_the_cure(engines, tmp_path):
    text = """g (float16[2, 2] x, float16[2, 2] mask) => (float16[2, 2] y) {
        a = MatMul(x, w)  b = MatMul(a, w)  c = Div(b, a)  s = Add(x, mask)  p = Softmax(s)  y = Mul(c, p) }"""
    path = written(tmp_path / "m.onnx", text, w=np.eye(2, dtype="f2") * 300)
    found = debug(from_onnx(path), {"x": [[1, -20], [2, 1]], "mask": [[0, -65504], [0, 0]]})
    assert ([fault.node for fault in found.faults], found.cure.keep_fp32) == (["b"], ("b", "c"))


def test_the_command_prints_draws_and_fails(engines, tmp_path):
    path = residual(tmp_path / "m.onnx", {6: "overflow"})
    np.save("any.npy", X["x"])
    result = tensoracle("debug", path, "any.npy", "--fp16", "--plot", "along.png")
    assert (result.status, (tmp_path / "along.png").read_bytes()[:4]) == (1, b"\x89PNG")
    assert all(
        words in result.out
        for words in ("<- overflow", "float16 ends at 65504", "Cure: keep_fp32=['/block6/big'")
    )
    report = json.loads(tensoracle("debug", path, "--fp16", "--no-cure", "--json").out)
    assert (report["faults"][0]["node"], report["faults"][0]["error"], report["cure"]) == (
        "/block6/big",
        None,
        None,
    )
    assert tensoracle("debug", path, "any.npy", "--fp16", "--keep-fp32", "block6").status == 0
    assert tensoracle("debug", path, "--plot", "along.xyz").status == 2


@pytest.mark.parametrize(
    ("given", "options", "words"),
    [
        ({"z": X["x"]}, {}, r"the inputs are \['z'\], but the model's are \['x'\]"),
        ({"x": X["x"][:, :3]}, {}, r"has the shape \(4, 3\)"),
        (X["x"], {}, "give them by name"),
        (X, {"tolerance": {"logits": 1}}, "tolerance names 'logits'"),
    ],
)
def test_wrong_arguments_are_named(engines, tmp_path, given, options, words):
    with pytest.raises(ArgumentError, match=words):
        debug(in_fp16(tmp_path, blocks=1), given, **options)


def test_with_no_gpu_it_says_so_at_once(tmp_path):
    with contextlib.suppress(NoGpuError):
        pytest.skip(f"needs a machine with no GPU, and this has {describe_gpu()['kind']['name']}")
    with pytest.raises(NoGpuError, match="debugging runs engines"):
        debug(in_fp16(tmp_path, blocks=1), X)


@pytest.mark.parametrize("cutting", [False, True])
def test_an_error_that_the_next_node_puts_right_is_not_the_cause(cutting):
    names = [f"t{number}" for number in range(10)]
    nodes = [Node(at, name, "Op", (["x", *names][at],), (name,)) for at, name in enumerate(names)]
    errors = {name: Measurement(float(at == 4 or at >= 7), 1) for at, name in enumerate(names)}

    def trial(tensors):
        return None if cutting and len(tensors) > 1 else {name: errors[name] for name in tensors}

    known = {name: errors[name] for name in ("t4", "t9")}
    assert (
        locating.Locator(Flow(nodes, ["x"], ["t9"], names), {}, trial, known).first_wrong("t9", 0.1) == "t7"
    )


def test_errors_see_past_masks_and_huge_elements():
    right = np.array([-3.4e38, 1, 2, 3], np.float32)
    assert measure(np.array([-np.inf, 1, 2, 3]), right, is_score=True).error == 0
    assert measure(np.array([-np.inf, 1, 2, 3]), right).error == math.inf
    assert measure(np.float32([-3.4e38, -9, -9, -9]), right).error == 0.75
    assert measure(np.array([1, 2, 0, 0]), np.array([1, 2, 3, 4])).error == 0.5
    assert measure(np.array([np.nan, 3, 4.5]), np.array([np.nan, 3, 4])).error == pytest.approx(0.1)


def test_each_network_of_a_graph_functions_search_builds_with_the_types_that_it_should(engines, monkeypatch):
    class Built(Exception):
        pass

    def only_build(graph, options):
        native = entries.resolve(graph, options, None, will_load=False)
        raise Built(
            {one["name"]: one["dtype"] for one in json.loads(native.describe())["io"] if not one["input"]}
        )

    def types(action):
        with pytest.raises(Built) as built:
            action()
        return list(built.value.args[0].values())

    monkeypatch.setattr(trial_engines, "open_apart", only_build)
    with contextlib.ExitStack() as stack:
        trials = trial_engines.TrialEngines({}, stack)
        subject, (inputs,) = subjects.prepare(layered(overflow_at=0, rows=-1), X, {"name": "f"}, trials)
        nodes = {node.name: node for node in subject.flow.nodes}
        tensors = [nodes[name].outputs[0] for name in ("raise", "up", "down")]
        assert types(lambda: subject.reference(inputs, tensors)) == ["float32"] * 3
        assert types(lambda: subject.engine([inputs], tensors, [nodes["up"]]).__enter__()) == [
            "float16",
            "float32",
            "float16",
        ]
        assert types(lambda: subject.survey(inputs)) == ["float32"] * 30


@pytest.fixture
def checked_in_numpy(engines, monkeypatch, tmp_path):
    """Has NumPy run the check of each entry that is loaded, with the nodes that the entry says it keeps."""

    def load(native, device, io, graph=None, early=None):
        entry, (reference, _) = describe_entry(native), next(stored_references(native))
        graph = from_onnx(tmp_path / "m.onnx", dtype="float16", keep_fp32=entry.keep_fp32)
        if not debug(graph, reference.inputs, cure=False, fault_dir=None).sound:
            raise SampleCheckError("it gives wrong answers")
        return contextlib.ExitStack()

    monkeypatch.setattr(loading, "load", load)
    monkeypatch.setattr(loading, "start_cuda", lambda device: 0)


def test_auto_cures_once_and_stores_the_list(checked_in_numpy, tmp_path, private_cache):
    graph = in_fp16(tmp_path, {1: "overflow"}, "auto", blocks=2)
    entry = build_engine(graph, name="m")
    assert entry.keep_fp32 == ("/block1/big", "/block1/back")
    again = build_engine(graph, name="m", check_graph=True)
    assert (again.built, again.key, again.keep_fp32) == (False, entry.key, entry.keep_fp32)
    assert len(list(private_cache.glob("engines/*.engine"))) == 1
    assert "/block1/big, /block1/back" in tensoracle("cache", "show", "m").out
    listed = build_engine(in_fp16(tmp_path, {1: "overflow"}, entry.keep_fp32, blocks=2), name="m")
    structures = [json.loads(tensoracle("cache", "show", one.key, "--json").out) for one in (entry, listed)]
    assert structures[0]["weight_bytes"] == structures[1]["weight_bytes"]


def test_auto_leaves_a_sound_model_alone_and_reports_what_it_cannot_cure(checked_in_numpy, engines, tmp_path):
    assert build_engine(in_fp16(tmp_path, None, "auto", blocks=1), name="m").keep_fp32 == ()
    engines(lower_for_upper)
    graph = in_fp16(tmp_path, {0: "triu"}, "auto", blocks=1)
    with pytest.raises(SampleCheckError, match=r"found no cure. TensorRT's fault at Trilu"):
        build_engine(graph, name="m", verify=X | TRIU)
    with pytest.raises(SampleCheckError, match=r"wrong answers$"):
        build_engine(graph, name="m", verify=X | TRIU, no_build=True)
    with pytest.raises(ArgumentError, match="verify=False"):
        build_engine(graph, name="m", verify=False)


def test_auto_cures_what_a_layer_holds_once(checked_in_numpy, engines, tmp_path):
    graph, layer = in_fp16(tmp_path, {0: "overflow"}, "auto", blocks=1), tmp_path / "layer"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(opening, "_check_if_possible", lambda *_: True)
        assert build_engine(graph, name="m", cache_dir=layer).keep_fp32 == ()
    cured = build_engine(graph, name="m", cache_layers=[layer])
    again = build_engine(graph, name="m", cache_layers=[layer])
    assert (cured.built, again.built, again.path) == (True, False, cured.path)
    assert again.keep_fp32 == ("/block0/big", "/block0/back")

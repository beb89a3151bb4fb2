"""Profiles, from records as TensorRT writes them. test_gpu_debugging.py has real ones."""

import json

import pytest
from onnx_models import tensoracle
from planted_models import layered
from small_graphs import affine

from tensoracle.runtime import LayerProfile, LayerTime, build_engine
from tensoracle.runtime.profiling.pairing import pair_layers
from tensoracle.runtime.profiling.records import kind_of, layers_of


def profile_of(*layers):
    return LayerProfile(
        tuple(LayerTime(name, "elementwise", time, tuple(name)) for name, time in layers), 5.0, True, 1
    )


def test_fused_layers_go_back_to_their_nodes_and_modules():
    records = [
        {
            "Name": "__myl_AddMeanDiv_myl0_3",
            "LayerType": "kgen",
            "Outputs": [{"Dimensions": [1, -1, 8], "Datatype": "Half"}],
            "Inputs": [{"Dimensions": [2], "Format/Datatype": "Row major linear BF16 format"}],
            "Metadata": "[ONNX Layer: /layer/0/node_add]\x1f[ONNX Layer: /layer/0/norm/node_ln][Layer: (Unnamed Layer* 1) [Cast]]",
        },
        "/head/node_linear_myl0_4",
    ]
    fused, product = "__myl_AddMeanDiv_myl0_3", records[1]
    runs = [
        [(fused, 0.002), (product, 0.001), (product, 0.001)],
        [(fused, 0.9), (product, 0.002)],
        [(fused, 0.003)],
    ]
    first, second = layers_of(runs, records)
    assert first.nodes == ("/layer/0/node_add", "/layer/0/norm/node_ln", "(Unnamed Layer* 1) [Cast]")
    assert (first.modules, first.kind, first.microseconds) == (("layer.0", "layer.0.norm"), "reduction", 3)
    assert (str(first.outputs[0]), str(first.inputs[0])) == ("float16 1x?x8", "bfloat16 2")
    assert (second.modules, second.microseconds) == (("head",), 2)


@pytest.mark.parametrize(
    ("name", "layer_type", "kind"),
    [
        ("_gemm_mha_v2_myl0_7", "kgen", "attention"),
        ("/attention/conv/MatMul_myl0_0", "gemm", "matrix product"),
        ("__myl_FcTanh_myl0_2", "fusion", "matrix product"),
        ("stem_myl0_2", "correlation", "convolution"),
        ("__myl_ReshMove_myl0_6", "kgen", "copy"),
        ("__myl_SinReshTran_myl0_5", "kgen", "elementwise"),
        ("conv1 + relu", "CaskConvolution", "convolution"),
        ("a", "Novel", "novel"),
    ],
)
def test_kinds(name, layer_type, kind):
    assert kind_of(name, layer_type) == kind


def test_engines_that_fuse_differently_are_paired_by_their_nodes():
    pairs = pair_layers(
        profile_of(("ab", 3), ("c", 1), ("de", 9)), profile_of(("a", 1), ("bc", 2), ("d", 1), ("e", 1))
    )
    assert [("".join(one.sources), one.microseconds, one.other_microseconds) for one in pairs] == [
        ("de", 9, 2),
        ("abc", 4, 3),
    ]


def test_a_trace_has_the_layers_end_to_end(tmp_path):
    profile_of(("a", 1.5), ("b", 2.25), ("c", 1)).save_trace(tmp_path / "trace.json")
    slices = [
        event
        for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
        if event["ph"] == "X"
    ]
    assert [(event["name"], event["ts"]) for event in slices] == [("a", 0), ("b", 1.5), ("c", 3.75)]
    assert [event["dur"] for event in slices] == pytest.approx([1.5, 2.25, 1], abs=0.01)


def test_a_profile_leaves_its_execution_alone(stand_in, run_python, options):
    build_engine(affine, **options)
    code = """
engine = open_engine(affine, **options)
x = {"x": np.ones((2, WIDTH), np.float32)}
with engine.create_execution() as execution:
    profile = execution.profile(x, runs=3)
    assert execution.statistics.enqueues == 0 and (execution.run(x)["y"] == 3).all()
    assert not any(context().profiler for context in stand_in_tensorrt.contexts if context())
assert profile.replayed and profile.call_microseconds > 0
assert [(layer.nodes, layer.microseconds) for layer in profile.slowest()] == [(("scale",), 3), (("shift",), 1)]
from tensoracle.core.command import main
name = options["name"]
assert main(["bench", name, "--layers", "--iterations", "2"]) == main(["bench", name, "--against", name]) == 0
"""
    out, _ = run_python(stand_in + code, options=options)
    assert "3.0  75.0%  matrix product" in out
    assert "4.0 us in 2 layers" in out
    assert "+0.0  scale" in out


def test_cache_show_gives_the_memory_of_an_engine_that_was_never_loaded():
    def shown(name, rows):
        build_engine(layered(slow_at=0 if name == "wide" else None, rows=rows), name=name)
        return json.loads(tensoracle("cache", "show", name, "--json").out)

    small, wide = shown("small", 4), shown("wide", 4096)
    assert 2 * 12 * 64 * 64 <= small["weight_bytes"] < 3 * 12 * 64 * 64
    assert wide["weight_bytes"] > 2 * 4096 * 4096
    assert wide["activation_bytes"] >= 2 * 2 * 4096 * 4096 > small["activation_bytes"]
    assert "MiB of GPU memory" in tensoracle("cache", "show", "wide").out

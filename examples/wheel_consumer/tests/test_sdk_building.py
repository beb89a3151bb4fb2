"""The C++ SDK with TensorRT-RTX's builder, which needs no GPU. The C++ side is scenarios.cpp."""

import json
from pathlib import Path

import numpy as np
import pytest

from tensoracle.core import _native
from tensoracle.runtime import Range, Sample, as_weights, build_engine, constant, trt

ROOT = Path(__file__).parents[3]
BENCHMARK = ROOT / "packages/runtime/benchmarks/cpp/startup.cpp"
HEADERS = Path(_native.__file__).parent / "include/tensoracle"


def affine(network, weights):
    x = network.add_input("x", trt.float32, (-1, 4))
    scaled = network.add_elementwise(x, constant(network, weights["scale"]), trt.ElementWiseOperation.PROD)
    shift = constant(network, np.float32([[10, 20, 30, 40]]))
    y = network.add_elementwise(scaled.get_output(0), shift, trt.ElementWiseOperation.SUM).get_output(0)
    y.name = "y"
    network.mark_output(y)


def many_layers(network, weights):
    x = network.add_input("/in~put", trt.float32, (-1, 2, 8, 8))

    def then(layer, **settings):
        for name, value in settings.items():
            setattr(layer, name, value)
        return layer.get_output(0)

    def filled(*shape):
        return np.full(shape, 0.5, np.float32)

    x = then(network.add_convolution_nd(x, 2, (3, 3), as_weights(network, filled(36))), padding_nd=(1, 1))
    x = then(network.add_activation(x, trt.ActivationType.LEAKY_RELU), alpha=0.1)
    x = then(network.add_pooling_nd(x, trt.PoolingType.AVERAGE, (2, 2)), stride_nd=(2, 2))
    x = then(network.add_padding_nd(x, (0, 0), (0, 0)))
    x = then(network.add_shuffle(x), reshape_dims=(0, 32))
    ones = constant(network, filled(1, 32))
    x = then(network.add_normalization_v2(x, ones, ones, 2))
    how = trt.MatrixOperation
    x = then(network.add_matrix_multiply(x, how.NONE, constant(network, filled(8, 32)), how.TRANSPOSE))
    x = then(network.add_unary(x, trt.UnaryOperation.ERF))
    x = then(network.add_concatenation([x, x]), axis=1)
    x = then(network.add_softmax(x), axes=2)
    x = then(network.add_gather(x, constant(network, np.int32([0, 2, 4])), 1))
    x = then(network.add_topk(x, trt.TopKOperation.MAX, 2, 2))
    x = then(network.add_reduce(x, trt.ReduceOperation.AVG, 1, True))
    x = then(network.add_slice(x, (0, 0), (1, 1), (1, 1)))
    x = then(network.add_cast(x, trt.float16))
    x.name = "y"
    network.mark_output(x)


def declaration(name, weights):
    """What the C++ scenario of that name declares."""
    if name == "build_many_layers":
        inputs = {"/in~put": Range((1, 2, 8, 8), (2, 2, 8, 8), (3, 2, 8, 8))}
        return {"graph": many_layers, "name": "layers", "graph_version": "1", "inputs": inputs}
    profiles = [{"x": Range((1, 4), (2, 4), (8, 4))}, {"x": Range((16, 4), (16, 4), (32, 4))}]
    plain = {"graph": affine, "name": "affine", "graph_version": "1", "weights": weights, "inputs": profiles}
    if name == "build_plain":
        return plain
    if name == "build_without_a_version":
        return plain | {"graph_version": None}
    sample = Sample({"x": np.ones((1, 4), np.float32)}, {"y": np.float32([[11, 22, 33, 44]])}, 1e-5, 0.25)
    params = {"int": -3, "whole": 2.0, "small": 1e-7, "large": 1e22, "flag": True, "none": None}
    return plain | {
        "params": params | {"text": 'a"\\\n é'},
        "graph_files": weights,
        "samples": [sample],
        "workspace_limit": 1 << 32,
        "optimization_level": 1,
        "tf32": True,
        "compute_capabilities": [86, 89],
    }


SHARED = ["build_plain", "build_without_a_version", "build_with_every_option", "build_many_layers"]


@pytest.mark.parametrize("name", SHARED)
def test_an_engine_from_cpp_is_a_hit_in_python_with_the_same_network(scenario, weights, name):
    built = scenario(name, weights)
    entry = build_engine(**declaration(name, weights), no_build=True, check_graph=True)
    assert built["built"]
    assert (entry.key, str(entry.path), entry.built) == (built["key"], built["path"], False)


@pytest.mark.parametrize("name", SHARED)
def test_an_engine_from_python_is_a_hit_in_cpp_with_the_same_network(scenario, weights, name):
    entry = build_engine(**declaration(name, weights))
    found = scenario(name, weights, TENSORACLE_NO_BUILD="1", TENSORACLE_CHECK_GRAPH="1")
    assert (found["key"], found["built"], found["reason"]) == (entry.key, False, "hit")


def test_both_languages_note_the_same_memory(scenario, weights):
    def notes(path):
        return json.loads(_native.cache_inspect(path, False))["header"]["build"]["notes"]

    from_cpp = notes(scenario("build_many_layers", weights)["path"])
    assert from_cpp == notes(
        build_engine(**declaration("build_many_layers", weights), force_rebuild=True).path
    )
    assert from_cpp["weight_bytes"] > 0


def test_check_graph_finds_a_changed_constant(scenario):
    build_engine(**declaration("build_many_layers", None))
    found = scenario("build_many_layers", "other", may_fail=True, TENSORACLE_CHECK_GRAPH="1")
    assert found["outcome"].startswith("14: ")
    assert "layer 0" in found["outcome"]
    assert "kernel" in found["outcome"]


def test_without_a_version_the_function_runs_once_and_a_change_is_a_miss(scenario, weights):
    found = [scenario("build_without_a_version", weights, **changes) for changes in ({}, {"ROWS": "n"}, {})]
    assert [(one["built"], one["calls"]) for one in found] == [(True, 1), (True, 1), (False, 1)]
    assert found[1]["reason"] == "tensor.x: (none) -> {'dimension_names': 'n, '}"


def test_a_miss_gives_its_reason(scenario, weights):
    build_engine(**declaration("build_plain", weights) | {"graph_version": "0"})
    assert "graph.version: '0' -> '1'" in scenario("build_plain", weights)["reason"]


def test_an_exception_reaches_the_caller_and_leaves_neither_file_nor_lock(scenario, weights):
    found = scenario("throw_from_the_graph", weights)
    assert (found["caught"], found["left"], found["built"]) == (42, [], True)


def test_each_mistake_has_its_own_message(scenario, weights, private_cache, compile_cpp):
    creator = ROOT / "examples/cubin_plugin/tests/named_creator.cpp"
    found = scenario("make_mistakes", weights, PLUGIN=compile_cpp("-shared", '-DNAME="p"', creator, rtx=True))
    for label, (status, words) in {
        "no name": (1, "name must have"),
        "no file": (2, "absent.safetensors"),
        "no range": (27, "give its Range"),
        "no build": (12, "building is forbidden"),
        "bad io": (27, "'y' as float16"),
        "bad param": (1, "inf is not a finite number"),
        "bad target": (1, "cannot build for compute capability 61"),
        "plugin": (26, "plugin"),
        "short tensor": (1, "7 values do not fill the shape (2, 4)"),
        "no tensor": (8, "'scale'"),
        "bad reshape": (1, "4 elements, which do not fill (3,)"),
        "bad type": (1, "TensorRT has no float64"),
        "no output": (11, "marked no output"),
        "refused": (11, "TensorRT refused part of the network:\n"),
        "bad shapes": (11, "cannot work out the shape of 'y':\n"),
        "not an engine": (9, "engine file"),
        "nothing to load": (1, "either a path, or a name or key"),
    }.items():
        assert found[label].startswith(f"{status}: "), found[label]
        assert words in found[label]
    assert not list(private_cache.glob("engines/*"))


def test_without_a_gpu_open_engine_saves_the_engine_and_says_where(scenario, weights, private_cache):
    message = scenario("open_without_a_gpu", weights, CUDA_VISIBLE_DEVICES="")["open"]
    (saved,) = private_cache.glob("engines/*.engine")
    assert message.startswith("16: loading an engine needs a GPU")
    assert str(saved) in message


@pytest.mark.parametrize("rtx", [False, True], ids=["tensorrt", "rtx"])
def test_all_headers_compile_together_without_warnings(compile_cpp, tmp_path, rtx):
    source = tmp_path / "all.cpp"
    includes = "".join(f"#include <tensoracle/{header.name}>\n" for header in HEADERS.glob("*.hpp"))
    source.write_text(f'{includes}#include "{BENCHMARK}"\n')
    # Some warnings come only from the optimiser, and only for code that is called.
    compile_cpp("-S", "-O2", "-Wconversion", source, rtx=rtx)

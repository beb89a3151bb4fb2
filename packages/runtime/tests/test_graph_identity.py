"""A graph with no version is known by its network; one with a version can be checked against its entry."""

import dataclasses
import functools
import json
import logging
import os
import resource
import threading
import types
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file
from small_graphs import WIDTH, affine, affine_options, finish, key_of

from tensoracle.core import ArgumentError, CacheMissError, StaleGraphError, Weights, _native
from tensoracle.runtime import active_backend, build_engine, constant, trt
from tensoracle.runtime.backend import library

GRAPH = """
from small_graphs import *
import layers
def graph(network, weights):
    affine(network, weights, layers.ROWS)
"""
BUILD = """
    sys.path.insert(0, folder); sys.dont_write_bytecode = True
    import model
    print(build_engine(model.graph, **options).reason)
"""


@pytest.fixture
def unversioned(options):
    return options | {"graph_version": None}


def times(network, factor):
    x = network.add_input("x", trt.float32, (4,))
    factors = constant(network, np.full(4, factor, np.float32) if np.isscalar(factor) else factor)
    finish(network, network.add_elementwise(x, factors, trt.ElementWiseOperation.PROD).get_output(0))


def test_a_helpers_edit_is_a_miss_and_a_comment_or_another_folder_is_a_hit(unversioned, run_python, tmp_path):
    def reason(name, graph, helper):
        (folder := tmp_path / name).mkdir()
        (folder / "model.py").write_text(graph)
        (folder / "layers.py").write_text(helper)
        return run_python(BUILD, options=unversioned | {"inputs": None}, folder=str(folder))[0]

    assert reason("one", GRAPH, "ROWS = 4") == "no entry named 'affine'"
    assert reason("two", f"# A comment.\n{GRAPH}", "ROWS = 2 + 2") == "hit"
    assert reason("three", GRAPH, "ROWS = 5") == "input or output 0 ('x') differs: shape: (4, 64) -> (5, 64)"


FACTOR = 2


class Model:
    factor = 2

    def __call__(self, network, weights):
        times(network, self.factor)


def test_a_global_a_class_attribute_the_environment_and_a_file_all_count(monkeypatch, tmp_path):
    def graph(network, weights):
        times(network, FACTOR * Model.factor * int(os.environ["FACTOR"]) * int(path.read_text()))

    path = tmp_path / "factor"
    path.write_text("1")
    monkeypatch.setenv("FACTOR", "1")
    keys = [key_of(graph)]
    for change in (
        lambda: monkeypatch.setitem(globals(), "FACTOR", 3),
        lambda: monkeypatch.setattr(Model, "factor", 5),
        lambda: monkeypatch.setenv("FACTOR", "7"),
        lambda: path.write_text("11"),
    ):
        change()
        keys.append(key_of(graph))
    assert len(set(keys)) == 5


def test_the_key_is_that_of_the_code_that_runs_whatever_its_file_holds(tmp_path):
    def load(factor):
        source = f"def graph(network, weights): times(network, {factor})"
        (tmp_path / "model.py").write_text(source)
        module = types.ModuleType("model")
        module.times = times
        exec(compile(source, tmp_path / "model.py", "exec"), vars(module))
        return module.graph

    old, new = load(2), load(3)
    assert [build_engine(graph, name="m").built for graph in (old, new, old, new)] == [
        True,
        True,
        False,
        False,
    ]


def test_any_callable_will_do_and_one_network_has_one_key():
    log, lock, path = logging.getLogger("model"), threading.Lock(), Path("config.json")

    def closure(network, weights):
        with lock:
            log.debug("%s", path)
            times(network, 2)

    typed_at_a_prompt = eval("lambda network, weights: times(network, 2)")
    assert len({key_of(graph) for graph in (closure, typed_at_a_prompt, Model(), Model().__call__)}) == 1


def test_the_function_runs_once_for_each_open_and_with_a_version_only_to_build():
    calls = []

    def graph(network, weights):
        calls.append(None)
        times(network, 2)

    def count(**options):
        calls.clear()
        return build_engine(graph, name="m", **options).built, len(calls)

    assert [count(), count(), count(check_graph=True)] == [(True, 1), (False, 1), (False, 1)]
    assert [count(graph_version="1"), count(graph_version="1")] == [(True, 1), (False, 0)]


def test_a_miss_names_the_first_layer_that_differs_after_what_else_does():
    build_engine(two_layers, name="m")
    with pytest.raises(
        CacheMissError, match=r"forbidden: settings.tf32: false -> true; layer 3 .*alpha: '1.0' -> '0.5'$"
    ):
        build_engine(functools.partial(two_layers, epsilon=0.5), name="m", tf32=True, no_build=True)
    assert build_engine(functools.partial(two_layers, operation="PROD", extra=True), name="m").reason == (
        "layer 2 ('(Unnamed Layer* 2) [ElementWise]') differs: "
        "op: 'ElementWiseOperation.SUM' -> 'ElementWiseOperation.PROD'"
    )


def test_a_view_of_the_weights_is_known_by_its_place_and_is_not_read(tmp_path):
    path = tmp_path / "w.safetensors"
    save_file({"table": np.ones((1 << 22, 4), np.float32), "other": np.ones(4, np.float32)}, path)

    def resident():
        mapping = Path("/proc/self/smaps").read_text().rpartition(str(path))[2]
        return 1024 * int(mapping.partition("Rss:")[2].split()[0])

    def whole_table(network, weights):
        held.append(weights)
        finish(network, network.add_identity(constant(network, weights["table"])).get_output(0))

    held = []
    key_of(whole_table, weights=path)
    assert resident() < path.stat().st_size / 8

    def row(index):
        return lambda network, weights: times(network, weights["table"][index])

    build_engine(row(0), name="m", weights=path)
    assert build_engine(row(1), name="m", weights=path).reason.endswith(
        "'table from byte 0' -> 'table from byte 16'"
    )
    save_file({"table": np.zeros((2, 4), np.float32)}, path)
    assert build_engine(row(1), name="m", weights=path).reason.startswith("weights: ")


def test_checkpoints_of_one_model_share_a_structural_key(tmp_path, options):
    def structure(graph, **changes):
        entry = build_engine(graph, **options | changes)
        return json.loads(_native.open_entry(json.dumps({"path": str(entry.path)})).describe())["build"][
            "structure"
        ]

    def derived(network, weights):
        affine(network, {name: 2 * weights[name] for name in weights})

    (tmp_path / "other").mkdir()
    other = affine_options(tmp_path / "other", scale=3.0)["weights"]
    assert structure(affine) == structure(affine, weights=other, graph_version=None, name="tuned")
    assert structure(derived, name="derived") == structure(derived, name="derived", weights=other)
    assert structure(affine) != structure(affine, optimization_level=1)
    assert structure(affine) != structure(
        functools.partial(affine, rows=4), name="fixed", inputs={"x": (4, WIDTH)}
    )


def test_the_lean_runtime_asks_for_a_version(unversioned, monkeypatch):
    monkeypatch.setattr(library, "_active", dataclasses.replace(active_backend(), name="tensorrt_lean"))
    with pytest.raises(
        CacheMissError, match=r"tensorrt_lean cannot define one.*graph_version, or use load_engine"
    ):
        build_engine(affine, **unversioned)


@pytest.mark.parametrize("version", [None, "1"])
def test_a_graph_that_reads_none_of_its_weights_is_warned_of(options, caplog, version):
    build_engine(affine, **options | {"graph_version": version})
    assert "read none" not in caplog.text
    build_engine(Model(), name="m", graph_version=version, weights=options["weights"])
    assert caplog.text.count("the graph of 'm' read none of its weights") == 1


def test_metadata_depends_on_neither_the_files_order_nor_their_names(tmp_path):
    def metadata(*files):
        for name, value in files:
            save_file({value: np.ones(1)}, tmp_path / name, metadata={"k": value, value: "own"})
        return Weights([tmp_path / name for name, _ in files]).metadata

    expected = {"k": "2", "2": "own", "3": "own"}
    assert metadata(("a", "2"), ("b", "3")) == metadata(("b", "3"), ("a", "2")) == expected
    assert metadata(("a", "3"), ("b", "2")) == expected


def test_there_may_be_more_files_than_descriptors(tmp_path):
    for index in range(300):
        save_file({f"t{index}": np.full(4, index, np.float32)}, tmp_path / f"{index}.safetensors")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    options = {"name": "m", "weights": tmp_path, "graph_files": sorted(tmp_path.glob("*.safetensors"))}
    resource.setrlimit(resource.RLIMIT_NOFILE, (200, limits[1]))
    try:
        assert len(Weights(tmp_path)) == 300
        for built in (True, False):
            assert (
                build_engine(lambda network, weights: times(network, weights["t299"]), **options).built
                == built
            )
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"optimisation_level": 1},
            "the declaration has the unknown field 'optimisation_level'; .*optimization_level",
        ),
        (
            {"backend": {"name": "tensorrt_rtx", "version": "1", "kind": 1}},
            "the backend has the unknown field 'kind'",
        ),
        (
            {"profiles": [{"x": {"min": [], "opt": [], "max": [], "step": []}}]},
            "range of 'x' has the unknown field",
        ),
        ({"io": {"y": {"type": "float32"}}}, "what io says of 'y' has the unknown field 'type'"),
    ],
)
def test_the_core_refuses_an_unknown_field(change, message):
    declaration = {"name": "m", "graph_version": "1", "backend": active_backend().describe()}
    with pytest.raises(ArgumentError, match=message):
        _native.Request(json.dumps(declaration | change))


def two_layers(network, weights, operation="SUM", value=1.0, dtype="float32", epsilon=1.0, extra=False):
    x = network.add_input("x", trt.float32, (4,))
    values = network.add_cast(constant(network, [value] * 4, dtype), trt.float32).get_output(0)
    y = network.add_elementwise(x, values, getattr(trt.ElementWiseOperation, operation)).get_output(0)
    activation = network.add_activation(y, trt.ActivationType.ELU)
    activation.alpha = epsilon
    finish(network, activation.get_output(0))
    if extra:
        finish(network, network.add_identity(y).get_output(0), "z")


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        (
            {},
            {"operation": "PROD"},
            r"layer 2 .*op: 'ElementWiseOperation.SUM' -> 'ElementWiseOperation.PROD'",
        ),
        ({}, {"value": 2.0}, "layer 0 .*weights: "),
        ({"dtype": "bfloat16"}, {"dtype": "bfloat16", "value": 2.0}, "layer 0 .*values: "),
        ({}, {"epsilon": 0.5}, "layer 3 .*alpha: '1.0' -> '0.5'"),
        ({}, {"extra": True}, "layer 4 .* is new"),
    ],
)
def test_the_graph_check_names_the_first_layer_that_differs(monkeypatch, before, after, message):
    def build(arguments):
        return build_engine(functools.partial(two_layers, **arguments), name="checked", graph_version="1")

    inode = build(before).path.stat().st_ino
    assert not build(after).built
    monkeypatch.setenv("TENSORACLE_CHECK_GRAPH", "1")
    assert build(before).path.stat().st_ino == inode
    with pytest.raises(StaleGraphError, match=message):
        build(after)

"""A forgotten version bump."""

import dataclasses
import functools
import threading
from pathlib import Path

import numpy as np
import pytest
from small_graphs import affine, finish

from tensoracle.core import ArgumentError, CacheMissError, StaleGraphError
from tensoracle.runtime import build_engine, constant, trt

GRAPH = """
from small_graphs import *
from model.sizes import ROWS
def graph(network, weights):
    affine(network, weights, ROWS)
"""
BUILD = """
    sys.path.insert(0, folder); sys.dont_write_bytecode = True
    import model.graph
    print(build_engine(model.graph.graph, **options).reason)
"""


@pytest.fixture
def unversioned(options):
    return options | {"graph_version": None}


@pytest.fixture
def package(tmp_path):
    folder = tmp_path / "one" / "model"
    folder.mkdir(parents=True)
    for name, source in {"__init__.py": "", "graph.py": GRAPH, "sizes.py": "ROWS = -1"}.items():
        (folder / name).write_text(source)
    return folder


def test_any_source_file_of_the_package_counts_and_its_place_does_not(
    unversioned, package, run_python, tmp_path
):
    def reason(folder):
        return run_python(BUILD, options=unversioned, folder=str(folder))[0]

    assert reason(package.parent) == "no entry named 'affine'"
    (package / "notes.txt").write_text("not source")
    moved = package.parent.rename(tmp_path / "two")
    assert reason(moved) == "hit"
    (moved / "model" / "sizes.py").write_text("ROWS = -1 + 0")
    assert reason(moved).startswith("graph.source.model/sizes.py: ")


def test_old_code_is_never_stored_under_the_digest_of_its_edited_file(unversioned, package, run_python):
    edit_while_running = """
    open(folder + "/model/sizes.py", "w").write("ROWS = 2 - 3")
    print(build_engine(model.graph.graph, **options).built)
    import importlib; importlib.reload(model.sizes)
    print(build_engine(model.graph.graph, **options).built)
    """
    arguments = {"options": unversioned, "folder": str(package.parent)}
    assert run_python(BUILD + edit_while_running, **arguments)[0].splitlines()[1:] == ["True", "True"]
    assert run_python(BUILD, **arguments)[0].startswith("graph.source.model/sizes.py: ")


def with_argument(network, weights, value=None):
    affine(network, weights)


def closing_over(value):
    return lambda network, weights: with_argument(network, weights, value)


class Model:
    def __init__(self, value):
        self.value = value

    def __call__(self, network, weights):
        affine(network, weights)

    def define(self, network, weights):
        affine(network, weights)


@dataclasses.dataclass
class Config:
    width: int


@pytest.mark.parametrize(
    "bind",
    [
        lambda value: functools.partial(with_argument, value=value),
        closing_over,
        Model,
        lambda value: Model(value).define,
    ],
)
def test_a_bound_value_counts_however_it_is_bound(unversioned, bind):
    assert [build_engine(bind(value), **unversioned).built for value in (1, 2, 1)] == [True, True, False]


def test_values_that_could_give_different_graphs_have_different_keys(unversioned):
    values = [
        *(
            1,
            1.0,
            True,
            "1",
            None,
            b"1",
            2**70,
            float("inf"),
            [1],
            (1,),
            {1},
            {1: 2},
            {"1": 2},
            {"a": 1, "b": 2},
            {"b": 2, "a": 1},
        ),
        *(
            np.float16,
            np.float32,
            np.ones(2),
            np.ones((1, 2)),
            np.zeros(2),
            np.float32(1),
            trt.float16,
            trt.float32,
        ),
        *(Config(1), Config(2), closing_over(1), closing_over(2), Model, lambda: 1, lambda: 2),
    ]
    messages = set()
    for value in values:
        with pytest.raises(CacheMissError) as raised:
            build_engine(functools.partial(with_argument, value=value), **unversioned, no_build=True)
        messages.add(str(raised.value))  # It holds the key.
    assert len(messages) == len(values)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (threading.Lock(), "graph.keywords.'value' is a lock"),
        (object(), "is a object"),
        (Path("config.json"), "list it in graph_files"),
        (np.tanh, "ufunc"),
    ],
)
def test_what_cannot_be_covered_is_refused_unless_there_is_a_version(options, unversioned, value, message):
    graph = functools.partial(with_argument, value=value)
    with pytest.raises(ArgumentError, match=f"{message}.*Pass graph_version"):
        build_engine(graph, **unversioned)
    assert build_engine(graph, **options).built
    with pytest.raises(ArgumentError, match=r"params\.value"):
        build_engine(graph, **options, params={"value": value})


def test_a_function_without_a_file_is_refused(unversioned):
    with pytest.raises(ArgumentError, match="was not defined in a file"):
        build_engine(eval("lambda network, weights: None"), **unversioned)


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

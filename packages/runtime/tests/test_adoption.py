"""Entries that release 0.1 stored, which knew a graph with no version by its source."""

import functools
import platform
import shutil
from pathlib import Path

import earlier_graphs as graphs
import pytest

from tensoracle.core import CacheMissError, StaleGraphError
from tensoracle.runtime import active_backend, build_engine

STORED = Path(__file__).parent / "data/release_0_1"


@pytest.fixture(autouse=True)
def stored(private_cache):
    if (active_backend().name, active_backend().version, platform.machine()) != (
        "tensorrt_rtx",
        "1.6.1.120",
        "x86_64",
    ):
        pytest.skip("the stored entries are for TensorRT-RTX 1.6.1.120 on x86_64")
    shutil.copytree(STORED, private_cache, dirs_exist_ok=True)


@pytest.fixture
def start(tmp_path):
    def start(graph, name, **options):
        return build_engine(graph, **graphs.options(tmp_path, name) | {"no_build": True} | options)

    return start


def stored_key(name):
    return next(STORED.glob(f"engines/{name}.*")).name.split(".")[1]


@pytest.mark.parametrize("no_build", [True, False])
def test_an_entry_whose_network_matches_is_served_in_place(start, private_cache, no_build):
    for _ in range(2):
        entry = start(lambda *both: graphs.model(*both), "model", no_build=no_build)
        assert (entry.built, entry.reason, entry.key) == (False, "hit", stored_key("model"))
    assert len(list(private_cache.glob("engines/model.*.engine"))) == 1


def test_it_is_served_from_a_read_only_layer(start, tmp_path):
    entry = start(graphs.model, "model", cache_dir="/proc/nowhere", cache_layers=[STORED])
    assert entry.path.parent == STORED / "engines"


def test_it_is_fetched_from_a_remote_when_building_is_forbidden(start, tmp_path):
    entry = start(graphs.model, "model", cache_dir=tmp_path / "empty", remote=STORED)
    assert (entry.reason, entry.key) == ("fetched", stored_key("model"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"alpha": 0.2}, "layer 2 .*alpha"),
        ({"value": 3.0}, "layer 3 .*values"),
        ({"tensor": "other"}, "layer 0 .*kernel"),
        (
            {"touch": lambda network: network.mark_debug(network.get_output(0))},
            "does not show the debug of 'y'",
        ),
        (
            {"touch": lambda network: setattr(network.get_input(0), "allowed_formats", 1)},
            "allowed_formats of 'x'",
        ),
        (
            {"touch": lambda network: network.mark_unfused_tensors_as_debug_tensors()},
            "does not show the calls",
        ),
    ],
)
@pytest.mark.parametrize("adopted_before", [False, True])
def test_another_network_or_one_that_the_record_could_not_hold_is_a_miss(
    start, change, message, adopted_before
):
    if adopted_before:
        start(graphs.model, "model")
    with pytest.raises(CacheMissError, match=f"of an earlier release does not serve: .*{message}"):
        start(functools.partial(graphs.model, **change), "model")


@pytest.mark.parametrize("change", [{"optimization_level": 1}, {"params": {"a": 1}}, {"force_rebuild": True}])
def test_the_rest_of_the_declaration_must_match_too(start, change):
    assert start(graphs.model, "model", no_build=False, **change).built


def test_weights_that_the_record_did_not_see_are_never_trusted():
    with pytest.raises(CacheMissError, match="does not show the values of the weights of layer 0"):
        build_engine(graphs.raw, name="raw", no_build=True)


def test_names_of_dimensions_are_worth_a_build_but_not_a_failure_to_start(start, tmp_path):
    assert start(graphs.named, "named", no_build=False, cache_dir=tmp_path / "c", cache_layers=[STORED]).built
    assert start(graphs.named, "named").key == stored_key("named")
    with pytest.raises(CacheMissError, match="adopted for another network"):
        start(graphs.model, "named")


def never_called(network, weights):
    raise AssertionError("the graph function ran on a hit")


def test_an_entry_with_a_version_stays_a_hit_and_can_still_be_checked(start):
    assert start(never_called, "versioned", graph_version="1").key == stored_key("versioned")
    start(graphs.named, "versioned", graph_version="1", check_graph=True)
    for change in ({"value": 3.0}, {"alpha": 0.2}, {"tensor": "other"}):
        with pytest.raises(StaleGraphError):
            start(functools.partial(graphs.model, **change), "versioned", graph_version="1", check_graph=True)


def test_one_whose_params_had_unseen_class_attributes_serves_the_network_that_it_holds(start):
    def configured(value, graph=None):
        graph = graph or functools.partial(graphs.model, value=value)
        return start(graph, "config", graph_version="1", params={"c": graphs.config(value)})

    with pytest.raises(CacheMissError, match="layer 3"):
        configured(3.0)
    assert configured(2.0).key == configured(2.0, never_called).key == stored_key("config")

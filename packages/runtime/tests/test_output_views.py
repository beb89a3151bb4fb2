"""Outputs that are views of each other are all written."""

import numpy as np
import pytest

from tensoracle.runtime import Range, build_engine, open_engine, trt
from tensoracle.runtime.backend import builder, output_views
from tensoracle.runtime.backend.output_views import with_viewed_outputs_copied

OPTIONS = {"name": "views", "inputs": {"x": Range((2, 4), (12, 4), (40, 4))}}
SHAPES = {"same": (-1, 4), "flat": (-1, 1)}


def outputs_of(network):
    return {tensor.name: tensor for tensor in map(network.get_output, range(network.num_outputs))}


def views_of_a_negation(kinds):
    def graph(network, weights):
        x = network.add_input("x", trt.float32, (-1, 4))
        y = network.add_unary(x, trt.UnaryOperation.NEG).get_output(0)
        for number, kind in enumerate(kinds):
            output = y
            if kind != "itself":
                view = network.add_shuffle(y)
                view.reshape_dims = SHAPES[kind]
                output = view.get_output(0)
            output.name = f"y{number}"
            network.mark_output(output)

    return graph


@pytest.mark.parametrize(("kinds", "copied"), [("itself same flat", {"y0", "y1", "y2"}), ("same", set())])
def test_the_builder_is_given_copies_under_the_same_names(kinds, copied):
    def graph(network, weights):
        views_of_a_negation(kinds.split())(network, weights)
        before = outputs_of(network)
        with with_viewed_outputs_copied(network._network):
            during = outputs_of(network)
        assert list(during) == list(before)
        assert {name for name in before if during[name] is not before[name]} == copied
        assert outputs_of(network) == before

    assert build_engine(graph, **OPTIONS).built


@pytest.mark.parametrize(
    ("kinds", "version", "is_hit"),
    [("itself same", None, False), ("itself same", "1", True), ("same", None, True)],
)
def test_an_entry_that_was_built_without_the_copies_is_a_hit_only_by_its_version(
    monkeypatch, kinds, version, is_hit
):
    graph, options = views_of_a_negation(kinds.split()), OPTIONS | {"graph_version": version}
    with monkeypatch.context() as without_copies:
        for user in (builder, output_views):
            without_copies.setattr(user, "viewed_outputs", lambda network: set())
        build_engine(graph, **options)
    assert build_engine(graph, **options, check_graph=True).built != is_hit
    assert not build_engine(graph, **options).built


@pytest.mark.gpu
@pytest.mark.parametrize("kinds", ["itself same", "same itself flat", "itself same same", "same same same"])
def test_each_has_the_values(kinds):
    x = np.random.default_rng(0).standard_normal((7, 4), np.float32)
    with open_engine(views_of_a_negation(kinds.split()), **OPTIONS) as engine:
        outputs = engine(x=x)
    assert list(outputs) == [f"y{number}" for number in range(len(kinds.split()))]
    for output in outputs.values():
        np.testing.assert_array_equal(output.ravel(), -x.ravel())

"""A forgotten version bump."""

import functools

import pytest
from small_graphs import finish

from tensoracle.core import StaleGraphError
from tensoracle.runtime import build_engine, constant, trt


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

import numpy as np
import pytest
from onnx_models import decoder, tensoracle, written

from tensoracle.core import ArgumentError, SignatureError
from tensoracle.runtime import Range, build_engine, from_onnx, open_engine, trt
from tensoracle.runtime.backend import builder

DIMS = {"batch": (1, 2, 4), "past": (0, 8, 31)}
PAST = Range((1, 2, 0, 4), (2, 2, 8, 4), (4, 2, 31, 4))


def two_inputs(network, weights):
    x, y = (network.add_input(name, trt.float32, (-1, -1)) for name in ("x.0", "x.1"))
    for tensor in (x, y):
        tensor.set_dimension_name(1, "length")
    total = network.add_elementwise(x, y, trt.ElementWiseOperation.SUM).get_output(0)
    total.name = "sum"
    network.mark_output(total)


def test_dims_give_a_decoder_the_key_of_its_fourteen_ranges(tmp_path):
    graph = from_onnx(decoder(tmp_path / "m.onnx"))
    entry = build_engine(graph, name="m", dims=DIMS)
    inputs = {"new": Range((1, 2, 1, 4), (2, 2, 1, 4), (4, 2, 1, 4)), "mask": Range((1, 1), (2, 9), (4, 32))}
    spelled = inputs | {f"past_{layer}_{part}": PAST for layer in range(6) for part in ("key", "value")}
    assert len(entry.identity["inputs"]) == len(spelled) == 14
    for given in (spelled, inputs | {"past_*": PAST}, inputs | {"*": PAST}):
        assert build_engine(graph, name="m", inputs=given, no_build=True).key == entry.key
    command = tensoracle("build", graph.path, "--dims", "batch=1/2/4", "--dims", "past=0/8/31", "--json")
    assert (command.json["key"], command.json["built"]) == (entry.key, False)


def test_an_input_takes_its_own_range_before_a_pattern_and_that_before_dims(tmp_path):
    model = written(
        tmp_path / "m.onnx",
        "g (float[n] a, float[m] b1, float[k] b2) => (float[?] y) { y = Concat<axis=0>(a, b1, b2) }",
    )
    entry = build_engine(
        from_onnx(model), name="m", dims={"n": 1, "m": 2, "k": 3}, inputs={"b*": (4,), "b2": (5,)}
    )
    assert {name: own["max"] for name, own in entry.identity["inputs"].items()} == {
        "a": [1],
        "b1": [4],
        "b2": [5],
    }


def test_a_list_of_dims_gives_several_profiles(tmp_path):
    entry = build_engine(
        from_onnx(decoder(tmp_path / "m.onnx", layers=1)), name="m", dims=[DIMS, DIMS | {"batch": 16}]
    )
    assert entry.identity["more_profiles"][0]["mask"] == {"min": [16, 1], "opt": [16, 9], "max": [16, 32]}


def test_every_missing_size_is_listed_by_the_models_own_names(tmp_path):
    graph = from_onnx(decoder(tmp_path / "m.onnx", mask="total"))
    with pytest.raises(
        SignatureError, match=r"dims=\{'total': \(min, opt, max\), 'past': \(min, opt, max\)\}"
    ) as caught:
        build_engine(graph, name="m", dims={"batch": 2})
    assert "'mask' has the shape (batch, total)" in str(caught.value)
    assert "'past_5_value'" in str(caught.value)
    assert "'new'" not in str(caught.value)
    assert f"tensoracle inspect {graph.path}" in tensoracle("build", graph.path).err


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        (
            {"dims": DIMS | {"bacth": 1}},
            SignatureError,
            "'bacth', but the axes that vary are 'batch', 'past'",
        ),
        ({"dims": DIMS, "inputs": {"future*": PAST}}, SignatureError, "inputs declares 'future"),
        ({"dims": DIMS | {"batch": (1, 8)}}, ArgumentError, r"one size, or \(min, opt, max\)"),
        ({"dims": DIMS | {"batch": (4, 2, 8)}}, ArgumentError, "min <= opt <= max"),
        ({"dims": DIMS | {"batch": 1.5}}, ArgumentError, "dims gives 'batch' 1.5"),
        ({"dims": 8}, ArgumentError, "maps the axes' names"),
        ({"dims": [DIMS] * 2, "inputs": [{}] * 3}, ArgumentError, "3 profiles and dims has 2"),
    ],
)
def test_wrong_dims_are_named(tmp_path, options, error, words):
    with pytest.raises(error, match=words):
        build_engine(from_onnx(decoder(tmp_path / "m.onnx", layers=1)), name="m", **options)


@pytest.mark.parametrize("version", [None, "1"])
def test_a_graph_function_takes_dims_and_patterns(monkeypatch, version):
    given, add = [], builder._add_profiles
    monkeypatch.setattr(
        builder, "_add_profiles", lambda *arguments: (given.append(arguments[3]), add(*arguments))
    )
    options = {"name": "m", "graph_version": version}
    dims = {"batch": (1, 2, 3), "length": 5}
    assert [build_engine(two_inputs, **options, dims=dims).built for _ in range(2)] == [True, False]
    assert "dims" in build_engine(two_inputs, **options, dims=dims | {"length": 6}).reason
    build_engine(two_inputs, **options, inputs={"x.*": (7, 8)})
    assert [{tuple(own["max"]) for own in profile.values()} for (profile,) in given] == [
        {(3, 5)},
        {(3, 6)},
        {(7, 8)},
    ]
    with pytest.raises(SignatureError, match=r"dims=\{'length': \(min"):
        build_engine(two_inputs, **options, dims={"batch": 1})


def test_the_order_of_patterns_changes_the_engine_no_more_than_it_does_the_key(monkeypatch):
    given, add = [], builder._add_profiles
    monkeypatch.setattr(
        builder, "_add_profiles", lambda *arguments: (given.append(arguments[3]), add(*arguments))
    )
    inputs = {"x.*": (7, 8), "*.1": (1, 8)}
    orders = (inputs, dict(reversed(inputs.items())))
    options = {"name": "m", "graph_version": "1", "force_rebuild": True}
    assert len({build_engine(two_inputs, **options, inputs=one).key for one in orders}) == 1
    assert [tuple(profile["x.1"]["max"]) for (profile,) in given] == [(1, 8), (1, 8)]


@pytest.mark.gpu
def test_an_engine_has_the_profiles_of_its_dims():
    engine = open_engine(two_inputs, name="m", dims={"batch": (1, 2, 3), "length": 5})
    assert engine.profiles == [dict.fromkeys(("x.0", "x.1"), Range((1, 5), (2, 5), (3, 5)))]
    x = np.ones((3, 5), np.float32)
    assert (engine.create_execution().run({"x.0": x, "x.1": x})["sum"] == 2).all()

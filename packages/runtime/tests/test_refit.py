"""What a refit is given, and when it is refused. A refittable plan needs a GPU, so these plans are plain ones."""

import contextlib
import ctypes
import json

import numpy as np
import pytest
from refit_graphs import checkpoint, layered
from safetensors.numpy import load_file
from small_graphs import WIDTH

from tensoracle.core import NoGpuError, RefitError
from tensoracle.runtime import Engine, build_engine, trt
from tensoracle.runtime.backend import builder, refit
from tensoracle.runtime.backend.loaded_engine import LoadedEngine
from tensoracle.runtime.backend.refit_plan import plan_refit
from tensoracle.runtime.opening import refitting
from tensoracle.runtime.resolving import entries

LAYERS = [{"name": name, "weights": name, "power": name} for name in "ab"]
BOTH = {("a", "CONSTANT"), ("b", "CONSTANT")}


def constants(digests, memories=(0, 1), fields=("weights", "weights")):
    listed = enumerate(zip(digests, memories, fields, strict=True))
    return [
        {"layer": n, "field": field, "digest": digest, "memory": memory}
        for n, (digest, memory, field) in listed
    ]


def test_every_weight_that_tensorrt_offers_is_given():
    assert plan_refit(constants("12"), constants("13"), LAYERS, BOTH).keys() == BOTH
    assert plan_refit(constants("12"), constants("13"), LAYERS, {("b", "CONSTANT")}) == {
        ("b", "CONSTANT"): "b"
    }
    assert plan_refit(constants("11", (0, 0)), constants("22"), LAYERS, {("a", "CONSTANT")})


@pytest.mark.parametrize(
    ("held", "wanted", "offered", "words"),
    [
        (constants("12"), constants("13"), {("a", "CONSTANT")}, "layer 'b' changed"),
        (constants("11", (0, 0)), constants("12"), BOTH, "one weight in the engine"),
        (constants("11", (0, 0)), constants("22", fields=("weights", "power")), BOTH, "cannot refit"),
    ],
)
def test_no_mixture_is_planned(held, wanted, offered, words):
    with pytest.raises(RefitError, match=words):
        plan_refit(held, wanted, LAYERS, offered)


@pytest.fixture
def given(monkeypatch):
    """The floating values that each refit was given. The stand-in offers no integers."""
    configure, calls = builder._configure, []

    def plain(*arguments):
        config = configure(*arguments)
        assert config.get_flag(trt.BuilderFlag.REFIT)
        config.clear_flag(trt.BuilderFlag.REFIT)
        return config

    def note(held, wanted, layers):
        offered = {
            (one["name"], "CONSTANT") for one in layers if one.get("weights", {}).get("dtype") == "float32"
        }
        values = plan_refit(held, wanted, layers, offered).values()
        calls.append([ctypes.string_at(value["address"], 4 * value["count"]) for value in values])

    def refitted_plan(backend, donor, wanted, layers):
        note(json.loads(donor.describe())["build"]["constants"], wanted, layers)
        return donor.plan

    monkeypatch.setattr(builder, "_configure", plain)
    monkeypatch.setattr(entries, "DeviceScope", lambda device: contextlib.nullcontext())
    monkeypatch.setattr(refit, "_refitted_plan", refitted_plan)
    monkeypatch.setattr(
        refitting, "refit", lambda _, plan, *rest: note(plan.build_facts()["constants"], *rest)
    )
    return calls


def values_of(options):
    weights = load_file(options["weights"])
    arrays = (weights["matrix"].T, weights["scale"], weights["shift"] + weights["scale"], weights["gain"])
    return [array.tobytes() for array in arrays]


@pytest.mark.parametrize("version", [None, "1"])
def test_a_miss_takes_the_derived_values_of_its_own_network(given, tmp_path, version):
    first, second = (
        build_engine(layered, **checkpoint(tmp_path, seed), graph_version=version) for seed in (0, 1)
    )
    assert (first.refitted_from, second.refitted_from) == (None, first.key)
    assert given == [values_of(checkpoint(tmp_path, 1))]
    hit = build_engine(layered, **checkpoint(tmp_path, 1), graph_version=version, no_build=True)
    assert (hit.key, hit.refitted_from) == (second.key, first.key)


@pytest.mark.parametrize(
    "change", ["order", {"force_rebuild": True}, {"inputs": {"x": (4, WIDTH)}}, "damage"]
)
def test_anything_but_refittable_values_means_a_build(given, tmp_path, change):
    first = build_engine(layered, **checkpoint(tmp_path, 0))
    options = checkpoint(tmp_path, 1, **({"order": np.zeros(WIDTH, np.int32)} if change == "order" else {}))
    if change == "damage":
        first.path.write_bytes(first.path.read_bytes()[:-1] + b"?")
    entry = build_engine(layered, **options | (change if isinstance(change, dict) else {}))
    assert (entry.built, entry.refitted_from, given) == (True, None, [])


def test_a_network_that_cannot_be_read_in_full_is_built(given, tmp_path, monkeypatch):
    def in_part(network, whole=builder.record_network):
        record = whole(network)
        record["layers"][1]["unreadable"] = "the attributes"
        return record

    monkeypatch.setattr(builder, "record_network", in_part)
    entries = [
        build_engine(layered, **checkpoint(tmp_path, seed), graph_version=str(seed)) for seed in (0, 1)
    ]
    assert (entries[1].refitted_from, given) == (None, [])


@pytest.mark.parametrize("version", [None, "1"])
def test_a_running_engine_takes_the_values_on_a_miss_and_on_a_hit(given, tmp_path, version):
    class Loaded:
        describe = staticmethod(lambda: '{"tensors": []}')
        change = staticmethod(lambda change: change())
        set_source = staticmethod(lambda entry, source: None)

    options = checkpoint(tmp_path, 0) | {"graph_version": version}
    engine = Engine(Loaded(), first := build_engine(layered, **options), 0)
    engine._plan = LoadedEngine(None, first._reopen())
    refitting.allow_refits(engine, options)
    for seed in (1, 0):
        engine.refit(layered, weights=checkpoint(tmp_path, seed)["weights"])
        assert given[-1] == values_of(checkpoint(tmp_path, seed))
    with pytest.raises(RefitError, match=r"need a build.*in the cache"):
        engine.refit(layered, weights=checkpoint(tmp_path, 1, order=np.zeros(WIDTH, np.int32))["weights"])
    assert engine.entry.key == first.key


def test_with_no_gpu_it_says_why_one_is_needed(tmp_path, monkeypatch):
    def no_gpu(device):
        raise NoGpuError("there is no driver")

    monkeypatch.setattr(entries, "DeviceScope", no_gpu)
    with pytest.raises(NoGpuError, match="refittable engine needs a GPU, but there is no driver"):
        build_engine(layered, **checkpoint(tmp_path, 0))


def test_no_call_runs_during_a_change_nor_after_one_that_failed_halfway(run_affine):
    run_affine(
        """
        import threading, pytest
        engine, x, calls, stop = open_engine(affine, **options), random_rows(4), [], threading.Event()
        def call():
            while not stop.is_set():
                with engine.create_execution() as execution:
                    for _ in range(20):
                        calls.append(execution.run({"x": x}))
        def change():
            time.sleep(0.02)
            before = len(calls)
            time.sleep(0.05)
            assert len(calls) == before
        threads = [threading.Thread(target=call, daemon=True) for _ in range(3)]
        [thread.start() for thread in threads]
        for _ in range(3):
            count = len(calls)
            while len(calls) < count + 10:
                time.sleep(0.001)
            engine._loaded.change(change)
        stop.set()
        [thread.join() for thread in threads]
        with pytest.raises(ZeroDivisionError):
            engine._loaded.change(lambda: 1 / 0)
        engine(x=x)
        engine._loaded.change(lambda: False)
        with pytest.raises(StateError, match="failed halfway"):
            engine(x=x)
        engine._loaded.change(lambda: True)
        assert np.allclose(engine(x=x)["y"], 2 * x + 1, atol=1e-6)
        """
    )

"""An engine that was loaded ahead is handed over only for its own file."""

import json
import types

import pytest
from small_graphs import finish

from tensoracle.core import _native
from tensoracle.runtime import build_engine, trt
from tensoracle.runtime.resolving import loading
from tensoracle.runtime.resolving.expected import ExpectedEngines
from tensoracle.runtime.running.entry import describe_entry


def copying(width, **options):
    def graph(network, weights):
        finish(network, network.add_identity(network.add_input("x", trt.float32, (width,))).get_output(0))

    return build_engine(graph, name="m", **options)


@pytest.fixture
def loaded(monkeypatch, private_cache):
    """Stand-ins for the engines that are open, by key."""
    engines = {}

    def load(native, *others, **options):
        key = describe_entry(native).key
        engines[key] = types.SimpleNamespace(close=lambda: engines.pop(key))
        return engines[key]

    def open_by_path(query, open_entry=_native.open_entry):
        """A search by key needs a GPU."""
        if key := json.loads(query).get("key"):
            query = json.dumps(
                {"path": str(next(private_cache.rglob(f"*.{key}.engine"), private_cache / "missing"))}
            )
        return open_entry(query)

    monkeypatch.setattr(_native, "open_entry", open_by_path)
    monkeypatch.setattr(loading, "load_unchecked", load)
    return engines


def test_those_that_nothing_takes_are_freed(loaded):
    first, second = copying(1), copying(2)
    expected = ExpectedEngines([second.key, "0" * 64, first.key], {"name": "m"}, 0)
    assert expected.take(first._reopen(), 0) is loaded[first.key]
    expected.close()
    assert list(loaded) == [first.key]


@pytest.mark.parametrize("asked", ["another key", "another build", "another GPU"])
def test_a_wrong_guess_is_not_served_and_frees_the_others(loaded, asked):
    first, second, last = copying(1), copying(2), copying(3)
    expected = ExpectedEngines([first.key, second.key], {"name": "m"}, 0)
    for load in expected._loads.values():
        load.result()
    assert len(loaded) == 2
    entry = last if asked == "another key" else copying(1, force_rebuild=asked == "another build")
    assert expected.take(entry._reopen(), int(asked == "another GPU")) is None
    assert not loaded

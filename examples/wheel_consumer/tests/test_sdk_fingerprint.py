"""C++ describes every layer as Python does, so the test that Python's fingerprint is complete speaks for both."""

import contextlib
import ctypes
import functools
import importlib
import json
from pathlib import Path

import pytest

from tensoracle.runtime import active_backend, trt
from tensoracle.runtime.backend.log import COMPLAINTS, Errors
from tensoracle.runtime.backend.network_record import record_network
from tensoracle.runtime.backend.retaining_network import RetainingNetwork
from tensoracle.runtime.backend.unbound import _cpp_object

HERE = Path(__file__).parent


@pytest.fixture
def records(compile_cpp, runtime_library, monkeypatch):
    """`records(graph)` is what Python and C++ make of its network, or None if TensorRT refuses that."""
    if not active_backend().is_rtx:
        pytest.skip("needs TensorRT-RTX as the active backend")
    monkeypatch.syspath_prepend(HERE.parents[2] / "packages/runtime/tests")
    library = runtime_library("tensorrt_rtx")
    compiled = compile_cpp(
        "-shared", HERE / "recorder.cpp", library, f"-Wl,-rpath,{library.parent}", rtx=True
    )
    record = ctypes.CDLL(compiled).record
    record.argtypes, record.restype = [ctypes.c_void_p], ctypes.c_char_p

    def both(graph):
        builder = trt.Builder(active_backend().logger)
        network = RetainingNetwork(builder.create_network(0))
        with Errors(quiet=COMPLAINTS) as errors:
            graph(network, None)
        if errors.messages:
            return None
        return [
            comparable(one)
            for one in (record_network(network), json.loads(record(_cpp_object(network._network))))
        ]

    return both


def comparable(record):
    """Without what does not enter a fingerprint."""
    for layer in record["layers"]:
        layer.pop("earlier", None)
        layer.update(
            {name: "empty" for name, field in layer.items() if isinstance(field, dict) and not field["count"]}
        )
    return record


def test_every_layer_with_every_change_has_the_same_record(records):
    catalogue, others = map(importlib.import_module, ("layer_catalogue", "test_fingerprint"))
    compared = 0
    for method in catalogue.methods():
        if method == "add_dist_collective":
            _, cpp = records(functools.partial(catalogue.graph, method=method))
            assert cpp["layers"][-1]["unreadable"]
            continue
        for change in [None, *catalogue.changes(method)]:
            with contextlib.suppress(IndexError):
                # Each member of an enum, since C++ works their names out in its own way.
                for graph in (
                    catalogue.variants(method, change)
                    if change is not None
                    else [functools.partial(catalogue.graph, method=method)]
                ):
                    with contextlib.suppress(catalogue.RefusedError):
                        if found := records(graph):
                            assert found[0] == found[1], (method, change)
                            compared += 1
    assert compared > 1000

    known_from_calls = ("weights_name", "refittable", "unfused", "for_shapes", "dist_collective")
    for name, statements in others.STATEMENTS.items():
        for statement in () if any(part in name for part in known_from_calls) else statements:
            python, cpp = records(lambda network, weights, say=statement: say(catalogue.Scene(network)))
            assert python == cpp, name

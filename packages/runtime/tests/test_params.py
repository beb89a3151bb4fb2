"""What `params` takes, and that values which differ have different keys."""

import argparse
import collections
import dataclasses
import enum
import functools
import json
import logging
import threading
import types
from pathlib import Path
from typing import ClassVar, NamedTuple

import numpy as np
import pytest
from small_graphs import affine, key_of

from tensoracle.core import ArgumentError
from tensoracle.runtime import build_engine, trt
from tensoracle.runtime.declaring.params import encode_params

attrs = pytest.importorskip("attrs", reason="attrs is not installed")
pydantic = pytest.importorskip("pydantic", reason="pydantic is not installed")


def key(value):
    return key_of(affine, graph_version="1", params={"value": value})


@dataclasses.dataclass
class Config:
    width: int


class Pair(NamedTuple):
    width: int


@attrs.define
class Attrs:
    width: int


class Pydantic(pydantic.BaseModel, extra="allow"):
    width: int
    _private: int = 0


def with_private(value):
    model = Pydantic(width=1)
    model._private = value
    return model


def distinct_values():
    holders = (dict, collections.OrderedDict, collections.Counter, argparse.Namespace, types.SimpleNamespace)
    return [
        *(1, 1.0, True, "1", None, b"1", 2**70, float("inf"), [1], (1,), {1}, {1: 2}, {"1": 2}),
        *({"a": 1, "b": 2}, {"b": 2, "a": 1}, collections.defaultdict(int), collections.defaultdict(list)),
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
        *(holder(width=width) for holder in (*holders, Config, Pair, Attrs, Pydantic) for width in (1, 2)),
        *(Pydantic(width=1, extra=1), Pydantic(width=1, extra=2), with_private(1), with_private(2)),
    ]


def test_values_that_could_give_different_graphs_have_different_keys_and_equal_ones_do_not():
    keys = [key(value) for value in distinct_values()]
    assert len(set(keys)) == len(keys)
    assert [key(value) for value in distinct_values()] == keys


def test_torchs_dtypes_are_taken(torch):
    assert len({key(value) for value in (torch.float16, torch.bfloat16, torch.float16, "torch.float16")}) == 3


@pytest.mark.parametrize("holder", [argparse.Namespace, Config, Attrs, Pydantic])
def test_params_may_itself_be_such_an_object(holder):
    assert encode_params(holder(width=2), [])["width"] == 2


def gelu(): ...
def relu(): ...


@pytest.mark.parametrize("decorate", [dataclasses.dataclass, attrs.define])
@pytest.mark.parametrize(
    "attributes",
    [
        lambda value: {"depth": value},
        lambda value: {"_depth": (value,)},
        lambda value: {"depth": value, "__annotations__": {"depth": ClassVar[int]}},
        lambda value: {"depth": property(lambda self: value)},
        lambda value: {"activation": staticmethod([gelu, relu][value])},
    ],
)
def test_what_an_instance_has_from_its_class_or_a_base_counts(decorate, attributes):
    def own(value):
        return decorate(type("Config", (), attributes(value)))()

    def inherited(value):
        return decorate(type("Config", (type("Base", (), attributes(value)),), {}))()

    for make in (own, inherited):
        assert key(make(0)) == key(make(0)) != key(make(1))


def test_methods_and_a_logger_do_not_get_in_the_way():
    @dataclasses.dataclass
    class Busy:
        width: int = 1
        log = logging.getLogger("model")
        broken = property(lambda self: 1 / 0)

    assert key(Busy(1)) != key(Busy(2))

    @dataclasses.dataclass
    class Plain:
        width: int = 1

        @functools.cached_property
        def double(self): ...
        @staticmethod
        def load(): ...

    assert list(encode_params({"c": Plain()}, [])["c"]) == ["$class", "width"]


def test_the_encoding_that_stored_keys_were_made_from_stays():
    assert json.dumps(encode_params({"a": Config(1), "b": Pair(2), "c": {"k": [1.5]}}, [])) == (
        """{"a": {"$class": "Config", "width": 1}, "b": {"$class": "Pair", "width": 2}, """
        """"c": {"$keys": ["k"], "'k'": {"$list": [1.5]}}}"""
    )


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (threading.Lock(), "is a lock"),
        (enum.Enum("Kind", "A B"), "is a Enum"),
        (argparse.Namespace(inner=object()), r"value\.inner is a object"),
        (Path("config.json"), "list it in graph_files"),
    ],
)
def test_what_has_no_stable_description_is_refused(value, message):
    with pytest.raises(ArgumentError, match=rf"params\..*{message}"):
        key(value)


def test_the_path_of_the_weights_may_be_a_param(options):
    assert key_of(affine, **options, params=argparse.Namespace(checkpoint=Path(options["weights"])))


@pytest.mark.parametrize(
    ("before", "after", "start"),
    [
        (
            list(range(50000)),
            [*range(40000), 0, *range(40001, 50000)],
            "graph.params.v.$list.40000: 40000 -> 0",
        ),
        (list(range(50000)), list(range(50001)), "graph.params.v.$list: 50000 items -> 50001 items"),
        ("é" * 50000, "è" * 50000, "graph.params.v: 'ééé"),
        (None, list(range(50000)), "graph.params.v: (none) -> {"),
        (dict.fromkeys(range(5000), 0), dict.fromkeys(range(5000), 1), "graph.params.v.0: 0 -> 1; "),
    ],
    ids=["item", "length", "text", "new", "many"],
)
def test_the_reason_for_a_miss_is_short(options, before, after, start):
    build_engine(affine, **options, params={"v": before})
    reason = build_engine(affine, **options, params={"v": after}).reason
    assert reason.startswith(start)
    assert len(reason) < 500

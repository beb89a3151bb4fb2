"""Rows are joined, and inputs padded, only where the engine is proved to give the same answers."""

import json

import numpy as np
import onnx.parser
import pytest

from tensoracle.core import ArgumentError
from tensoracle.runtime import Batcher, Buckets, from_onnx, load_engine, open_engine

pytestmark = pytest.mark.gpu
SIZES = {"n": (1, 4, 16), "length": Buckets(8, 16)}
MASKED_MEAN = """kept = Mul(x, mask)  total = ReduceSum(kept, one)  count = ReduceSum(mask, one)
    y = Div(total, count)"""


def engine_of(body, output="float[n,1] y", inputs="float[n,length] x"):
    text = f"""<ir_version: 9, opset_import: ["" : 19]>
        g ({inputs}) => ({output}) <int64[1] one = {{1}}> {{ {body} }}"""
    return open_engine(from_onnx(onnx.parser.parse_model(text)), name="m", dims=SIZES)


def test_no_caller_is_in_anothers_answer(caplog):
    engine = engine_of("most = ReduceMax(x)  y = Div(x, most)", "float[n,length] y")
    requests = [np.random.default_rng(seed).random((2, 8), np.float32) * (1 + seed) for seed in range(64)]
    with Batcher(engine) as batcher:
        futures = [batcher.submit({"x": x}) for x in requests]
    for future, x in zip(futures, requests, strict=True):
        np.testing.assert_allclose(future.result(60)["y"], x / x.max(), rtol=1e-5)
    assert "mixes its rows" in caplog.text


@pytest.mark.parametrize("use", [Batcher, lambda engine, pad: engine.create_execution(pad=pad)])
def test_padding_that_reaches_the_answer_is_refused_with_the_output_and_the_axis(use):
    with pytest.raises(ArgumentError, match=r"'y'.*axis 1|axis 1.*'y'") as caught:
        use(engine_of("y = ReduceMean(x, one)"), pad=0)
    assert caught.value.kind == "padding_reaches_answer"


def test_padding_is_accepted_with_its_mask_and_refused_without():
    engine = engine_of(MASKED_MEAN, inputs="float[n,length] x, float[n,length] mask")
    x = np.random.default_rng(0).random((2, 5), np.float32)
    with engine.create_execution(pad=0) as execution:
        found = execution.run({"x": x, "mask": np.ones_like(x)})["y"]
    np.testing.assert_allclose(found, x.mean(1, keepdims=True), rtol=1e-5)
    with pytest.raises(ArgumentError, match="axis 1"):
        engine.create_execution(pad={"x": 0, "mask": 1})


def test_verdicts_are_kept_with_the_entry(private_cache):
    Batcher(engine_of("y = ReduceSum(x, one)"), pad=0).close()
    (check,) = private_cache.rglob("*.check")
    stored = check.read_bytes()
    header = json.JSONDecoder().raw_decode(stored[32:].decode("latin-1"))[0]
    assert list(header["proofs"].values()) == [""]
    Batcher(load_engine(name="m"), pad=0).close()
    assert check.read_bytes() == stored

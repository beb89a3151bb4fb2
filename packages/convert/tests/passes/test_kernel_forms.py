"""The passes that call our own kernels. The file in onnx's evaluator tells whether they keep its answer."""

import numpy as np
import onnx.reference
import pytest
from formed_models import HEADER, count
from kernel_evaluator import computed, evaluate, launches
from kernel_models import DECLINED, TAKEN
from onnx_models import relative_error, written

from tensoracle.convert.onnx import Target, load_model, reform, rewrite
from tensoracle.convert.onnx.forms.kernels import costs
from tensoracle.core import ArgumentError
from tensoracle.runtime import from_onnx, open_engine


@pytest.fixture
def always(monkeypatch):
    """The kernels are taken to pay at every size."""
    monkeypatch.setattr(costs, "attention_tiling", lambda _: (128, 128))
    monkeypatch.setattr(costs, "depthwise_rows", lambda *_, **__: 4)


def routed(path, inputs, dtype="float16"):
    model = load_model(path)
    rewrite(model, dtype=dtype)
    reform(model, "kernels", target=Target(usual={name: own.shape for name, own in inputs.items()}))
    return model


def assert_as_the_file(found, path, inputs, limit):
    with np.errstate(all="ignore"):
        expected = onnx.reference.ReferenceEvaluator(str(path)).run(None, inputs)[0]
    assert found.shape == expected.shape
    assert relative_error(found, expected) < limit


@pytest.mark.parametrize("name", TAKEN)
def test_a_routed_graph_gives_the_answer_of_its_file(tmp_path, always, name):
    make, endings = TAKEN[name]
    path, inputs = make(tmp_path)
    model = routed(path, inputs)
    assert {"Softmax", "Attention", "Conv", "GroupNormalization", "InstanceNormalization"}.isdisjoint(
        computed(model)
    )
    assert not endings or list(map(str.endswith, launches(model), endings)) == [True] * len(launches(model))
    assert_as_the_file(evaluate(model, inputs), path, inputs, 3e-3)


@pytest.mark.parametrize(
    "name", ["masked: added", "masked: chosen", "a mask within a mask", "T5's bias within a mask"]
)
def test_so_does_one_in_bfloat16(tmp_path, always, name):
    path, inputs = TAKEN[name][0](tmp_path)
    model = routed(path, inputs, "bfloat16")
    assert launches(model)
    assert_as_the_file(evaluate(model, inputs), path, inputs, 4e-2)


@pytest.mark.parametrize("name", DECLINED)
def test_what_the_kernel_cannot_do_is_left_to_tensorrt(tmp_path, always, name):
    assert not launches(routed(*DECLINED[name](tmp_path)))


@pytest.mark.parametrize(
    "name",
    [
        "separate layers",
        "one layer",
        "interleaved heads",
        "grouped queries",
        "three axes",
        "a grid's bias",
        "DeBERTa's bias",
    ],
)
def test_the_kernel_reads_one_product_and_nothing_is_transposed(tmp_path, always, name):
    model = routed(*TAKEN[name][0](tmp_path))
    (call,) = [node for node in model.graph if node.domain and "heads" in node.attributes][-1:]
    assert len(set(call.inputs[:3])) == 1
    assert not count(model, "Transpose")


def test_a_residual_stream_has_its_channels_last_between_the_kernels(tmp_path, always):
    model = routed(*TAKEN["depthwise and norm"][0](tmp_path))
    first, second = (node.inputs[0] for node in model.graph if node.domain)
    assert first in second.producer().inputs


@pytest.mark.parametrize(
    ("usual", "least", "is_taken"),
    [
        ((32, 512), None, True),
        ((1, 128), None, False),
        ((512, 49), None, False),
        ((32, 512), (1, 128), False),
    ],
)
def test_the_kernel_is_taken_where_it_pays_in_every_profile(tmp_path, usual, least, is_taken):
    text = f"{HEADER} g (float16[b,12,t,64] x) => (float16[b,12,t,64] y) {{ y = Attention(x, x, x) }}"
    model = load_model(written(tmp_path / "m.onnx", text))
    shapes = [{"x": (own[0], 12, own[1], 64)} for own in (usual, least or usual)]
    reform(model, "kernels", target=Target(usual=shapes[0], least=shapes[1]))
    assert bool(launches(model)) == is_taken


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, "float16") for name in TAKEN]
    + [
        (name, "bfloat16")
        for name in ("masked: added", "three axes", "a grid's bias", "rotary: a norm", "depthwise and norm")
    ],
)
def test_the_program_gives_the_answer_of_its_file(tmp_path, always, name, dtype):
    path, inputs = TAKEN[name][0](tmp_path)
    axes = [zip(own.shape, inputs[own.name].shape, strict=True) for own in load_model(path).graph.inputs]
    dims = {axis.value: (1, size, 200) for own in axes for axis, size in own if not isinstance(axis, int)}
    with open_engine(
        from_onnx(path, dtype=dtype), name="m", tune="kernels", dims=dims, verify=False
    ) as engine:
        assert engine.entry.launches
        assert_as_the_file(engine(inputs)["y"], path, inputs, 5e-3 if dtype == "float16" else 4e-2)


@pytest.mark.gpu
def test_a_mask_that_does_not_fit_the_keys_is_refused(tmp_path, always):
    text = f"""{HEADER} g (float16[1,2,t,8] x, bool[1,1,1,s] mask) => (float16[1,2,t,8] y) {{
        y = Attention(x, x, x, mask)
    }}"""
    graph, dims = (
        from_onnx(written(tmp_path / "m.onnx", text), dtype="float16"),
        dict.fromkeys("ts", (1, 9, 20)),
    )
    with (
        open_engine(graph, name="m", tune="kernels", dims=dims, verify=False) as engine,
        pytest.raises(ArgumentError, match="the mask's number of keys is 5 instead of 9"),
    ):
        engine(x=np.ones((1, 2, 9, 8), np.float16), mask=np.ones((1, 1, 1, 5), bool))

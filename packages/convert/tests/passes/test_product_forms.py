"""The passes that call our kernels for products and norms. onnxruntime tells whether they keep a file's answer."""

import dataclasses
import functools
import re
from unittest import mock

import numpy as np
import pytest
from formed_models import count
from kernel_evaluator import evaluate, launches
from onnx_models import relative_error, weights
from product_models import CASES, images, tokens
from test_targets import put_gpu

from tensoracle.convert.onnx import Target, load_model, reference_session, reform, rewrite
from tensoracle.convert.onnx.forms.kernels import product_costs
from tensoracle.convert.onnx.forms.kernels.product_costs import Tiling, Work, box_of, tiling_for
from tensoracle.core import SampleCheckError, TensoracleError, describe_gpu
from tensoracle.producer import operators
from tensoracle.runtime import build_engine, from_onnx, open_engine
from tensoracle.runtime.resolving import loading
from tensoracle.runtime.running.entry import describe_entry

pytest.importorskip("onnxruntime", reason="onnxruntime is not installed")
DIMS = {"batch": (0, 3, 70), "length": (1, 50, 700), "side": (2, 9, 70)}


def take_always(monkeypatch, tiling=Tiling(128, 64, turns=True)):  # noqa: B008
    monkeypatch.setattr(product_costs, "tiling_for", lambda *_: tiling)
    monkeypatch.setattr(product_costs, "convolutions_pay", lambda *_, **__: True)
    monkeypatch.setattr(product_costs, "linear_layers_pay", lambda _: True)


def routed(case, folder, **target):
    model = load_model(case.write(folder))
    rewrite(model, dtype="float16")
    reform(model, "kernels", target=Target(**{"usual": {"x": case.inputs()["x"].shape}} | target))
    return model


def expected(case, folder, inputs):
    with reference_session(load_model(case.write(folder))) as source:
        return source(inputs)["y"]


@pytest.mark.parametrize("name", CASES)
def test_a_routed_graph_gives_the_answer_of_its_file_at_another_size(tmp_path, monkeypatch, name):
    take_always(monkeypatch)
    case = CASES[name]
    model, inputs = routed(case, tmp_path), case.inputs(batch=2, length=7, side=4)
    assert " ".join(re.sub(r"_128x64_turns|_\d+", "", own) for own in launches(model)) == case.launches
    found, wanted = evaluate(model, inputs), expected(case, tmp_path, inputs)
    assert found.shape == wanted.shape
    assert relative_error(found, wanted) < 1e-3


@pytest.mark.parametrize("name", ["joined images", "a group norm", "a padded and cut image"])
def test_images_are_transposed_only_at_the_ends(tmp_path, monkeypatch, name):
    take_always(monkeypatch)
    assert count(routed(CASES[name], tmp_path), "Transpose") == 2


def test_a_kernel_is_used_only_if_it_pays_at_the_smallest_profile_too(tmp_path):
    case, large = CASES["gelu"], {"x": (512, 512, 72)}
    assert launches(routed(case, tmp_path, usual=large))
    assert not launches(routed(case, tmp_path, usual=large, least={"x": (1, 128, 72)}))


@pytest.mark.parametrize(("activation", "calls"), [("Relu", 4), ("LeakyRelu", 0)])
def test_convolutions_are_taken_only_if_their_images_need_few_copies(tmp_path, activation, calls):
    nodes = "".join(
        f"c{i} = Conv({f'a{i - 1}' if i else 'x'}, w{i})  a{i} = {activation}(c{i})  " for i in range(4)
    )
    case = images(
        f"{nodes} y = Neg(a3)", "", ("batch", 64, 9, 14), **{f"w{i}": (64, 64, 1, 1) for i in range(4)}
    )
    assert len(launches(routed(case, tmp_path, usual={"x": (8192, 64, 9, 14)}))) == calls


def test_a_tiling_fills_the_gpu_and_a_box_wastes_no_pixel():
    narrow = Work((2, 64, 64), 320, 320, (3, 3), (1, 1))
    assert tiling_for(narrow, narrow).columns == 160
    video = Work((4, 8, 28, 28), 128, 128, (3, 3, 3), (1, 1, 1))
    assert box_of(video, 128) == (0, 3, 2, 2)
    assert box_of(Work((1, 1, 4096), 64, 64, (1, 3), (1, 8)), 128)[2] == 5


def test_a_default_that_is_a_program_still_saves_one_plan(tmp_path, monkeypatch):
    take_always(monkeypatch)
    put_gpu(monkeypatch, 90)
    graph = from_onnx(CASES["gelu"].write(tmp_path), dtype="float16")
    options = {"name": "m", "dims": {"batch": 2, "length": 16}, "verify": False}
    entry = build_engine(graph, **options)
    assert entry.launches
    entry.save_plan(tmp_path / "m.plan")
    whole = build_engine(graph, **options, tune="one_plan", no_build=True)
    assert (tmp_path / "m.plan").read_bytes() in whole.path.read_bytes()


def break_kernels(monkeypatch, where):
    def fail(*_, **__):
        raise {"a pass": KeyError, "the compiler": ValueError}[where]("a fault")

    def load(native, *_, **__):
        if describe_entry(native).launches:
            raise SampleCheckError("a fault")
        return mock.Mock()

    if where == "the check":
        monkeypatch.setattr(loading, "load", load)
        monkeypatch.setattr(loading, "start_cuda", lambda _: 0)
        monkeypatch.setattr(operators, "own_kernel", lambda name, whole=operators.own_kernel: whole(name)[:1])
        monkeypatch.setattr(operators, "compile_own_kernel", operators.compile_own_kernel.__wrapped__)
    else:
        monkeypatch.setattr(
            *((product_costs, "tiling_for") if where == "a pass" else (operators, "compile_own_kernel")), fail
        )


@pytest.mark.parametrize("where", ["a pass", "the compiler", "the check"])
def test_a_default_that_fails_with_our_kernels_is_built_without_them(tmp_path, monkeypatch, caplog, where):
    take_always(monkeypatch)
    put_gpu(monkeypatch, 90)
    break_kernels(monkeypatch, where)
    graph = from_onnx(CASES["a bias"].write(tmp_path), dtype="float16")
    options = {"name": "m", "dims": {"batch": 2, "length": 16}, "verify": where == "the check"}
    entry = build_engine(graph, **options)
    assert (entry.launches, build_engine(graph, **options, no_build=True).key) == ((), entry.key)
    assert "built again without tensoracle's own kernels" in caplog.text
    with pytest.raises((TensoracleError, ValueError), match="a fault"):
        build_engine(graph, **options, tune="kernels")


COMPILERS = {own: functools.cache(operators.compile_own_kernel.__wrapped__) for own in ("hopper", "portable")}


@pytest.fixture(params=list(COMPILERS))
def variant(request, monkeypatch):
    """Only that variant is compiled, and only for this GPU."""
    target = f"sm{describe_gpu()['kind']['compute_capability']}"
    if request.param == "hopper" and target != "sm90":
        pytest.skip("needs a GPU of compute capability 9.0")

    def own_kernel(name, whole=operators.own_kernel):
        (spec,) = [own for own in whole(name) if own.variant in ("", request.param)]
        return [spec if spec.variant == "hopper" else dataclasses.replace(spec, targets=[target])]

    monkeypatch.setattr(operators, "own_kernel", own_kernel)
    monkeypatch.setattr(operators, "compile_own_kernel", COMPILERS[request.param])


def assert_runs(case, folder, dtype, sizes):
    dims = {name: own for name, own in DIMS.items() if name in case.x}
    graph = from_onnx(case.write(folder), dtype=dtype)
    with open_engine(graph, name="m", tune="kernels", dims=dims, verify=False) as engine:
        assert len(engine.entry.launches) == len(case.launches.split())
        for inputs in (case.inputs(**own) for own in sizes):
            found, wanted = engine(inputs)["y"], expected(case, folder, inputs)
            assert found.shape == wanted.shape
            # Row by row, so that a wrong tile is not lost among the others.
            errors = np.abs(found - wanted).max(-1, initial=0) / np.abs(wanted).max(initial=1)
            assert errors.max(initial=0) < (3e-3 if dtype == "float16" else 2.5e-2)


ON_GPU = (
    *("relu", "gated halves", "a layer norm", "a fixed reshape"),
    *("strides and unlike pads", "a shift for each image", "a video", "a group norm"),
)
SIZES = [{}, {"batch": 1, "length": 1, "side": 2}, {"batch": 67, "length": 611, "side": 37}]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, "float16") for name in ON_GPU] + [(name, "bfloat16") for name in ("an RMS norm", "a group norm")],
)
def test_the_program_gives_the_answer_of_its_file(tmp_path, monkeypatch, variant, name, dtype):
    take_always(monkeypatch)
    assert_runs(CASES[name], tmp_path, dtype, SIZES)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("tiling", "variant"),
    [*((own, "hopper") for own in product_costs._COSTS), (Tiling(128, 160), "portable")],
    ids=lambda own: getattr(own, "name", own),
    indirect=["variant"],
)
def test_each_tiling_takes_more_tiles_and_terms_than_its_ring_holds(tmp_path, monkeypatch, variant, tiling):
    take_always(monkeypatch, tiling)
    layers = "q = MatMul(a, up)  e = Gelu(q)  d = MatMul(e, down)  y = Add(d, a)"
    block = tokens(layers, "linear linear linear", up=weights(72, 712), down=weights(712, 72, scale=0.03))
    assert_runs(block, tmp_path, "float16", [*SIZES, {"batch": 0}])
    (folder := tmp_path / "images").mkdir()
    doubled = dataclasses.replace(
        CASES["upsampling"], constants={"u": (24, 24, 1, 1), "w": (328, 24, 3, 3), "b": (328,)}
    )
    assert_runs(doubled, folder, "float16", SIZES)


@pytest.mark.gpu
def test_a_group_norm_keeps_its_digits_beside_a_large_mean(tmp_path, monkeypatch):
    take_always(monkeypatch)
    case = images(
        "h = Conv(x, same)  y = GroupNormalization<num_groups=3>(h, g, b)",
        "",
        same=np.eye(24, dtype=np.float32)[..., None, None],
    )
    inputs = {"x": np.round(case.inputs(side=70)["x"] * 2) + 2000}
    graph = from_onnx(case.write(tmp_path), dtype="float16")
    with open_engine(graph, name="m", tune="kernels", dims={"batch": 3, "side": 70}, verify=False) as engine:
        assert "group_norm" in engine.entry.launches[-1]
        assert relative_error(engine(inputs)["y"], expected(case, tmp_path, {"x": inputs["x"] - 2000})) < 1e-3

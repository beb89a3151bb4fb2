"""Refitting, on a miss and in place, against NumPy and against a fresh build."""

import concurrent.futures
import shutil
import threading

import numpy as np
import pytest
from onnx_models import written
from refit_graphs import checkpoint, is_right, layered
from small_graphs import WIDTH, random_rows

from tensoracle.core import BuildError, RefitError, SampleCheckError
from tensoracle.runtime import Batcher, Sample, build_engine, from_onnx, from_torch, load_engine, open_engine

pytestmark = pytest.mark.gpu
X = random_rows(4)


@pytest.fixture(scope="module")
def first_cache(tmp_path_factory):
    folder = tmp_path_factory.mktemp("refit")
    try:
        build_engine(layered, **checkpoint(folder, 0), cache_dir=folder / "cache")
    except BuildError as error:
        if "install tensorrt-rtx-cu12" not in str(error):
            raise
        pytest.skip("needs a driver as new as TensorRT-RTX's CUDA, or its cu12 build")
    return folder / "cache"


@pytest.fixture
def engine(first_cache, private_cache, tmp_path):
    shutil.copytree(first_cache, private_cache)
    with open_engine(layered, **checkpoint(tmp_path, 0)) as opened:
        yield opened


def test_a_miss_is_refitted_and_answers_as_a_fresh_build(engine, tmp_path):
    donor = engine.entry
    for seed in (1, 2):
        options = checkpoint(tmp_path, seed)
        refitted = open_engine(layered, **options)
        assert (refitted.entry.refitted_from, refitted.entry.key != donor.key) == (donor.key, True)
        assert is_right(refitted(x=X)["y"], options, X)
        donor = refitted.entry
    assert is_right(load_engine(name="layered", latest=True)(x=X)["y"], options, X)
    fresh = open_engine(layered, **options, force_rebuild=True)
    assert fresh.entry.refitted_from is None
    assert np.allclose(fresh(x=X)["y"], refitted(x=X)["y"], rtol=0, atol=1e-6)


def test_changed_integers_are_never_left_behind(engine, tmp_path):
    options = checkpoint(tmp_path, 1, order=np.arange(WIDTH, dtype=np.int32)[::-1].copy())
    assert is_right(open_engine(layered, **options)(x=X)["y"], options, X)


def test_a_running_engine_answers_with_the_old_weights_or_the_new(engine, tmp_path):
    versions, stop = [checkpoint(tmp_path, seed) for seed in range(3)], threading.Event()

    def keep_calling(call):
        seen = []
        while not stop.is_set() or len(seen) < 20:
            y = call({"x": X})["y"]
            seen.append(next(index for index, options in enumerate(versions) if is_right(y, options, X)))
        return seen, call({"x": X})["y"]

    execution = engine.create_execution()
    for _ in range(8):
        execution.run({"x": X})
    with Batcher(engine) as batcher, concurrent.futures.ThreadPoolExecutor() as pool:
        calls = (execution.run, engine, lambda inputs: batcher.submit(inputs).result())
        callers = [pool.submit(keep_calling, call) for call in calls]
        try:
            for options in versions[1:]:
                engine.refit(layered, weights=options["weights"])
        finally:
            stop.set()
    for seen, last in (caller.result() for caller in callers):
        assert seen == sorted(seen)
        assert is_right(last, versions[2], X)
    assert execution.statistics.replays
    assert engine.entry.key == build_engine(layered, **versions[2], no_build=True).key
    engine.refit(layered, weights=versions[0]["weights"])
    assert is_right(execution.run({"x": X[:3]})["y"], versions[0], X[:3])


def test_a_refit_that_cannot_be_done_changes_nothing(engine, tmp_path, mlp_engine):
    key, weights = engine.entry.key, checkpoint(tmp_path, 1)["weights"]
    with pytest.raises(RefitError, match="another network"):
        engine.refit(layered, weights=weights, inputs={"x": (4, WIDTH)})
    with pytest.raises(SampleCheckError):
        engine.refit(layered, weights=weights, samples=[Sample({"x": X}, {"y": X})])
    assert (engine.entry.key, is_right(engine(x=X)["y"], checkpoint(tmp_path, 0), X)) == (key, True)
    with pytest.raises(RefitError, match="refittable=True"):
        mlp_engine.refit(layered)


@pytest.mark.usefixtures("first_cache")
def test_an_onnx_model_is_refitted(tmp_path):
    def model(seed):
        random = np.random.default_rng(seed)
        w, b = (random.normal(0, 0.2, shape).astype(np.float32) for shape in ((WIDTH, WIDTH), (WIDTH,)))
        text = "g (float[4,64] x) => (float[4,64] y) { y = Gemm<transB=1>(x, w, b) }"
        return from_onnx(written(tmp_path / f"{seed}.onnx", text, w=w, b=b)), X @ w.T + b

    engine = open_engine(model(0)[0], name="gemm", refittable=True, verify=True)
    for seed in (1, 0):
        graph, wanted = model(seed)
        engine.refit(graph)
        assert bool(engine.entry.refitted_from) == bool(seed)
        assert np.allclose(engine(x=X)["y"], wanted, atol=5e-3)


@pytest.mark.usefixtures("first_cache")
def test_a_module_that_is_being_trained_is_refitted(torch):
    torch.manual_seed(0)
    nn, x = torch.nn, torch.randn(2, 3, 8, 8)
    layers = [
        nn.Conv2d(3, 8, 3),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(288, 16),
        nn.LayerNorm(16),
    ]
    module = nn.Sequential(*layers).eval().requires_grad_(False)

    def step():
        for parameter in module.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
        return from_torch(module, (x,))

    engine = open_engine(step(), name="net", refittable=True)
    engine.refit(step())
    (y,) = engine(dict.fromkeys(engine.inputs, x)).values()
    assert engine.entry.refitted_from
    assert torch.allclose(y, module(x), atol=2e-2)

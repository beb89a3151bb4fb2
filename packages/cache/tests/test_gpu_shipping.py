import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from tensoracle.cache import Cache
from tensoracle.core import SampleCheckError

pytestmark = pytest.mark.gpu

FACTOR = np.array([[1, -2, 3, 0.5]], np.float32)
X = np.arange(8, dtype=np.float32).reshape(2, 4)


def samples(factor):
    from tensoracle.runtime import Sample

    return [Sample({"x": X}, {"y": X * factor})]


def serve(start, cache):
    process = start("serve", "scale", TENSORACLE_CACHE_DIR=str(cache.path), TENSORACLE_NO_BUILD="1")
    out, err = process.communicate()
    assert process.returncode == 0, err
    return json.loads(out.splitlines()[-1])


def test_an_imported_engine_runs_by_name_with_no_weights_and_brings_its_kernels(
    cache, worker, start, tmp_path
):
    weights, archive = tmp_path / "model.safetensors", tmp_path / "engines.toa"
    save_file({"factor": FACTOR}, weights)
    worker.build("scale", weights=weights, samples=samples(FACTOR))
    assert not serve(start, cache)["had_kernels"]
    cache.export_archive(archive, "scale")
    weights.unlink()
    assert cache.remove("scale").failed == ()

    production = Cache(tmp_path / "production")
    production.import_archive(archive)
    assert [path.suffix for path in production.show("scale").side_files] == [".kernels"]
    served = serve(start, production)
    np.testing.assert_array_equal(served["y"], X * FACTOR)
    assert served["had_kernels"]
    assert [verdict.passed for verdict in production.show("scale").verdicts] == [True]


@pytest.mark.parametrize("function", ["build_engine", "open_engine"])
def test_wrong_answers_are_neither_pushed_nor_exported(cache, worker, tmp_path, function):
    pytest.importorskip("fsspec")
    from tensoracle import runtime

    declared = worker.declaration("scale", samples=samples(3), remote=tmp_path / "remote", push=True)
    with pytest.raises(SampleCheckError, match="gives wrong answers"):
        getattr(runtime, function)(worker.scale, **declared)
    assert Cache(tmp_path / "remote").entries() == []
    with pytest.raises(SampleCheckError, match="not shipped"):
        cache.export_archive(tmp_path / "engines.toa")


@pytest.mark.parametrize("function", ["build_engine", "open_engine"])
def test_a_checked_engine_is_pushed_with_its_kernels_and_runs_elsewhere(cache, worker, tmp_path, function):
    pytest.importorskip("fsspec")
    from tensoracle import runtime

    declared = worker.declaration("scale", samples=samples(2), remote=tmp_path / "remote")
    getattr(runtime, function)(worker.scale, push=True, **declared)
    assert [verdict.passed for verdict in cache.show("scale").verdicts] == [True]
    assert [path.suffix for path in Cache(tmp_path / "remote").show("scale").side_files] == [".kernels"]
    engine = runtime.open_engine(worker.scale, cache_dir=tmp_path / "other", no_build=True, **declared)
    assert engine.entry.reason == "fetched"
    with engine, engine.create_execution() as execution:
        np.testing.assert_array_equal(execution.run({"x": X})["y"], 2 * X)

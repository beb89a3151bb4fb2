"""Each test that uses `where` runs on the stand-in for the GPU, and again on a GPU."""

import functools
from dataclasses import dataclass

import pytest
import stand_in_steps

from tensoracle.runtime import Buckets, build_generator, load_generator
from tensoracle.runtime.generation.generator import Generator
from tensoracle.runtime.generation.layout import generator_notes
from tensoracle.runtime.pytorch.generation.building import resolve_generator

DIMS = {"batch": Buckets(1, 4), "tokens": 96}


@functools.cache
def host_kernel(folder):
    return stand_in_steps.HostKernel(folder)


@dataclass
class Where:
    device: str
    cache_dir: object

    def generator(self, model, dims=DIMS, dtype=None, **options):
        options |= {"dims": dims, "cache_dir": self.cache_dir}
        if self.device == "cuda":
            return load_generator(build_generator(model, dtype=dtype, **options).path)
        resolved = resolve_generator(model, options, dtype, None, None, in_pipeline=False)
        return Generator(*resolved.open(None), generator_notes(resolved.steps)["config"])


@pytest.fixture
def stand_in_gpu(monkeypatch, tmp_path_factory):
    """Call it with the keywords of `stand_in_steps.install`."""

    def install(**options):
        stand_in_steps.install(monkeypatch, host_kernel(tmp_path_factory.getbasetemp()), **options)
        return Where("cpu", None)

    return install


@pytest.fixture(params=["stand-in", pytest.param("gpu", marks=pytest.mark.gpu)])
def where(request, stand_in_gpu, tmp_path_factory):
    """On a GPU the tests share a cache, so that each model is built once."""
    if request.param == "stand-in":
        return stand_in_gpu()
    base = tmp_path_factory.getbasetemp()
    return Where("cuda", (base.parent if hasattr(request.config, "workerinput") else base) / "generators")

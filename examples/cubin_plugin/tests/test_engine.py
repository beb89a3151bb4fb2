"""The plugin inside an engine. This needs the full TensorRT, since TensorRT-RTX cannot hold a plugin layer."""

import importlib.util
import os
import shutil
import subprocess
import sys

import pytest

pytestmark = [
    pytest.mark.skipif(not importlib.util.find_spec("tensorrt"), reason="needs the full TensorRT builder"),
    pytest.mark.gpu,
]

RUN = """
import numpy as np
from layer_norm_plugin import LIBRARY, add_residual_layer_norm
from tensoracle.runtime import Range, open_engine, trt

random = np.random.default_rng(0)
gamma, beta = random.standard_normal((2, 768)).astype(np.float16)

def graph(network, weights):
    x, residual = (network.add_input(name, trt.float16, (-1, 768)) for name in ("x", "residual"))
    out = add_residual_layer_norm(network, x, residual, gamma, beta)
    out.name = "out"
    network.mark_output(out)

rows = Range((1, 768), (8, 768), (64, 768))
engine = open_engine(graph, name="norm", graph_version="1", inputs={"x": rows, "residual": rows}, plugins=[LIBRARY])
with engine.create_execution() as execution:
    for count in (1, 37, 37, 37):
        x, residual = random.standard_normal((2, count, 768)).astype(np.float16)
        total = x.astype(np.float64) + residual
        expected = (total - total.mean(1, keepdims=True)) / np.sqrt(total.var(1, keepdims=True) + 1e-5) * gamma + beta
        np.testing.assert_allclose(execution.run({"x": x, "residual": residual})["out"], expected, atol=1e-3, rtol=1e-3)
print(engine.entry.built, engine.entry.path)
"""
LOAD = "import sys, tensoracle.runtime as runtime; runtime.load_engine(sys.argv[1], plugins=sys.argv[2:])"


def test_an_engine_with_the_plugin_builds_reopens_and_needs_its_library(package, tmp_path):
    library = shutil.copytree(package, tmp_path / package.name) / "liblayer_norm.so"

    def python(*arguments):
        environment = os.environ | {"TENSORACLE_BACKEND": "tensorrt"}
        command = [sys.executable, "-c", *arguments]
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)

    for built in ("True", "False"):
        done = python(RUN)
        assert done.stdout.split()[:1] == [built], done.stderr
    engine = done.stdout.split(maxsplit=1)[1].strip()
    assert python(LOAD, engine).returncode == 0
    moved = library.rename(tmp_path / "moved.so")
    assert "whose creator is not registered" in python(LOAD, engine).stderr
    assert python(LOAD, engine, moved).returncode == 0

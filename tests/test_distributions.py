"""Each distribution, installed alone outside the checkout, does its job and brings in nothing more than it should."""

import json
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from onnx_models import scaling
from safetensors.numpy import load_file, save_file
from small_graphs import affine, affine_options

from tensoracle.producer import KernelSpec, compile_bundle
from tensoracle.runtime import build_engine, from_onnx

pytestmark = pytest.mark.dist

ROOT = Path(__file__).parents[1]
CORE = {"tensoracle-core", "numpy", "ml-dtypes"}
RTX = {"tensoracle-runtime", "tensorrt-rtx-cu13", "tensorrt-rtx-cu13-bindings", "tensorrt-rtx-cu13-libs"}
KERNEL = 'extern "C" __global__ void fill(float* y) { y[threadIdx.x] = 1; }'
BUILD = """
from tensoracle.runtime import build_engine, constant, trt

def graph(network, weights):
    x = network.add_input("x", trt.float32, (4,))
    network.mark_output(network.add_elementwise(x, constant(network, weights["t"]), trt.ElementWiseOperation.SUM).get_output(0))

print([build_engine(graph, name="sum", weights="w.safetensors").built for _ in range(2)])
"""


@pytest.fixture
def alone(new_environment, wheels):
    def install(name, expected, extra=""):
        environment = new_environment()
        save_file({"t": np.arange(4, dtype=np.float32)}, environment.folder / "w.safetensors")
        (wheel,) = wheels.glob(f"tensoracle_{name}-*.whl")
        found = environment.install("--find-links", wheels, f"{wheel}{extra}")
        assert {name.replace("_", "-") for name in found} == CORE | expected
        return environment

    return install


def builds_an_engine(environment):
    (environment.folder / "build.py").write_text(BUILD)
    return environment.run("python", "build.py") == "[True, False]\n"


def test_core(alone, wheels):
    environment = alone("core", set())
    assert (
        environment.run("python", "-c", "from tensoracle.core import Weights; print(Weights('.')['t'].sum())")
        == "6.0\n"
    )
    assert "(needs tensoracle-cache)" in environment.run("tensoracle", "--help")
    names = zipfile.ZipFile(next(wheels.glob("tensoracle_core-*.whl"))).namelist()
    for part in (
        "lib/libtensoracle.so.1",
        "include/tensoracle/engine.hpp",
        "lib/cmake/tensoracle/tensoracle-config.cmake",
        "_native.pyi",
    ):
        assert f"tensoracle/core/{part}" in names


def test_runtime(alone):
    assert builds_an_engine(alone("runtime", RTX, "[rtx]"))


def test_a_rewritten_and_checked_model_is_a_hit_with_the_runtime_alone(alone, tmp_path):
    path = scaling(tmp_path / "m.onnx")
    build_engine(from_onnx(path, dtype="float16"), name="m")
    environment = alone("runtime", RTX, "[rtx]")
    assert "hit" in environment.run("tensoracle", "build", path, "--fp16").split()
    assert "install tensoracle-runtime[onnx]" in environment.run("tensoracle", "inspect", path)


def test_runtime_from_a_git_url_finds_its_core_there(uv, tmp_path):
    requirement = f"tensoracle-runtime @ git+{ROOT.as_uri()}#subdirectory=packages/runtime"
    command = [uv, "pip", "compile", "--python", sys.executable, "-"]
    done = subprocess.run(command, input=requirement, cwd=tmp_path, capture_output=True, text=True)
    found = rf"^tensoracle-core @ git\+{re.escape(ROOT.as_uri())}@\w+#subdirectory=packages/core$"
    assert re.search(found, done.stdout, re.M), done.stdout + done.stderr


def test_cache(alone, tmp_path):
    entry = build_engine(affine, **affine_options(tmp_path))
    environment = alone("cache", {"tensoracle-cache", "rich", "markdown-it-py", "mdurl", "pygments"})
    assert entry.key in environment.run("tensoracle", "cache", "list", "--json")
    environment.run("tensoracle-cache", "verify")


def test_bundle(alone, tmp_path):
    (tmp_path / "fill.cu").write_text(KERNEL)
    built = compile_bundle(
        [KernelSpec("fill", tmp_path / "fill.cu", {"y": "*fp32"})], tmp_path / "bundle", targets=["sm90"]
    )
    assert built.digest in alone("bundle", {"tensoracle-bundle"}).run(
        "tensoracle-bundle", "inspect", tmp_path / "bundle", "--json"
    )


def test_producer(alone):
    nvrtc_and_its_headers = {f"nvidia-cuda-{part}" for part in ("nvrtc", "runtime", "crt", "cccl")}
    environment = alone(
        "producer",
        {"tensoracle-producer", "tensoracle-bundle", "cuda-bindings", "cuda-pathfinder"}
        | nvrtc_and_its_headers,
    )
    (environment.folder / "fill.cu").write_text("#include <cuda_fp16.h>\n" + KERNEL)
    (environment.folder / "kernels.toml").write_text(
        '[[kernel]]\nname = "fill"\nsource = "fill.cu"\nsignature = { y = "*fp32" }'
    )
    environment.run("tensoracle-producer", "build", "kernels.toml", "--targets", "sm86")
    assert "sm86" in environment.run("tensoracle", "bundle", "inspect", "bundle")


def test_compare(alone):
    environment = alone("compare", {"tensoracle-compare"})
    assert json.loads(environment.run("tensoracle-compare", "w.safetensors", "w.safetensors", "--json"))
    code = "import numpy as np; from tensoracle import compare_outputs; print(compare_outputs(np.ones(2), np.zeros(2)).max_absolute_error)"
    assert environment.run("python", "-c", code) == "1.0\n"


def test_convert(alone):
    environment = alone("convert", {"tensoracle-convert"})
    shutil.copy(ROOT / "packages/core/tests/data/plain_state_dict.pth", environment.folder)
    environment.run("tensoracle-convert", "plain_state_dict.pth", "out.safetensors")
    assert load_file(environment.folder / "out.safetensors")

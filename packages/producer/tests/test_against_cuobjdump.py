import importlib.metadata
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tensoracle.bundle import load_bundle
from tensoracle.core import _native
from tensoracle.producer import DEFAULT_TARGETS, KernelSpec
from tensoracle.producer.project import read_project

LAYER_NORM = Path(__file__).parents[3] / "examples/cubin_plugin/kernels/kernels.toml"
MIXED = """
#include <cuda_bf16.h>
#include <cuda_fp8.h>
struct Table { float values[2000]; };
extern "C" __global__ void large(float* y, Table table) { *y = table.values[threadIdx.x]; }
extern "C" __global__ void nothing() {}
extern "C" __global__ void mixed(char a, __nv_bfloat16* y, short b, double c, bool d, const __nv_fp8_e5m2* x, int n) {
  float history[64];
  for (int i = 0; i < n; ++i) history[i] = float(x[i]);
  *y = history[a + b + d] + c;
}
"""
MIXED_SIGNATURE = {"a": "i8", "y": "*bf16", "b": "i16", "c": "fp64", "d": "bool", "x": "*fp8e5m2", "n": "i32"}


@pytest.fixture(scope="module")
def cuobjdump():
    try:
        files = importlib.metadata.files("nvidia-cuda-cuobjdump")
        program = next(file.locate() for file in files if file.name == "cuobjdump")
    except importlib.metadata.PackageNotFoundError:
        program = shutil.which("cuobjdump") or pytest.skip("needs cuobjdump")
    return lambda *arguments: subprocess.check_output([program, *arguments], text=True)


def dumped_parameters(dump, symbol):
    section = re.search(rf"^\.nv\.info\.{re.escape(symbol)}\n(.*?)^\.", dump, re.S | re.M)[1]
    rows = re.findall(r"Ordinal\s*: (\w+)\s+Offset\s*: (\w+)\s+Size\s*: (\w+)", section)
    return [
        {"offset": offset, "size": size}
        for _, offset, size in sorted([int(n, 16) for n in row] for row in rows)
    ]


def test_every_default_target_agrees_with_cuobjdump(shop, cuobjdump):
    mixed = KernelSpec("mixed", shop.write("mixed.cu", MIXED), MIXED_SIGNATURE)
    targets = [*DEFAULT_TARGETS, "sm75", "sm90a", "sm120a"]
    shop.build([mixed, *read_project(LAYER_NORM).specs], targets)
    assert sorted(cubin["architecture"] for cubin in shop.cubins()) == sorted(3 * targets)
    for cubin in shop.cubins():
        path = shop.root / cubin["file"]
        dump, usage = cuobjdump("-elf", path), cuobjdump("-res-usage", path)
        description = _native.describe_cubin(path.read_bytes(), path.name)
        assert (
            description["architecture"] == cubin["architecture"] == "sm" + re.search(r"\bsm=(\w+)", dump)[1]
        )
        resources = {
            symbol: [int(figure) for figure in figures]
            for symbol, *figures in re.findall(r"Function (\S+):\s+REG:(\d+) STACK:(\d+) SHARED:(\d+)", usage)
        }
        assert [cubin["registers"], cubin["stack"], cubin["shared_memory"]] == resources[cubin["symbol"]]
        assert {kernel["symbol"] for kernel in description["kernels"]} == resources.keys()
        for kernel in description["kernels"]:
            assert kernel["parameters"] == dumped_parameters(dump, kernel["symbol"])


def test_ptx_gives_the_same_layout_as_the_cubin(shop):
    shop.build(KernelSpec("mixed", shop.write("mixed.cu", MIXED), MIXED_SIGNATURE), "sm100", ptx=True)
    cubin, ptx = (
        {kernel["symbol"]: kernel["parameters"] for kernel in _native.describe_cubin(code, "")["kernels"]}
        for code in (shop.files()[entry["file"]] for entry in shop.cubins())
    )
    assert len(cubin) == 3
    assert ptx == cubin


@pytest.mark.parametrize("compression", ["-compress=false", "-compress-all"])
def test_a_fatbin_from_nvcc_shows_its_architectures(shop, cuobjdump, compression):
    nvcc = shutil.which("nvcc") or pytest.skip("needs nvcc")
    fatbin = shop.folder / "scale.fatbin"
    codes = ["-gencode=arch=compute_80,code=[sm_80,compute_80]", "-gencode=arch=compute_90a,code=sm_90a"]
    subprocess.run(
        [nvcc, "-fatbin", "-Xfatbin", compression, *codes, shop.spec().source, "-o", fatbin], check=True
    )
    shop.build(shop.spec(source=fatbin))
    assert re.findall(r"\.(sm_\w+)\.cubin", cuobjdump("-lelf", fatbin)) == ["sm_80", "sm_90a"]
    assert sorted(shop.cubins()[0]["architecture"].split("+")) == ["compute80", "sm80", "sm90a"]
    assert load_bundle(shop.root)["scale"].select(0, 1, compute_capability=120)["file"].endswith(".fatbin")

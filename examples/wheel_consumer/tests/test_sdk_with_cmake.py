"""The first program of docs/cpp.md, built as that page says."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tensoracle.core import _native

PAGE = (Path(__file__).parents[3] / "docs/cpp.md").read_text()


def fence(language):
    return re.search(rf"```{language}\n(.*?)```", PAGE, re.S)[1]


def build(folder, cmake, source, include):
    (folder / "model.cpp").write_text(source)
    (folder / "CMakeLists.txt").write_text(f"cmake_minimum_required(VERSION 3.26)\nproject(p CXX)\n{cmake}")
    options = [f"-DCMAKE_PREFIX_PATH={Path(_native.__file__).parent}", f"-DTENSORRT_INCLUDE_DIR={include}"]
    subprocess.run(["cmake", "-S", folder, "-B", folder / "build", *options], check=True)
    subprocess.run(["cmake", "--build", folder / "build"], check=True)
    return folder / "build/model"


def test_with_the_lean_runtime_a_miss_says_that_it_cannot_build(headers, runtime_library, weights, tmp_path):
    runtime_library("tensorrt_lean")
    cmake = fence("cmake").replace("tensorrt(model)", "tensorrt(model LEAN)")
    # This setting makes the key independent of the GPU.
    source = fence("cpp").replace("options;", 'options; options.hardware_compatibility = "ampere_plus";')
    program = build(tmp_path, cmake, source, headers(rtx=False))
    shutil.copy(weights, tmp_path / "model.safetensors")
    done = subprocess.run([program], cwd=tmp_path, capture_output=True, text=True)
    assert "tensorrt_lean cannot build: no entry named 'scale'" in done.stderr


@pytest.mark.gpu
def test_it_runs(headers, runtime_library, weights, tmp_path):
    runtime_library("tensorrt_rtx")
    program = build(tmp_path, fence("cmake"), fence("cpp"), headers(rtx=True))
    shutil.copy(weights, tmp_path / "model.safetensors")
    assert subprocess.check_output([program], cwd=tmp_path, text=True).split() == ["1", "2", "3", "4"]

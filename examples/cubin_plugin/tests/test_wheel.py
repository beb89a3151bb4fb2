import re
import subprocess
from pathlib import Path

import pytest

from tensoracle.bundle import inspect_bundle, inspect_wheel, load_wheel
from tensoracle.core import _native
from tensoracle.producer import DEFAULT_TARGETS

HERE = Path(__file__).parent


def test_the_wheels_plugin_embeds_the_wheels_bundle(wheel, package):
    assert inspect_wheel(wheel, plugin="liblayer_norm.so") == inspect_bundle(package / "bundle")
    architectures = {cubin["architecture"] for cubin in load_wheel(wheel).manifest["cubins"]}
    assert architectures == {*DEFAULT_TARGETS, "compute80"}


def test_the_plugin_links_neither_tensorrt_nor_cuda(package):
    dynamic = subprocess.check_output(["readelf", "-d", package / "liblayer_norm.so"], text=True)
    needed = re.findall(r"NEEDED.*\[(.*)\]", dynamic)
    assert "libtensoracle.so.1" in needed
    assert not [name for name in needed if re.search("nvinfer|tensorrt|cuda", name)]
    assert "[$ORIGIN/../tensoracle/core/lib]" in dynamic


@pytest.mark.parametrize("rtx", [False, True], ids=["tensorrt", "rtx"])
def test_the_headers_compile_without_warnings(compile_cpp, rtx):
    source = HERE.parent / "plugin.cpp"
    assert compile_cpp(
        "-S", "-O2", "-Wconversion", "-include", "tensoracle/plugins.hpp", source, rtx=rtx
    ).exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("TARGET p SOURCES p.cpp", "usage: tensoracle_add_cubin_plugin"),
        ("TARGET p SOURCES p.cpp BUNDLE_ROOT absent", "has no bundle.cpp"),
        ("TARGET p SOURCES p.cpp BUNDLE_ROOT bundle KERNELS kernels.toml", "Set TENSORRT_INCLUDE_DIR"),
    ],
)
def test_the_cmake_function_explains_what_is_missing(tmp_path, arguments, message):
    lines = [
        "cmake_minimum_required(VERSION 3.26)",
        "project(p CXX)",
        "find_package(tensoracle CONFIG REQUIRED)",
    ]
    (tmp_path / "CMakeLists.txt").write_text(
        "\n".join([*lines, f"tensoracle_add_cubin_plugin({arguments})\n"])
    )
    options = [f"-DCMAKE_PREFIX_PATH={Path(_native.__file__).parent}", f"-DTENSORRT_INCLUDE_DIR={tmp_path}"]
    done = subprocess.run(
        ["cmake", "-S", tmp_path, "-B", tmp_path / "build", *options], capture_output=True, text=True
    )
    assert done.returncode != 0
    assert message in " ".join(done.stderr.split())

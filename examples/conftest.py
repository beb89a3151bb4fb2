"""Fixtures for the examples that compile C++ against the installed SDK."""

import importlib.util
import os
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

from tensoracle.core import _native

SDK = Path(_native.__file__).parent
SYSTEM = ["/usr/include", f"/usr/include/{sysconfig.get_config_var('MULTIARCH')}", "/usr/local/include"]


def find_headers(rtx):
    named = os.environ.get("TENSORRT_RTX_INCLUDE_DIR" if rtx else "TENSORRT_INCLUDE_DIR")
    for folder in map(Path, [named] if named else SYSTEM):
        version = folder / "NvInferVersion.h"
        if version.is_file() and ("TRT_MAJOR_RTX" in version.read_text()) == rtx:
            return folder
    return None


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, f"exit status {done.returncode}\n{done.stdout}{done.stderr}"
    return done.stdout


@pytest.fixture(scope="session")
def headers():
    """`headers(rtx=...)` is that TensorRT's include folder; `headers()` is either. It skips if there is none."""

    def find(rtx=None):
        found = find_headers(False) or find_headers(True) if rtx is None else find_headers(rtx)
        variable = "TENSORRT_RTX_INCLUDE_DIR" if rtx else "TENSORRT_INCLUDE_DIR"
        return found or pytest.skip(f"needs TensorRT's headers; set {variable}")

    return find


@pytest.fixture(scope="session")
def build_wheel(tmp_path_factory):
    """Builds a project's wheel with these TensorRT headers, and unpacks it into the folder `site` beside it."""

    def build(project, include):
        folder = tmp_path_factory.mktemp("wheel")
        environment = os.environ | {"TENSORRT_INCLUDE_DIR": str(include)}
        code = "import sys, scikit_build_core.build as backend; backend.build_wheel(sys.argv[1])"
        run(sys.executable, "-c", code, folder, cwd=project, env=environment)
        (wheel,) = folder.glob("*.whl")
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(folder / "site")
        return wheel

    return build


@pytest.fixture(scope="session")
def compile_cpp(headers, tmp_path_factory):
    """Compiles against the installed SDK, with warnings as errors, and returns the output's path."""
    cuda = pytest.importorskip("tensoracle.producer.compiler").header_folders()

    def build(*arguments, rtx=None):
        output = tmp_path_factory.mktemp("cpp") / "output.so"
        flags = [
            "-std=c++17",
            "-fPIC",
            "-Wall",
            "-Wextra",
            "-Wpedantic",
            "-Wshadow",
            "-Werror",
            f"-I{SDK}/include",
        ]
        flags += [f"-isystem{folder}" for folder in (headers(rtx), *cuda)]
        run("c++", *flags, *arguments, SDK / "lib/libtensoracle.so.1", f"-Wl,-rpath,{SDK}/lib", "-o", output)
        return output

    return build


@pytest.fixture(scope="session")
def runtime_library():
    """`runtime_library(backend)` is the path of that backend's libnvinfer. It skips if there is none."""

    def find(backend):
        package = importlib.util.find_spec(f"{backend}_libs") or pytest.skip(f"needs {backend}")
        name = {"tensorrt_lean": "libnvinfer_lean.so.*", "tensorrt_rtx": "libtensorrt_rtx.so.*"}[backend]
        return next(Path(package.origin).parent.glob(name))

    return find

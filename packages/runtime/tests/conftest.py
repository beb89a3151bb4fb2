import importlib.metadata
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from small_graphs import affine, affine_options, mlp, mlp_options

from tensoracle.runtime import active_backend, build_engine, open_engine

PRELUDE = """
import json, logging, os, sys, time
import numpy as np
from small_graphs import *
from tensoracle.core import *
from tensoracle.runtime import *
logging.basicConfig(level=logging.INFO, format="%(levelname)s %(message)s")
"""


@pytest.fixture
def options(tmp_path):
    return affine_options(tmp_path)


@pytest.fixture
def start_python():
    """Starts a process on `code`, with the test graphs and the API imported, and each keyword as a variable.

    `first` runs before those imports.
    """
    started = []

    def start(code, *, first="", env=None, popen=None, **variables):
        source = (
            first
            + PRELUDE
            + "".join(f"{name} = {value!r}\n" for name, value in variables.items())
            + textwrap.dedent(code)
        )
        path = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
        environment = {
            name: value
            for name, value in (os.environ | {"PYTHONPATH": path} | (env or {})).items()
            if value is not None
        }
        streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | (
            popen or {}
        )
        started.append(
            subprocess.Popen([sys.executable, "-u", "-c", source], env=environment, text=True, **streams)
        )
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()


@pytest.fixture
def run_python(start_python):
    """As start_python, but waits for success and returns (stdout, stderr)."""

    def run(code, **keywords):
        process = start_python(code, **keywords)
        out, err = process.communicate(timeout=120)
        assert process.returncode == 0, out + err
        return out.strip(), err

    return run


@pytest.fixture(scope="session")
def affine_engine(tmp_path_factory):
    folder = tmp_path_factory.mktemp("affine")
    return open_engine(affine, **affine_options(folder), cache_dir=folder)


@pytest.fixture(scope="session")
def mlp_engine(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mlp")
    return open_engine(mlp, **mlp_options(folder), cache_dir=folder)


@pytest.fixture
def torch():
    return pytest.importorskip("torch", reason="torch is not installed")


@pytest.fixture(scope="session")
def stand_in(tmp_path_factory):
    """Code that puts a child process on the stand-in for TensorRT-RTX and the core's test driver."""
    driver = tmp_path_factory.mktemp("driver") / "libcuda.so.1"
    source = Path(__file__).parents[3] / "cpp/tests/driver/test_driver.cpp"
    files = importlib.metadata.files("nvidia-cuda-runtime")
    include = next(file.locate().parent for file in files if file.name == "cuda.h")
    flags = ["-std=c++17", "-shared", "-fPIC", f"-I{include}", f"-Wl,-soname,{driver.name}"]
    subprocess.run(["c++", *flags, source, "-o", driver], check=True)
    return f"import stand_in_tensorrt\nstand_in_tensorrt.install({str(driver)!r}, {active_backend().version!r})\n"


@pytest.fixture(params=["stand-in", pytest.param("gpu", marks=pytest.mark.gpu)])
def run_affine(request, options, run_python):
    """As run_python, with `options` declaring an `affine` that is built: on the stand-in, and again on a GPU."""
    setup = request.getfixturevalue("stand_in") if request.param == "stand-in" else ""
    build_engine(affine, **options)
    return lambda code, **keywords: run_python(setup + textwrap.dedent(code), options=options, **keywords)

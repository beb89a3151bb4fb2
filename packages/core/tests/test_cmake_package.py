"""C99 and C++ programs, built through the installed CMake package. They need neither TensorRT nor a GPU."""

import subprocess
from pathlib import Path

import pytest

from tensoracle.core import _native

HERE = Path(__file__).parent
BUNDLE = HERE.parents[1] / "bundle/tests/data/bundle_v1"
PREFIX = f"-DCMAKE_PREFIX_PATH={Path(_native.__file__).parent}"


def run(*command):
    return subprocess.run(command, capture_output=True, text=True)


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("consumer")
    subprocess.run(["cmake", "-S", HERE / "consumer", "-B", folder, PREFIX], check=True)
    subprocess.run(["cmake", "--build", folder], check=True)
    return folder


@pytest.mark.parametrize("program", ["consumer_c", "consumer_cpp"])
def test_the_store_the_cache_comparison_and_bundles_are_reachable(programs, private_cache, program):
    inspect_bundle = pytest.importorskip("tensoracle.bundle").inspect_bundle
    stored = [run(programs / "consumer_c", "store").stdout for _ in range(2)]
    assert stored == ["built 1: a plan\n", "built 0: a plan\n"]

    failed = run(programs / program, private_cache)
    assert failed.returncode == 1
    assert failed.stderr.startswith("20: ")
    assert "bundle.json" in failed.stderr

    lines = ["listed from-c", "removed from-c", "error 0.5 at 2", f"bundle {inspect_bundle(BUNDLE)}"]
    assert run(programs / program, BUNDLE).stdout.splitlines() == lines
    assert not list(private_cache.glob("engines/*"))


@pytest.mark.parametrize(
    ("version", "arguments", "message"),
    [
        ("99", "p", 'compatible with requested version "99"'),
        ("", "p RTX", "usage: tensoracle_link_tensorrt"),
        ("", "p", "Set TENSORRT_INCLUDE_DIR"),
    ],
)
def test_the_package_explains_what_is_missing(tmp_path, version, arguments, message):
    (tmp_path / "CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.26)
        project(p C)
        find_package(tensoracle {version} CONFIG REQUIRED)
        add_executable(p p.c)
        tensoracle_link_tensorrt({arguments})
    """)
    done = run(
        "cmake", "-S", tmp_path, "-B", tmp_path / "build", PREFIX, f"-DTENSORRT_INCLUDE_DIR={tmp_path}"
    )
    assert done.returncode != 0
    assert message in " ".join(done.stderr.split())

"""Plugin libraries and TensorRT's real registry, from both languages. Each test has a process of its own."""

import functools
import mmap
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tensoracle.core import PluginError, _native

HERE = Path(__file__).parent
# A step is a library to register, or "old>new" to rename a file.
SCRIPT = """
import os, sys
from tensoracle.core import TensoracleError
from tensoracle.runtime import register_plugins

for step in sys.argv[1:]:
    try:
        os.replace(*step.split(">")) if ">" in step else print(register_plugins(step)[0].creators[0].name)
    except TensoracleError as error:
        print(error)
"""


def output_of(command, backend, folder):
    environment = os.environ | {"TENSORACLE_BACKEND": backend}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


@pytest.fixture(scope="session")
def libraries(compile_cpp):
    built = {
        name: compile_cpp("-shared", f'-DNAME="{name}"', HERE / "named_creator.cpp")
        for name in ("A", "B", "")
    }
    return {"a.so": built["A"], "b.so": built["B"], "empty.so": built[""]}


@pytest.fixture(scope="session")
def cpp_program(compile_cpp, runtime_library):
    @functools.cache
    def build(backend):
        library = runtime_library(backend)
        options = [library, f"-Wl,-rpath,{library.parent}", "-Wl,--allow-shlib-undefined"]
        return compile_cpp(HERE / "register.cpp", *options, rtx=backend == "tensorrt_rtx")

    return build


@pytest.fixture(params=["python", "cpp"])
def register(request, libraries, cpp_program, runtime_library, tmp_path):
    for name, path in libraries.items():
        shutil.copy(path, tmp_path / name)
    # Other bytes, and the same creator.
    (tmp_path / "a2.so").write_bytes(libraries["a.so"].read_bytes() + b"\0")

    def run(*steps, backend="tensorrt_lean"):
        runtime_library(backend)
        program = [sys.executable, "-c", SCRIPT] if request.param == "python" else [cpp_program(backend)]
        return output_of([*program, *steps], backend, tmp_path)

    return run


def test_a_library_is_registered_once_wherever_its_bytes_are(register, tmp_path):
    shutil.copy(tmp_path / "a.so", tmp_path / "twin.so")
    assert register("a.so", "./a.so", "twin.so", "b.so", "a.so") == ["A", "A", "A", "B", "A"]


def test_a_library_that_changed_after_it_was_loaded_is_refused(register):
    first, second = register("a.so", "b.so>a.so", "a.so")
    assert first == "A"
    assert "'a.so' has changed since this process loaded it" in second


def test_two_libraries_with_one_creator_are_both_named(register, tmp_path):
    _, conflict, again, other = register("a.so", "a2.so", "a2.so", "b.so")
    assert f"a2.so' has the creator 'A', which is registered already by '{tmp_path}/a.so'" in conflict
    assert (again, other) == (conflict, "B")


def test_a_missing_file_and_tensorrts_own_refusal_are_explained(register):
    missing, refused = register("absent.so", "empty.so")
    assert missing == "there is no plugin library 'absent.so'"
    assert "was refused by TensorRT" in refused
    assert "No creator returned" in refused


def test_tensorrt_rtx_says_that_it_cannot_hold_plugins(register):
    (message,) = register("a.so", backend="tensorrt_rtx")
    assert "tensorrt_rtx cannot hold plugin layers" in message


def test_the_example_loads_into_tensorrt_11_and_makes_a_plugin(package, runtime_library):
    runtime_library("tensorrt_lean")
    script = """
from layer_norm_plugin import create_plugin, trt
core = (plugin := create_plugin([1, 2], [3, 4])).get_capability_interface(trt.PluginCapabilityType.CORE)
print(trt.__version__.split(".")[0], core.plugin_namespace, core.plugin_name, core.plugin_version)
"""
    lines = output_of([sys.executable, "-c", script], "tensorrt_lean", package.parent)
    assert lines == ["11 tensoracle_example ResidualLayerNorm 1"]


@pytest.mark.parametrize(
    ("words", "rest", "which"),
    [
        ("Cannot find plugin: ", "Norm, version: 2, namespace:x.", "the plugin 'Norm' version '2'"),
        (
            "Cannot deserialize plugin since corresponding plugin creator not found in Plugin Registry",
            "",
            "a plugin",
        ),
    ],
)
def test_tensorrts_words_for_a_missing_creator_get_their_own_error(runtime_library, words, rest, which):
    _native.diagnose_plugins("Serialization assertion magicTagRead == kMAGIC_TAG failed")
    with pytest.raises(PluginError, match=f"uses {which}, whose creator is not registered"):
        _native.diagnose_plugins(f"Error Code 4: API Usage Error ({words}{rest})\nanother line")
    with (
        runtime_library("tensorrt_lean").open("rb") as file,
        mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as code,
    ):
        assert code.find(words.encode()) > 0

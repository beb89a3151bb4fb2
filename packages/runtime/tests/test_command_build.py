import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from onnx_models import scaling, tensoracle
from small_graphs import ROWS, random_rows

from tensoracle.core.frame import UsageError
from tensoracle.runtime import Range, Sample, build_engine, from_onnx
from tensoracle.runtime.commands.shapes import parse_profile

RANGE = "x:1x64/4x64/256x64"
GRAPH = """
from tensoracle.runtime import trt

def graph(network, weights, width=4, fail=False):
    print("defining")
    if fail:
        return 1 / 0
    x = network.add_input("x", trt.float32, (1, width))
    network.mark_output(network.add_activation(x, trt.ActivationType.RELU).get_output(0))
"""


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "rectifier.py").write_text(GRAPH)
    (tmp_path / "unfinished.py").write_text("import absent_dependency\n")
    yield scaling(tmp_path / "scale.onnx", rows="rows")
    sys.modules.pop("rectifier", None)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("ids:8x64,mask:8", {"ids": (8, 64), "mask": (8,)}),
        (" ids : 8 X 64 , mask:8, ", {"ids": (8, 64), "mask": (8,)}),
        ("'Input:0':1x3,input:1:2x2", {"Input:0": (1, 3), "input:1": (2, 2)}),
        ('"a,b":scalar,past/key.0:0x4', {"a,b": (), "past/key.0": (0, 4)}),
        ("ids:1x1/8x64/64x512", {"ids": Range((1, 1), (8, 64), (64, 512))}),
    ],
)
def test_shapes_are_read_as_people_type_them(text, expected):
    assert parse_profile([text], "--shapes") == expected


@pytest.mark.parametrize(
    "text",
    [
        "",
        "8x64",
        "ids:",
        "ids:8,64",
        "ids:[8,64]",
        "ids=8x64",
        "ids:-1x64",
        "ids:8x",
        "a:1/2",
        "a:1 b:2",
        "a:1;b:2",
        "a:1,a:2",
    ],
)
def test_other_shapes_are_refused(text):
    with pytest.raises(UsageError, match="--shapes"):
        parse_profile([text], "--shapes")


def test_every_spelling_gives_the_key_of_the_api(model):
    entry = build_engine(from_onnx(model), name="scale", inputs={"x": ROWS})
    for flags in (
        ["--shapes", RANGE],
        ["--minShapes=x:1x64", "--optShapes=x:4x64", "--maxShapes=x:256x64"],
        ["--min-shapes", "x:1x64", "--shapes", "x:4x64", "--max-shapes", "x:256x64"],
        ["--minShapes=x:1x64", "--optShapes=x:4x64", "--maxShapes=x:256x64", "--shapes=x:9x64"],
    ):
        result = tensoracle("build", model.name, *flags, "--json").json
        assert (result["key"], result["built"], result["path"]) == (entry.key, False, str(entry.path))


def test_the_settings_reach_the_engine(model, tmp_path):
    flags = "--name n --optShapes=x:2x64 --add-profile x:3x64/4x64/5x64 --workspace-limit 1.5GiB --tf32"
    flags += (
        " --optimization-level 1 --compute-capabilities 8.6,sm_89 --graph-version 7 --cache-dir c -o n.engine"
    )
    result = tensoracle("build", model, *flags.split())
    entry = build_engine(
        from_onnx(model),
        name="n",
        inputs=[{"x": (2, 64)}, {"x": Range((3, 64), (4, 64), (5, 64))}],
        workspace_limit=3 << 29,
        tf32=True,
        optimization_level=1,
        compute_capabilities=[86, 89],
        graph_version="7",
        cache_dir=tmp_path / "c",
        no_build=True,
    )
    assert str(entry.path) in result.out
    assert "building engine 'n'" in result.err
    assert Path("n.engine").read_bytes() == entry.path.read_bytes()
    again = tensoracle("build", model, *flags.split(), "--force-rebuild", "--json", "-q")
    assert (again.json["reason"], again.err) == ("force_rebuild", "")


def test_samples_come_from_files(model):
    x = random_rows(3)
    np.savez("in.npz", x=x)
    np.save("out.npy", 2 * x)
    flags = ["--shapes", RANGE, "--sample", "in.npz", "y=out.npy", "--atol", "0.5", "--json"]
    samples = [Sample({"x": x}, {"y": 2 * x}, atol=0.5)]
    entry = build_engine(from_onnx(model), name="scale", inputs={"x": ROWS}, samples=samples)
    assert tensoracle("build", model, *flags).json["key"] == entry.key


def test_a_module_function_builds_with_weights(model, options):
    from small_graphs import affine

    flags = ["--weights", options["weights"], "--shapes", RANGE, "--graph-version", "1", "--json"]
    assert (
        tensoracle("build", "small_graphs:affine", *flags).json["key"] == build_engine(affine, **options).key
    )


def test_the_script_finds_a_function_here_and_keeps_stdout_for_the_result(model):
    def build(*arguments):
        command = [sys.executable, "-P", "-m", "tensoracle.runtime", "build", *arguments, "--json"]
        done = subprocess.run(command, capture_output=True, text=True, check=True)
        return json.loads(done.stdout), done.stderr

    first, progress = build("rectifier:graph", "--param", "width=8", "--param", "fail=False")
    assert "defining" in progress
    assert (
        build("rectifier.py:graph", "--param", "width=8", "--param", "fail=False")[0]["key"] == first["key"]
    )
    assert "width" in build("rectifier:graph", "--param", "width=9", "--param", "fail=False")[0]["reason"]


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ("scale.onnx", 1, "--shapes NAME:8x64"),
        ("scale.onnx --shapes z:1x64", 1, "the network's inputs are 'x'"),
        ("scale.onnx --shapes x:9x64/4x64/2x64", 1, "'x'"),
        ("scale.onnx --shapes x:1x64 --no-build", 1, "building is forbidden"),
        ("scale.onnx --shapes x:1x64 -o absent/a.engine", 1, "there is no folder"),
        ("absent.onnx", 1, "does not exist"),
        ("absent.py:graph", 1, "does not exist"),
        ("absent.inner:graph", 1, "there is no module 'absent.inner'"),
        ("unfinished:graph", 1, "No module named 'absent_dependency'"),
        ("rectifier:other", 1, "rectifier has no 'other'"),
        ("rectifier:__name__", 1, "is a str"),
        ("rectifier:graph --param depth=1", 1, "'depth'"),
        ("rectifier:graph --param fail=true", 1, "return 1 / 0"),
        ("rectifier:graph --weights absent", 1, "absent"),
        ("rectifier.py", 2, "rectifier.py:graph"),
        ("rectifier.py:graph -o rectifier.py", 2, "also an input"),
        ("scale.onnx -o scale.onnx", 2, "also an input"),
        ("scale.onnx --minShapes=x:1x64", 2, "missing from --opt-shapes and --max-shapes"),
        ("scale.onnx --atol 1", 2, "for --sample"),
        ("scale.onnx --int8", 2, "strongly typed"),
        ("scale.onnx --weights w.safetensors", 2, "brings its own"),
        ("scale.onnx --workspace-limit 1024", 2, "with a unit"),
        ("scale.onnx --force-rebuild --no-build", 2, "not allowed with"),
    ],
)
def test_a_failure_is_a_message_and_an_exit_code(model, arguments, status, words):
    result = tensoracle("build", *arguments.split(), "--json")
    assert (result.status, result.out) == (status, "")
    assert words in result.err
    assert "Traceback" not in result.err
    assert "graph_argument.py" not in result.err

"""pip installs the wheels outside the checkout, with no compiler on the PATH, and they do a first example.

`nox -s wheels` names its release folder. Otherwise the wheels are those of this machine.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.dist

ROOT = Path(__file__).parents[1]
EXAMPLE = """
import numpy as np
import onnx

from tensoracle.core import NoGpuError
from tensoracle.runtime import build_engine, from_onnx, open_engine

text = "g (float[n, 2] x) => (float[n, 2] y) <float[2, 2] w = {1, 2, 3, 4}> { y = MatMul(x, w) }"
onnx.save(onnx.parser.parse_model('<ir_version: 9, opset_import: ["" : 19]>' + text), "m.onnx")
graph, options = from_onnx("m.onnx", dtype="float16"), {"name": "m", "dims": {"n": (1, 2, 8)}, "verify": True}
print([build_engine(graph, **options).built for _ in range(2)])
try:
    assert open_engine(graph, **options)(x=np.ones((1, 2), np.float32))["y"].tolist() == [[4, 6]]
except NoGpuError as error:
    assert "The engine is at" in str(error)
"""


@pytest.fixture(scope="module")
def release(request):
    named = os.environ.get("TEST_RELEASE_FOLDER")
    return Path(named) if named else request.getfixturevalue("wheels")


@pytest.mark.network
def test_pip_needs_no_compiler(release, uv, tmp_path):
    python, programs = os.environ.get("TEST_RELEASE_PYTHON", sys.executable), tmp_path / "env/bin"
    subprocess.run([uv, "venv", "-q", "--seed", "--python", python, "env"], cwd=tmp_path, check=True)
    dropped = ("PYTHONPATH", "VIRTUAL_ENV", "CC", "CXX")
    variables = {name: value for name, value in os.environ.items() if name not in dropped} | {
        "PATH": str(programs)
    }
    assert not any(
        shutil.which(name, path=variables["PATH"]) for name in ("cc", "c++", "gcc", "clang", "cmake")
    )

    def run(*command):
        done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    pins = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["uv"]["constraint-dependencies"]
    (tmp_path / "pins.txt").write_text("\n".join(pins))
    (tmp_path / "example.py").write_text(EXAMPLE)
    run(
        "pip",
        "install",
        "--no-compile",
        "-c",
        "pins.txt",
        "--find-links",
        release,
        "tensoracle-runtime[rtx,onnx]",
        "tensoracle-example-minilm",
    )
    assert run("python", "example.py") == "[True, False]\n"
    assert "hit" in run("tensoracle", "build", "m.onnx", "--fp16", "--dims", "n=1/2/8", "--verify").split()
    # The README's command.
    assert json.loads(run("minilm", "--json", "A cat sleeps.", "A kitten naps."))["built"]


def test_the_core_looks_for_libraries_only_within_itself(release, tmp_path):
    for wheel in release.glob("tensoracle_core-*.whl"):
        with zipfile.ZipFile(wheel) as archive:
            libraries = [archive.extract(name, tmp_path) for name in archive.namelist() if ".so" in name]
        assert len(libraries) == 2
        dynamic = subprocess.check_output(["readelf", "-d", *libraries], text=True)
        assert re.findall(r"R(?:UN)?PATH\).*\[(.*)\]", dynamic) == ["$ORIGIN/lib"]

"""Built wheels, and clean environments to install them in."""

import json
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def run(*command, **keywords):
    done = subprocess.run([str(part) for part in command], capture_output=True, text=True, **keywords)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


class Environment:
    """A virtual environment outside the checkout."""

    def __init__(self, uv, folder):
        self.uv, self.folder = uv, folder
        # The workspace's pins keep the tests repeatable.
        pins = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["uv"]["constraint-dependencies"]
        (folder / "pins.txt").write_text("\n".join(pins))
        self.variables = {
            name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "VIRTUAL_ENV")
        }
        run(uv, "venv", "--python", sys.executable, "env", cwd=folder)

    def install(self, *arguments, **variables):
        run(
            self.uv,
            "pip",
            "install",
            "--python",
            "env",
            "-c",
            "pins.txt",
            *arguments,
            cwd=self.folder,
            env=self.variables | variables,
        )
        return {
            item["name"]
            for item in json.loads(
                run(self.uv, "pip", "list", "--python", "env", "--format", "json", cwd=self.folder)
            )
        }

    def run(self, program, *arguments):
        return run(self.folder / "env/bin" / program, *arguments, cwd=self.folder, env=self.variables)


@pytest.fixture(scope="session")
def uv():
    found = os.environ.get("UV") or shutil.which("uv")
    assert found, "these tests need uv; run them with `uv run nox -s dist`"
    return found


@pytest.fixture(scope="session")
def wheels(uv, tmp_path_factory):
    """A folder with every distribution's wheel, each built from its sdist."""
    folder = tmp_path_factory.mktemp("wheels")
    # The workspace's own build has the optimiser on. These are about packaging, and compile in half the time without.
    variables = os.environ | {"SKBUILD_CMAKE_BUILD_TYPE": "None"}
    run(
        uv,
        "build",
        "--all-packages",
        "--python",
        sys.executable,
        "--out-dir",
        folder,
        cwd=ROOT,
        env=variables,
    )
    for sdist in folder.glob("*.tar.gz"):
        sdist.unlink()
    return folder


@pytest.fixture
def new_environment(uv, tmp_path_factory):
    return lambda: Environment(uv, tmp_path_factory.mktemp("environment"))

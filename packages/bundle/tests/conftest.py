import hashlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

DATA = Path(__file__).parent / "data"


class EditableBundle:
    """A bundle folder, and the means to tamper with it."""

    def __init__(self, root):
        self.root = root
        self.manifest = json.loads((root / "bundle.json").read_text())
        self.first = self.manifest["cubins"][0]
        self.first_path = root / self.first["file"]

    def save(self, *, reseal=True):
        """Writes the manifest. Resealed, only a check of the content itself can find the change."""
        if reseal:
            body = {name: value for name, value in self.manifest.items() if name != "digest"}
            canonical = json.dumps(body, sort_keys=True, separators=(",", ":"), ensure_ascii=False)
            self.manifest["digest"] = hashlib.sha256(canonical.encode()).hexdigest()
        (self.root / "bundle.json").write_text(json.dumps(self.manifest))

    def replace_first(self, code):
        self.first_path.write_bytes(code)
        self.first.update(size=len(code), sha256=hashlib.sha256(code).hexdigest())
        self.save()


@pytest.fixture
def stored(tmp_path):
    """A copy of the stored version 1 bundle: `scale` in two variants, for sm80 and sm90, and as PTX."""
    return EditableBundle(shutil.copytree(DATA / "bundle_v1", tmp_path / "bundle"))


@pytest.fixture(scope="session")
def build_without_gpu(tmp_path_factory):
    """Builds a kernels.toml in a process that can see no GPU, and returns the bundle's folder."""
    pytest.importorskip("tensoracle.producer")

    def build(project, *options):
        root = tmp_path_factory.mktemp("bundle")
        command = [sys.executable, "-m", "tensoracle.producer", "build", project, "-o", root, *options]
        done = subprocess.run(
            command, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return root

    return build


@pytest.fixture(scope="session")
def link(tmp_path_factory):
    """Links C++ sources into a shared library that ends the process if it is ever loaded."""
    compiler = shutil.which("c++") or pytest.skip("needs a C++ compiler")

    def build(*sources, options=()):
        folder = tmp_path_factory.mktemp("library")
        (folder / "trap.cpp").write_text(
            "__attribute__((constructor)) static void trap() { __builtin_trap(); }"
        )
        flags = ["-shared", "-fPIC", "-fvisibility=hidden", "-s", "-Wall", "-Wextra", "-Wpedantic", "-Werror"]
        subprocess.run(
            [compiler, *flags, *options, "trap.cpp", *sources, "-o", "libplugin.so"], cwd=folder, check=True
        )
        return folder / "libplugin.so"

    return build


@pytest.fixture(scope="session")
def embedding(tmp_path_factory):
    """The stored bundle's bundle.cpp, which is too bulky to store."""
    generator = pytest.importorskip("tensoracle.producer.embedding")
    files = {path.name: path.read_bytes() for path in (DATA / "bundle_v1").iterdir()}
    path = tmp_path_factory.mktemp("embedding") / "bundle.cpp"
    path.write_bytes(generator.embedding_source(json.loads(files["bundle.json"]), files))
    return path


@pytest.fixture(scope="session")
def plugin(link, embedding):
    return link(embedding)

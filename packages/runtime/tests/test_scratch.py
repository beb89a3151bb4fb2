"""A build's temporary copy of a model is neither left behind nor a cause of unclear errors."""

import tempfile

import numpy as np
import onnx.parser
import pytest

from tensoracle.cache import Cache
from tensoracle.core.scratch import ScratchFolder
from tensoracle.runtime import build_engine, from_onnx

PAUSED_BUILD = """
from tensoracle.runtime.graphs.onnx import forms
def pause(*arguments):
    print("saved", flush=True)
    sys.stdin.readline()
forms.parse_model = pause
build_engine(from_onnx(path, dtype="float16"), name="paused")
"""


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    folder = tmp_path / "temporary"
    folder.mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


@pytest.fixture
def path(tmp_path):
    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["" : 19]> g (float[1,512] x) => (float[1,512] y) { y = MatMul(x, w) }'
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.eye(512, dtype=np.float32), "w"))
    onnx.save(model, tmp_path / "m.onnx")
    return str(tmp_path / "m.onnx")


@pytest.mark.parametrize("sweeper", ["build", "prune"])
def test_the_files_of_a_killed_build_are_cleared_and_those_of_a_running_one_stay(
    start_python, temporary, path, sweeper
):
    def sweep(name):
        return (
            build_engine(from_onnx(path), name=name)
            if sweeper == "build"
            else Cache().prune(max_size=1 << 40)
        )

    process = start_python(PAUSED_BUILD, path=path)
    assert process.stdout.readline() == "saved\n"
    sweep("first")
    assert list(temporary.rglob("model.onnx"))
    process.kill()
    process.wait()
    sweep("second")
    assert not list(temporary.iterdir())


def test_a_full_disk_is_an_error_that_names_the_folder(run_python, temporary, path):
    out, _ = run_python(
        """
        import resource, signal
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 16, resource.RLIM_INFINITY))
        try:
            build_engine(from_onnx(path, dtype="float16"), name="m")
        except FileError as error:
            print(error)
        """,
        path=path,
    )
    assert repr(str(temporary)) in out
    assert not list(temporary.iterdir())


def test_the_check_starts_no_telemetry_and_leaves_no_file(run_python, temporary, path, tmp_path):
    home = tmp_path / "home"
    home.mkdir()
    environment = {"HOME": str(home), "XDG_CACHE_HOME": None, "ORT_DISABLE_TELEMETRY": None}
    run_python('build_engine(from_onnx(path), name="m")', path=path, env=environment)
    assert [file for top in (home, temporary) for file in top.rglob("*") if file.is_file()] == []


def test_a_link_in_the_place_of_a_scratch_folder_is_not_followed(temporary, tmp_path):
    (tmp_path / "kept").mkdir()
    (tmp_path / "kept/file").touch()
    (temporary / "tensoracle-scratch-link").symlink_to(tmp_path / "kept")
    ScratchFolder().remove()
    assert (tmp_path / "kept/file").exists()

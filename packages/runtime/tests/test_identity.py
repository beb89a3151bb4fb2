"""What is a hit and what is a miss, with the real builder."""

import dataclasses
import os
import shutil
import time
from pathlib import Path

import numpy as np
import pytest
from small_graphs import ROWS, WIDTH, affine, affine_options, random_rows

from tensoracle.core import CacheMissError
from tensoracle.runtime import Range, Sample, active_backend, build_engine
from tensoracle.runtime.backend import library

SETTLING_SECONDS = 2.1


def never_called(network, weights):
    raise AssertionError("the graph function ran on a hit")


def test_a_miss_builds_and_a_hit_does_not(options, private_cache, run_python):
    first = build_engine(affine, **options)
    assert (first.built, first.reason, first.path.parent) == (
        True,
        "no entry named 'affine'",
        private_cache / "engines",
    )
    second = build_engine(never_called, **options)
    assert (second.built, second.reason, second.key, second.path) == (False, "hit", first.key, first.path)
    assert run_python("print(build_engine(lambda *_: 1 / 0, **options).key)", options=options)[0] == first.key


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"name": "other"}, "no entry named 'other'"),
        ({"graph_version": "2"}, "graph.version: '1' -> '2'"),
        ({"params": {"layers": 2}}, "graph.params: (none) -> {'layers': 2}"),
        ({"inputs": {"x": Range(ROWS.min, ROWS.opt, (512, WIDTH))}}, "inputs.x.max: (256, 64) -> (512, 64)"),
        ({"inputs": {"x": Range(ROWS.min, (8, WIDTH), ROWS.max)}}, "inputs.x.opt: (4, 64) -> (8, 64)"),
        ({"inputs": {"x": Range((2, WIDTH), ROWS.opt, ROWS.max)}}, "inputs.x.min: (1, 64) -> (2, 64)"),
        ({"inputs": [{"x": ROWS}, {"x": (300, WIDTH)}]}, "more_profiles: (none) -> "),
        ({"workspace_limit": 1 << 30}, "settings.workspace_limit: (none) -> 1073741824"),
        ({"optimization_level": 1}, "settings.optimization_level: 3 -> 1"),
        ({"tf32": True}, "settings.tf32: false -> true"),
        ({"compute_capabilities": [89, 86]}, "target.compute_capabilities: 'default' -> (86, 89)"),
        ({"graph_files": [__file__]}, "graph.files: (none) -> "),
        ({"samples": [Sample({"x": random_rows(1)}, {"y": random_rows(1)})]}, "samples: (none) -> "),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_each_declared_field_is_a_miss_that_explains_itself(options, change, reason, caplog):
    original = build_engine(affine, **options)
    caplog.set_level("INFO", "tensoracle")
    changed = build_engine(affine, **options | change)
    assert changed.built
    assert changed.key != original.key
    assert changed.reason.startswith(reason)
    assert reason in caplog.text
    assert not build_engine(never_called, **options).built


def test_the_reason_is_against_the_nearest_entry(options):
    build_engine(affine, **options | {"tf32": True, "optimization_level": 1})
    build_engine(affine, **options | {"graph_version": "7"})
    assert (
        build_engine(affine, **options | {"tf32": True, "optimization_level": 2}).reason
        == "settings.optimization_level: 1 -> 2"
    )


def test_another_library_version_is_a_miss(options, monkeypatch):
    version = build_engine(affine, **options).identity["backend"]["version"]
    assert version == active_backend().module.__version__
    monkeypatch.setattr(library, "_active", dataclasses.replace(active_backend(), version="9.9.9.9"))
    assert build_engine(affine, **options).reason == f"backend.version: '{version}' -> '9.9.9.9'"


def test_another_backend_or_cpu_is_a_miss(options, monkeypatch, run_python):
    assert build_engine(affine, **options).identity["platform"] == {"os": "linux", "cpu": os.uname().machine}
    # A 32-bit personality makes the kernel report another CPU.
    code = "import ctypes; ctypes.CDLL(None).personality(8); print(build_engine(affine, **options).reason)"
    assert run_python(code, options=options)[0].startswith(f"platform.cpu: '{os.uname().machine}' -> ")
    monkeypatch.setattr(library, "_active", dataclasses.replace(active_backend(), name="tensorrt_lean"))
    with pytest.raises(
        CacheMissError, match=r"tensorrt_lean cannot build: backend.name: 'tensorrt_rtx' -> 'tensorrt'"
    ):
        build_engine(affine, **options, hardware_compatibility="ampere_plus")


def test_a_plugins_content_is_in_the_identity_and_its_path_is_not(options, tmp_path):
    build_engine(affine, **options)

    def reason(name, content):
        (tmp_path / name).write_bytes(content)
        with pytest.raises(CacheMissError, match="plugins: ") as raised:
            build_engine(affine, **options, plugins=[tmp_path / name], no_build=True)
        return str(raised.value)

    assert reason("a.so", b"one") == reason("b.so", b"one") != reason("a.so", b"two")


def test_what_does_not_shape_the_plan_is_still_a_hit(options, tmp_path):
    build_engine(affine, **options)
    copy = tmp_path / "elsewhere" / "renamed.safetensors"
    copy.parent.mkdir()
    shutil.copy(options["weights"], copy)
    for change in [
        {"weights": [copy]},
        {"weights": copy.parent},
        {"io": {"y": np.float32}},
        {"optimization_level": np.int64(3), "tf32": False, "params": {}, "lock_timeout": 5},
        {"inputs": [{"x": Range(list(ROWS.min), np.array(ROWS.opt), ROWS.max)}]},
    ]:
        assert not build_engine(never_called, **options | change).built


def change_in_place(path):
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        last = np.frombuffer(file.read(), np.float32)
        file.seek(-4, os.SEEK_END)
        file.write((last + 1).tobytes())
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (path.stat().st_size, path.stat().st_mtime_ns, path.stat().st_ino) == (
        before.st_size,
        before.st_mtime_ns,
        before.st_ino,
    )


def bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


def test_a_digest_is_remembered_only_for_a_settled_file_and_never_hides_a_change(tmp_path, private_cache):
    from safetensors.numpy import load_file, save_file

    options = affine_options(tmp_path)
    path = Path(options["weights"])
    save_file(load_file(path) | {"ballast": np.zeros(1 << 20)}, path)
    build_engine(affine, **options)
    if time.time() - path.stat().st_ctime < 2:
        assert not list(private_cache.glob("digests/*"))
    change_in_place(path)
    assert build_engine(affine, **options).reason.startswith("weights: ")

    time.sleep(SETTLING_SECONDS)
    build_engine(never_called, **options)
    before = bytes_read()
    build_engine(never_called, **options)
    assert bytes_read() - before < 100_000, "the 8 MiB of weights were read again"

    (record,) = private_cache.glob("digests/*")
    record.write_text("0" * 64 + record.read_text()[64:])
    assert not build_engine(never_called, **options).built

    change_in_place(path)
    time.sleep(SETTLING_SECONDS)
    assert build_engine(affine, **options).reason.startswith("weights: ")

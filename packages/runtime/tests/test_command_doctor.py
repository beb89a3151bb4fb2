import dataclasses
import json
import os

import pytest
from onnx_models import tensoracle
from small_graphs import affine

from tensoracle.core import ArgumentError
from tensoracle.runtime import build_engine
from tensoracle.runtime.commands import machine
from tensoracle.runtime.commands.diagnosis import diagnose
from tensoracle.runtime.commands.machine import CacheFolder, Driver, InstalledBackend, Machine

RTX = InstalledBackend("tensorrt_rtx", True, "1.6.1.120", [75, 80, 86, 89, 120, 121], cuda=[13])
RTX_CU12 = dataclasses.replace(RTX, cuda=[12])
TENSORRT = InstalledBackend("tensorrt", True, "11.4.0.106")
FULL = CacheFolder("/cache", layer=False, exists=True, unwritable="read-only")


def gpu(capability, cuda=13000):
    return Driver(cuda, [{"name": "GPU", "compute_capability": capability}] * 2)


def findings(**changes):
    return diagnose(dataclasses.replace(Machine(gpu(89), [RTX], [], {}, []), **changes))


def doctor(*arguments):
    result = tensoracle("doctor", "--json", *arguments)
    report = json.loads(result.out)
    assert result.status == (0 if report["ok"] else 1)
    return {finding["code"]: finding["message"] for finding in report["findings"]}, report


@pytest.fixture
def no_backend(monkeypatch):
    monkeypatch.setattr(machine, "installed_backends", list)


@pytest.mark.parametrize(
    ("changes", "expected", "words"),
    [
        ({"driver": gpu(89, 12080)}, "error old_driver", "580 or later, or uninstall this build"),
        ({"driver": gpu(89, 12090)}, "error old_driver", "[rtx-cu12]"),
        ({"driver": gpu(89, 12000)}, "error old_driver", "needs 13.0. Install driver 580 or later."),
        ({"driver": gpu(89, 11080), "backends": [TENSORRT]}, "error old_driver", "driver 535"),
        ({"driver": gpu(89, 12080), "backends": [RTX_CU12]}, "warning old_driver", "12.9"),
        ({"backends": [dataclasses.replace(RTX, cuda=[12, 13])]}, "warning mixed_builds", "12 and 13"),
        ({"driver": gpu(90)}, "warning unsupported_gpu", "9.0, which is outside the support matrix"),
        (
            {"driver": gpu(90), "backends": [dataclasses.replace(RTX, version="1.7.1.0")]},
            "error unsupported_gpu",
            "tensoracle-runtime[tensorrt]",
        ),
        ({"driver": gpu(70)}, "error old_gpu", "7.5 or later"),
        ({"driver": gpu(75)}, "warning not_a_default_target", "--compute-capabilities 75"),
        ({"driver": Driver(problem="none")}, "warning no_gpu", "can be built"),
        (
            {
                "driver": Driver(problem="none"),
                "backends": [TENSORRT],
                "environment": {"CUDA_VISIBLE_DEVICES": ""},
            },
            "error no_gpu",
            "CUDA_VISIBLE_DEVICES is ''",
        ),
        ({"backends": []}, "error no_backend", "[rtx]"),
        ({"environment": {"TENSORACLE_BACKEND": "lean"}}, "error no_backend", "[lean]"),
        ({"environment": {"TENSORACLE_BACKEND": "trt"}}, "error bad_setting", "one of tensorrt,"),
        ({"environment": {"TENSORACLE_REMOTE_TIMEOUT": "0"}}, "error bad_setting", "above 0"),
        (
            {"environment": {"TENSORACLE_CACHEDIR": "/c"}},
            "warning unknown_setting",
            "mean TENSORACLE_CACHE_DIR?",
        ),
        ({"environment": {"TENSORACLE_CACHE_DIR": '"/c"'}}, "warning odd_setting", "quotes"),
        ({"missing_for_remote": ["fsspec"]}, "error no_remote_support", "[remote]"),
        ({"caches": [FULL]}, "error unwritable_cache", "read-only"),
        (
            {"caches": [FULL], "environment": {"TENSORACLE_NO_BUILD": "1"}},
            "warning unwritable_cache",
            "kernels",
        ),
    ],
)
def test_each_fault_is_named_once(changes, expected, words):
    (finding,) = findings(**changes)
    assert f"{finding.severity} {finding.code}" == expected
    assert words in finding.message


def test_a_sound_machine_has_no_findings():
    assert findings() == findings(driver=gpu(90), backends=[TENSORRT]) == []
    assert findings(backends=[RTX_CU12]) == findings(driver=gpu(89, 12090), backends=[RTX_CU12]) == []
    assert findings(driver=gpu(90, 12020), backends=[dataclasses.replace(TENSORRT, cuda=[12])]) == []


@pytest.mark.parametrize("name", ["TENSORACLE_CHECK_GRAPH", "TENSORACLE_LOCK_TIMEOUT"])
def test_it_faults_the_values_that_an_open_refuses(options, monkeypatch, name):
    for value in (
        "",
        "1",
        "ON",
        "no",
        "2.5",
        ".5",
        "1e3",
        "inf",
        "nan",
        "-1",
        "1,5",
        "30s",
        " 1",
        "1\r",
        "maybe",
    ):
        monkeypatch.setenv(name, value)
        try:
            refused = not build_engine(affine, **options)
        except ArgumentError:
            refused = True
        assert bool(findings(environment={name: value})) == refused, value


def test_it_reports_the_real_backend_and_survives_one_that_crashes(options, tmp_path, monkeypatch):
    entry = build_engine(affine, **options)
    (tmp_path / "tensorrt_lean.py").write_text("import os; os._exit(9)")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv(
        "PYTHONPATH", os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    )
    found, report = doctor()
    (active,) = (backend for backend in report["backends"] if backend["active"])
    assert entry.identity["backend"] == {"name": active["name"], "version": active["version"]}
    assert "tensorrt_lean ended with status 9" in found["broken_backend"]
    assert (report["caches"][0]["engines"], report["caches"][0]["size"]) == (1, entry.size)


def test_with_no_tensorrt_it_reports_and_creates_nothing(no_backend, private_cache, monkeypatch):
    monkeypatch.setenv("TENSORACLE_REMOTE", "memory://user:secret@bucket/x?token=secret")
    result = tensoracle("doctor")
    assert (result.status, result.err) == (1, "")
    assert "error: no TensorRT is installed" in result.out
    assert "memory://***@bucket/x?***" in result.out
    assert not list(private_cache.parent.iterdir())


def test_it_finds_unsafe_and_unusable_folders(no_backend, tmp_path, monkeypatch):
    cache = tmp_path / "above/cache"
    (cache / "engines").mkdir(parents=True)
    assert not doctor("--cache-dir", cache)[0].keys() & {"world_writable_cache", "unwritable_cache"}
    for folder in (cache, cache / "engines", cache.parent):
        folder.chmod(0o777)
        assert repr(str(folder)) in doctor("--cache-dir", cache)[0]["world_writable_cache"]
        folder.chmod(0o700)
    (tmp_path / "file").touch()
    monkeypatch.setenv("TENSORACLE_CACHE_LAYERS", str(tmp_path / "absent"))
    found = doctor("--cache-dir", tmp_path / "file/cache")[0]
    assert "Not a directory" in found["unwritable_cache"]
    assert "absent" in found["missing_layer"]

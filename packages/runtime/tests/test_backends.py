"""The backends that cannot run here, as far as NVIDIA's real bindings and the core's test driver can show."""

import importlib.util
import json
import os
import re
import subprocess
import sys
import textwrap
import types
from pathlib import Path

import pytest
from small_graphs import affine

import tensoracle.runtime.backend
from tensoracle.core import ArgumentError, _native
from tensoracle.runtime import active_backend, build_engine, trt
from tensoracle.runtime.backend import builder
from tensoracle.runtime.backend.retaining_network import RetainingNetwork

BACKEND = Path(tensoracle.runtime.backend.__file__).parent
LOADING = ["context", "loaded_engine", "log", "plugin_registry", "standard_plugins"]
# Each is behind a test of the backend or of the name.
RTX_RUNTIME = {
    "DynamicShapesKernelSpecializationStrategy",
    "EngineInvalidityDiagnostics",
    "IBuilderConfig.create_runtime_cache",
    "IBuilderConfig.dynamic_shapes_kernel_specialization_strategy",
    "IBuilderConfig.set_runtime_cache",
    "IExecutionContext.is_stream_capturable",
    "Runtime.get_engine_validity",
}
RTX_BUILDER = {
    "ComputeCapability",
    "IBuilderConfig.num_compute_capabilities",
    "IBuilderConfig.set_compute_capability",
}
NOT_LEAN = {
    "ICudaEngine.get_tensor_format",
    "INetworkDefinition",
    "TensorFormat",
    "TensorFormat.LINEAR",
    "init_libnvinfer_plugins",
}
LINKED = """
    createInferBuilder_INTERNAL createInferRefitter_INTERNAL createInferRuntime_INTERNAL createNvOnnxParser_INTERNAL
    createNvOnnxParserRefitter_INTERNAL getBuilderPluginRegistry getNvOnnxParserVersion getPluginRegistry
    initLibNvInferPlugins
"""


def lacking_in(module, files, **environment):
    command = [sys.executable, Path(__file__).with_name("binding_names.py"), module, *files]
    found = json.loads(subprocess.check_output(command, env=os.environ | environment))
    assert found["used"] > 40
    return set(found["lacking"])


def needs(module):
    if not importlib.util.find_spec(module):
        pytest.skip(f"needs {module}")


def test_the_lean_runtime_has_every_name_that_loading_and_running_use():
    needs("tensorrt_lean")
    assert lacking_in("tensorrt_lean", [BACKEND / f"{name}.py" for name in LOADING]) <= RTX_RUNTIME | NOT_LEAN


def test_tensorrt_has_every_name_that_the_backend_uses(tmp_path):
    """Its libraries are not on PyPI. The bindings import with empty functions in their place."""
    needs("tensorrt_bindings")
    (tmp_path / "empty.c").write_text("".join(f"void {name}(void) {{}}" for name in LINKED.split()))
    subprocess.run(["cc", "-shared", "-fPIC", "empty.c", "-o", "empty.so"], cwd=tmp_path, check=True)
    for name in ("nvinfer", "nvinfer_plugin", "nvonnxparser"):
        for major in (10, 11):
            (tmp_path / f"lib{name}.so.{major}").symlink_to("empty.so")
    lacking = lacking_in("tensorrt_bindings", BACKEND.glob("*.py"), LD_LIBRARY_PATH=str(tmp_path))
    assert lacking == RTX_RUNTIME | RTX_BUILDER


def test_the_lean_runtime_registers_its_plugins_and_raises_when_cuda_cannot_start(run_python):
    needs("tensorrt_lean")
    code = """
        from tensoracle.runtime.backend import loaded_engine, plugin_registry, standard_plugins
        standard_plugins.register_standard_plugins(active_backend())
        assert "ROIAlign_TRT" in plugin_registry.creators()
        try:
            loaded_engine._create_runtime(active_backend(), [])
        except LoadError as error:
            print(error)
    """
    out, _ = run_python(code, env={"TENSORACLE_BACKEND": "lean", "CUDA_VISIBLE_DEVICES": ""})
    assert "could not start" in out
    assert "tensoracle doctor" in out


@pytest.mark.parametrize(
    ("version", "body", "words"),
    [
        ("10.3.0", "raise SystemExit('imported')", "10.3.0 is installed"),
        ("11.0.0", "import absent", "does not load"),
    ],
)
def test_a_tensorrt_that_is_old_or_broken_does_not_hide_a_working_one(
    run_python, tmp_path, version, body, words
):
    (tmp_path / "tensorrt").mkdir()
    (tmp_path / "tensorrt/__init__.py").write_text(body)
    (tmp_path / f"tensorrt_cu12-{version}.dist-info").mkdir()
    code = "sys.path.insert(0, site); print(active_backend().name)"
    out, err = run_python(code, site=str(tmp_path), env={"TENSORACLE_BACKEND": None})
    assert (out, words in err) == ("tensorrt_rtx", True)


def test_a_version_compatible_plan_takes_the_parsers_plugins_and_may_leave_out_the_runtime(monkeypatch):
    class Parser:
        def get_used_vc_plugin_libraries(self):
            return ["/lib/libnvinfer_vc_plugin.so.11"]

    monkeypatch.setattr(active_backend().module, "OnnxParser", Parser)
    network, flags = RetainingNetwork(types.SimpleNamespace(num_inputs=0)), []
    network._retained.append(Parser())
    config = types.SimpleNamespace(set_flag=flags.append, clear_flag=id)
    settings = {
        "optimization_level": 3,
        "tf32": False,
        "version_compatible": True,
        "exclude_lean_runtime": True,
    }
    maker = types.SimpleNamespace(create_builder_config=lambda: config)
    builder._configure(trt, maker, network, {"settings": settings, "target": {}, "inputs": {}}, ())
    assert flags == [trt.BuilderFlag.VERSION_COMPATIBLE, trt.BuilderFlag.EXCLUDE_LEAN_RUNTIME]
    assert config.plugins_to_serialize == ["/lib/libnvinfer_vc_plugin.so.11"]


def test_exclude_lean_runtime_needs_version_compatible(options):
    with pytest.raises(ArgumentError, match="exclude_lean_runtime needs version_compatible"):
        build_engine(affine, **options, exclude_lean_runtime=True)


def test_only_rtx_from_1_7_on_hopper_is_told_both_ways_out():
    def advice(name, version, capability):
        return _native.backend_advice(json.dumps({"name": name, "version": version}), capability)

    assert all(way in advice("tensorrt_rtx", "1.7.1.3", 90) for way in ("[tensorrt]", "==1.6.1.120"))
    assert advice("tensorrt_rtx", "1.6.1.120", 90) == advice("tensorrt_rtx", "1.7.1.3", 89) == ""
    assert advice("tensorrt", "11.4.0.106", 90) == ""


def test_a_gpu_with_fewer_multiprocessors_has_its_own_timings_and_mps_is_named(
    stand_in, run_python, private_cache
):
    code = """
        import ctypes
        from tensoracle.core import _native
        backend = {"name": "tensorrt", "version": "11.1.0.106"}

        class Timed:
            attach = lambda self, saved: True
            build = lambda self: True
            merge = lambda self, latest: b"timings"

        def entry(**settings):
            request = _native.Request(json.dumps({"name": "a", "graph_version": "1", "backend": backend} | settings))

            def build(weights, define_only):
                request.set_network('{"tensors": [{"name": "y", "input": false, "dtype": "float32", "shape": [1]}]}')
                if settings:
                    request.build_with_timings(Timed())
                request.set_plan(b"plan")

            return request.resolve(build, None)

        whole = entry()
        entry(hardware_compatibility="ampere_plus")
        ctypes.CDLL("libcuda.so.1").test_driver_set_attribute(MULTIPROCESSOR_COUNT, 4)
        entry(hardware_compatibility="ampere_plus", name="b")
        try:
            whole.check_compatible(json.dumps(backend), 0)
        except IncompatibleEngineError as error:
            print(error)
    """
    out, _ = run_python(stand_in + textwrap.dedent(code), MULTIPROCESSOR_COUNT=16)
    assert "multiprocessors: 8 -> 4" in out
    assert "Under MPS" in out
    assert len(list(private_cache.glob("timings/*.timings"))) == 2


@pytest.mark.parametrize("is_old", [False, True])
def test_a_driver_before_cuda_12_4_only_cannot_move_graphs(stand_in, run_python, options, tmp_path, is_old):
    build_engine(affine, **options)
    driver = Path(re.search(r"install\('(.*?)'", stand_in)[1])
    lacking = driver.read_bytes().replace(b"cuFuncGetParamInfo\0", b"cuFuncGetParamInf_\0")
    (tmp_path / driver.name).write_bytes(lacking if is_old else driver.read_bytes())
    code = """
        from tensoracle.runtime.arrays.on_device import to_device
        with open_engine(affine, **options).create_execution() as execution:
            alive = []
            for fill in range(20):
                y = np.zeros((2, WIDTH), np.float32)
                alive.append(to_device(y + fill, 0))
                execution.run({"x": alive[-1]}, out={"y": y})
                assert (y == 2 * fill + 1).all()
            print(execution.statistics.moved_replays)
    """
    out, _ = run_python(
        stand_in.replace(str(driver.parent), str(tmp_path)) + textwrap.dedent(code), options=options
    )
    assert (int(out) == 0) == is_old

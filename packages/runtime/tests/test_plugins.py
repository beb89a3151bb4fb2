"""The rules for plugin libraries that need no TensorRT headers. The rest are with examples/cubin_plugin."""

import json
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from tensoracle.core import BackendError, MissingFileError, PluginError, _native
from tensoracle.runtime import Backend, active_backend, build_engine, check_plugin, register_plugins
from tensoracle.runtime.backend.loaded_engine import LoadedEngine
from tensoracle.runtime.declaring.request import make_request
from tensoracle.runtime.graphs.function import FunctionGraph

ENTRY_POINTS = (
    "void* getCreators(int* count) { *count = 0; return 0; }\nvoid setLoggerFinder(void* finder) {}\n"
)
TRAP = "__attribute__((constructor)) static void trap(void) { __builtin_trap(); }\n"


@pytest.fixture
def library(tmp_path):
    compiler = shutil.which("cc") or pytest.skip("needs a C compiler")

    def build(source, *options, name="plugin.so"):
        command = [compiler, "-fPIC", *(options or ["-shared"]), "-xc", "-", "-o", tmp_path / name]
        # Each test's library has other bytes, since a process remembers the libraries that it has loaded.
        subprocess.run(command, input=f'const char* owner = "{tmp_path}";\n{source}', text=True, check=True)
        return tmp_path / name

    return build


@pytest.fixture
def backend():
    try:
        return active_backend()
    except BackendError as error:
        pytest.skip(str(error))


def test_a_library_is_checked_without_being_loaded(library):
    check_plugin(library(TRAP + ENTRY_POINTS))
    with pytest.raises(PluginError, match="does not export getCreators"):
        check_plugin(library(TRAP))


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (ENTRY_POINTS, ["-shared", "-fvisibility=hidden"], "does not export getCreators"),
        (
            "void getCreators(void); void setLoggerFinder(void) { getCreators(); }",
            [],
            "does not export getCreators",
        ),
        ("void getCreators(void) {}", [], "does not export setLoggerFinder"),
        (ENTRY_POINTS, ["-c"], "not a shared library"),
    ],
)
def test_a_file_without_the_entry_points_is_refused(library, source, options, message):
    with pytest.raises(PluginError, match=message):
        check_plugin(library(source, *options))


def test_a_missing_foreign_or_damaged_file_is_explained(library, tmp_path):
    with pytest.raises(MissingFileError, match="there is no plugin library"):
        check_plugin(tmp_path / "absent.so")
    path = library(ENTRY_POINTS)
    whole = path.read_bytes()
    for content, message in [
        (whole[:18] + b"\x15\0" + whole[20:], "another CPU"),
        (whole[:5000], "truncated"),
        (b"", "not an ELF"),
    ]:
        path.write_bytes(content)
        with pytest.raises(PluginError, match=message):
            check_plugin(path)


def test_an_undefined_symbol_is_an_error_and_not_the_end_of_the_process(library):
    path = library(ENTRY_POINTS + "void absent(void); void use(void) { absent(); }")
    with pytest.raises(PluginError, match=r"cannot be loaded: .*undefined symbol: absent"):
        _native.register_plugins([path], "any", True, lambda: "", pytest.fail)


def test_threads_register_a_library_once(library):
    path, loads = library(ENTRY_POINTS), []

    def register(_):
        return _native.register_plugins(
            [path], "any", True, lambda: "space\tname\t1\n" * len(loads), loads.append
        )

    with ThreadPoolExecutor(8) as pool:
        (listing,) = set(pool.map(register, range(32)))
    assert loads == [str(path)]
    assert json.loads(listing)[0]["creators"] == [{"namespace": "space", "name": "name", "version": "1"}]


def test_an_exception_from_the_registry_reaches_the_caller(library):
    with pytest.raises(ZeroDivisionError):
        _native.register_plugins([library(ENTRY_POINTS)], "any", True, lambda: "", lambda path: 1 / 0)


def test_a_librarys_bytes_are_in_the_identity_and_its_path_is_not(library, tmp_path):
    def key(*plugins):
        options = {"name": "model", "graph_version": "1", "plugins": plugins, "compute_capabilities": [86]}
        request = make_request(
            FunctionGraph(print, options),
            options,
            {"name": "tensorrt_rtx", "version": "1.6.1.120"},
            will_load=False,
        )
        with pytest.raises(LookupError) as stopped:
            request.resolve(lambda *_: {}[json.loads(request.describe())["key"]], None)
        return stopped.value.args[0]

    first, other = library(ENTRY_POINTS), library(ENTRY_POINTS + "int more;", name="other.so")
    assert key(first) == key(shutil.copy(first, tmp_path / "copy.so"))
    assert len({key(), key(first), key(other)}) == 3


def test_tensorrt_rtx_refuses_plugins_before_the_graph_runs(backend, library):
    if not backend.is_rtx:
        pytest.skip("needs TensorRT-RTX")
    assert register_plugins([]) == []
    with pytest.raises(BackendError, match="tensorrt_rtx cannot hold plugin layers"):
        build_engine(
            pytest.fail,
            name="model",
            graph_version="1",
            plugins=[library(TRAP + ENTRY_POINTS)],
            compute_capabilities=[86],
        )


def test_a_load_that_lacks_a_creator_says_so(backend):
    class Runtime:
        """Refuses a plan as TensorRT 11 does, since no builder here can put a plugin into one."""

        def __init__(self, logger):
            pass

        def deserialize_cuda_engine(self, plan):
            backend.logger.log(
                backend.module.ILogger.ERROR, "Cannot find plugin: Norm, version: 1, namespace:."
            )

    failing = Backend(
        "tensorrt",
        "11",
        SimpleNamespace(init_libnvinfer_plugins=lambda *_: True, Runtime=Runtime),
        backend.logger,
    )
    with pytest.raises(
        PluginError, match="uses the plugin 'Norm' version '1', whose creator is not registered"
    ):
        LoadedEngine(
            failing, SimpleNamespace(plan=bytes, describe=lambda: '{"identity": {"settings": {}}}')
        ).load([])

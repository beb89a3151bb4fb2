"""The ways to get an engine."""

import contextlib
import dataclasses
import json
import logging
import os
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar, Unpack

from tensoracle.core import (
    ArgumentError,
    BuildError,
    CudaError,
    IncompatibleEngineError,
    LoadError,
    MissingFileError,
    NoGpuError,
    SampleCheckError,
    TensoracleError,
    Weights,
    _native,
)
from tensoracle.core.gpu import DeviceScope
from tensoracle.core.weights import PathLike, path_list
from tensoracle.runtime.backend.builder import Build
from tensoracle.runtime.backend.library import active_backend
from tensoracle.runtime.backend.loaded_engine import LoadedEngine
from tensoracle.runtime.debugging import automatic
from tensoracle.runtime.declaring.options import (
    DeclaredIo,
    EngineOptions,
    Inputs,
    encode_cache,
    encode_io,
    encode_profiles,
    make_request,
    parse_profiles,
    plain_option,
    to_json,
)
from tensoracle.runtime.running.engine import Engine
from tensoracle.runtime.running.entry import Entry, describe_entry
from tensoracle.runtime.graphs.function import FunctionGraph, GraphFunction
from tensoracle.runtime.resolving.live_checks import lend_source
from tensoracle.runtime.graphs.onnx.model import OnnxGraph, OpenedOnnx
from tensoracle.runtime.graphs.protocol import Graph
from tensoracle.runtime.graphs.torch.graph import TorchGraph
from tensoracle.runtime.backend.plugins import register_plugins
from tensoracle.runtime.resolving.remote import RemoteTier, remote_tier
from tensoracle.runtime.opening.tuning import tune

_log = logging.getLogger("tensoracle")
_started_devices: set[int] = set()
_MAX_ANSWERS = 32
_Result = TypeVar("_Result")


def _start_cuda(device: int | None) -> int:
    """Initialises CUDA on another thread, while this one finds the entry and verifies its file."""
    chosen: int = _native.gpu_current() if device is None else int(plain_option("device", device))

    def initialize() -> None:
        # A failure shows again when the device is needed.
        with contextlib.suppress(TensoracleError), DeviceScope(chosen):
            pass

    if chosen not in _started_devices:
        _started_devices.add(chosen)
        threading.Thread(target=initialize, name="tensoracle-cuda-start").start()
    return chosen


def _opened(graph: GraphFunction | TorchGraph, options: EngineOptions) -> Graph:
    if isinstance(graph, TorchGraph):
        # It imports torch.
        from tensoracle.runtime.graphs.torch.opening import OpenedModule

        return OpenedModule(graph, options)
    return OpenedOnnx(graph, options) if isinstance(graph, OnnxGraph) else FunctionGraph(graph, options)


def _resolve(
    graph: Graph,
    options: EngineOptions,
    remote: RemoteTier | None,
    *,
    will_load: bool,
    kept: list[Build] | None = None,
) -> _native.Entry:
    """A graph that differs from the entry under its key goes on to the next key of a series. So both entries stay.

    `kept` gains each Build, which the caller then releases.
    """
    options, facts = graph.declared(options), graph.identify()
    model, why = facts, None
    for count in range(1, _MAX_ANSWERS + 1):
        native = _resolve_key(graph, options, model, remote, will_load=will_load, kept=kept, miss_reason=why)
        why = None if describe_entry(native).built else graph.difference_from(native)
        if why is None:
            graph.entry = native
            return native
        model = {**facts, "answer_to_the_example": f"changed ({count})"}
    raise BuildError(
        f"the cache has {_MAX_ANSWERS} entries for {options['name']!r} that differ only in what the module does, "
        f"and again {why}. Something outside the module changes it: make that an argument, or remove those entries.",
        kind="unsteady",
    )


def _resolve_key(
    graph: Graph,
    options: EngineOptions,
    model: Mapping[str, object],
    remote: RemoteTier | None,
    *,
    will_load: bool,
    kept: list[Build] | None,
    miss_reason: str | None,
) -> _native.Entry:
    backend = active_backend()
    request = make_request(
        graph, options, backend.describe(), will_load=will_load, model=model, miss_reason=miss_reason
    )
    build = Build(backend, graph, request, keeps=kept is not None)

    def run_builder(weights: _native.Weights, define_only: bool) -> None:
        register_plugins(options.get("plugins") or ())
        if graph.tune is True and not define_only:
            tune(graph, options, open_graph)
        device = options.get("device")
        needs_gpu = not backend.is_rtx or (options.get("refittable") and not define_only)
        with DeviceScope(-1 if device is None else device) if needs_gpu else contextlib.nullcontext():
            build(Weights._adopt(weights), define_only)

    try:
        return request.resolve(run_builder, None if remote is None else lambda: remote.fetch(request))
    except NoGpuError as error:
        if not options.get("refittable"):
            raise
        raise NoGpuError(f"building or refitting a refittable engine needs a GPU, but {error}") from None
    finally:
        if kept is None:
            build.release()
        else:
            kept.append(build)


def _load(native: _native.Entry, device: int, io: DeclaredIo | None, graph: Graph | None = None) -> Engine:
    """With the entry's `graph`, the engine is checked against its source too."""
    start = time.perf_counter()
    backend, entry = active_backend(), describe_entry(native)
    try:
        native.check_compatible(json.dumps(backend.describe()), device)
    except NoGpuError as error:
        saved = f" The engine is at {entry.path}." if entry.path else ""
        raise NoGpuError(f"loading an engine needs a GPU, but {error}.{saved}") from None
    register_plugins(entry.plugins)
    plan = LoadedEngine(backend, native, entry)
    loaded = _native.load_engine(native, device, json.dumps(encode_io(io)), plan, backend.is_rtx)
    timings = dataclasses.replace(entry.timings, loading=entry.timings.loading + time.perf_counter() - start)
    if graph is not None:
        lend_source(loaded, native, graph.live_source(native))
    loaded.check_samples()
    engine = Engine(loaded, dataclasses.replace(entry, timings=timings), device)
    if entry.identity["settings"].get("refittable"):
        engine._plan = plan
    try:
        if graph is not None:
            graph.check_example(engine, native)
    except BaseException:
        engine.close()
        raise
    return engine


def _resolve_and_use(
    graph: Graph,
    options: EngineOptions,
    remote: RemoteTier | None,
    use: Callable[[_native.Entry], _Result],
    *,
    will_load: bool,
) -> _Result:
    """`use` raises SampleCheckError for a wrong engine. One that was just refitted is then built instead."""

    def resolve(given: EngineOptions) -> _native.Entry:
        return _resolve(graph, given, remote, will_load=will_load)

    def use_or_build(native: _native.Entry) -> _Result:
        try:
            return use(native)
        except SampleCheckError as error:
            entry = describe_entry(native)
            if not (entry.built and entry.refitted_from):
                raise
            _log.warning("%s\nIt was refitted, so it is built instead.", error)
        return use(resolve(options | {"force_rebuild": True}))

    return automatic.with_cure(graph, options, resolve, use_or_build)


def open_graph(graph: Graph, options: EngineOptions) -> Engine:
    device = _start_cuda(options.get("device"))
    remote = remote_tier(options)
    engine = _resolve_and_use(
        graph,
        options | {"device": device},
        remote,
        lambda native: _load(native, device, options.get("io"), graph),
        will_load=True,
    )
    if engine._plan is not None:
        engine._options = options
    if remote is not None and remote.will_push(engine.entry):
        remote.push(engine.entry)
    return engine


def open_engine(graph: GraphFunction | TorchGraph, **options: Unpack[EngineOptions]) -> Engine:
    """The engine for a declaration, loaded: from the cache if it is there, and otherwise built and saved.

    `graph` comes from `from_onnx` or `from_torch`, or is a function.
    `graph(network, weights)` defines the network. With a `graph_version` it is called only to build; without one,
    once on every open, and its network enters the key. An exception from it reaches the caller as it is, and leaves
    nothing behind. An engine that cannot be saved is returned all the same, with a warning in the log.
    See EngineOptions for the keywords, and tensoracle.core for the errors.
    """
    return open_graph(_opened(graph, options), options)


def _check_if_possible(graph: Graph, native: _native.Entry, options: EngineOptions) -> bool:
    """Runs the entry's samples, if it has any and this machine can. Raises SampleCheckError."""
    if not json.loads(native.describe())["samples"]:
        return True
    try:
        _load(native, _start_cuda(options.get("device")), None, graph).close()
    except (NoGpuError, IncompatibleEngineError):
        # Each machine that pulls the entry runs them before it uses it.
        _log.info(
            "there is no GPU for %r here, so it will be checked where it is first loaded", options["name"]
        )
    except (LoadError, CudaError) as error:
        _log.warning(
            "%s; its samples could not be run, so %r is unchecked and was not pushed", error, options["name"]
        )
        return False
    return True


def build_engine(graph: GraphFunction | TorchGraph, **options: Unpack[EngineOptions]) -> Entry:
    """Makes sure that the cache has the engine, and loads nothing. With TensorRT-RTX it needs no GPU.

    Takes what `open_engine` takes. An engine that cannot be saved raises FileError. With `verify`, or before a
    push of an engine that has samples, it is loaded after all where there is a GPU for it, and may raise
    SampleCheckError.
    """
    remote, opened = remote_tier(options), _opened(graph, options)

    def check_and_push(native: _native.Entry) -> Entry:
        entry = describe_entry(native)
        pushes = remote is not None and remote.will_push(entry)
        wants_check = pushes or options.get("verify") not in (None, False) or automatic.is_automatic(opened)
        wants_check |= entry.built and entry.refitted_from is not None
        if wants_check and _check_if_possible(opened, native, options) and pushes and remote is not None:
            remote.push(entry)
        return entry

    return _resolve_and_use(opened, options, remote, check_and_push, will_load=False)


def _refuse_other_than_engine(path: str) -> None:
    if path.endswith(".onnx"):
        raise ArgumentError(
            f"{path!r} is a model, not an engine; call open_engine(from_onnx({path!r}), name=...)"
        )
    if os.sep not in path and not path.endswith((".engine", ".plan")) and not os.path.isfile(path):
        raise MissingFileError(
            f"there is no engine file {path!r}; for the cached engine of that name, call load_engine(name={path!r})"
        )


def load_engine(
    path: PathLike | None = None,
    *,
    name: str | None = None,
    key: str | None = None,
    latest: bool = False,
    io: DeclaredIo | None = None,
    plugins: PathLike | Iterable[PathLike] = (),
    device: int | None = None,
    cache_dir: PathLike | None = None,
    cache_layers: PathLike | Iterable[PathLike] | None = None,
) -> Engine:
    """Loads one engine file, with no graph, weights or builder: by `path`, or from the cache by `name` or `key`.

    The start of a key is enough. A name or key must single out one entry that this GPU and backend can load; with
    `latest`, the last of them to be built is taken.
    `plugins` are registered first, for libraries that are neither in the cache nor where they were at build time.

    Raises CorruptEngineError, IncompatibleEngineError, CacheMissError, or SignatureError if `io` does not match.
    """
    if (path is None) == (name is None and key is None):
        raise ArgumentError("give either a path, or a name or key")
    if path is not None:
        _refuse_other_than_engine(path_list([path], "path")[0])
    chosen = _start_cuda(device)
    query = encode_cache(cache_dir, cache_layers) | {"name": name, "key": key, "device": chosen}
    query["latest"] = bool(latest)
    query |= (
        {"backend": active_backend().describe()} if path is None else {"path": path_list([path], "path")[0]}
    )
    native = _native.open_entry(to_json(query))
    register_plugins(plugins)
    return _load(native, chosen, io)


def load_plan(
    path: PathLike,
    *,
    io: DeclaredIo | None = None,
    plugins: PathLike | Iterable[PathLike] = (),
    value_ranges: Inputs | Sequence[Inputs] | None = None,
    allow_host_code: bool = False,
    device: int | None = None,
    cache_dir: PathLike | None = None,
    cache_layers: PathLike | Iterable[PathLike] | None = None,
) -> Engine:
    """Loads a bare TensorRT plan, such as trtexec and Polygraphy save. It has no checksum: damage can go unnoticed.

    Compiled kernels are kept in the cache, under the plan's digest. `value_ranges` gives the Range of each shape
    tensor's values, where TensorRT does not report it. `allow_host_code` lets a version-compatible plan run the code
    that it carries.

    Raises CorruptEngineError for a file that is no plan, LoadError, or SignatureError if `io` does not match.
    """
    file = path_list([path], "path")[0]
    chosen = _start_cuda(device)
    query = encode_cache(cache_dir, cache_layers) | {
        "plan": file,
        "backend": active_backend().describe(),
        "value_ranges": encode_profiles(parse_profiles(value_ranges)),
        "allow_host_code": bool(allow_host_code),
    }
    native = _native.open_entry(to_json(query))
    register_plugins(plugins)
    return _load(native, chosen, io)

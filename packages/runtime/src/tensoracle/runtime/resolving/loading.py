"""From an entry to a checked engine on a GPU."""

import contextlib
import dataclasses
import json
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from tensoracle.core import (
    NoGpuError,
    SampleCheckError,
    TensoracleError,
    _native,
)
from tensoracle.core.gpu import DeviceScope
from tensoracle.runtime.backend.library import active_backend
from tensoracle.runtime.backend.live_inputs import LiveInputs
from tensoracle.runtime.backend.loaded_engine import LoadedEngine
from tensoracle.runtime.backend.plugins import register_plugins
from tensoracle.runtime.declaring.options import (
    DeclaredIo,
    EngineOptions,
    plain_option,
)
from tensoracle.runtime.declaring.request import (
    encode_io,
)
from tensoracle.runtime.graphs.protocol import Graph
from tensoracle.runtime.graphs.references import shapes_of
from tensoracle.runtime.resolving.entries import resolve
from tensoracle.runtime.resolving.live_checks import check_example, lend_source
from tensoracle.runtime.running.engine import Engine
from tensoracle.runtime.running.entry import Entry, describe_entry

if TYPE_CHECKING:
    from concurrent.futures import Future

TakeEngine = Callable[[_native.Entry, int], Engine | None]
"""Gives the unchecked engine of an entry on a GPU, if it is loaded already."""

_started_devices: set[int] = set()


def start_cuda(device: int | None) -> int:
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


@dataclasses.dataclass(frozen=True)
class EarlyLoad:
    """An engine that another thread is loading. It is unchecked until it has gone through `load`."""

    native: _native.Entry
    engine: "Future[Engine]"


def load_early(
    native: _native.Entry,
    device: int,
    io: DeclaredIo | None,
    graph: Graph,
    take: TakeEngine | None,
) -> EarlyLoad:
    """For the time that `graph` takes to compare itself with the entry, in which TensorRT can load its kernels."""
    # A hit of another kind of graph does not need it.
    from concurrent.futures import ThreadPoolExecutor

    live, example = graph.live_inputs(device), graph.example()

    def work() -> Engine:
        engine = take(native, device) if take and live is None and io is None else None
        if engine is None:
            engine = load_unchecked(native, device, io, live, with_execution=example is not None)
        else:
            engine.entry = _with_loading(describe_entry(native), engine.entry.timings.loading)
        if example is not None:
            engine._prepare_spare_execution(shapes_of(example.inputs))
        return engine

    pool = ThreadPoolExecutor(1, "tensoracle-load")
    early = EarlyLoad(native, pool.submit(work))
    pool.shutdown(wait=False)
    return early


def load(
    native: _native.Entry,
    device: int,
    io: DeclaredIo | None,
    graph: Graph | None = None,
    early: EarlyLoad | None = None,
) -> Engine:
    """With the entry's `graph`, the engine is checked against its source too. `early` may be of another entry."""
    try:
        if early is not None and early.native is native:
            engine = early.engine.result()
        else:
            engine = load_unchecked(native, device, io, None if graph is None else graph.live_inputs(device))
        try:
            _check(engine, native, graph)
        except BaseException:
            engine.close()
            raise
    except SampleCheckError as error:
        error.args = (graph.explain(error, native),) if graph else error.args
        raise
    return engine


def _with_loading(entry: Entry, seconds: float) -> Entry:
    timings = dataclasses.replace(entry.timings, loading=entry.timings.loading + seconds)
    return dataclasses.replace(entry, timings=timings)


def load_unchecked(
    native: _native.Entry,
    device: int,
    io: DeclaredIo | None,
    live: LiveInputs | None,
    *,
    with_execution: bool = False,
) -> Engine:
    """`with_execution` also makes the execution on which `load` will check the graph's example."""
    start = time.perf_counter()
    backend, entry = active_backend(), describe_entry(native)
    try:
        native.check_compatible(json.dumps(backend.describe()), device)
    except NoGpuError as error:
        saved = f" The engine is at {entry.path}." if entry.path else ""
        raise NoGpuError(f"loading an engine needs a GPU, but {error}.{saved}") from None
    register_plugins(entry.plugins)
    plan = LoadedEngine(backend, native, live)
    loaded = _native.load_engine(native, device, json.dumps(encode_io(io)), plan, backend.is_rtx)
    engine = Engine(loaded, _with_loading(entry, time.perf_counter() - start), device)
    if entry.identity["settings"].get("refittable"):
        engine._plan = plan
    if with_execution:
        engine._make_spare_execution()
    return engine


def _check(engine: Engine, native: _native.Entry, graph: Graph | None) -> None:
    if graph is not None:
        lend_source(engine._open(), native, graph.live_source(native))
    engine._open().check_samples()
    if graph is not None and (example := graph.example()):
        check_example(engine, native, example)


def open_apart(graph: Graph, options: EngineOptions) -> Engine:
    """An engine that is only tried out: with no remote, and no second attempt."""
    device = start_cuda(options.get("device"))
    return load(
        resolve(graph, options | {"device": device}, None, will_load=True), device, options.get("io"), graph
    )

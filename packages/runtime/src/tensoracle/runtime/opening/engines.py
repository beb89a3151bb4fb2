"""Getting the engine of a graph."""

import functools
import json
import logging
from collections.abc import Callable
from typing import TypeVar, Unpack

from tensoracle.core import (
    BuildError,
    CudaError,
    ExecutionError,
    IncompatibleEngineError,
    LoadError,
    NoGpuError,
    SampleCheckError,
    _native,
)
from tensoracle.runtime.declaring.options import EngineOptions, is_on
from tensoracle.runtime.graphs.function import GraphFunction
from tensoracle.runtime.graphs.kinds import graph_of
from tensoracle.runtime.graphs.protocol import Graph, Model
from tensoracle.runtime.opening.refitting import allow_refits
from tensoracle.runtime.resolving import entries, loading
from tensoracle.runtime.resolving.remote import RemoteTier, remote_tier
from tensoracle.runtime.running.engine import Engine
from tensoracle.runtime.running.entry import Entry, describe_entry, offer_one_plan

_log = logging.getLogger("tensoracle")
_Result = TypeVar("_Result")
_FALLS_BACK = "It is built again without tensoracle's own kernels."


def _tune(graph: Graph, options: EngineOptions) -> None:
    # A hit does not need the profiler that it imports.
    from tensoracle.runtime.opening.tuning import tune

    tune(graph, options)


def _resolve_and_use(
    graph: Graph,
    options: EngineOptions,
    remote: RemoteTier | None,
    use: Callable[[_native.Entry], _Result],
    *,
    will_load: bool,
    on_hit: Callable[[_native.Entry], None] | None = None,
) -> _Result:
    """`use` raises SampleCheckError for a wrong engine. One that was just refitted is then built instead.

    A model that fails with tensoracle's kernels in its default form is built without them, under the same key.
    """
    tunes = functools.partial(_tune, graph) if graph.tunes else None

    def resolve(given: EngineOptions) -> _native.Entry:
        return entries.resolve(graph, given, remote, will_load=will_load, before_build=tunes, on_hit=on_hit)

    def use_or_build(native: _native.Entry) -> _Result:
        try:
            return use(native)
        except SampleCheckError as error:
            entry = describe_entry(native)
            if not (entry.built and entry.refitted_from):
                raise
            _log.warning("%s\nIt was refitted, so it is built instead.", error)
        return use(resolve(options | {"force_rebuild": True}))

    def resolve_or_fall_back(given: EngineOptions) -> _native.Entry:
        try:
            return resolve(given)
        except (BuildError, ValueError) as error:
            # The producer's errors are ValueErrors.
            if not graph.give_up_own_kernels(None):
                raise
            _log.warning("%s\n%s", error, _FALLS_BACK)
        return resolve(given)

    def use_or_fall_back(native: _native.Entry) -> _Result:
        try:
            return use_or_build(native)
        except (SampleCheckError, LoadError, ExecutionError, IncompatibleEngineError) as error:
            if is_on(options, "no_build") or not graph.give_up_own_kernels(native):
                raise
            _log.warning("%s\n%s", error, _FALLS_BACK)
        return use_or_build(resolve(options | {"force_rebuild": True}))

    if graph.finds_fp32_nodes:
        from tensoracle.runtime.opening.automatic_fp32 import with_automatic_fp32

        return with_automatic_fp32(graph, options, resolve_or_fall_back, use_or_fall_back)
    return use_or_fall_back(resolve_or_fall_back(options))


def open_graph(
    graph: Graph, options: EngineOptions, take: loading.TakeEngine | None = None
) -> tuple[Engine, _native.Entry]:
    device, remote = loading.start_cuda(options.get("device")), remote_tier(options)

    io = options.get("io")
    early: list[loading.EarlyLoad] = []

    def load_early(native: _native.Entry) -> None:
        early[:] = [loading.load_early(native, device, io, graph, take)]

    def load(native: _native.Entry) -> tuple[Engine, _native.Entry]:
        started = early.pop() if early else None
        return allow_refits(loading.load(native, device, io, graph, started), options), native

    on_hit = load_early if graph.runs_on_hit else None
    engine, native = _resolve_and_use(
        graph, options | {"device": device}, remote, load, will_load=True, on_hit=on_hit
    )
    if remote is not None and remote.will_push(engine.entry):
        remote.push(engine.entry)
    return engine, native


def _with_one_plan(entry: Entry, graph: GraphFunction | Model, options: EngineOptions) -> Entry:
    """So that `save_plan` does not depend on the form that this machine has chosen."""
    if entry.launches and isinstance(graph, Model) and options.get("tune") in (None, False, True, "default"):
        plain: EngineOptions = options | {"tune": "one_plan", "push": False}
        offer_one_plan(entry, lambda: build_engine(graph, **plain))
    return entry


def open_engine(graph: GraphFunction | Model, **options: Unpack[EngineOptions]) -> Engine:
    """The engine for a declaration, loaded: from the cache if it is there, and otherwise built and saved.

    `graph` comes from `from_onnx` or `from_torch`, or is a function.
    `graph(network, weights)` defines the network. With a `graph_version` it is called only to build; without one,
    once on every open, and its network enters the key. An exception from it reaches the caller as it is, and leaves
    nothing behind. An engine that cannot be saved is returned all the same, with a warning in the log.
    See EngineOptions for the keywords, and tensoracle.core for the errors.
    """
    opened = graph_of(graph, options)
    engine = open_graph(opened, options)[0]
    # Such a graph holds a module, whose weights an engine must not keep alive.
    if not opened.runs_on_hit:
        _with_one_plan(engine.entry, graph, options)
    return engine


def _check_if_possible(graph: Graph, native: _native.Entry, options: EngineOptions) -> bool:
    """Runs the entry's samples, if it has any and this machine can. Raises SampleCheckError."""
    if not json.loads(native.describe())["samples"]:
        return True
    try:
        loading.load(native, loading.start_cuda(options.get("device")), None, graph).close()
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


def build_engine(graph: GraphFunction | Model, **options: Unpack[EngineOptions]) -> Entry:
    """Makes sure that the cache has the engine, and loads nothing. With TensorRT-RTX it needs no GPU.

    Takes what `open_engine` takes. An engine that cannot be saved raises FileError. With `verify`, or before a
    push of an engine that has samples, it is loaded after all where there is a GPU for it, and may raise
    SampleCheckError.
    """
    remote, opened = remote_tier(options), graph_of(graph, options)

    def check_and_push(native: _native.Entry) -> Entry:
        entry = describe_entry(native)
        pushes = remote is not None and remote.will_push(entry)
        wants_check = pushes or options.get("verify") not in (None, False)
        wants_check |= opened.finds_fp32_nodes
        wants_check |= entry.built and entry.refitted_from is not None
        if wants_check and _check_if_possible(opened, native, options) and pushes and remote is not None:
            remote.push(entry)
        return entry

    entry = _resolve_and_use(opened, options, remote, check_and_push, will_load=False)
    return _with_one_plan(entry, graph, options)

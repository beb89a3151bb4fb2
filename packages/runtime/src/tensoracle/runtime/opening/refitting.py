"""New weights for an engine that is running."""

import functools
import json
from collections.abc import Mapping
from typing import Any

from tensoracle.core import RefitError, StateError, _native
from tensoracle.runtime.backend.builder import Build
from tensoracle.runtime.backend.library import active_backend
from tensoracle.runtime.backend.refit import refit
from tensoracle.runtime.backend.refit_plan import Layers
from tensoracle.runtime.graphs.kinds import graph_of
from tensoracle.runtime.graphs.references import LiveSource
from tensoracle.runtime.resolving import entries, loading
from tensoracle.runtime.resolving.live_checks import lend_source
from tensoracle.runtime.resolving.remote import remote_tier
from tensoracle.runtime.running.engine import Engine
from tensoracle.runtime.running.entry import describe_entry

# These were for the earlier weights.
_NOT_INHERITED = ("samples", "force_rebuild")
_ADVICE = "Their engine is in the cache: open it, and give it to Batcher.swap if this one is being served."


def _apply(engine: Engine, native: _native.Entry, layers: Layers, source: LiveSource | None) -> None:
    loaded, plan, entry = engine._loaded, engine._plan, describe_entry(native)
    if loaded is None or plan is None:
        raise StateError("this engine is closed", kind="closed")
    wanted = json.loads(native.describe())["build"]
    if "constants" not in wanted or "constants" not in plan.build_facts():
        raise RefitError(
            f"TensorRT does not tell all of this network, so it cannot be shown that only weights changed. {_ADVICE}",
            kind="structure",
        )
    if wanted["structure"] != plan.build_facts()["structure"]:
        raise RefitError(
            f"these weights or options make another network, or other ranges or settings, than {engine!r} has. "
            + _ADVICE,
            kind="structure",
        )
    failures: list[RefitError] = []

    def change() -> bool:
        try:
            refit(active_backend(), plan, wanted["constants"], layers)
        except RefitError as error:
            if error.kind != "partial":
                raise RefitError(f"these weights need a build: {error}. {_ADVICE}", kind=error.kind) from None
            failures.append(error)
            return False
        engine.entry = entry
        lend_source(loaded, native, source)
        return True

    loaded.change(change)
    if failures:
        raise failures.pop()


def allow_refits(engine: Engine, options: Mapping[str, Any]) -> Engine:
    """Makes `Engine.refit` work if the plan allows it. `options` are those that the engine was opened with."""
    if engine._plan is not None and active_backend().name != "tensorrt_lean":
        engine._refit = functools.partial(_refit_engine, options)
    return engine


def _refit_engine(earlier: Mapping[str, Any], engine: Engine, graph: Any, given: Mapping[str, Any]) -> None:
    inherited = {name: value for name, value in earlier.items() if name not in _NOT_INHERITED}
    chosen: Any = {"name": engine.entry.name, **inherited, **given}
    # On a hit too the values must come from the network, and be the ones that the entry has.
    options: Any = chosen | {"refittable": True, "check_graph": True, "device": engine.device}
    remote, builds = remote_tier(options), list[Build]()
    opened = graph_of(graph, options)
    if opened.finds_fp32_nodes:
        from tensoracle.runtime.graphs.onnx.model_graph import ModelGraph

        assert isinstance(opened, ModelGraph)
        opened.keep_in_fp32(engine.entry.keep_fp32)
    try:
        native = entries.resolve(opened, options, remote, will_load=True, kept=builds)
        if json.loads(native.describe())["samples"]:
            loading.load(native, engine.device, options.get("io"), opened).close()
        if remote is not None and remote.will_push(entry := describe_entry(native)):
            remote.push(entry)
        layers = builds[-1].layers
        assert layers is not None
        _apply(engine, native, layers, opened.live_source(native))
        allow_refits(engine, chosen)
    finally:
        for build in builds:
            build.release()

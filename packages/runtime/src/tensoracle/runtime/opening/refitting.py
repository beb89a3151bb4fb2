"""New weights for an engine that is running."""

import json
from collections.abc import Mapping
from typing import Any

from tensoracle.core import RefitError, StateError, _native
from tensoracle.runtime import opening
from tensoracle.runtime.backend.builder import Build
from tensoracle.runtime.backend.library import active_backend
from tensoracle.runtime.backend.refit import refit
from tensoracle.runtime.debugging import automatic
from tensoracle.runtime.running.engine import Engine
from tensoracle.runtime.running.entry import describe_entry
from tensoracle.runtime.resolving.live_checks import lend_source
from tensoracle.runtime.graphs.references import LiveSource
from tensoracle.runtime.backend.refit_plan import Layers
from tensoracle.runtime.resolving.remote import remote_tier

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


def refit_engine(engine: Engine, graph: Any, given: Mapping[str, Any]) -> None:
    """See Engine.refit."""
    if engine._loaded is None:
        raise StateError("this engine is closed", kind="closed")
    if engine._plan is None or active_backend().name == "tensorrt_lean":
        raise RefitError(
            f"{engine!r} cannot be refitted: that needs refittable=True, and a backend that can build",
            kind="not_refittable",
        )
    inherited = {name: value for name, value in engine._options.items() if name not in _NOT_INHERITED}
    chosen: Any = {"name": engine.entry.name, **inherited, **given}
    # On a hit too the values must come from the network, and be the ones that the entry has.
    options: Any = chosen | {"refittable": True, "check_graph": True, "device": engine.device}
    remote, builds = remote_tier(options), list[Build]()
    opened = opening._opened(graph, options)
    if automatic.is_automatic(opened):
        automatic._keep(opened, engine.entry.keep_fp32)
    try:
        native = opening._resolve(opened, options, remote, will_load=True, kept=builds)
        if json.loads(native.describe())["samples"]:
            opening._load(native, engine.device, options.get("io"), opened).close()
        if remote is not None and remote.will_push(entry := describe_entry(native)):
            remote.push(entry)
        layers = builds[-1].layers
        assert layers is not None
        _apply(engine, native, layers, opened.live_source(native))
        engine._options = chosen
    finally:
        for build in builds:
            build.release()

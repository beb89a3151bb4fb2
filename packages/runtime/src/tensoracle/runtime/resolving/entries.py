"""From a graph to its entry: from the cache, from the remote, or built."""

import contextlib
import functools
from collections.abc import Callable, Mapping

from tensoracle.core import (
    BuildError,
    NoGpuError,
    Weights,
    _native,
)
from tensoracle.core.gpu import DeviceScope
from tensoracle.runtime.backend.builder import Build
from tensoracle.runtime.backend.library import active_backend
from tensoracle.runtime.backend.plugins import register_plugins
from tensoracle.runtime.declaring.kernels import Kernels
from tensoracle.runtime.declaring.options import (
    EngineOptions,
    is_on,
)
from tensoracle.runtime.declaring.request import (
    make_request,
)
from tensoracle.runtime.graphs.protocol import Graph
from tensoracle.runtime.resolving.remote import RemoteTier
from tensoracle.runtime.running.entry import describe_entry

_MAX_ANSWERS = 32


def resolve(
    graph: Graph,
    options: EngineOptions,
    remote: RemoteTier | None,
    *,
    will_load: bool,
    before_build: Callable[[EngineOptions], None] | None = None,
    on_hit: Callable[[_native.Entry], None] | None = None,
    kept: list[Build] | None = None,
) -> _native.Entry:
    """A graph that differs from the entry under its key goes on to the next key of a series. So both entries stay.

    `before_build` is called on a miss, under the entry's lock, and `on_hit` before the graph is compared with an
    entry. `kept` gains each Build, which the caller then releases.
    """
    options, kernels = graph.declared(options), Kernels(options.get("kernels"))
    facts = {**graph.identify(), **kernels.identify()}
    model, why = facts, None
    # Such a graph is checked once its entry has told where it was built.
    checks_later = graph.follows_machine and is_on(options, "check_graph")
    for count in range(1, _MAX_ANSWERS + 1):
        find = functools.partial(
            _resolve_key,
            graph,
            model=model,
            remote=remote,
            kernels=kernels,
            will_load=will_load,
            before_build=before_build,
            kept=kept,
            miss_reason=why,
        )
        native = find(options | {"check_graph": False} if checks_later else options)
        if checks_later and not describe_entry(native).built:
            graph.take_machine(native)
            find(options)
        if describe_entry(native).built:
            return native
        if on_hit is not None:
            on_hit(native)
        why = graph.difference_from(native)
        if why is None:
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
    kernels: Kernels,
    *,
    will_load: bool,
    before_build: Callable[[EngineOptions], None] | None,
    kept: list[Build] | None,
    miss_reason: str | None,
) -> _native.Entry:
    backend = active_backend()
    request = make_request(
        graph, options, backend.describe(), will_load=will_load, model=model, miss_reason=miss_reason
    )
    is_versioned = graph.graph_version is not None or options.get("graph_version") is not None
    build = Build(backend, graph, request, kernels, is_versioned=is_versioned, keeps=kept is not None)

    def run_builder(weights: _native.Weights, define_only: bool) -> None:
        register_plugins(options.get("plugins") or ())
        if before_build is not None and not define_only:
            before_build(options)
        device = options.get("device")
        needs_gpu = not backend.is_rtx or (options.get("refittable") and not define_only)
        with DeviceScope(-1 if device is None else device) if needs_gpu else contextlib.nullcontext():
            build(Weights._adopt(weights), define_only)

    try:
        return request.resolve(run_builder, None if remote is None else lambda: remote.fetch(request))
    except BuildError as error:
        if error.kind == "builder":
            error.args = (graph.explain(error, None),)
        raise
    except NoGpuError as error:
        if not options.get("refittable"):
            raise
        raise NoGpuError(f"building or refitting a refittable engine needs a GPU, but {error}") from None
    finally:
        if kept is None:
            build.release()
        else:
            kept.append(build)

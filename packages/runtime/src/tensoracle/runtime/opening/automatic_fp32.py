"""`keep_fp32="auto"`: an engine that fails its check is debugged, and built again under the same key."""

import contextlib
import logging
from collections.abc import Callable
from typing import TypeVar

from tensoracle.core import CacheMissError, SampleCheckError, _native
from tensoracle.core.input_names import name_in_model
from tensoracle.runtime.declaring.options import EngineOptions, is_on
from tensoracle.runtime.graphs.onnx.model_graph import ModelGraph
from tensoracle.runtime.graphs.protocol import Graph
from tensoracle.runtime.graphs.references import Arrays, stored_references
from tensoracle.runtime.running.entry import describe_entry

_log = logging.getLogger("tensoracle")
_Result = TypeVar("_Result")


def _checked_inputs(graph: ModelGraph, entry: _native.Entry) -> list[Arrays]:
    """The caller's example and those of the entry's references, by the model's own names."""
    example = graph.example()
    return ([example.inputs] if example else []) + [
        {name_in_model(name, reference.outputs): array for name, array in reference.inputs.items()}
        for reference, _ in stored_references(entry)
    ]


def _find_cure(
    graph: ModelGraph, options: EngineOptions, entry: _native.Entry, failure: SampleCheckError
) -> list[str]:
    # Few opens need the debugger, and it takes long to import.
    from tensoracle.runtime.debugging.report import fault_words
    from tensoracle.runtime.debugging.search import Search
    from tensoracle.runtime.debugging.subjects import subject_of
    from tensoracle.runtime.debugging.trial_engines import TrialEngines

    _log.warning("%r failed its check; looking for the nodes to keep in fp32", options["name"])
    graph.keep_in_fp32(())
    with contextlib.ExitStack() as stack:
        subject = subject_of(graph, TrialEngines(options, stack))
        found = Search(subject, _checked_inputs(graph, entry), graph.limits).run(
            cure=True, stem=None, table=False
        )
    if found.cure is None or found.cure.tune:
        why = " ".join(fault_words(fault, found) for fault in found.faults)
        why += f" Give tune={found.cure.tune!r}." if found.cure else ""
        raise SampleCheckError(
            f"{failure}\nkeep_fp32='auto' found no cure. {why} `tensoracle debug` tells more.",
            kind=failure.kind,
        ) from None
    patterns = [one for one in found.cure.keep_fp32 if one not in graph.rewrites.keep_fp32]
    _log.warning("%s Keeping %s in fp32 cures it.", fault_words(found.faults[0], found), patterns)
    return patterns


def with_automatic_fp32(
    graph: Graph,
    options: EngineOptions,
    resolve: Callable[[EngineOptions], _native.Entry],
    use: Callable[[_native.Entry], _Result],
) -> _Result:
    """`use(resolve(options))`, where `use` raises SampleCheckError for a wrong engine."""
    assert isinstance(graph, ModelGraph)
    # Its network is known only once the entry has told what was kept.
    unchecked: EngineOptions = options | {"check_graph": False}
    entry = resolve(unchecked)
    if is_on(options, "check_graph") and not describe_entry(entry).built:
        graph.keep_in_fp32(describe_entry(entry).keep_fp32)
        entry = resolve(options)
    try:
        return use(entry)
    except SampleCheckError as error:
        if is_on(options, "no_build"):
            raise
        failure = error
    # A layer's entry comes before the cured one in the cache; and another process may have cured it meanwhile.
    own: EngineOptions = unchecked | {"cache_layers": [], "force_rebuild": False}
    with contextlib.suppress(CacheMissError, SampleCheckError):
        later = resolve(own | {"no_build": True})
        if describe_entry(later).keep_fp32 != describe_entry(entry).keep_fp32:
            return use(later)
    graph.keep_in_fp32(_find_cure(graph, options, entry, failure))
    return use(resolve(own | {"force_rebuild": True}))

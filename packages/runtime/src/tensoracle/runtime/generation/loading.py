"""From a generator's entries to its checked steps on a GPU, with no model and no builder."""

import contextlib
import json
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tensoracle.core import (
    ArgumentError,
    CacheMissError,
    IncompatibleEngineError,
    SampleCheckError,
    StateError,
    Weights,
    _native,
    describe_gpu,
)
from tensoracle.core.weights import PathLike, path_list
from tensoracle.runtime.backend.library import active_backend
from tensoracle.runtime.backend.live_inputs import LiveInputs
from tensoracle.runtime.declaring.request import encode_cache, to_json
from tensoracle.runtime.generation.check import Answer, first_failure
from tensoracle.runtime.generation.generator import Generator
from tensoracle.runtime.generation.layout import STEPS, Layout, generator_notes
from tensoracle.runtime.generation.sampler import Sampler, open_sampler
from tensoracle.runtime.generation.steps import Steps
from tensoracle.runtime.graphs.protocol import Graph
from tensoracle.runtime.resolving import loading
from tensoracle.runtime.running.engine import Engine

_CLAIM = "generation"
_ADVICE = (
    "Try dtype='bfloat16' if a value overflows, keep_fp32 for the submodules that need it, dtype='float32' to see "
    "whether the precision is the cause, or a larger tolerance if this error will do."
)


@dataclass
class LiveModel(Graph):
    """A model whose own weights the steps read. It stands for the entry's graph while that is loaded."""

    inputs: LiveInputs
    answer: Callable[[], Sequence[Answer]]
    """Gives what other entries store: its answers to the check."""

    def define(self, network: Any, weights: Weights) -> Mapping[str, object]:
        raise StateError("a generator's entry is built before it is loaded")

    def live_inputs(self, device: int) -> LiveInputs:
        return self.inputs


def _check(steps: Steps, notes: Mapping[str, Any], live: LiveModel | None) -> None:
    """It runs once for each kind of GPU. Raises SampleCheckError."""
    engine = steps.engines[0]
    failure = json.loads(engine._open().recall(_CLAIM))["failure"]
    # A live model may have other weights by now.
    if failure is None or (failure and live):
        failure = first_failure(steps, live.answer() if live else notes["answers"], notes["limit"])
        failure = failure and f"{failure.rstrip('.')}. {_ADVICE}"
        engine._open().record_example(failure)
        engine._open().remember(_CLAIM, failure)
        # The check has compiled every shape.
        steps.save_kernels()
    if failure:
        gpu = describe_gpu(engine.device)["kind"]["name"]
        raise SampleCheckError(f"generator {engine.entry.name!r} gives wrong answers on {gpu}: {failure}")


def open_steps(
    entry: _native.Entry, encoder: _native.Entry | None, device: int, live: LiveModel | None = None
) -> tuple[Steps, Sampler]:
    """Raises SampleCheckError."""
    notes = generator_notes(entry)
    with contextlib.ExitStack() as undo:

        def load(native: _native.Entry) -> Engine:
            return undo.enter_context(loading.load(native, device, None, live))

        steps = Steps(Layout.from_stored(notes["layout"]), load(entry), load(encoder) if encoder else None)
        undo.callback(steps.close)
        _check(steps, notes, live)
        sampler = Sampler(steps, open_sampler(notes["sampler"]))
        undo.pop_all()
    return steps, sampler


def _model_of(header: Mapping[str, Any]) -> Mapping[str, Any]:
    model: Mapping[str, Any] = header["identity"].get("model") or {}
    return model


def _is_generator(header: Mapping[str, Any]) -> bool:
    """Those of a compiled pipeline may lack their weights."""
    return _model_of(header).get("part") == STEPS and not _model_of(header).get("live_weights")


def _find(query: Mapping[str, Any], name: str | None, key: str | None, latest: bool) -> _native.Entry:
    cache = {field: query[field] for field in ("cache_dir", "cache_layers")}
    listing = json.loads(_native.cache_list(to_json(cache | {"name": name, "key": key})))
    headers = {
        own["key"]: json.loads(_native.cache_inspect(own["path"], False))["header"]
        for own in listing["entries"]
    }
    wanted = f"named {name!r}" if key is None else f"with key {key!r}"
    builds = {own: header["build"] for own, header in headers.items() if _is_generator(header)}
    keys = sorted(builds, key=lambda own: (builds[own]["time"], builds[own]["nanosecond"]))
    if not keys:
        folders = ", ".join(map(repr, [*listing["layers"], listing["path"]]))
        advice = "; that entry is not from build_generator" if headers else ""
        raise CacheMissError(f"there is no generator {wanted} in {folders}{advice}")
    found, refusals = {}, []
    for own in reversed(keys):
        try:
            found[own] = _native.open_entry(to_json({**query, "key": own}))
        except IncompatibleEngineError as error:
            refusals.append(error)
        if found and latest:
            break
    if len(found) > 1:
        raise ArgumentError(
            f"{len(found)} generators {wanted} can be loaded here: {', '.join(repr(own[:12]) for own in found)}. Give "
            "the key of one, ask for the latest, or remove the others.",
            kind="ambiguous",
        )
    if not found:
        raise refusals[0]
    return found.popitem()[1]


def load_generator(
    name: PathLike | None = None,
    *,
    key: str | None = None,
    latest: bool = False,
    device: int | None = None,
    cache_dir: PathLike | None = None,
    cache_layers: PathLike | Iterable[PathLike] | None = None,
) -> Generator:
    """Loads what `build_generator` made, with no torch, model or builder.

    `name` is its name, or the path of its entry. A name, or the start of a `key`, must single out one generator that
    this GPU and backend can load; with `latest`, the last to be built is taken.

    Raises CacheMissError, CorruptEngineError, IncompatibleEngineError, and SampleCheckError for wrong answers.
    """
    if name is None and key is None:
        raise ArgumentError("give the generator's name, path or key")
    chosen = loading.start_cuda(device)
    query = encode_cache(cache_dir, cache_layers) | {"device": chosen}
    search = query | {"backend": active_backend().describe()}
    if name is None or (isinstance(name, str) and not name.endswith(".engine")):
        entry = _find(search, name, key, bool(latest))
    else:
        path = path_list([name], "name")[0]
        entry = _native.open_entry(to_json(query | {"path": path}))
        # The encoder lies beside it.
        search["cache_layers"] = [os.path.dirname(os.path.dirname(os.path.abspath(path)))]
    facts = json.loads(entry.describe())
    if not _is_generator(facts):
        raise ArgumentError(f"{facts['path']!r} is not the entry that build_generator returned")
    encoder_key = _model_of(facts)["encoder"]
    try:
        encoder = encoder_key and _native.open_entry(to_json(search | {"key": encoder_key}))
    except CacheMissError as error:
        raise CacheMissError(
            f"the generator's encoder is missing: {error}. It is a second entry, so ship a generator by its name."
        ) from None
    return Generator(*open_steps(entry, encoder, chosen), generator_notes(entry)["config"])

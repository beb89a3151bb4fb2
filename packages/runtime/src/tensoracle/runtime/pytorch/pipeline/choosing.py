"""Takes the outermost modules that build, pass their check and are faster than PyTorch; otherwise their children."""

import dataclasses
import functools
import logging
import math
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tensoracle.core import BuildError, SampleCheckError
from tensoracle.runtime.backend.progress import show_step
from tensoracle.runtime.graphs.code_identity import digest_text
from tensoracle.runtime.graphs.torch.identity import describe_tensors
from tensoracle.runtime.graphs.torch.views import View, possible_live_weights
from tensoracle.runtime.pytorch import trials
from tensoracle.runtime.pytorch.call_forms import Calls
from tensoracle.runtime.pytorch.decisions import Decisions
from tensoracle.runtime.pytorch.declarations import Declaration, Seen
from tensoracle.runtime.pytorch.obstacles import hook_in
from tensoracle.runtime.pytorch.pipeline.options import PipelineOptions
from tensoracle.runtime.pytorch.pipeline.recording import MOST_FORMS, Recording
from tensoracle.runtime.pytorch.refusals import is_lasting, is_shortage, reason_for
from tensoracle.runtime.pytorch.serving import ResultLayout, ServingEngine

_log = logging.getLogger("tensoracle")
LEAST_GAIN = 1.05
# An engine's own call takes about half of this.
_LEAST_SECONDS = 100e-6
# A module that was too small or too slow is tried again once its inputs have grown by this factor.
_GROWTH = 2


@dataclass(frozen=True)
class Outcome:
    """For the calls of one form. With no engines, PyTorch answers them."""

    engines: Sequence[ServingEngine] = ()
    gain: float | None = None
    reason: str = ""
    is_too_small: bool = False
    """Then its children are too."""
    may_pass: bool = False
    """The cause, such as a lack of memory, is not the module's. Building its children would only make that worse."""


def _elements(calls: Calls) -> int:
    return max(sum(map(math.prod, shapes)) for shapes in calls.shapes)


def _shape_digests(calls: Calls) -> list[str]:
    return [digest_text(repr(shapes))[:8] for shapes in calls.shapes]


def _weights_digest(module: torch.nn.Module) -> str:
    return digest_text(repr(describe_tensors(module)))


def _likeness(calls: Calls) -> object:
    """Equal for blocks that differ only in their weights' values, as far as one can tell without running them."""
    layers = tuple(type(child) for child in calls.module.modules())
    weights = tuple(
        (name, one.dtype, one.shape, one.device) for name, one in possible_live_weights(calls.module).items()
    )
    return layers, weights, calls.form, frozenset(calls.shapes)


class Chooser:
    """For one round of choosing. `earlier` has the last round's outcomes, whose engines are kept if they still fit."""

    def __init__(
        self,
        recording: Recording,
        decisions: Decisions,
        options: PipelineOptions,
        earlier: Mapping[Calls, Outcome],
        prepare: Callable[[torch.nn.Module], object],
    ) -> None:
        """`prepare` is called with a module before its engines are opened."""
        self._recording, self._decisions, self._options = recording, decisions, options
        self._earlier = dict(earlier)
        self._prepare = prepare
        self.outcomes: dict[Calls, Outcome] = {}
        self._by_likeness: dict[object, dict[str, Any]] = {}

    def choose(self) -> None:
        """Raises only with `strict`."""
        for calls in list(self._recording.outermost):
            self._choose(calls, (), alike=False)
        for calls in list(self._recording.missed):
            served = (outer.module for outer, outcome in self.outcomes.items() if outcome.engines)
            if not any(calls.module in list(module.modules())[1:] for module in served):
                self._choose(calls, (), alike=False)

    def _choose(self, calls: Calls, lengths: Collection[int], *, alike: bool) -> None:
        if calls in self.outcomes:
            return
        outcome = self.outcomes[calls] = self._decide(calls, lengths, alike)
        if outcome.engines or outcome.is_too_small or outcome.may_pass:
            return
        if not calls.knows_inner:
            self._recording.find_inner(calls)
        if calls.form.tensors:
            is_floating = [dtype.is_floating_point for dtype, _, _ in calls.form.tensors]
            lengths = Seen([], is_floating, calls.shapes, lengths).lengths()
        for inner, is_alike in self._inner_of(calls):
            self._choose(inner, lengths, alike=is_alike)

    def _inner_of(self, calls: Calls) -> list[tuple[Calls, bool]]:
        """The calls that it makes, and whether each is of a block that has like ones."""
        # Those may be children of the like layers of `calls`, which have failed too.
        kinds = {type(inner.module) for inner in calls.inner}
        every = (one for known in self._recording.calls.values() for one in known.values())
        counts = Counter(_likeness(one) for one in every if type(one.module) in kinds)
        return [(inner, counts[_likeness(inner)] > 1) for inner in calls.inner]

    def _decide(self, calls: Calls, lengths: Collection[int], alike: bool) -> Outcome:
        name, label = calls.name(), self._options.label_of(calls.path)
        decision: dict[str, Any] | None = None
        try:
            self._refuse_obstacles(calls)
            view = self._options.view_of(calls, alike)
            known = (
                self._decisions.known.get(name),
                self._by_likeness.get(_likeness(calls)) if alike else None,
            )
            decision = next((one for one in known if one and self._holds(one, calls)), None)
            outcome = None if decision is None else self._follow(decision, calls, view, alike)
            if outcome is None or decision is None:
                show_step(f"{self._options.label_of('')}: trying {calls.path or 'it whole'}")
                outcome, decision = self._try(calls, lengths, view, alike)
        # An exporter, or the caller's module, may raise anything.
        except Exception as error:
            if self._options.strict:
                error.add_note(f"compile_pipeline(strict=True) could not give {label} an engine")
                raise
            _log.info("%s is left to PyTorch: %s", label, error)
            is_obstacle = getattr(error, "kind", "") == "obstacle"
            outcome = Outcome(reason=str(error) if is_obstacle else reason_for(error))
            if is_obstacle or not is_lasting(error):
                return dataclasses.replace(outcome, may_pass=is_shortage(error))
            decision = {"reason": outcome.reason}
            if isinstance(error, SampleCheckError):
                decision["weights"] = _weights_digest(calls.module)
        self._decisions.known[name] = decision
        if alike:
            self._by_likeness[_likeness(calls)] = decision
        return outcome

    def _refuse_obstacles(self, calls: Calls) -> None:
        if len(self._recording.calls[calls.module]) > MOST_FORMS:
            why: str | None = "an argument that is not a tensor changes from call to call"
        else:
            why = hook_in(calls.module) if calls.form.tensors else "it is given no tensor"
        if why:
            raise BuildError(why, kind="obstacle")

    def _holds(self, decision: Mapping[str, Any], calls: Calls) -> bool:
        """Whether a decision for other calls of this form is good for these."""
        if "engines" in decision:
            declarations = [Declaration(**own) for own in decision["engines"]]
            pairs = zip(calls.shapes, _shape_digests(calls), strict=True)
            return all(
                digest in decision["shapes"] or any(one.takes(shapes) for one in declarations)
                for shapes, digest in pairs
            )
        if "weights" in decision:
            return bool(decision["weights"] == _weights_digest(calls.module))
        return bool(_elements(calls) < _GROWTH * decision.get("elements", math.inf))

    def _open(
        self, calls: Calls, declaration: Declaration, view: View, results: Sequence[ResultLayout], alike: bool
    ) -> ServingEngine:
        for engine in self._earlier.get(calls, Outcome()).engines:
            if (engine.declaration, engine.view) == (declaration, view) and engine.is_current():
                return engine
        self._prepare(calls.module)
        return ServingEngine(calls, declaration, view, results, self._options.settings, shares_memory=alike)

    def _follow(self, decision: Mapping[str, Any], calls: Calls, view: View, alike: bool) -> Outcome | None:
        """None if its engines no longer open, as after an edit of the module."""
        if "engines" not in decision:
            return Outcome((), decision.get("gain"), decision["reason"], decision.get("is_too_small", False))
        try:
            declarations = (Declaration(**own) for own in decision["engines"])
            engines = [self._open(calls, one, view, decision["results"], alike) for one in declarations]
        except Exception as error:
            if not is_lasting(error):
                raise
            return None
        return Outcome(engines, decision["gain"])

    def _try(
        self, calls: Calls, lengths: Collection[int], view: View, alike: bool
    ) -> tuple[Outcome, dict[str, Any]]:
        options = self._options
        seen = trials.seen_in(calls, lengths, options.dims_of(calls.path))
        found = trials.time_in_pytorch(calls, options.device)
        if found.seconds < _LEAST_SECONDS and not options.strict:
            outcome = Outcome(reason="it is too quick to gain from an engine", is_too_small=True)
            return outcome, {"reason": outcome.reason, "is_too_small": True, "elements": _elements(calls)}
        if not options.strict and any("int" in dtype for dtype, _ in found.results):
            trials.refuse_near_ties(calls, options.settings.rewrites.dtype)
        open_one = functools.partial(self._open, calls, view=view, results=found.results, alike=alike)
        earlier = [engine.declaration for engine in self._earlier.get(calls, Outcome()).engines]
        engines = trials.open_engines(calls, seen, found, open_one, earlier)
        gain = round(trials.time_engines(calls, engines, found, options.device), 2)
        if gain < LEAST_GAIN and not options.strict:
            outcome = Outcome(gain=gain, reason="its engine is no faster")
            return outcome, {"reason": outcome.reason, "gain": gain, "elements": _elements(calls)}
        declared = [dataclasses.asdict(engine.declaration) for engine in engines]
        decision = {
            "engines": declared,
            "shares_plan": alike,
            "gain": gain,
            "results": found.results,
            "shapes": _shape_digests(calls),
        }
        return Outcome(engines, gain), decision

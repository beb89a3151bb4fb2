"""One piece of a compiled graph, which gets its engines when it is first called."""

import dataclasses
import functools
import logging
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from tensoracle.core import ArgumentError, SampleCheckError
from tensoracle.runtime.graphs.code_identity import digest_text, library_version
from tensoracle.runtime.graphs.torch.bound_weights import can_be_live
from tensoracle.runtime.graphs.torch.views import View
from tensoracle.runtime.pytorch import trials
from tensoracle.runtime.pytorch.call_forms import Calls, Form, call_shapes
from tensoracle.runtime.pytorch.decisions import Decisions
from tensoracle.runtime.pytorch.declarations import CallShapes, Declaration, Declarer, fixed_at
from tensoracle.runtime.pytorch.dynamo.culprits import find_culprits
from tensoracle.runtime.pytorch.dynamo.cutting import Analysis, Region, cut
from tensoracle.runtime.pytorch.dynamo.piece_module import Piece, PieceCode
from tensoracle.runtime.pytorch.gradients import is_in_forward_mode
from tensoracle.runtime.pytorch.methods import is_being_traced
from tensoracle.runtime.pytorch.module_engine import is_capturing
from tensoracle.runtime.pytorch.refusals import is_lasting, may_depend_on_sizes, reason_for
from tensoracle.runtime.pytorch.serving import Declined, ServingEngine, Settings, Tally, first_that_takes

_log = logging.getLogger("tensoracle")
# As Dynamo's own limit on recompilations. Later calls that would need another engine go to PyTorch.
_MOST_BUILDS = 8
_DATA_PTR = torch.Tensor.data_ptr


@dataclass(frozen=True)
class BackendOptions:
    settings: Settings
    dims: Mapping[str, Any]
    is_live: bool
    strict: bool
    least_size: int


@dataclass
class _ForWeights:
    """Dynamo may call one graph with the weights of several like modules."""

    module: Piece
    identities: tuple[int, ...]
    calls: dict[Form, Calls] = field(default_factory=dict)
    engines: list[ServingEngine] = field(default_factory=list)
    builds: int = 0


class LazyPiece:
    def __init__(
        self, analysis: Analysis, region: Region, options: BackendOptions, excluded: Sequence[str]
    ) -> None:
        # A graph's code calls it by this name.
        self.__name__ = "run_piece"
        self._analysis, self._region, self._options, self._excluded = analysis, region, options, excluded
        self._code = PieceCode(analysis, region)
        self._count = len(self._code.weight_names)
        self._replacement: Callable[..., Any] | None = None
        self._by_weights: dict[tuple[int, ...], _ForWeights] = {}
        self._key_of = id if options.settings.frozen else _DATA_PTR
        self._usual: tuple[tuple[int, ...], ServingEngine] | None = None
        """If Dynamo's guards leave only the weights to vary, and one set of those has been seen: it, and its engine."""
        self._lock = threading.RLock()
        self.tally = Tally(f"{options.settings.options['name']}'s piece of {len(region.nodes)} operators")

    @functools.cached_property
    def _in_pytorch(self) -> Callable[..., Any]:
        function: Callable[..., Any] = cut(self._analysis, self._region, (), 0, None).forward
        return function

    def _for_weights(self, key: tuple[int, ...], weights: Sequence[torch.Tensor]) -> _ForWeights:
        if (found := self._by_weights.get(key)) is not None:
            return found
        with self._lock, torch.inference_mode(False):
            identities, self._usual = tuple(map(id, weights)), None
            # The same weights at other addresses.
            for earlier in [own for own, found in self._by_weights.items() if found.identities == identities]:
                self._by_weights.pop(earlier, None)
            for weight in weights:
                weakref.finalize(weight, _forget, weakref.ref(self), key).atexit = False
            module = Piece(self._code.code, self._code.weight_names, weights)
            return self._by_weights.setdefault(key, _ForWeights(module, identities))

    def _serve(self, key: tuple[int, ...], own: _ForWeights, args: tuple[Any, ...]) -> Any:
        engine, inputs = first_that_takes(own.engines, args, {})
        with torch.no_grad():
            result = engine.run(inputs, args, {})
        if self._code.is_static and len(self._by_weights) == 1 and not engine.engine.layout.written:
            self._usual = key, engine
        return result

    def __call__(self, *arguments: Any) -> Any:
        if self._replacement is not None:
            return self._replacement(*arguments)
        if is_being_traced() or is_in_forward_mode():
            return self._in_pytorch(*arguments)
        usual, given = self._usual, arguments[self._count :]
        if usual is not None and not is_capturing():
            # The weights are compared while the GPU works. A piece changes nothing, so a wrong guess does no harm.
            try:
                result = usual[1].run(dict(zip(usual[1].names, given, strict=True)), (), {})
            except Declined:
                self._usual = None
            else:
                if tuple(map(self._key_of, arguments[: self._count])) == usual[0]:
                    self.tally.note_engine()
                    return result
        return self._call_after_looking(arguments)

    def _call_after_looking(self, arguments: tuple[Any, ...]) -> Any:
        weights = arguments[: self._count]
        key = tuple(map(self._key_of, weights))
        own, args = self._for_weights(key, weights), self._code.arguments(arguments[self._count :])
        for may_build in (True, False):
            try:
                result = self._serve(key, own, args)
            except Declined as declined:
                is_new = declined.can_be_learnt or declined.kind == "changed"
                if not (may_build and is_new and own.builds < _MOST_BUILDS) or is_capturing():
                    self.tally.note_pytorch(declined.reason.partition("; update()")[0], declined.kind)
                    break
            else:
                self.tally.note_engine()
                return result
            with self._lock:
                self._learn(own, args, arguments)
            if self._replacement is not None:
                return self._replacement(*arguments)
        return self._in_pytorch(*arguments)

    def _decisions(self, calls: Calls) -> Decisions:
        settings = self._options.settings
        weights = [(one.dtype, one.shape) for one in calls.module.parameters()]
        static = None if self._code.axes else next(iter(calls.shapes))
        own = (self._options.dims, self._options.is_live, self._options.strict)
        facts = {
            "piece": digest_text(repr((self._code.code.text, weights, calls.form.digest(), static))),
            "options": digest_text(repr((settings.deciding(), own))),
            "torch": library_version("torch"),
        }
        return Decisions(facts, settings.options)

    def _learn(self, own: _ForWeights, args: tuple[Any, ...], arguments: Sequence[Any]) -> None:
        """Gives `own` an engine for this call; or else cuts the piece around the operators that do not build."""
        own.builds += 1
        own.engines = [engine for engine in own.engines if engine.engine.captured or engine.is_current()]
        form, tensors = Form.of(args, {})
        calls = own.calls.setdefault(form, Calls(own.module, self.tally.label, form))
        calls.examples.clear()
        calls.note(tensors)
        decisions = self._decisions(calls)
        known = decisions.known
        try:
            if "reason" not in known:
                with trials.same_random_numbers(self._analysis.device.index):
                    own.engines.insert(0, self._open(calls, call_shapes(tensors), known))
        # An exporter may raise anything.
        except Exception as error:
            if self._options.strict:
                raise
            _log.info("%s has no engine: %s", self.tally.label, error)
            if own.engines or not is_lasting(error) or isinstance(error, SampleCheckError | ArgumentError):
                _log.warning("PyTorch answers calls of %s, since %s", self.tally.label, reason_for(error))
                own.builds = _MOST_BUILDS
                return
            culprits = find_culprits(self._analysis, self._region, arguments, self._options.settings)
            known |= {"reason": reason_for(error), "culprits": culprits}
        finally:
            calls.examples.clear()
        decisions.save()
        if "reason" in known:
            self._cut_around(known["culprits"], known["reason"])

    def _cut_around(self, culprits: Sequence[str], reason: str) -> None:
        self._by_weights.clear()
        if culprits:
            _log.warning("PyTorch runs %s, which no engine can", ", ".join(culprits))
            self._replacement = with_pieces(
                self._analysis, self._region, self._options, [*self._excluded, *culprits]
            )
        else:
            _log.warning("PyTorch runs %s, since %s", self.tally.label, reason)
            self._replacement = self._in_pytorch

    def _open(self, calls: Calls, shapes: CallShapes, known: dict[str, Any]) -> ServingEngine:
        """`known` has the sizes that an earlier process came to, and gains new ones."""
        options, found = self._options, trials.run_once(calls, shapes)
        view = View(
            ("*",) if options.is_live and can_be_live(self._analysis.device) else (), forward_only=True
        )
        open_one = functools.partial(
            ServingEngine,
            calls,
            view=view,
            results=found.results,
            settings=options.settings,
            shares_memory=options.is_live,
        )
        fixed = fixed_at(shapes)
        if not self._code.axes or known.get("is_fixed"):
            return open_one(fixed)
        declaration = Declaration(**known["declaration"]) if "declaration" in known else None
        if declaration is None or not all(map(declaration.takes, calls.shapes)):
            seen = dataclasses.replace(
                trials.seen_in(calls, (), options.dims), output_elements=found.output_elements
            )
            answers = functools.partial(trials.answers, calls)
            declaration = Declarer(seen, self._code.axes, answers, self._code.formulas).with_room()
        if not declaration.takes(shapes):
            return open_one(fixed)
        try:
            engine = open_one(declaration)
        except Exception as error:
            if not is_lasting(error) or not may_depend_on_sizes(error):
                raise
            _log.info("%s is tried at fixed sizes: %s", self.tally.label, error)
            engine, known["is_fixed"] = open_one(fixed), True
        else:
            known["declaration"] = dataclasses.asdict(declaration)
        return engine


def _forget(piece: "weakref.ref[LazyPiece]", key: tuple[int, ...]) -> None:
    if (alive := piece()) is not None:
        alive._by_weights.pop(key, None)
        alive._usual = None


def with_pieces(
    analysis: Analysis, region: Region, options: BackendOptions, excluded: Sequence[str]
) -> Callable[..., Any]:
    """`region` as a function whose runs of operators are pieces."""
    graph = cut(
        analysis,
        region,
        excluded,
        options.least_size,
        lambda own: LazyPiece(analysis, own, options, excluded),
    )
    function: Callable[..., Any] = graph.forward
    return function

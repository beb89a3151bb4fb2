"""What `compile_pipeline` does, and what it returns."""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, Self

import torch

from tensoracle.core import ArgumentError, BuildError, NoGpuError, StateError, TensoracleError, describe_gpu
from tensoracle.runtime.backend.library import active_backend
from tensoracle.runtime.graphs.code_identity import digest_text
from tensoracle.runtime.graphs.onnx.rewrites import Rewrites
from tensoracle.runtime.graphs.torch.identity import describe_classes
from tensoracle.runtime.graphs.torch.replica import StandIn, start_libraries
from tensoracle.runtime.pytorch.call_forms import Calls
from tensoracle.runtime.pytorch.decisions import Decisions
from tensoracle.runtime.pytorch.pipeline.choosing import Chooser, Outcome
from tensoracle.runtime.pytorch.pipeline.finding import find_modules
from tensoracle.runtime.pytorch.pipeline.generating import GeneratingModule
from tensoracle.runtime.pytorch.pipeline.known_engines import KnownEngines
from tensoracle.runtime.pytorch.pipeline.options import PipelineOptions
from tensoracle.runtime.pytorch.pipeline.recording import Recording
from tensoracle.runtime.pytorch.pipeline.report import ModuleReport, format_reports, report_of
from tensoracle.runtime.pytorch.pipeline.sites import Site
from tensoracle.runtime.pytorch.serving import Settings
from tensoracle.runtime.pytorch.trials import same_random_numbers
from tensoracle.runtime.resolving import loading

_log = logging.getLogger("tensoracle")


class CompiledPipeline:
    """What `compile_pipeline` has done to its target. Printing it gives a table.

    The target keeps its engines until `undo`, even if this is dropped.
    """

    def __init__(self, target: Any, recording: Recording, options: PipelineOptions) -> None:
        self._target, self._recording, self._options = target, recording, options
        self._outcomes: dict[Calls, Outcome] = {}
        self._sites: dict[torch.nn.Module, Site] = {}
        self._generating: list[GeneratingModule] = []
        self._lock, self._is_undone = threading.RLock(), False
        self._final: tuple[ModuleReport, ...] = ()

    def _decisions(self) -> Decisions | None:
        """None if there is no GPU, which raises NoGpuError with `strict`."""
        options = self._options
        try:
            gpu = describe_gpu(options.device)["kind"]["name"]
        except NoGpuError as error:
            if options.strict:
                raise
            _log.warning("%s stays with PyTorch, since %s", options.label_of(""), error)
            return None
        modules = self._recording.modules
        inner = {child for module in modules.values() for child in module.children()}
        classes = {path: describe_classes(own) for path, own in modules.items() if own not in inner}
        facts = {
            "modules": {path or "(top)": digest_text(repr(own)) for path, own in classes.items()},
            "options": self._options.identify(),
            "gpu": gpu,
        }
        return Decisions(facts, self._options.settings.options)

    def _record(self, run: Callable[[Any], object], decisions: Decisions | None) -> KnownEngines:
        recording, options = self._recording, self._options
        known = KnownEngines(decisions.known if decisions else {}, options)
        recording.answer = known.answer
        with contextlib.closing(known.expected), recording.watching() as recorders:
            run(self._target)
            with known.swapping_stand_ins(self._site_of):
                recorders.close()
        recording.answer = None
        self._outcomes = {calls: Outcome(engines) for calls, engines in known.opened.items()}
        self._generating = [
            GeneratingModule(module, recording.path_of(module), calls, options)
            for module, calls in recording.generations.items()
        ]
        return known

    def _choose(self, decisions: Decisions | None, known: KnownEngines | None) -> dict[Calls, Outcome]:
        options = self._options
        if decisions is None:
            for generating in self._generating:
                generating.reason = "there is no GPU"
            return dict.fromkeys(self._recording.outermost, Outcome(reason="there is no GPU"))
        with same_random_numbers(options.device):
            chooser = Chooser(self._recording, decisions, options, self._outcomes, self._site_of)
            try:
                for generating in self._generating:
                    generating.decide(decisions)
                chooser.choose()
                if known is not None:
                    known.expect_next_time(
                        one for outcome in chooser.outcomes.values() for one in outcome.engines
                    )
            finally:
                decisions.save()
        return chooser.outcomes

    def _site_of(self, module: torch.nn.Module) -> Site:
        """Call it before opening the module's engines, since a module that gains an attribute is examined again."""
        if module not in self._sites:
            label = self._options.label_of(self._recording.path_of(module))
            self._sites[module] = Site(module, label, self._recording.note_missed)
        return self._sites[module]

    def _take_up(self, decisions: Decisions | None, known: KnownEngines | None = None) -> None:
        recording = self._recording
        for module in recording.unrecorded:
            self._site_of(module)
        outcomes = self._choose(decisions, known)
        by_module: dict[torch.nn.Module, list[Outcome]] = {module: [] for module in self._sites}
        for calls, outcome in outcomes.items():
            if not outcome.is_too_small or calls in recording.outermost:
                by_module.setdefault(calls.module, []).append(outcome)
        for module, own in by_module.items():
            engines = [engine for outcome in own for engine in outcome.engines]
            self._site_of(module).serve_with(engines, learns=not own and module in recording.unrecorded)
            if not own and module not in recording.unrecorded:
                self._sites.pop(module).close()
        self._outcomes = outcomes
        recording.keep_only(outcomes)

    def update(self) -> None:
        """Takes up new weights, hooks and other changes, and the calls that PyTorch has had to answer.

        Calls on other threads go on meanwhile. Raises StateError after `undo`, and with `strict` what
        `compile_pipeline` raises; the earlier engines stay then.
        """
        with self._lock:
            if self._is_undone:
                raise StateError("this pipeline has been undone; call compile_pipeline again", kind="closed")
            for engine in (engine for site in self._sites.values() for engine in site.engines):
                engine.engine.watch.doubt()
            self._recording.follow(find_modules(self._target))
            self._take_up(self._decisions())

    def undo(self) -> None:
        """Gives every module its own `forward` back, and frees the engines. Undoing again does nothing."""
        with self._lock:
            self._final, self._is_undone = self.modules, True
            for generating in self._generating:
                generating.close()
            for site in self._sites.values():
                site.close()
            self._options.settings.activations.clear()
            self._sites, self._generating, self._outcomes = {}, [], {}
            self._target, self._recording = None, Recording({})

    def _reports(self) -> Iterator[ModuleReport]:
        counted: set[int] = set()
        for generating in self._generating:
            engines = tuple(generating.compiled.engines if generating.compiled else ())
            reason = generating.reason or generating.sizes()
            report = report_of(generating.tally, engines, reason, generating.gain, counted)
            yield replace(report, gpu_bytes=report.gpu_bytes + generating.gpu_bytes())
        by_module: dict[torch.nn.Module, list[Outcome]] = {}
        for calls, outcome in self._outcomes.items():
            by_module.setdefault(calls.module, []).append(outcome)
        for module in (module for module in self._recording.modules.values() if module in self._sites):
            site, outcomes = self._sites[module], by_module.get(module, [])
            words = [engine.describe() for engine in site.engines] + [
                one.reason for one in outcomes if one.reason
            ]
            reason = "; ".join(dict.fromkeys(words)) or self._recording.unrecorded.get(module, "")
            gain = next((one.gain for one in sorted(outcomes, key=lambda one: not one.engines)), None)
            engines = tuple(engine.engine.engine for engine in site.engines)
            yield report_of(site.tally, engines, reason, gain, counted)

    @property
    def modules(self) -> tuple[ModuleReport, ...]:
        """The rows of the table, with one for each like block. After `undo`, as they were then."""
        with self._lock:
            return self._final if self._is_undone else tuple(self._reports())

    def warm_up(self) -> None:
        """Compiles and captures every bucket for this thread, so that no call waits for that."""
        for site in list(self._sites.values()):
            for engine in site.engines:
                engine.engine.engine.warm_up()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()

    def __repr__(self) -> str:
        return format_reports(self.modules) + "\n(undone)" * self._is_undone


def _start_libraries(modules: Mapping[str, torch.nn.Module]) -> None:
    """Has other threads load TensorRT, cuBLAS and cuDNN while this one reads the decisions."""

    def load_backend() -> None:
        # A failure shows again when it is needed.
        with contextlib.suppress(TensoracleError):
            active_backend()

    threading.Thread(target=load_backend, name="tensoracle-backend-start").start()
    start_libraries(torch.nn.ModuleList(modules.values()))


def _refuse_twice(modules: Mapping[str, torch.nn.Module]) -> None:
    for path, module in modules.items():
        if any(isinstance(vars(module).get(name), StandIn) for name in ("forward", "generate")):
            raise ArgumentError(
                f"{repr(path) if path else 'the target'} is part of a compiled pipeline already; call update() on "
                "that, or undo() first"
            )


def _refuse_unrecorded(target: Any, recording: Recording, options: PipelineOptions) -> None:
    if not (recording.outermost or recording.generations or recording.unrecorded):
        raise ArgumentError(f"run called none of the modules that the {type(target).__name__} holds")
    for module, why in recording.unrecorded.items() if options.strict else ():
        if module not in recording.calls:
            raise BuildError(f"{options.label_of(recording.path_of(module))} cannot have an engine: {why}")


def record_and_compile(
    target: Any,
    run: Callable[[Any], object],
    rewrites: Rewrites,
    dims: Mapping[str, Any],
    live_weights: tuple[str, ...],
    strict: bool,
    options: Mapping[str, Any],
) -> CompiledPipeline:
    modules = find_modules(target)
    if not modules:
        raise ArgumentError(
            f"the target, a {type(target).__name__}, holds no torch.nn.Module that is not compiled already; give the "
            "object that has the modules among its attributes, or a list of them"
        )
    _refuse_twice(modules)
    weights = (weight for module in modules.values() for weight in module.parameters(recurse=False))
    on_gpu = next((weight.device.index for weight in weights if weight.is_cuda), options.get("device"))
    settings = Settings(rewrites, {"name": type(target).__name__, **options})
    parsed = PipelineOptions(settings, dims, live_weights, strict, loading.start_cuda(on_gpu))
    parsed.check(modules)

    _start_libraries(modules)
    recording = Recording(modules)
    compiled = CompiledPipeline(target, recording, parsed)
    try:
        decisions = compiled._decisions()
        known = compiled._record(run, decisions)
        _refuse_unrecorded(target, recording, parsed)
        compiled._take_up(decisions, known)
    except BaseException:
        compiled.undo()
        raise
    return compiled

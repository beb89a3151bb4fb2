"""The engines that an earlier process chose, opened while `run` works so that they answer it.

PyTorch's first call of a module loads its kernels, which takes about as long as opening an engine. This spares it.
The entries that the earlier process used start loading at once, side by side.
"""

import contextlib
import dataclasses
import gc
import logging
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from tensoracle.runtime.graphs.torch.in_fp32 import plain_inference
from tensoracle.runtime.pytorch.call_forms import Calls
from tensoracle.runtime.pytorch.declarations import Declaration
from tensoracle.runtime.pytorch.module_engine import is_capturing
from tensoracle.runtime.pytorch.obstacles import CallGuard
from tensoracle.runtime.pytorch.pipeline.options import PipelineOptions
from tensoracle.runtime.pytorch.serving import Declined, ServingEngine, first_that_takes
from tensoracle.runtime.pytorch.trials import same_random_numbers
from tensoracle.runtime.resolving.expected import ExpectedEngines

_log = logging.getLogger("tensoracle")
# Among the decisions, whose other names end in a digest.
_EXPECTED = "expected entries"


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """An open makes enough short-lived objects to set off a full collection, which walks every imported library."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class KnownEngines:
    def __init__(self, decisions: dict[str, Any], options: PipelineOptions) -> None:
        self._decisions, self._options = decisions, options
        self.opened: dict[Calls, list[ServingEngine]] = {}
        """Empty for calls whose engines did not open. Those are tried again afterwards, and built or explained."""
        self._lock = threading.Lock()
        self._saw_capture = False
        self.expected = ExpectedEngines(
            decisions.get(_EXPECTED, ()), options.settings.options, options.device
        )

    def _open(self, calls: Calls, decision: dict[str, Any]) -> list[ServingEngine]:
        settings, alike = self._options.settings, decision["shares_plan"]
        hits_only = dataclasses.replace(settings, options={**settings.options, "no_build": True})
        try:
            with _without_garbage_collection(), plain_inference(), same_random_numbers(self._options.device):
                view = self._options.view_of(calls, alike)
                return [
                    ServingEngine(
                        calls,
                        Declaration(**own),
                        view,
                        decision["results"],
                        hits_only,
                        shares_memory=alike,
                        expected=self.expected,
                    )
                    for own in decision["engines"]
                ]
        # The module is the caller's code.
        except Exception as error:
            _log.debug("PyTorch answers %r while it is recorded: %s", calls.path, error)
            return []

    def answer(self, calls: Calls, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Raises Declined, and leaves the arguments unchanged then."""
        decision = self._decisions.get(calls.name(), {})
        capturing = is_capturing()
        self._saw_capture |= capturing
        if "engines" not in decision or self.opened.get(calls) == [] or capturing:
            raise Declined("none", "it has no engine")
        guard = CallGuard(calls.module)
        if obstacle := guard.obstacle(()):
            raise Declined(obstacle, obstacle)
        with self._lock:
            if calls not in self.opened:
                self.opened[calls] = self._open(calls, decision)
        engine, inputs = first_that_takes(self.opened[calls], args, kwargs)
        if obstacle := guard.obstacle(inputs.values()):
            raise Declined(obstacle, obstacle)
        return engine.run(inputs, args, kwargs)

    def expect_next_time(self, engines: Iterable[ServingEngine]) -> None:
        """Notes their keys among the decisions.

        Unless one was just built, keys are only dropped, so that two programs which share the decisions do not keep
        rewriting them. A load on another thread could break the capture of a CUDA graph.
        """
        entries = [one.engine.engine.entry for one in engines if not one.view.live_weights]
        keys = [] if self._saw_capture else list(dict.fromkeys(entry.key for entry in entries))
        if _EXPECTED in self._decisions and not any(entry.built for entry in entries):
            keys = [key for key in self._decisions[_EXPECTED] if key in keys]
        if keys or _EXPECTED in self._decisions:
            self._decisions[_EXPECTED] = keys

    @contextlib.contextmanager
    def swapping_stand_ins(self, prepare: Callable[[torch.nn.Module], object]) -> Iterator[None]:
        """For taking the recorders away, after which `prepare` is called with each module that has an engine."""
        with _without_garbage_collection(), contextlib.ExitStack() as stack:
            for engines in self.opened.values():
                for engine in engines:
                    stack.enter_context(engine.engine.watch.overlooking())
            yield
            for calls, engines in self.opened.items():
                if engines:
                    prepare(calls.module)

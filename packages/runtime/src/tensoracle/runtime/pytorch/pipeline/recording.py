"""Which modules a run calls, from where, and with what."""

import contextlib
import threading
from collections.abc import Callable, Mapping
from typing import Any

import torch

from tensoracle.core import ArgumentError
from tensoracle.runtime.graphs.torch.in_fp32 import plain_inference
from tensoracle.runtime.graphs.torch.replica import replicate
from tensoracle.runtime.pytorch.call_forms import Arguments, Calls, Form
from tensoracle.runtime.pytorch.methods import MethodStandIn, is_being_traced
from tensoracle.runtime.pytorch.serving import Declined
from tensoracle.runtime.pytorch.timing import autocast_as

MOST_FORMS = 4
"""A module that is called in more ways than this has an argument that changes, such as a step number."""
# Once a call has recurred so often, what it does inside is known.
_ENOUGH = 8
# Examples beyond these bytes wait on the host.
_MOST_ON_GPU = 1 << 30


def _is_one_operator(module: torch.nn.Module) -> bool:
    """An engine cannot beat one of PyTorch's own layers by enough to pay for its call."""
    return type(module).__module__.startswith("torch.nn.") and not module._modules


def _generates(module: torch.nn.Module) -> bool:
    """Whether it has transformers' `generate`."""
    return any(kind.__name__ == "GenerationMixin" for kind in type(module).__mro__)


class _Place(threading.local):
    caller: Calls | None = None
    is_muted = False


class _ForwardRecorder(MethodStandIn):
    def __init__(self, called: torch.nn.Module, module: torch.nn.Module, recording: "Recording") -> None:
        """`called` is `module`, or its replica."""
        super().__init__(called)
        self._recorded, self._recording = module, recording

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        place = self._recording.place
        if place.is_muted or is_being_traced():
            return self.original(*args, **kwargs)
        caller = place.caller
        calls, count = self._recording.note(self._recorded, args, kwargs, caller, self.module.training)
        if calls is not None and self._recording.answer is not None:
            with contextlib.suppress(Declined):
                result = self._recording.answer(calls, args, kwargs)
                calls.knows_inner = False
                return result
        place.caller, place.is_muted = calls or caller, count > _ENOUGH
        try:
            return self.original(*args, **kwargs)
        finally:
            place.caller, place.is_muted = caller, False


class _GenerateRecorder(MethodStandIn):
    def __init__(self, module: torch.nn.Module, recording: "Recording") -> None:
        super().__init__(module, "generate")
        self._recording = recording

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        place = self._recording.place
        if place.is_muted:
            return self.original(*args, **kwargs)
        self._recording.generations.setdefault(self.module, []).append((args, dict(kwargs)))
        place.is_muted = True
        try:
            return self.original(*args, **kwargs)
        finally:
            place.is_muted = False


class Recording:
    def __init__(self, modules: Mapping[str, torch.nn.Module]) -> None:
        self.modules = dict(modules)
        self.calls: dict[torch.nn.Module, dict[Form, Calls]] = {}
        self.outermost: dict[Calls, None] = {}
        """The calls that no recorded module made, in order."""
        self.missed: dict[Calls, None] = {}
        """Those that PyTorch has had to answer since."""
        self.unrecorded: dict[torch.nn.Module, str] = {}
        """Why some calls of a module could not be recorded."""
        self.generations: dict[torch.nn.Module, list[Arguments]] = {}
        """The calls of transformers' `generate`. What they call is not recorded."""
        self.answer: Callable[[Calls, tuple[Any, ...], dict[str, Any]], Any] | None = None
        """It is offered each recorded call before the module, and may raise Declined."""
        self.place, self._bytes, self._lock = _Place(), 0, threading.Lock()

    def follow(self, modules: Mapping[str, torch.nn.Module]) -> None:
        """Takes the modules that the target holds now, and forgets the calls of others."""
        with self._lock:
            self.modules, held = dict(modules), set(modules.values())
            self.calls = {module: known for module, known in self.calls.items() if module in held}
            self.unrecorded = {module: why for module, why in self.unrecorded.items() if module in held}
            self.outermost = {calls: None for calls in self.outermost if calls.module in held}
            self.missed = {calls: None for calls in self.missed if calls.module in held}
            for calls in (calls for known in self.calls.values() for calls in known.values()):
                if not held.issuperset(inner.module for inner in calls.inner):
                    calls.inner, calls.knows_inner = {}, False

    def path_of(self, module: torch.nn.Module) -> str:
        return next((path for path, own in self.modules.items() if own is module), "")

    def _calls_of(self, module: torch.nn.Module, form: Form) -> Calls | None:
        known = self.calls.setdefault(module, {})
        if form not in known and len(known) <= MOST_FORMS:
            known[form] = Calls(module, self.path_of(module), form)
        return known.get(form)

    def note(
        self, module: torch.nn.Module, args: Any, kwargs: Any, caller: Calls | None, training: bool
    ) -> tuple[Calls | None, int]:
        """The calls that this is one of, if it could be recorded, and how often its shapes have been seen."""
        try:
            form, tensors = Form.of(args, kwargs)
        except ArgumentError:
            self.unrecorded[module] = "its arguments contain themselves"
            return None, 0
        if training:
            if caller is None:
                self.unrecorded[module] = "it ran in training mode; call .eval()"
            return None, 0
        with self._lock:
            calls = self._calls_of(module, form)
            if calls is None:
                return None, 0
            if not calls.examples:
                self._bytes += sum(tensor.nbytes for tensor in tensors if tensor.is_cuda)
            (self.outermost if caller is None else caller.inner)[calls] = None
            return calls, calls.note(tensors, on_host=self._bytes > _MOST_ON_GPU)

    def note_missed(self, module: torch.nn.Module, args: Any, kwargs: Any) -> None:
        with contextlib.suppress(ArgumentError), self._lock:
            form, tensors = Form.of(args, kwargs)
            # A stray argument must not cost the module the engines that it has.
            known = self.calls.get(module, {})
            if (form in known or len(known) < MOST_FORMS) and (calls := self._calls_of(module, form)):
                calls.note(tensors, most_examples=MOST_FORMS)
                calls.knows_inner = False
                self.missed[calls] = None

    def watching(self) -> contextlib.ExitStack:
        """Records the calls of every thread, until the result is closed."""
        inner = {child for module in self.modules.values() for child in module.children()}
        with contextlib.ExitStack() as stack:
            for module in self.modules.values():
                if module not in inner or not _is_one_operator(module):
                    stack.callback(_ForwardRecorder(module, module, self).remove)
                if _generates(module):
                    stack.callback(_GenerateRecorder(module, self).remove)
            return stack.pop_all()

    def find_inner(self, calls: Calls) -> None:
        """Runs the examples of `calls` again, on a replica, and records what they call."""
        with plain_inference():
            replica = replicate(calls.module)
        for called, module in zip(list(replica.modules())[1:], list(calls.module.modules())[1:], strict=True):
            if not _is_one_operator(module) and module in self.modules.values():
                _ForwardRecorder(called, module, self)
        self.place.caller = calls
        try:
            for example in range(len(calls.examples)):
                args, kwargs = calls.arguments(calls.tensors(example))
                # The module is the caller's code, and a call that was missed may be one that it refuses too.
                with contextlib.suppress(Exception), plain_inference(), autocast_as(calls.form):
                    replica.forward(*args, **kwargs)
        finally:
            self.place.caller = None
        calls.knows_inner = True

    def keep_only(self, wanted: Mapping[Calls, object]) -> None:
        """Lets go of the other calls' examples, and moves those of `wanted` to the host."""
        with self._lock:
            for known in self.calls.values():
                for form, calls in list(known.items()):
                    if calls not in wanted and calls not in self.missed:
                        del known[form]
            for calls in wanted:
                calls.move_to_host()
                if not calls.inner.keys() <= wanted.keys():
                    calls.inner, calls.knows_inner = {}, False
            self._bytes = 0

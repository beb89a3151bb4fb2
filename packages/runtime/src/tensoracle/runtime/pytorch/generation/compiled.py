"""A model's `generate`, served by its steps wherever they can serve it."""

import threading
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import torch

from tensoracle.core import BuildError
from tensoracle.runtime.backend.live_inputs import LIVE_PREFIX
from tensoracle.runtime.graphs.onnx.rewrites import AUTO
from tensoracle.runtime.pytorch.call_forms import Arguments
from tensoracle.runtime.pytorch.generation import buffers
from tensoracle.runtime.pytorch.generation.building import Resolved, resolve_generator
from tensoracle.runtime.pytorch.generation.needs import Needs
from tensoracle.runtime.pytorch.generation.served_call import ServedCall
from tensoracle.runtime.pytorch.methods import MethodStandIn, is_being_traced
from tensoracle.runtime.pytorch.obstacles import CallGuard, hook_in
from tensoracle.runtime.running.engine import Engine

# A pipeline gives these to all its modules. The steps have one form, and always sum in fp32.
_FOR_OTHER_MODULES = ("accumulate", "tune", "refittable")


def _places_of(model: torch.nn.Module, inputs: Container[str]) -> dict[str, object]:
    """Where those of its weights are that the steps read."""
    named = ((LIVE_PREFIX + name, weight) for name, weight in model.named_parameters(remove_duplicate=False))
    return {name: (weight.data_ptr(), weight.stride()) for name, weight in named if name in inputs}


class _Opened:
    """The steps of the model as it was at one time."""

    def __init__(self, resolved: Resolved, device: int | None) -> None:
        subject = resolved.subject
        self.steps, self.sampler = resolved.open(device)
        self.buffers = buffers.Buffers(self.steps, self.sampler)
        self._guard, self.watch = CallGuard(subject.model), subject.watch(resolved.steps)
        self._model, self._live = subject.model, self.watch.live
        self._places = _places_of(subject.model, subject.live_weights())
        resolved.push()

    def change(self) -> str | None:
        if change := self.watch.change():
            return f"it has changed: {change}"
        if self.watch.live is not self._live:
            live, places = self.watch.live, _places_of(self._model, self._places)
            if moved := [name for name, place in self._places.items() if places.get(name) != place]:
                return f"its weight {moved[0].removeprefix(LIVE_PREFIX)!r} has moved"
            self._live = live
        return None

    def obstacle(self) -> str | None:
        with torch.no_grad():
            return self._guard.obstacle(()) or self.change()


class _Generate(MethodStandIn):
    def __init__(self, model: torch.nn.Module, serve: Callable[..., Any]) -> None:
        super().__init__(model, "generate")
        self._serve = serve

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._serve(args, kwargs)


class CompiledGeneration:
    """It replaces the model's `generate` until `undo`. Threads take turns."""

    def __init__(
        self,
        module: torch.nn.Module,
        calls: Sequence[Arguments],
        *,
        dims: Mapping[str, Any],
        options: Mapping[str, Any],
        note: Callable[[str | None], None],
    ) -> None:
        """`calls` are those of `generate` so far. Each later one is noted: with None, or with why PyTorch ran it.

        Raises BuildError and SampleCheckError for a model that cannot be served.
        """
        self._model, self._dims, self._options, self._note = module, dims, options, note
        if (
            "generate" in vars(module)
            and getattr(module.generate, "__func__", None) is not type(module).generate
        ):
            raise BuildError("its generate has been replaced by other code", kind="replaced")
        self._lock, self._is_busy = threading.RLock(), False
        self._needs = Needs(module)
        for args, kwargs in calls:
            self._needs.add_call(args, kwargs)
        self._opened: _Opened | None = None
        # First, since a model that gains an attribute is examined again.
        self._generate = _Generate(module, self._serve)
        try:
            self._opened = self._open()
        except BaseException:
            self._generate.remove()
            raise

    @property
    def engines(self) -> list[Engine]:
        return [] if self._opened is None else self._opened.steps.engines

    @property
    def buffer_bytes(self) -> int:
        """The GPU memory of the KV cache, and of the loop's other tensors."""
        return 0 if self._opened is None else self._opened.steps.bytes

    def describe(self) -> str:
        if self._opened is None:
            return ""
        sizes = self._opened.steps.layout.sizes
        return f"batch {'+'.join(map(str, sizes.batches))}, up to {sizes.capacity} tokens"

    def _open(self) -> _Opened:
        if why := hook_in(self._model):
            raise BuildError(why, kind="hook")
        options = {name: value for name, value in self._options.items() if name not in _FOR_OTHER_MODULES}
        dtype, keep_fp32 = (
            options.pop("dtype", None),
            [own for own in options.pop("keep_fp32", ()) if own != AUTO],
        )
        dims = self._needs.dims(self._dims)
        resolved = resolve_generator(
            self._model, options | {"dims": dims}, dtype, keep_fp32, self._needs.example, in_pipeline=True
        )
        opened, self._opened_dims = _Opened(resolved, options.get("device")), dims
        return opened

    def _serve(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        why = None
        if not is_being_traced():
            with self._lock:
                if (opened := self._opened) is not None:
                    why = "it is called from within its own call" if self._is_busy else opened.obstacle()
                    if why is None:
                        return self._run(opened, args, kwargs)
        if why is not None:
            self._note(why)
        return self._generate.original(*args, **kwargs)

    def _run(self, opened: _Opened, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call, queue = (
            ServedCall(self._model, opened.steps, opened.sampler, opened.buffers),
            opened.steps.queue,
        )
        try:
            self._is_busy = True
            with queue.scope():
                queue.switch_to(buffers.current_stream(queue.device))
                try:
                    result = call.run(args, kwargs)
                finally:
                    # The caller's stream need not outlive the call.
                    queue.switch_to(None)
        finally:
            self._is_busy = False
            if self._opened is not opened:
                opened.steps.close()
        if call.reason:
            self._needs.add_call(args, kwargs)
        self._note(
            call.reason or (None if call.loops else "it decodes with an assistant, or by a loop of its own")
        )
        return result

    def _replace(self, opened: _Opened | None) -> None:
        earlier, self._opened = self._opened, opened
        # A streamer may have called this, and then the call closes them.
        if earlier is not None and not self._is_busy:
            earlier.steps.close()

    def update(self) -> None:
        """Takes up new weights, and makes room for the requests that were too large, unless `dims` says otherwise."""
        with self._lock:
            if self._opened is None:
                return
            self._opened.watch.doubt()
            if self._opened.change() or self._needs.dims(self._dims) != self._opened_dims:
                self._replace(self._open())

    def undo(self) -> None:
        """Gives the model its own `generate` back, and frees the engines."""
        with self._lock:
            self._generate.remove()
            self._replace(None)

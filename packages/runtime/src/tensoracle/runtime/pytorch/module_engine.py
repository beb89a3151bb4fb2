"""One engine for a module as it was at one time, and all that a call of it needs."""

import dataclasses
import threading
from collections.abc import Callable, MutableMapping
from typing import Any

import torch
from torch import Tensor, is_inference_mode_enabled

from tensoracle.core import ArgumentError, StaleGraphError
from tensoracle.runtime.graphs.torch.bound_weights import misplaced
from tensoracle.runtime.graphs.torch.counters import with_numbers
from tensoracle.runtime.graphs.torch.graph import TorchGraph
from tensoracle.runtime.graphs.torch.opening import OpenedModule
from tensoracle.runtime.graphs.torch.structure import rebuild
from tensoracle.runtime.opening.engines import open_graph
from tensoracle.runtime.pytorch.arguments import refuse_shared_memory, update_arguments
from tensoracle.runtime.pytorch.gradients import forbid_gradients
from tensoracle.runtime.resolving import loading
from tensoracle.runtime.resolving.expected import ExpectedEngines
from tensoracle.runtime.running.engine import ActivationMemory, Engine
from tensoracle.runtime.running.execution import Pad


def is_capturing() -> bool:
    return bool(torch.cuda.is_initialized() and torch._C._cuda_isCurrentStreamCapturing())


@dataclasses.dataclass(frozen=True)
class Running:
    """How the engine's calls are made."""

    pad: Pad | None = None
    pad_is_optional: bool = False
    """Whether to do without `pad` where it is not proved right, and not to raise."""
    frozen: bool = False
    activations: MutableMapping[str, ActivationMemory] | None = None
    """By an entry's key, the memory that all engines of that entry share."""


class ModuleEngine:
    """Threads may share it. It keeps the module alive only if it has live weights."""

    def __init__(
        self, graph: TorchGraph, options: Any, running: Running, expected: ExpectedEngines | None = None
    ) -> None:
        self._options, self._running = options, running
        opened = self._open(graph)
        engine, self._entry = open_graph(opened, options, None if expected is None else expected.take)
        self._take(opened, engine)
        self._graph = graph if self._bound else None
        self._following = threading.Lock()
        self.call, self.layout, self.label = opened.call, opened.layout, opened.label
        self._has_counters = opened.has_counters
        self.captured: set[object] = set()
        """What the caller's own CUDA graphs point into."""
        # The engine has float32 for these.
        self._double_inputs = [
            name for name, array in opened.example().inputs.items() if array.dtype == "float64"
        ]
        self._double_outputs = [name for name, dtype in opened.output_dtypes.items() if dtype == "float64"]
        needs_work_first = self._double_inputs or self.layout.written or self._bound is not None
        self._positional = None if needs_work_first else self.call.plain_positions()

    def _open(self, graph: TorchGraph) -> OpenedModule:
        later = self._running.pad is not None or self._running.activations is not None
        return OpenedModule(graph, self._options, stands_in=True, pads_calls=later)

    def _take(self, opened: OpenedModule, engine: Engine) -> None:
        running = self._running
        try:
            if running.activations is not None:
                key = engine.entry.key
                shared = running.activations.get(key) or ActivationMemory(engine)
                engine._activations = running.activations.setdefault(key, shared)
            self.pads = running.pad is not None and self._pad(engine, running.pad)
            self.watch = opened.watch(self._entry)
        except BaseException:
            engine.close()
            raise
        self.engine, self._bound = engine, opened.bound

    def _pad(self, engine: Engine, pad: Pad) -> bool:
        try:
            engine._pad_calls(pad)
        except ArgumentError:
            if not self._running.pad_is_optional:
                raise
            return False
        return True

    def _stale(self, change: str) -> StaleGraphError:
        error = StaleGraphError(
            f"{self.label} has changed since it was compiled: {change}. Call fast.update() on the compiled "
            "module to take that up, or compile it with frozen=True to keep it as it was.",
            kind="module_changed",
        )
        vars(error)["change"] = change
        return error

    def require_unchanged(self, capturing: bool = False) -> None:
        """Raises StaleGraphError, whose `change` says how the module differs."""
        if not self._running.frozen and (change := self.watch.change(capturing=capturing)):
            raise self._stale(change)

    def _follow_weights(self, capturing: bool) -> None:
        """Has the engine read the live weights where they are now. If they have moved, the entry is loaded again."""
        self.require_unchanged(capturing)
        assert self._bound is not None
        assert self._graph is not None
        if self._bound.source is not self.watch.live:
            with self._following:
                live = self.watch.live
                if why := misplaced(live, self._bound.device):
                    raise self._stale(why)
                if self._bound.source is not live and not self._bound.follow(live):
                    opened = self._open(self._graph)
                    opened.adopt(self.watch, self._entry)
                    self._take(opened, loading.load(self._entry, self.engine.device, None, opened))
        self._bound.refresh()

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._positional is not None:
            outputs = self.engine._execution_for_thread()._native.try_module(
                args,
                kwargs,
                self._positional,
                Tensor,
                is_capturing,
                is_inference_mode_enabled(),
                self.require_unchanged,
            )
            if outputs is not None:
                return self._result(self.call.inputs_of(args, kwargs), outputs, args, kwargs)
        return self.run_inputs(self.call.inputs_of(args, kwargs), args, kwargs)

    def run_inputs(
        self,
        inputs: dict[str, Tensor],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        finish: Callable[[dict[str, Tensor]], None] | None = None,
    ) -> Any:
        """`inputs` are the tensors in the arguments, and `finish` may replace outputs.

        If it raises, the arguments are unchanged.
        """
        layout, narrowed, capturing = self.layout, inputs, is_capturing()
        if self._double_inputs:
            narrowed = inputs | {name: inputs[name].detach().float() for name in self._double_inputs}
        if layout.written:
            refuse_shared_memory(layout, inputs)
        if self._bound is not None:
            self._follow_weights(capturing)
        elif capturing:
            self.require_unchanged(capturing)
        execution = self.engine._execution_for_thread()
        if capturing:
            outputs = execution.run({name: one.detach().contiguous() for name, one in narrowed.items()})
            self.captured.add(execution)
        else:
            # Once the GPU is at work, looking at the module delays nothing.
            meanwhile = self.require_unchanged if self._bound is None else None
            outputs = execution._native.run_module(narrowed, is_inference_mode_enabled(), meanwhile)
        return self._result(inputs, outputs, args, kwargs, finish)

    def _result(
        self,
        inputs: dict[str, Tensor],
        outputs: dict[str, Tensor],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        finish: Callable[[dict[str, Tensor]], None] | None = None,
    ) -> Any:
        layout = self.layout
        for name in self._double_outputs:
            outputs[name] = outputs[name].double()
        if finish is not None:
            finish(outputs)
        forbid_gradients(inputs, outputs)
        if layout.written or layout.updated:
            update_arguments(layout, self.call.by_name(args, kwargs), inputs, outputs)
        result = with_numbers(layout.result, inputs) if self._has_counters else layout.result
        return rebuild(result, map(outputs.__getitem__, layout.returned))

    def close(self) -> None:
        self.engine.close()
        self.captured.clear()

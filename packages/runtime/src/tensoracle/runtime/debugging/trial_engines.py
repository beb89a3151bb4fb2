"""Engines that are built, run and removed. They never enter the user's cache."""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tensoracle.core import Weights
from tensoracle.core.scratch import scratch_folder
from tensoracle.runtime.declaring.kernels import Kernels
from tensoracle.runtime.declaring.options import EngineOptions, Profile, Range
from tensoracle.runtime.declaring.request import encode_profiles
from tensoracle.runtime.graphs.protocol import Graph
from tensoracle.runtime.graphs.references import Arrays
from tensoracle.runtime.profiling.measuring import time_call
from tensoracle.runtime.resolving.loading import open_apart
from tensoracle.runtime.running.engine import Engine
from tensoracle.runtime.running.execution import Execution

Define = Callable[[Any, Weights], Sequence[Profile]]
"""Fills in a network, and returns the profiles that were declared for it, if any."""

_TIMED_RUNS = 200
# More take longer to load than to compile.
_MOST_KERNEL_BYTES = 4 << 20
# The options that shape a plan, or that a network needs.
_PASSED_ON = (
    *(
        "weights",
        "plugins",
        "kernels",
        "workspace_limit",
        "optimization_level",
        "tf32",
        "compute_capabilities",
    ),
    *("version_compatible", "hardware_compatibility", "device"),
)


class _UndeclaredValues(Exception):
    """A shape tensor's values must be declared before the network is defined, which is when it shows as one."""


def _profiles(network: Any, declared: Sequence[Profile], cases: Sequence[Arrays]) -> list[Profile]:
    """For each set of inputs, its bucket, or the first declared profile that takes it, or else its own shapes."""
    tensors = [network.get_input(index) for index in range(network.num_inputs)]
    ranged = [tensor for tensor in tensors if tensor.is_shape_tensor or -1 in tuple(tensor.shape)]
    profiles: list[Profile] = []
    for inputs in cases:
        extents = {
            tensor.name: tuple(np.ravel(inputs[tensor.name]).tolist())
            if tensor.is_shape_tensor
            else inputs[tensor.name].shape
            for tensor in ranged
        }

        def takes(bounds: Range | None, extent: tuple[int, ...]) -> bool:
            return (
                bounds is not None
                and len(bounds.min) == len(extent)
                and all(
                    low <= size <= high
                    for low, size, high in zip(bounds.min, extent, bounds.max, strict=True)
                )
            )

        fitting = (one for one in declared if all(takes(one.get(name), extents[name]) for name in extents))
        exact = {name: Range(extent, extent, extent) for name, extent in extents.items()}
        own = min(fitting, key=lambda one: any(one[name] != exact[name] for name in exact), default=exact)
        profile = {name: own[name] for name in extents}
        profiles += [profile] * (profile not in profiles)
    return profiles


class _TrialGraph(Graph):
    graph_version = "trial"
    takes_weights = True
    # The search widens a 16-bit attention only to see what that changes.
    may_round_attention = True

    def __init__(self, define: Define, cases: Sequence[Arrays]) -> None:
        self._define, self._cases = define, cases
        self._profiles: list[Profile] = []

    def declared(self, options: EngineOptions) -> EngineOptions:
        return options | {"inputs": self._profiles}

    def define(self, network: Any, weights: Weights) -> Mapping[str, object]:
        profiles = _profiles(network, self._define(network, weights), self._cases)
        inputs = map(network.get_input, range(network.num_inputs))
        if profiles != self._profiles and any(tensor.is_shape_tensor for tensor in inputs):
            self._profiles = profiles
            raise _UndeclaredValues
        return {"profiles": encode_profiles(profiles)}


class _Trial:
    def __init__(self, engine: Engine, stack: contextlib.ExitStack) -> None:
        self._engine, self._stack = engine, stack
        self._executions: dict[str, Execution] = {}
        varies = any(bounds.min != bounds.max for profile in engine.profiles for bounds in profile.values())
        # TensorRT-RTX has kernels for any shape, and compiles others for one that recurs.
        compiles = engine.entry.identity["backend"]["name"] == "tensorrt_rtx"
        self.modes: Sequence[Any] = ("never", "eager") if varies and compiles else ("eager",)

    def _typed(self, inputs: Arrays) -> Arrays:
        # Copies, since an engine may write over its inputs.
        with np.errstate(over="ignore"):
            return {
                name: np.array(inputs[name], spec.dtype, order="C")
                for name, spec in self._engine.inputs.items()
            }

    def run(self, inputs: Arrays, mode: Any = "") -> Arrays:
        mode = mode if mode in self.modes else self.modes[0]
        if mode not in self._executions:
            execution = self._engine.create_execution(cuda_graphs=False, specialization=mode)
            self._executions[mode] = self._stack.enter_context(execution)
        return {
            name: np.asarray(array) for name, array in self._executions[mode].run(self._typed(inputs)).items()
        }

    def microseconds(self, inputs: Arrays) -> float:
        with self._engine.create_execution(specialization="eager") as execution:
            # Two engines are timed many seconds apart, and whatever else runs meanwhile only adds time.
            return time_call(execution, self._typed(inputs), _TIMED_RUNS, 0.05)[0]


@contextlib.contextmanager
def _without_notes() -> Iterator[None]:
    """Keeps this thread's notes of misses and builds out of the log."""
    log, thread = logging.getLogger("tensoracle"), threading.get_ident()

    def keeps(record: logging.LogRecord) -> bool:
        return record.levelno != logging.INFO or threading.get_ident() != thread

    log.addFilter(keeps)
    try:
        yield
    finally:
        log.removeFilter(keeps)


class TrialEngines:
    """Their cache is a temporary folder, which holds one engine at a time.

    They all have one key, so each finds the builder's timings and the compiled kernels of those before it.
    """

    def __init__(self, options: EngineOptions, stack: contextlib.ExitStack) -> None:
        self._folder = stack.enter_context(scratch_folder())
        self.kernels = Kernels(options.get("kernels"))
        given: Any = {name: value for name, value in options.items() if name in _PASSED_ON}
        private = {"cache_dir": self._folder, "cache_layers": [], "remote": False, "no_build": False}
        self._options: EngineOptions = given | private | {"name": "trial", "check_graph": False}

    def _tidy(self) -> None:
        for path in self._folder.glob("engines/*"):
            if path.suffix != ".kernels" or path.stat().st_size > _MOST_KERNEL_BYTES:
                path.unlink()

    @contextlib.contextmanager
    def open(self, define: Define, cases: Sequence[Arrays]) -> Iterator[_Trial]:
        graph = _TrialGraph(define, cases)
        with contextlib.ExitStack() as stack:
            stack.callback(self._tidy)
            with _without_notes():
                try:
                    engine = open_apart(graph, self._options)
                except _UndeclaredValues:
                    engine = open_apart(graph, self._options)
            yield _Trial(stack.enter_context(engine), stack)

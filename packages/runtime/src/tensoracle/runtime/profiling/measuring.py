"""Timing an engine's layers, and its whole call."""

import copy
import numbers
import time
from collections.abc import Callable, Mapping
from typing import Any, Protocol, Self

import numpy as np

from tensoracle.core import ArgumentError, ExecutionError
from tensoracle.core.gpu import DeviceScope
from tensoracle.runtime.arrays.on_device import to_device, to_host, with_room
from tensoracle.runtime.backend.layer_timer import UNSTALLED_RUNS, LayerTimer
from tensoracle.runtime.profiling.layers import LayerProfile
from tensoracle.runtime.profiling.records import layers_of

# Enough for `run` to capture its CUDA graph.
_SETTLING_CALLS = 8


class Execution(Protocol):
    """What is timed. `Execution.profile` calls this file, so this file does not import that class."""

    _device: int
    _inputs: Mapping[str, Any]

    @property
    def statistics(self) -> Any: ...

    def run(self, inputs: Mapping[str, Any], *, out: Mapping[str, Any] | None = None) -> dict[str, Any]: ...

    def __enter__(self) -> Self: ...

    def __exit__(self, *exception: object) -> None: ...


def time_call(
    execution: Execution, inputs: Mapping[str, Any], runs: int, quantile: float = 0.5
) -> tuple[float, bool]:
    """That quantile of the microseconds of a call and its wait, and whether it was a replay. It takes NumPy arrays."""
    outputs, device = execution.run(inputs), execution._device
    with DeviceScope(device):
        # Shape tensors are read on the host.
        placed = {
            name: to_device(array, device)
            if isinstance(array, np.ndarray) and not execution._inputs[name]["shape_tensor"]
            else array
            for name, array in inputs.items()
        }
        out = {name: to_device(with_room(np.asarray(array)), device) for name, array in outputs.items()}
        seconds = []
        for _ in range(_SETTLING_CALLS + runs):
            replays, start = execution.statistics.replays, time.perf_counter()
            execution.run(placed, out=out)
            seconds.append(time.perf_counter() - start)
        return 1e6 * float(
            np.quantile(seconds[_SETTLING_CALLS:], quantile)
        ), execution.statistics.replays > replays


def profile_layers(create: Callable[..., Execution], inputs: Mapping[str, Any], runs: int) -> LayerProfile:
    """`create(cuda_graphs=...)` makes an execution of the engine."""
    if not isinstance(runs, numbers.Integral) or runs < 1:
        raise ArgumentError(f"runs is {runs!r}; it must be an integer above 0")
    if isinstance(inputs, Mapping):
        # Copies, since an engine may write over its inputs.
        inputs = {name: copy.copy(to_host(array)) for name, array in inputs.items()}
    with create(cuda_graphs=True) as execution:
        call, replayed = time_call(execution, inputs, runs)
    # The timer outlives the contexts, which point to its profiler.
    timer = LayerTimer()
    with create(cuda_graphs=False) as execution, timer:
        for _ in range(UNSTALLED_RUNS + runs):
            timer.begin_call()
            execution.run(inputs)
    if not any(timer.runs):
        raise ExecutionError(
            "TensorRT reported no layer's time; the plan may have been built without layer names"
        )
    return LayerProfile(layers_of(timer.runs[-runs:], timer.layers), call, replayed, runs)

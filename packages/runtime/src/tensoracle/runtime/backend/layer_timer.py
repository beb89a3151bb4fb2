"""TensorRT's profiler and inspector: each layer's time, and what the layer is."""

import json
import threading
import time
from typing import Any

from tensoracle.core import _native
from tensoracle.runtime.backend.library import trt
from tensoracle.runtime.backend.log import COMPLAINTS, Errors, shielded

UNSTALLED_RUNS = 3
"""The first enqueues warm up, and show how long the host takes."""
_LONGEST_STALL = 0.05
# TensorRT takes 4,096 bytes of metadata.
_LONGEST_NAME = 1000


def keep_layer_details(network: Any, config: Any) -> None:
    """So that a profile can tell each fused layer's types and shapes, and what it was made of.

    Call it once the network is recorded. The parser has noted its nodes, and its own layers need no note.
    """
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    for layer in map(network.get_layer, range(network.num_layers)):
        if not layer.metadata and len(layer.name) < _LONGEST_NAME and not layer.name.startswith("ONNXTRT_"):
            layer.metadata = f"[Layer: {layer.name}]"


def hide_layer_details(context: Any) -> None:
    """A plan's details would otherwise slow each enqueue."""
    if context.nvtx_verbosity == trt.ProfilingVerbosity.DETAILED:
        context.nvtx_verbosity = trt.ProfilingVerbosity.LAYER_NAMES_ONLY


class _Thread(threading.local):
    timer: "LayerTimer | None" = None


timing = _Thread()


class LayerTimer:
    """While it is entered, it times this thread's enqueues. A context that it has timed stays slow: discard it."""

    def __init__(self) -> None:
        self.runs: list[list[tuple[str, float]]] = []
        """For each enqueue, the layers' names and milliseconds, in their order."""
        self.layers: list[Any] = []
        """The inspector's records: only names, for a plan that was built without details."""
        self._seconds: list[float] = []
        runs = self.runs

        class Profiler(trt.IProfiler):  # type: ignore[misc]
            report_layer_time = shielded(lambda name, milliseconds: runs[-1].append((name, milliseconds)))

        self._profiler = Profiler()

    def __enter__(self) -> "LayerTimer":
        timing.timer = self
        return self

    def __exit__(self, *exception: object) -> None:
        timing.timer = None

    def enqueue(self, context: Any, stream: int) -> bool:
        """With a profiler, TensorRT waits for the stream, and reports before it returns."""
        context.profiler = self._profiler
        self.runs.append([])
        # The GPU waits until all is issued. Otherwise a short layer's time is that of the host's next launch.
        if len(self._seconds) >= UNSTALLED_RUNS:
            seconds = min(1.5 * min(self._seconds[:UNSTALLED_RUNS]), _LONGEST_STALL)
            _native.gpu_pause(stream, round(1e6 * seconds))
        start = time.perf_counter()
        enqueued = bool(context.execute_async_v3(stream))
        self._seconds.append(time.perf_counter() - start)
        if enqueued and not self.layers:
            with Errors(quiet=COMPLAINTS):
                inspector = context.engine.create_engine_inspector()
                # It resolves varying sizes. A bound method holds the context itself, where this has a proxy.
                inspector.execution_context = context.infer_shapes.__self__
                described = inspector.get_engine_information(trt.LayerInformationFormat.JSON)
                del inspector
            # TensorRT does not escape the separators in its metadata.
            self.layers = json.loads(described or "{}", strict=False).get("Layers", [])
        return enqueued

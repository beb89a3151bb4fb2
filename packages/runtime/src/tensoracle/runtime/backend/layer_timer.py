"""TensorRT's profiler and inspector: each layer's time, and what the layer is."""

import json
import threading
import time
import weakref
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
        """For each call of the engine, the layers' names and milliseconds, in their order."""
        self.layers: list[Any] = []
        """The inspector's records: only names, for a plan that was built without details."""
        self._seconds: dict[int, list[float]] = {}
        self._suffix = ""
        """A program's plans may have layers of one name."""
        self._plans = 0
        runs, timer = self.runs, weakref.proxy(self)

        class Profiler(trt.IProfiler):  # type: ignore[misc]
            report_layer_time = shielded(
                lambda name, milliseconds: runs[-1].append((name + timer._suffix, milliseconds))
            )

        self._profiler = Profiler()

    def __enter__(self) -> "LayerTimer":
        timing.timer, self._listener = self, self._note_launch
        _native.time_launches(self._listener)
        return self

    def __exit__(self, *exception: object) -> None:
        _native.time_launches(None)
        timing.timer = None
        del self._listener

    def begin_call(self) -> None:
        self.runs.append([])
        self._plans = 0

    def _note_launch(self, name: str, kernel: str, milliseconds: float) -> None:
        title = f"{kernel} ({name})"
        self.runs[-1].append((title, milliseconds))
        if len(self.runs) == 1:
            self.layers.append({"Name": title, "LayerType": "kernel", "Metadata": f"[Layer: {name}]"})

    def enqueue(self, context: Any, stream: int) -> bool:
        """With a profiler, TensorRT waits for the stream, and reports before it returns."""
        context.profiler = self._profiler
        self._plans += 1
        self._suffix = f" (plan {self._plans})" if self._plans > 1 else ""
        earlier = self._seconds.setdefault(self._plans, [])
        # The GPU waits until all is issued. Otherwise a short layer's time is that of the host's next launch.
        if len(earlier) >= UNSTALLED_RUNS:
            _native.gpu_pause(stream, round(1e6 * min(1.5 * min(earlier[:UNSTALLED_RUNS]), _LONGEST_STALL)))
        start = time.perf_counter()
        enqueued = bool(context.execute_async_v3(stream))
        earlier.append(time.perf_counter() - start)
        # The first call may also have run the check of its shapes.
        if enqueued and len(self.runs) == UNSTALLED_RUNS:
            self.layers += [
                one | {"Name": one.get("Name", "") + self._suffix} if isinstance(one, dict) else one
                for one in _inspect(context)
            ]
        return enqueued


def _inspect(context: Any) -> list[Any]:
    with Errors(quiet=COMPLAINTS):
        inspector = context.engine.create_engine_inspector()
        # It resolves varying sizes. A bound method holds the context itself, where this has a proxy.
        inspector.execution_context = context.infer_shapes.__self__
        described = inspector.get_engine_information(trt.LayerInformationFormat.JSON)
        del inspector
    # TensorRT does not escape the separators in its metadata.
    return list(json.loads(described or "{}", strict=False).get("Layers", []))

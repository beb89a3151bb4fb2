"""A plan loaded onto a GPU."""

import contextlib
import json
import threading
from typing import Any

from tensoracle.core import LoadError, _native
from tensoracle.runtime.backend.constants import dtype_name
from tensoracle.runtime.backend.kernel_cache import KernelCache
from tensoracle.runtime.backend.library import Backend
from tensoracle.runtime.backend.log import Errors
from tensoracle.runtime.backend.ownership import Owner
from tensoracle.runtime.entry import Entry


def _diagnosis(backend: Backend, runtime: Any, plan: Any) -> list[str]:
    """TensorRT-RTX's verdict on a plan. It also faults plans that work, so it only explains a failure."""
    if not backend.is_rtx:
        return []
    flags = int(runtime.get_engine_validity(plan)[1])
    reasons = backend.module.EngineInvalidityDiagnostics.__members__
    return [f"TensorRT-RTX's diagnosis: {name}" for name, flag in reasons.items() if flags & int(flag)]


def _describe(trt: Any, engine: Any) -> dict[str, Any]:
    """The document that tensoracle_signature_create takes."""
    names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
    tensors = [
        {
            "name": name,
            "input": engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT,
            "dtype": dtype_name(engine.get_tensor_dtype(name)),
            "shape": list(engine.get_tensor_shape(name)),
            "host": engine.get_tensor_location(name) == trt.TensorLocation.HOST,
            "shape_tensor": engine.is_shape_inference_io(name),
            "linear": engine.get_tensor_format(name) == trt.TensorFormat.LINEAR,
        }
        for name in names
    ]
    ranged = [tensor["name"] for tensor in tensors if tensor["input"] and -1 in tensor["shape"]]
    profiles = [
        {
            name: dict(
                zip(
                    ("min", "opt", "max"),
                    map(list, engine.get_tensor_profile_shape(name, profile)),
                    strict=True,
                )
            )
            for name in ranged
        }
        for profile in range(engine.num_optimization_profiles)
    ]
    return {"tensors": tensors, "profiles": profiles}


class LoadedEngine(Owner):
    """Create it with its device current."""

    def __init__(self, backend: Backend, entry: _native.Entry, facts: Entry, device: int, io: object) -> None:
        # TensorRT-RTX's contexts crash if several that share a kernel cache are called at once, so calls into them
        # take turns. Their work on the GPU still overlaps, and replaying a graph does not call them.
        super().__init__(device, threading.RLock() if backend.is_rtx else contextlib.nullcontext())
        self.backend, self.entry = backend, entry
        with Errors() as errors:
            runtime = backend.module.Runtime(backend.logger)
            self.own(runtime)
            if facts.identity["settings"].get("version_compatible"):
                # Such a plan carries the lean runtime of the version that built it.
                runtime.engine_host_code_allowed = True
            engine = runtime.deserialize_cuda_engine(entry.plan())
            if engine is None:
                _native.diagnose_plugins("\n".join(errors.messages))
                errors.messages += _diagnosis(backend, runtime, entry.plan())
                raise LoadError(
                    errors.explain(f"{backend.name} {backend.version} could not load {facts.name!r}")
                )
        self.engine = self.own(engine)
        self.description = _describe(backend.module, engine)
        entry.loaded(json.dumps(self.description), json.dumps(io))
        self.outputs = [tensor["name"] for tensor in self.description["tensors"] if not tensor["input"]]
        self.ranged = bool(self.description["profiles"][0])
        self.workspace_size: int = engine.device_memory_size_v2
        self.kernels: KernelCache | None = (
            self.own(KernelCache(runtime, engine, entry, device, self.lock)) if backend.is_rtx else None
        )

"""A plan loaded onto a GPU: the callbacks of c/backend.h. The core calls them in turn, with the device current."""

import contextlib
import copy
import ctypes
import json
import weakref
from collections.abc import Iterable
from typing import Any

from tensoracle.core import ExecutionError, LoadError, _native, describe_gpu
from tensoracle.runtime.arrays.dtypes import dtype_name
from tensoracle.runtime.backend.context import Context
from tensoracle.runtime.backend.library import Backend
from tensoracle.runtime.backend.live_inputs import LIVE_PREFIX, LiveInputs
from tensoracle.runtime.backend.log import ERRORS, Errors
from tensoracle.runtime.backend.standard_plugins import register_standard_plugins

_BARE_ADVICE = (
    "\nA bare plan must be whole, and from this kind and version of TensorRT. One that is version-compatible needs "
    "allow_host_code, and one with plugins needs their libraries."
)


def _last(owned: list[Any]) -> Any:
    """A weak proxy of the object that was just added, or None.

    TensorRT's objects go straight into `owned`, which the core empties. In a variable, a traceback could keep one
    past the objects that it needs.
    """
    return None if owned[-1] is None else weakref.proxy(owned[-1])


def _diagnosis(backend: Backend, runtime: Any, plan: Any) -> list[str]:
    """TensorRT-RTX's verdict on a plan. It also faults plans that work, so it only explains a failure."""
    if not backend.is_rtx:
        return []
    flags = int(runtime.get_engine_validity(plan)[1])
    reasons = backend.module.EngineInvalidityDiagnostics.__members__
    lines = [f"TensorRT-RTX's diagnosis: {name}" for name, flag in reasons.items() if flags & int(flag)]
    capability = describe_gpu()["kind"]["compute_capability"]
    advice = _native.backend_advice(json.dumps(backend.describe()), capability)
    return [*lines, advice] if advice else lines


def _create_runtime(backend: Backend, owned: list[Any]) -> Any:
    with (
        Errors(quiet=ERRORS) as errors,
        contextlib.suppress(TypeError),
    ):  # The bindings' word for a null pointer.
        owned.append(backend.module.Runtime(backend.logger))
        if not errors.messages:
            return _last(owned)
        # A runtime that could not start CUDA is half made. Any call crashes, and so does its destructor.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(owned.pop()))
    reason = errors.explain(f"{backend.name} {backend.version} could not start")
    raise LoadError(f"{reason}\n`tensoracle doctor` checks that the driver is new enough for this build.")


def _is_linear(trt: Any, engine: Any, name: str, profile: int) -> bool:
    if hasattr(trt, "TensorFormat"):
        return bool(engine.get_tensor_format(name, profile) == trt.TensorFormat.LINEAR)
    # The lean bindings cannot return a format. The DLA's rows are padded: "Row major ... where column stride ...".
    words: str = engine.get_tensor_format_desc(name, profile)
    return words.startswith("Row major") and "stride" not in words


def _describe_tensor(trt: Any, engine: Any, name: str) -> dict[str, Any]:
    is_input = engine.get_tensor_mode(name).name == "INPUT"
    return {
        "name": name,
        "input": is_input,
        "dtype": dtype_name(engine.get_tensor_dtype(name)),
        "shape": list(engine.get_tensor_shape(name)),
        "host": engine.get_tensor_location(name).name == "HOST",
        "shape_tensor": engine.is_shape_inference_io(name),
        "linear": all(
            _is_linear(trt, engine, name, profile) for profile in range(engine.num_optimization_profiles)
        ),
        "aliases": "" if is_input else engine.get_aliased_input_tensor(name) or "",
    }


def _describe(trt: Any, engine: Any, names: Iterable[str]) -> dict[str, Any]:
    tensors = [_describe_tensor(trt, engine, name) for name in names]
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
    return {"tensors": tensors, "profiles": profiles, "activation_bytes": engine.device_memory_size_v2}


def _add_value_ranges(engine: Any, description: dict[str, Any]) -> None:
    """An entry knows these from its declaration. Of a bare plan only TensorRT can tell them, and it may not."""
    names = [
        tensor["name"] for tensor in description["tensors"] if tensor["input"] and tensor["shape_tensor"]
    ]
    for number, profile in enumerate(description["profiles"]):
        for name in names:
            with Errors(quiet=ERRORS), contextlib.suppress(RuntimeError, ValueError):
                bounds = map(list, engine.get_tensor_profile_values(number, name))
                profile[name] = dict(zip(("min", "opt", "max"), bounds, strict=True))


class LoadedEngine:
    def __init__(self, backend: Backend, entry: _native.Entry, live: LiveInputs | None = None) -> None:
        self._backend, self._entry, self._live = backend, entry, live
        self._live_addresses: dict[str, int] = {}
        self._runtime: Any = None
        self.inputs: list[str] = []
        self.outputs: list[str] = []

    def load(self, owned: list[Any]) -> str:
        return self._load(self._entry.plan(), owned)

    def load_plan(self, plan: Any, owned: list[Any]) -> tuple["LoadedEngine", str]:
        """One of a program's plans. They all share this object's runtime, and its cache of kernels."""
        part = self if self._runtime is None else copy.copy(self)
        return part, part._load(plan, owned)

    def _load(self, plan: Any, owned: list[Any]) -> str:
        backend, identity = self._backend, json.loads(self._entry.describe())["identity"]
        is_first = self._runtime is None
        if is_first:
            self._runtime = _create_runtime(backend, owned)
            register_standard_plugins(backend)
        runtime, self.inputs, self.outputs = self._runtime, [], []
        with Errors() as errors:
            if identity["settings"].get("version_compatible"):
                # Such a plan may carry plugins, and the lean runtime of the version that built it.
                runtime.engine_host_code_allowed = True
            owned.append(runtime.deserialize_cuda_engine(plan))
            self._engine = _last(owned)
            if self._engine is None:
                _native.diagnose_plugins("\n".join(errors.messages))
                errors.messages += [] if errors.kind() else _diagnosis(backend, runtime, plan)
                reason = errors.explain(
                    f"{backend.name} {backend.version} could not load {identity['name']!r}"
                )
                raise LoadError(
                    reason + (_BARE_ADVICE if "bare_plan" in identity else ""), kind=errors.kind()
                )
        self._whole: Any = weakref.ref(owned[-1])
        if backend.is_rtx and is_first:
            owned.append(self._engine.create_runtime_config())
            self._config = _last(owned)
            owned.append(self._config.create_runtime_cache())
            # A proxy can be called, but not passed to TensorRT.
            self._kernels: Any = weakref.ref(owned[-1])
        names = list(map(self._engine.get_tensor_name, range(self._engine.num_io_tensors)))
        if (live := self._live) is not None:
            self._live_addresses = {
                name: live.addresses[name] for name in names if name.startswith(LIVE_PREFIX)
            }
        shown = (name for name in names if name not in self._live_addresses)
        description = _describe(backend.module, self._engine, shown)
        if "bare_plan" in identity:
            _add_value_ranges(self._engine, description)
        if self._live is not None:
            description["live_weights_bound"] = True
        self._activation_bytes = description["activation_bytes"]
        for tensor in description["tensors"]:
            (self.inputs if tensor["input"] else self.outputs).append(tensor["name"])
        return json.dumps(description)

    def create_context(self, strategy: str, owned: list[Any]) -> Context:
        trt = self._backend.module
        user_managed = trt.ExecutionContextAllocationStrategy.USER_MANAGED
        with Errors() as errors:
            if self._backend.is_rtx:
                owned.append(self._engine.create_runtime_config())
                config = _last(owned)
                config.set_execution_context_allocation_strategy(user_managed)
                config.dynamic_shapes_kernel_specialization_strategy = getattr(
                    trt.DynamicShapesKernelSpecializationStrategy, strategy
                )
                config.set_runtime_cache(self._kernels())
            owned.append(self._engine.create_execution_context(owned[0] if owned else user_managed))
            context = _last(owned)
        if context is None:
            raise ExecutionError(
                errors.explain("TensorRT could not create an execution context"), kind=errors.kind()
            )
        for name, address in self._live_addresses.items():
            with Errors() as errors:
                if not context.set_tensor_address(name, address):
                    raise ExecutionError(errors.explain(f"TensorRT refused the address of {name!r}"))
        return Context(context, self.inputs, self.outputs, self._activation_bytes)

    def build_facts(self) -> dict[str, Any]:
        """Those of the entry that it was loaded from."""
        facts: dict[str, Any] = json.loads(self._entry.describe())["build"]
        return facts

    def engine(self) -> Any:
        """TensorRT's own object, to pass to it. Keep it in no variable: see `_last`."""
        return self._whole()

    def import_kernels(self, saved: bytes) -> bool:
        with Errors(quiet=ERRORS):
            return bool(self._kernels().deserialize(saved))

    def export_kernels(self) -> Any:
        with Errors(quiet=ERRORS):
            return self._kernels().serialize()

    def merge_kernels(self, one: bytes, other: bytes) -> Any:
        with Errors(quiet=ERRORS):
            merged = self._config.create_runtime_cache()
            try:
                return merged.serialize() if merged.deserialize(one) and merged.deserialize(other) else None
            finally:
                del merged

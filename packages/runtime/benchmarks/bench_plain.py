"""TensorRT without tensoracle: the floor, and code as people usually write it."""

import functools
import mmap
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from cuda.bindings import driver


def check(result: tuple[Any, ...]) -> Any:
    if result[0] != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(result[0])
    return result[-1]


def start_cuda() -> None:
    check(driver.cuInit(0))
    check(driver.cuCtxSetCurrent(check(driver.cuDevicePrimaryCtxRetain(0))))


class PlainEngine:
    def __init__(self, trt: Any, logger: Any, plan: Path, *, mapped: bool) -> None:
        self.trt, self.runtime = trt, trt.Runtime(logger)
        if mapped:
            with plan.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as content:
                self.engine = self.runtime.deserialize_cuda_engine(content)
        else:
            self.engine = self.runtime.deserialize_cuda_engine(plan.read_bytes())
        self.kernels: Any = None
        self._configs: list[Any] = []

    def use_kernel_cache(self, saved: Path | None = None) -> None:
        if hasattr(self.trt, "IRuntimeCache"):
            self.kernels = self.engine.create_runtime_config().create_runtime_cache()
            if saved and saved.exists() and not self.kernels.deserialize(saved.read_bytes()):
                raise RuntimeError("the saved kernels were refused")

    def context(self, specialization: str = "LAZY") -> Any:
        if self.kernels is None:
            return self.engine.create_execution_context()
        config = self.engine.create_runtime_config()
        config.set_runtime_cache(self.kernels)
        config.dynamic_shapes_kernel_specialization_strategy = getattr(
            self.trt.DynamicShapesKernelSpecializationStrategy, specialization
        )
        self._configs.append(config)
        return self.engine.create_execution_context(config)


def usual_call(
    context: Any, inputs: Mapping[str, Any], outputs: Mapping[str, Any], stream: int
) -> Callable[[], None]:
    """Sets shapes and addresses from torch tensors, and enqueues."""

    def call() -> None:
        for name, tensor in inputs.items():
            context.set_input_shape(name, tensor.shape)
            context.set_tensor_address(name, tensor.data_ptr())
        for name, tensor in outputs.items():
            context.set_tensor_address(name, tensor.data_ptr())
        context.execute_async_v3(stream)

    return call


def captured(call: Callable[[], None], stream: int, replay_stream: int) -> Callable[[], object]:
    """The replay of `call`, which works on `stream`, as a CUDA graph. The caller keeps the context alive."""
    handle = driver.CUstream(stream)
    call()
    check(driver.cuStreamSynchronize(handle))
    check(driver.cuStreamBeginCapture(handle, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL))
    call()
    graph = check(driver.cuGraphInstantiate(check(driver.cuStreamEndCapture(handle)), 0))
    return functools.partial(driver.cuGraphLaunch, graph, driver.CUstream(replay_stream))


def write_bare_plan(engine_file: Path | None, destination: Path) -> None:
    """The same plan for every contender."""
    import json

    from tensoracle.core import _native

    plan: Any = _native.open_entry(json.dumps({"path": str(engine_file)})).plan()
    plan.tofile(destination)

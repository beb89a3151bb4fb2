"""One of TensorRT's execution contexts, fixed to one profile."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from tensoracle.core import ArgumentError, ExecutionError
from tensoracle.runtime.backend.loaded_engine import LoadedEngine
from tensoracle.runtime.backend.log import ERRORS, Errors
from tensoracle.runtime.backend.ownership import Owner

# When TensorRT-RTX compiles kernels for a particular shape: in the background, at once, or never.
Strategy = Literal["LAZY", "EAGER", "NONE"]


class Context(Owner):
    """Create and use it with its device current."""

    def __init__(self, loaded: LoadedEngine, strategy: Strategy) -> None:
        super().__init__(loaded.device, loaded.lock)
        self.own(loaded)
        self._loaded = loaded
        self.strategy = strategy
        self._addresses: Mapping[str, int] = {}
        self._kernels = loaded.kernels if loaded.ranged else None
        self._new_shapes: object = None
        with self.lock, Errors() as errors:
            context = self._create(loaded.backend.module)
        if context is None:
            raise ExecutionError(errors.explain("TensorRT could not create an execution context"))
        self._context = self.own(context)
        if loaded.kernels is not None and loaded.kernels.is_new:
            # Seconds of compilation: too much to lose if the process is killed.
            loaded.kernels.save()

    def _create(self, trt: Any) -> Any:
        engine, kernels = self._loaded.engine, self._loaded.kernels
        if kernels is None:
            return engine.create_execution_context(trt.ExecutionContextAllocationStrategy.USER_MANAGED)
        config = engine.create_runtime_config()
        self.own(config)
        config.set_execution_context_allocation_strategy(trt.ExecutionContextAllocationStrategy.USER_MANAGED)
        config.dynamic_shapes_kernel_specialization_strategy = getattr(
            trt.DynamicShapesKernelSpecializationStrategy, self.strategy
        )
        config.set_runtime_cache(kernels.runtime_cache)
        return engine.create_execution_context(config)

    def attach(self, profile: int, workspace: int, stream: int) -> None:
        """Finishes the set-up. The caller waits for `stream` before it uses the context."""
        with self.lock, Errors() as errors:
            if profile and not self._context.set_optimization_profile_async(profile, stream):
                raise ExecutionError(errors.explain(f"TensorRT could not select profile {profile}"))
            if workspace:
                self._context.set_device_memory(workspace, self._loaded.workspace_size)

    def set_shapes(self, shapes: Mapping[str, Sequence[int]]) -> dict[str, tuple[int, ...]]:
        """Sets the inputs' shapes, and returns those of the outputs, with -1 for a size that depends on the data."""
        self._new_shapes = (self.strategy, *map(tuple, shapes.values()))
        context = self._context
        with self.lock, Errors(quiet=ERRORS) as errors, contextlib.suppress(RuntimeError, ValueError):
            if (
                all(context.set_input_shape(name, shape) for name, shape in shapes.items())
                and not context.infer_shapes()
            ):
                return {name: tuple(context.get_tensor_shape(name)) for name in self._loaded.outputs}
        listed = ", ".join(f"{name!r} {tuple(shape)}" for name, shape in shapes.items())
        raise ArgumentError(errors.explain(f"the network does not accept the input shapes {listed} together"))

    def _try_enqueue(self, addresses: Mapping[str, int], stream: int) -> bool:
        context = self._context
        if addresses != self._addresses:
            self._addresses = {}
            for name, address in addresses.items():
                if not context.set_tensor_address(name, address):
                    return False
            self._addresses = addresses
        return bool(context.execute_async_v3(stream))

    def enqueue(self, addresses: Mapping[str, int], stream: int) -> None:
        """`addresses` is kept, and must not be changed afterwards."""
        with self.lock, Errors(quiet=ERRORS) as errors:
            if not self._try_enqueue(addresses, stream):
                raise ExecutionError(errors.explain("TensorRT could not run the engine"))
        if self._new_shapes and self._kernels is not None:
            self._kernels.note_shapes(self._new_shapes)
            self._new_shapes = None

    def capture(self, addresses: Mapping[str, int], stream: int) -> bool:
        """Enqueues on a stream that is being captured. False if the engine does not allow that."""
        with self.lock, Errors(quiet=ERRORS):
            return self._try_enqueue(addresses, stream)

    def note_background_kernels(self) -> None:
        """Has the kernels saved again if this context may have compiled some in the background."""
        if self.strategy == "LAZY" and self._kernels is not None:
            self._kernels.note_change()

"""One of TensorRT's execution contexts. The core calls it in turn, with its device current."""

import contextlib
import re
from collections.abc import Mapping, Sequence
from typing import Any

from tensoracle.core import ArgumentError, ExecutionError
from tensoracle.runtime.backend.layer_timer import hide_layer_details, timing
from tensoracle.runtime.backend.log import ERRORS, Errors

_LONG_SCATTER = re.compile(r"shape inference of\s.* = scatter_elements\(.*name=(\S+)")


def _explain_run(errors: Errors) -> str:
    if scatter := _LONG_SCATTER.search("\n".join(errors.messages)):
        return (
            f"TensorRT-RTX cannot run the scatter {scatter[1]!r} at these shapes. It takes no more indices along "
            "the scatter's axis than the tensor has elements. Use a scatter that combines its updates, such as "
            "scatter_add or scatter_reduce, which has no such limit."
        )
    return errors.explain("TensorRT could not run the engine")


class Context:
    def __init__(
        self, context: Any, inputs: Sequence[str], outputs: Sequence[str], activation_bytes: int
    ) -> None:
        self._context = context
        self._names, self._outputs = [*inputs, *outputs], outputs
        self._activation_bytes = activation_bytes
        self._addresses: Sequence[int] = ()
        self._knows_capture = hasattr(context, "is_stream_capturable")
        hide_layer_details(context)

    def attach(self, profile: int, activations: int, stream: int) -> None:
        with Errors() as errors:
            try:
                if profile:
                    self._context.set_optimization_profile_async(profile, stream)
            except RuntimeError:
                raise ExecutionError(errors.explain(f"TensorRT could not select profile {profile}")) from None
            if activations:
                self._context.set_device_memory(activations, self._activation_bytes)

    def set_shapes(
        self, shapes: Mapping[str, tuple[int, ...]], values: Mapping[str, int]
    ) -> list[tuple[int, ...]]:
        """Returns the outputs' shapes. `values` has the host address of each shape tensor."""
        context = self._context
        with Errors(quiet=ERRORS) as errors, contextlib.suppress(RuntimeError, ValueError):
            if (
                all(context.set_input_shape(name, shape) for name, shape in shapes.items())
                and all(context.set_tensor_address(name, address) for name, address in values.items())
                and not context.infer_shapes()
            ):
                return [tuple(context.get_tensor_shape(name)) for name in self._outputs]
        listed = ", ".join(f"{name!r} {shape}" for name, shape in shapes.items() if name not in values)
        valued = f" and the values of {', '.join(map(repr, values))}" if values else ""
        raise ArgumentError(
            errors.explain(f"the network does not accept the input shapes {listed}{valued} together")
        )

    def _try_enqueue(self, addresses: Sequence[int], stream: int) -> bool:
        context = self._context
        if addresses != self._addresses:
            self._addresses = ()
            for name, address in zip(self._names, addresses, strict=True):
                if not context.set_tensor_address(name, address):
                    return False
            self._addresses = addresses
        if timing.timer is not None:
            return timing.timer.enqueue(context, stream)
        return bool(context.execute_async_v3(stream))

    def enqueue(self, addresses: Sequence[int], stream: int, capturing: bool) -> bool:
        """False if TensorRT refuses a stream that is being captured."""
        with Errors(quiet=ERRORS) as errors:
            # TensorRT-RTX allocates while it runs an engine whose tensors are very large, which no graph can hold.
            if capturing and self._knows_capture and not self._context.is_stream_capturable(stream):
                return False
            enqueued = self._try_enqueue(addresses, stream)
        if not enqueued and not capturing:
            raise ExecutionError(_explain_run(errors), kind=errors.kind())
        return enqueued

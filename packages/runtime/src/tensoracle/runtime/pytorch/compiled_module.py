"""A PyTorch module's stand-in, which runs its engine."""

import dataclasses
import threading
from collections.abc import Iterable
from typing import Any, Self

from tensoracle.core import ArgumentError, StaleGraphError, StateError
from tensoracle.runtime.graphs.torch.axes import NamedAxes
from tensoracle.runtime.graphs.torch.graph import TorchGraph, from_torch
from tensoracle.runtime.opening.engines import open_graph
from tensoracle.runtime.running.engine import Engine
from tensoracle.runtime.running.execution import Pad


class _Build:
    """One engine for the module as it was then, and all that a call of it needs."""

    def __init__(self, graph: TorchGraph, options: Any, pad: Pad | None) -> None:
        # These import torch.
        from tensoracle.runtime.graphs.torch.opening import OpenedModule
        from tensoracle.runtime.graphs.torch.structure import rebuild
        from tensoracle.runtime.pytorch import arguments, gradients
        from tensoracle.runtime.pytorch.spare_outputs import SpareOutputs

        opened = OpenedModule(graph, options, stands_in=True, pads_calls=pad is not None)
        self.engine, entry = open_graph(opened, options)
        try:
            if pad is not None:
                self.engine._pad_calls(pad)
            self.watch = opened.watch(entry)
        except BaseException:
            self.engine.close()
            raise
        self.spares = SpareOutputs(self.engine)
        self._call, self._layout, self._label = opened.call, opened.layout, opened.label
        self._rebuild, self._arguments, self._forbid_backward = rebuild, arguments, gradients.forbid_backward
        # The engine has float32 for these.
        self._double_inputs = [
            name for name, array in opened.example().inputs.items() if array.dtype == "float64"
        ]
        self._double_outputs = [name for name, dtype in opened.output_dtypes.items() if dtype == "float64"]

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any], frozen: bool) -> Any:
        layout = self._layout
        inputs = narrowed = dict(self._call.inputs_of(args, kwargs))
        if self._double_inputs:
            narrowed = inputs | {name: inputs[name].detach().float() for name in self._double_inputs}
        if layout.written:
            self._arguments.refuse_shared_memory(layout, inputs)
        outputs = self.spares.run(narrowed)

        # From here on the GPU is at work, so looking at the module delays nothing.
        if not frozen and (change := self.watch.change()):
            raise StaleGraphError(
                f"{self._label} has changed since it was compiled: {change}. Call fast.update() on the compiled "
                "module to take that up, or compile it with frozen=True to keep it as it was.",
                kind="module_changed",
            )
        for name in self._double_outputs:
            outputs[name] = outputs[name].double()
        self._forbid_backward(inputs, outputs)
        if layout.written or layout.updated:
            self._arguments.update_arguments(layout, self._call.by_name(args, kwargs), inputs, outputs)
        return self._rebuild(layout.result, map(outputs.__getitem__, layout.returned))


class CompiledModule:
    """Called as its module is, and answers in the same structure. Threads may share it.

    It keeps neither the module nor its weights alive. With tensors on the GPU a call runs on torch's current stream
    and does not wait; with tensors on the host it waits, and answers there.
    """

    def __init__(self, graph: TorchGraph, options: Any, pad: Pad | None, frozen: bool) -> None:
        self._build = _Build(graph, options, pad)
        self._graph = dataclasses.replace(graph, module=None)
        # The others hold for any weights.
        self._options = {
            name: value for name, value in options.items() if name not in ("samples", "force_rebuild")
        }
        self._pad, self._frozen = pad, frozen
        self._updating = threading.Lock()
        self._closed = False

    @property
    def engine(self) -> Engine:
        """`update` replaces it."""
        return self._build.engine

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Raises ArgumentError for a call that differs from the example in more than its tensors' values and axes,
        StaleGraphError if the module has changed, and SampleCheckError at a shape that the engine gets wrong.
        """
        return self._build.run(args, kwargs, self._frozen)

    forward = __call__

    def update(self) -> None:
        """Takes up the module as it is now, such as with new weights. Its engine comes from the cache, or is built.

        Calls that have begun end on the earlier engine. Raises StateError if the module is gone, and what
        `compile_module` raises; nothing changes then.
        """
        with self._updating:
            module = self._build.watch.module()
            if self._closed or module is None:
                why = "it is closed" if self._closed else "its module has been deleted"
                raise StateError(f"this compiled module cannot be updated: {why}", kind="closed")
            build = _Build(dataclasses.replace(self._graph, module=module), self._options, self._pad)
            # The earlier engine is freed when the last call or Batcher that uses it lets go.
            self._build = build
            if self._closed:
                self.close()

    def warm_up(self) -> None:
        """Compiles and captures every bucket, so that no call waits for that."""
        self.engine.warm_up()

    def close(self) -> None:
        """Closes the engine."""
        self._closed = True
        self.engine.close()
        self._build.spares.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<CompiledModule on {self.engine!r}>"


def compile_module(
    module: Any,
    args: Any = None,
    kwargs: Any = None,
    *,
    axes: NamedAxes | None = None,
    dtype: object = None,
    keep_fp32: str | Iterable[str] | None = None,
    accumulate: object = None,
    pad: Pad | None = None,
    frozen: bool = False,
    **options: Any,
) -> CompiledModule:
    """`module` as a cached engine that has been checked against it. The module is never changed.

    It takes what `from_torch` takes, and the options of `open_engine`, such as `dims` and `tolerance`. `name` is by
    default the class's, and `device` the GPU that the module or its example is on. With `Buckets` in `dims`, `pad`
    gives the values that fill a call up to the next bucket, as for `create_execution`. Once the module changes, a
    call raises until `update`; with `frozen` it goes on answering as the module did.

    Raises BuildError for what cannot be exported or built, and SampleCheckError if the answers differ.
    """
    if not isinstance(frozen, bool):
        raise ArgumentError(f"frozen is {frozen!r}; it must be True or False")
    graph = from_torch(
        module, args, kwargs, axes=axes, dtype=dtype, keep_fp32=keep_fp32, accumulate=accumulate
    )
    devices = [*(tensor.device for tensor in graph.module.parameters()), *graph._devices.values()]
    gpu = next((device.index for device in devices if device.type == "cuda"), None)
    return CompiledModule(graph, {"name": type(graph.module).__name__, "device": gpu} | options, pad, frozen)

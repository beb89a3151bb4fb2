"""A PyTorch module's stand-in, which runs its engine."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Self

from tensoracle.runtime.engine import Engine
from tensoracle.runtime.execution import Pad
from tensoracle.runtime.graphs.torch_axes import NamedAxes
from tensoracle.runtime.graphs.torch_graph import TorchGraph, from_torch
from tensoracle.runtime.opening import open_graph

if TYPE_CHECKING:
    from tensoracle.runtime.graphs.torch_opening import OpenedModule


class CompiledModule:
    """Called as its module is, and answers in the same structure. Threads may share it.

    It holds neither the module nor its weights, and computes no gradients. With tensors on the GPU a call runs on
    torch's current stream and does not wait; with tensors on the host it waits, and answers there.
    """

    def __init__(self, engine: Engine, graph: TorchGraph, opened: "OpenedModule") -> None:
        from tensoracle.runtime.graphs.torch_structure import rebuild
        from tensoracle.runtime.spare_outputs import SpareOutputs

        self.engine = engine
        self._spares = SpareOutputs(engine)
        self._call, self._result, self._rebuild = graph._call, opened.result, rebuild
        self._outputs = list(opened.outputs)
        # The engine has float32 for these.
        self._double_inputs = {name for name, array in graph._example.items() if array.dtype == "float64"}
        self._double_outputs = [name for name, dtype in opened.outputs.items() if dtype == "float64"]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Raises ArgumentError for a call that differs from the example in more than its tensors' values and axes."""
        inputs = dict(self._call.inputs_of(args, kwargs))
        for name in self._double_inputs:
            inputs[name] = inputs[name].detach().float()
        outputs = self._spares.run(inputs)
        for name in self._double_outputs:
            outputs[name] = outputs[name].double()
        return self._rebuild(self._result, map(outputs.__getitem__, self._outputs))

    forward = __call__

    def warm_up(self) -> None:
        """Compiles and captures every bucket, so that no call waits for that."""
        self.engine.warm_up()

    def close(self) -> None:
        """Closes the engine."""
        self.engine.close()
        self._spares.clear()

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
    **options: Any,
) -> CompiledModule:
    """`module` as a cached engine that has been checked against it. The module is never changed.

    It takes what `from_torch` takes, and the options of `open_engine`, such as `dims` and `tolerance`. `name` is by
    default the class's, and `device` the GPU that the module or its example is on. With `Buckets` in `dims`, `pad`
    gives the values that fill a call up to the next bucket, as for `create_execution`.

    Raises BuildError for an operator that cannot be exported or built, and SampleCheckError if the answers differ.
    """
    graph = from_torch(
        module, args, kwargs, axes=axes, dtype=dtype, keep_fp32=keep_fp32, accumulate=accumulate
    )
    from tensoracle.runtime.graphs.torch_opening import OpenedModule

    devices = [*(tensor.device for tensor in graph.module.parameters()), *graph._devices.values()]
    gpu = next((device.index for device in devices if device.type == "cuda"), None)
    given: Any = {"name": type(graph.module).__name__, "device": gpu} | options
    opened = OpenedModule(graph, given)
    engine = open_graph(opened, given)
    if pad is not None:
        try:
            engine._pad_calls(pad)
        except BaseException:
            engine.close()
            raise
    return CompiledModule(engine, graph, opened)

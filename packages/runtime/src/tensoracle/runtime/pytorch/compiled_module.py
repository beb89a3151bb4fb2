"""A PyTorch module's stand-in, which runs its engine."""

import dataclasses
import enum
import threading
from typing import Any, Self

import torch

from tensoracle.core import StateError
from tensoracle.runtime.graphs.torch.functions import FunctionModule
from tensoracle.runtime.graphs.torch.graph import TorchGraph
from tensoracle.runtime.pytorch.module_engine import ModuleEngine, Running
from tensoracle.runtime.running.engine import Engine

_PLAIN = (type(None), int, float, str, enum.Enum, torch.dtype, torch.device)
# Libraries read these of a model, and most are properties.
_DESCRIBING = ("config", "generation_config", "dtype", "device", "main_input_name")


def _is_plain(value: Any) -> bool:
    if type(value) is dict:
        return all(map(_is_plain, value.values()))
    return all(map(_is_plain, value)) if isinstance(value, tuple | list) else isinstance(value, _PLAIN)


def _plain_attributes(module: torch.nn.Module) -> dict[str, Any]:
    """Those that can be kept without keeping the module or its weights alive."""
    plain = {name: value for name, value in vars(module).items() if name[0] != "_" and _is_plain(value)}
    return plain | {name: getattr(module, name) for name in _DESCRIBING if hasattr(module, name)}


class CompiledModule(torch.nn.Module):  # type: ignore[misc]
    """Called as its module is, and answers in the same structure. It can be assigned in the module's place.

    It has the module's plain attributes, and while the module exists its other ones too. It keeps neither the module
    nor its weights alive, unless they are live: then they are its own parameters as well. With tensors on the GPU a
    call runs on torch's current stream and does not wait; with tensors on the host it waits, and answers there.
    Threads may share it.
    """

    runs_an_engine = True

    def __init__(self, graph: TorchGraph, options: Any, running: Running) -> None:
        super().__init__()
        self.training, source = False, graph.module
        self._current = ModuleEngine(graph, options, running)
        self._attributes = _plain_attributes(source)
        self._graph = graph if isinstance(source, FunctionModule) else dataclasses.replace(graph, module=None)
        if graph._view.live_weights:
            for table in ("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules"):
                self.__dict__[table] = vars(source)[table]
        # The others hold for any weights.
        self._options = {
            name: value for name, value in options.items() if name not in ("samples", "force_rebuild")
        }
        self._running = running
        self._captured: list[ModuleEngine] = []
        self._updating = threading.Lock()
        self._closed = False

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and "_attributes" in vars(self):
            source = self._current.watch.module()
            if source is not None and hasattr(source, name):
                return getattr(source, name)
            if name in self._attributes:
                return self._attributes[name]
        return super().__getattr__(name)

    @property
    def engine(self) -> Engine:
        """`update` replaces it."""
        return self._current.engine

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        """Raises ArgumentError for a call that differs from the example in more than its tensors' values and axes,
        StaleGraphError if the module has changed, and SampleCheckError at a shape that the engine gets wrong.
        """
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(self._current.run)(args, kwargs)
        return self._current.run(args, kwargs)

    def update(self) -> None:
        """Takes up the module as it is now, such as with new weights. Its engine comes from the cache, or is built.

        Calls that have begun end on the earlier engine. Raises StateError if the module is gone, and what
        `compile_module` raises; nothing changes then.
        """
        with self._updating:
            earlier = self._current
            module = earlier.watch.module()
            if self._closed or module is None:
                why = "it is closed" if self._closed else "its module has been deleted"
                raise StateError(f"this compiled module cannot be updated: {why}", kind="closed")
            # The earlier engine is freed when the last call or Batcher that uses it lets go.
            self._current = ModuleEngine(
                dataclasses.replace(self._graph, module=module), self._options, self._running
            )
            self._attributes = _plain_attributes(module)
            if earlier.captured:
                self._captured.append(earlier)
            if self._closed:
                self.close()

    def warm_up(self) -> None:
        """Compiles and captures every bucket, so that no call waits for that."""
        self.engine.warm_up()

    def close(self) -> None:
        """Closes the engine. CUDA graphs that captured a call must not be replayed afterwards."""
        self._closed = True
        self._current.close()
        self._captured.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __deepcopy__(self, memo: object) -> Self:
        """A copy of its parent shares it."""
        if self._parameters or self._modules:
            raise StateError(
                "a compiled module with live weights cannot be copied; copy its module and compile that"
            )
        return self

    def __repr__(self) -> str:
        return f"<CompiledModule on {self.engine!r}>"

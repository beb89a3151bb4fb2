"""A loaded engine."""

from typing import Self

from tensoracle.core import StateError
from tensoracle.core.dtypes import numpy_dtype
from tensoracle.runtime.backend.loaded_engine import LoadedEngine
from tensoracle.runtime.declaration import Range, TensorSpec
from tensoracle.runtime.entry import Entry
from tensoracle.runtime.execution import Execution, Specialization


class Engine:
    """An engine on one GPU, from `open_engine` or `load_engine`. Threads may share it."""

    def __init__(self, loaded: LoadedEngine, entry: Entry) -> None:
        self._loaded: LoadedEngine | None = loaded
        self._description = loaded.description
        self.entry = entry
        self.device = loaded.device

    def _specs(self, inputs: bool) -> dict[str, TensorSpec]:
        tensors = (tensor for tensor in self._description["tensors"] if tensor["input"] == inputs)
        return {
            tensor["name"]: TensorSpec(numpy_dtype(tensor["dtype"]), tuple(tensor["shape"]))
            for tensor in tensors
        }

    @property
    def inputs(self) -> dict[str, TensorSpec]:
        """Each input's NumPy dtype and shape, with -1 where a size varies."""
        return self._specs(inputs=True)

    @property
    def outputs(self) -> dict[str, TensorSpec]:
        return self._specs(inputs=False)

    @property
    def profiles(self) -> list[dict[str, Range]]:
        """For each optimisation profile, the Range of each ranged input."""
        return [
            {name: Range(**bounds) for name, bounds in ranges.items()}
            for ranges in self._description["profiles"]
        ]

    def create_execution(
        self, *, cuda_graphs: bool = True, specialization: Specialization = "auto"
    ) -> Execution:
        """An independent context with its own activation memory. It keeps the engine loaded until it is closed.

        With `cuda_graphs`, `run` replays recurring calls as CUDA graphs. `specialization` says when TensorRT-RTX
        compiles kernels for a particular shape: for recurring shapes ("auto"), for each ("eager"), or "never".

        Raises SignatureError, naming the tensor, for an engine that cannot be run.
        """
        if self._loaded is None:
            raise StateError("this engine is closed", kind="closed")
        return Execution(self._loaded, cuda_graphs=cuda_graphs, specialization=specialization)

    def close(self) -> None:
        """Lets go of the engine. Its GPU memory is freed once its executions are closed too."""
        self._loaded = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Engine {self.entry.name!r} {self.entry.key[:12]} on GPU {self.device}>"

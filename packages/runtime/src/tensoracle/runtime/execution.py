"""Running an engine: arrays in and out, or the caller's own buffers and stream."""

import json
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from tensoracle.core import ArgumentError, StateError, _native
from tensoracle.core.dtypes import numpy_dtype
from tensoracle.core.gpu import DeviceScope
from tensoracle.runtime.allocators import make_allocator
from tensoracle.runtime.backend.context import Context
from tensoracle.runtime.backend.loaded_engine import LoadedEngine
from tensoracle.runtime.context_source import ContextSource
from tensoracle.runtime.context_source import Specialization as Specialization
from tensoracle.runtime.declaration import Shape, as_shape


@dataclass(frozen=True)
class ExecutionStatistics:
    """How the calls to `run` were carried out, and what the execution holds for them now."""

    enqueues: int
    replays: int
    moved_replays: int
    """Those of the replays that pointed one graph at the call's own tensors."""
    staged_replays: int
    """Those of the replays that copied their tensors through the execution's own buffers."""
    captures: int
    graphs: int
    contexts: int


class Execution:
    """One sequence of calls to an engine, from `Engine.create_execution`.

    Give each thread its own to run them at once; threads that share one take turns in `run`. The raw level
    (`set_input_shapes`, `enqueue`) is for one thread at a time. After `close` or a fork, a call raises StateError.
    """

    def __init__(self, loaded: LoadedEngine, *, cuda_graphs: bool, specialization: Specialization) -> None:
        loaded.check_not_forked()
        self._loaded: LoadedEngine | None = loaded
        self._scope = DeviceScope(loaded.device)
        self._tensors = {tensor["name"]: tensor for tensor in loaded.description["tensors"]}
        with self._scope:
            self._source = source = ContextSource(loaded, specialization)
        self._runner = _native.Runner(
            source.signature,
            loaded.device,
            loaded.workspace_size,
            cuda_graphs,
            source.specializes,
            source.max_shape_changes,
            source.for_runner,
            make_allocator,
        )
        self._raw_contexts: dict[int, Context] = {}
        # Both are set by a successful set_input_shapes, and cleared by any other.
        self._raw: Context | None = None
        self._shapes: dict[str, Shape] = {}
        self._needs_shapes = loaded.ranged

    def _check_usable(self) -> LoadedEngine:
        if self._loaded is None:
            raise StateError("this execution is closed", kind="closed")
        self._loaded.check_not_forked()
        return self._loaded

    def run(
        self, inputs: Mapping[str, Any], *, out: Mapping[str, Any] | None = None, stream: Any = None
    ) -> dict[str, Any]:
        """Runs the engine on NumPy, torch, CuPy or JAX arrays, and returns every output by name.

        Outputs are new arrays of the inputs' kind, except those given in `out`, which are filled. With torch or CuPy
        arrays on the GPU the call does not wait: it runs on `stream`, by default the library's current one, and the
        results are ready for work issued to that current stream afterwards. With other arrays it waits.

        Raises ArgumentError for a wrong name, dtype, shape or device, or a strided GPU array; nothing has run then.
        """
        self._check_usable()
        return self._runner.run(inputs, out, stream)

    def set_input_shapes(self, shapes: Mapping[str, Sequence[int]]) -> None:
        """Sets the shapes of all ranged inputs for `enqueue`, and chooses the profile.

        Raises ArgumentError if one is missing or out of range. Nothing can then be enqueued until a call succeeds.
        """
        self._check_usable()
        self._raw, self._shapes, self._needs_shapes = None, {}, True
        if not isinstance(shapes, Mapping):
            raise ArgumentError(
                f"shapes must be a mapping from input names to shapes, not {type(shapes).__name__}"
            )
        given = {str(name): as_shape(shape, f"the shape of {name!r}") for name, shape in shapes.items()}
        profile = self._source.signature.select_profile(given)
        with self._scope:
            if profile not in self._raw_contexts:
                self._raw_contexts[profile] = self._source.for_raw_level(
                    profile, self._runner.workspace(), self._runner.stream()
                )
            outputs = self._raw_contexts[profile].set_shapes(given)
        self._raw, self._shapes, self._needs_shapes = self._raw_contexts[profile], given | outputs, False

    def _tensor(self, name: str) -> dict[str, Any]:
        self._check_usable()
        self._source.signature.find(str(name))
        tensor: dict[str, Any] = self._tensors[name]
        return tensor

    def get_tensor_shape(self, name: str) -> Shape:
        """A tensor's shape under the last `set_input_shapes`. Raises StateError if it varies and none has succeeded."""
        shape = tuple(self._tensor(name)["shape"])
        if -1 in shape and name not in self._shapes:
            raise StateError(f"the shape of {name!r} varies; call set_input_shapes first", kind="no_shapes")
        return self._shapes.get(name, shape)

    def get_tensor_dtype(self, name: str) -> np.dtype[Any]:
        return numpy_dtype(self._tensor(name)["dtype"])

    def enqueue(self, addresses: Mapping[str, int], stream: Any) -> None:
        """Issues one inference on `stream`, with a device address for every input and output.

        It neither copies nor waits, and can be captured in a CUDA graph once it has run at the same shapes. The
        buffers stay the caller's, and must live until the stream has finished with them.
        """
        self._check_usable()
        if self._needs_shapes:
            raise StateError(
                "the input shapes are not set; set_input_shapes must succeed before enqueue", kind="no_shapes"
            )
        try:
            given = {name: operator.index(address) for name, address in addresses.items()}
            self._source.signature.check_addresses(given)
        except (TypeError, AttributeError):
            raise ArgumentError("addresses must map tensor names to device addresses, as integers") from None
        handle = _native.stream_handle(stream)
        if self._raw is None:
            self.set_input_shapes({})
        assert self._raw is not None
        with self._scope:
            self._raw.enqueue(given, handle)

    @property
    def statistics(self) -> ExecutionStatistics:
        self._check_usable()
        return ExecutionStatistics(**json.loads(self._runner.statistics()))

    def _check_samples(self, entry: _native.Entry) -> None:
        self._runner.check_samples(entry)

    def close(self) -> None:
        """Waits for the calls to `run`, and frees the contexts and buffers. Closing again does nothing."""
        loaded, self._loaded = self._loaded, None
        if loaded is None or loaded.forked:
            return
        self._raw = None
        while self._raw_contexts:
            self._raw_contexts.popitem()[1].note_background_kernels()
        self._runner.close()
        self._source.close()
        if loaded.kernels is not None:
            loaded.kernels.flush()

    def __enter__(self) -> Self:
        self._check_usable()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

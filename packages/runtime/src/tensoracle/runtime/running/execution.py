"""Running an engine: arrays in and out, or the caller's own buffers and stream."""

import functools
import json
import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np

from tensoracle.core import ArgumentError, _native
from tensoracle.core.dtypes import numpy_dtype
from tensoracle.core.progress import can_draw
from tensoracle.core.terminal import show_status
from tensoracle.runtime.declaring.options import as_shape
from tensoracle.runtime.running import call_hooks

if TYPE_CHECKING:
    from tensoracle.runtime.profiling.layers import LayerProfile

Specialization = Literal["auto", "eager", "never"]
Pad = Mapping[str, float] | float
# As c/engine.h numbers them.
_SPECIALIZATIONS = ("auto", "eager", "never")
_MOVES = (None, True, False)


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


def encode_pad(pad: Pad) -> str:
    values = {}
    for name, given in (pad if isinstance(pad, Mapping) else {"*": pad}).items():
        value = given.item() if getattr(given, "ndim", None) == 0 else given  # type: ignore[attr-defined]
        if not isinstance(name, str) or not isinstance(value, int | float):
            raise ArgumentError(
                f"pad has {name!r}: {given!r}; it maps inputs' names to numbers, as in {{'ids': 0}}"
            )
        values[name] = value if isinstance(value, int) or math.isfinite(value) else str(value)
    return json.dumps(values)


def _encode_state(state: Mapping[str, str]) -> str:
    if not isinstance(state, Mapping) or not all(isinstance(name, str) for name in (*state, *state.values())):
        raise ArgumentError(f"state is {state!r}; it maps inputs to outputs, as in {{'past.*': 'present.*'}}")
    return json.dumps(dict(state))


class Execution:
    """One sequence of calls to an engine, from `Engine.create_execution`.

    Give each thread its own to run them at once; threads that share one take turns. After `close` or a fork, a
    call raises StateError.
    """

    def __init__(
        self,
        engine: _native.Engine,
        inputs: Mapping[str, Mapping[str, Any]],
        *,
        device: int,
        activations: _native.Activations | None,
        cuda_graphs: bool,
        move_graphs: bool | None,
        specialization: Specialization,
        pad: Pad | None,
        state: Mapping[str, str] | None,
    ) -> None:
        if specialization not in _SPECIALIZATIONS:
            raise ArgumentError(f"specialization is {specialization!r}; use 'auto', 'eager' or 'never'")
        if move_graphs not in _MOVES:
            raise ArgumentError(f"move_graphs is {move_graphs!r}; use True, False or None")
        self._inputs, self._device = inputs, device
        self._sibling: Any = functools.partial(
            Execution,
            engine,
            inputs,
            device=device,
            activations=activations,
            move_graphs=move_graphs,
            specialization="never" if specialization == "never" else "eager",
            pad=pad,
            state=state,
        )
        self._native = _native.Execution(
            engine,
            activations,
            _SPECIALIZATIONS.index(specialization),
            bool(cuda_graphs),
            _MOVES.index(move_graphs),
            "" if pad is None else encode_pad(pad),
            "" if state is None else _encode_state(state),
            call_hooks,
        )

    def run(
        self,
        inputs: Mapping[str, Any],
        *,
        out: Mapping[str, Any] | None = None,
        stream: Any = None,
        cast: bool = False,
    ) -> dict[str, Any]:
        """Runs the engine on NumPy, torch, CuPy or JAX arrays, or scalars, and returns every output by name.

        Outputs are new arrays of the inputs' kind, except those given in `out`, which are filled. With torch or CuPy
        arrays on the GPU the call does not wait: it runs on `stream`, by default the library's current one, and the
        results are ready for work issued to that current stream afterwards. With other arrays it waits. `cast`
        converts inputs to the engine's types: it may round, and refuses any other change of a value.

        An output whose size depends on the data has its true shape, so the call waits for the GPU. An array for it in
        `out` has the shape of its upper bound, and the result is a view of that.

        State is neither given nor returned. To set it, give it among the inputs; to read it, name it in `out`.

        Raises ArgumentError for a wrong name, dtype, shape or device, or a strided GPU array; nothing has run then.
        """
        try:
            return self._native.run(inputs, out, stream, bool(cast))
        except ArgumentError as error:
            if error.kind != "input_dtype":
                raise
            raise ArgumentError(self._advise_on_dtype(error, inputs), kind=error.kind) from None

    def _advise_on_dtype(self, error: ArgumentError, inputs: Mapping[str, Any]) -> str:
        advice = f"{str(error).removesuffix('.')}, or pass cast=True."
        for name, tensor in self._inputs.items():
            if call_hooks.jax_lacks(inputs.get(name), tensor["dtype"]):
                return f"{advice} JAX has no {tensor['dtype']} by default. {call_hooks.JAX_ADVICE}."
        return advice

    def warm_up(self) -> None:
        """Compiles and captures every bucket, and any other profile at its optimum, so that no call waits for that.

        It runs them on zeros, saves their kernels with the entry, and resets the state. A terminal shows its progress.
        """
        draws, done = can_draw(), 0
        try:
            while left := self._native.warm_up():
                done += 1
                if draws:
                    show_status(f"warming up: {done} of {done + left} profiles")
        finally:
            if draws:
                show_status("")

    def reset(self) -> None:
        """The next call to `run` starts from a state of zeros."""
        self._native.reset()

    def profile(self, inputs: Mapping[str, Any], *, runs: int = 20) -> "LayerProfile":
        """The time of each of the engine's layers on these inputs: the median of `runs` calls.

        It runs in contexts of its own, so this execution's graphs stay as they are. Raises what `run` raises.
        """
        from tensoracle.runtime.profiling.measuring import profile_layers

        self._native.check_open()
        return profile_layers(self._sibling, inputs, runs)

    def set_input_shapes(self, shapes: Mapping[str, Sequence[int]]) -> None:
        """Sets the shapes of all ranged inputs for `enqueue`, and chooses the profile. A shape tensor gives its values.

        Raises ArgumentError if one is missing or out of range. Nothing can then be enqueued until a call succeeds.
        """
        self._native.clear_shapes()
        if not isinstance(shapes, Mapping):
            raise ArgumentError(
                f"shapes must be a mapping from input names to shapes, not {type(shapes).__name__}"
            )
        given = {}
        for name, shape in shapes.items():
            holds_values = name in self._inputs and self._inputs[name]["shape_tensor"]
            given[str(name)] = as_shape(np.ravel(shape) if holds_values else shape, f"the shape of {name!r}")
        self._native.set_shapes(given)

    def get_tensor_shape(self, name: str) -> tuple[int, ...]:
        """A tensor's shape under the last `set_input_shapes`. Raises StateError if it varies and none has succeeded."""
        return self._native.shape(str(name))

    def get_tensor_dtype(self, name: str) -> np.dtype[Any]:
        return numpy_dtype(self._native.dtype(str(name)))

    def enqueue(self, addresses: Mapping[str, int], stream: Any) -> None:
        """Issues one inference on `stream`, with a device address for every input and output but the shape tensors.

        It neither copies nor waits, and can be captured in a CUDA graph once it has run at the same shapes. The
        buffers stay the caller's, and must live until the stream has finished with them.
        """
        try:
            given = {name: operator.index(address) for name, address in addresses.items()}
            if not all(isinstance(name, str) and 0 <= address < 1 << 64 for name, address in given.items()):
                raise TypeError
        except (TypeError, AttributeError):
            raise ArgumentError("addresses must map tensor names to device addresses, as integers") from None
        self._native.enqueue(given, stream)

    @property
    def statistics(self) -> ExecutionStatistics:
        return ExecutionStatistics(**json.loads(self._native.statistics()))

    def close(self) -> None:
        """Waits for the calls to `run`, and frees the contexts and buffers. Closing again does nothing.

        A signal handler or a finaliser may call it at any time.
        """
        self._sibling = None
        self._native.close()

    def __enter__(self) -> Self:
        self._native.check_open()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

"""A loaded engine."""

import contextlib
import json
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from tensoracle.core import ArgumentError, RefitError, StateError, TensoracleError, _native
from tensoracle.core.dtypes import numpy_dtype
from tensoracle.runtime.backend.loaded_engine import LoadedEngine
from tensoracle.runtime.declaring.options import Range, Shape, TensorSpec
from tensoracle.runtime.running.entry import Entry
from tensoracle.runtime.running.execution import Execution, Pad, Specialization, encode_pad

_RUN_KEYWORDS = ("out", "stream", "cast")


class Engine:
    """An engine on one GPU, from `open_engine` or `load_engine`. Threads may share it."""

    def __init__(self, loaded: _native.Engine, entry: Entry, device: int) -> None:
        self._loaded: _native.Engine | None = loaded
        self._description = json.loads(loaded.describe())
        tensors = self._description["tensors"]
        self._inputs = {tensor["shown_as"]: tensor for tensor in tensors if tensor["input"]}
        lengths = {name for tensor in tensors for _, name in tensor.get("lengths", ())}
        self._outputs = {
            one["name"]: one for one in tensors if not one["input"] and one["name"] not in lengths
        }
        self._run_keywords = frozenset(_RUN_KEYWORDS) - self._inputs.keys()
        self._threads = threading.local()
        self._kept: weakref.WeakSet[Execution] = weakref.WeakSet()
        self._spare: list[Execution] = []
        self._pad: Pad | None = None  # for the executions that it keeps
        self._activations: ActivationMemory | None = None  # likewise
        # For a refittable engine: its backend's side, and what carries out `refit`.
        self._plan: LoadedEngine | None = None
        self._refit: Callable[[Engine, Any, Mapping[str, Any]], None] | None = None
        self.entry = entry
        self.device = device

    @staticmethod
    def _specs(tensors: Mapping[str, Any]) -> dict[str, TensorSpec]:
        return {
            name: TensorSpec(numpy_dtype(tensor["dtype"]), tuple(tensor["shape"]))
            for name, tensor in tensors.items()
        }

    @property
    def inputs(self) -> dict[str, TensorSpec]:
        """Each input's NumPy dtype and shape, with -1 where a size varies."""
        return self._specs(self._inputs)

    @property
    def outputs(self) -> dict[str, TensorSpec]:
        return self._specs(self._outputs)

    @property
    def shape_inputs(self) -> list[str]:
        """The inputs that are shape tensors: their values decide other shapes."""
        return [name for name, tensor in self._inputs.items() if tensor["shape_tensor"]]

    @property
    def aliases(self) -> dict[str, str]:
        """For each output that the engine writes over one of its inputs, that input."""
        return {name: tensor["aliases"] for name, tensor in self._outputs.items() if tensor["aliases"]}

    @property
    def lengths(self) -> dict[str, dict[int, str]]:
        """For each output whose size depends on the data, those axes, each with the name of its length.

        `run` gives such an output its true shape. `enqueue` needs an address for each length too, which is one int64.
        """
        return {
            name: dict(tensor["lengths"]) for name, tensor in self._outputs.items() if "lengths" in tensor
        }

    @property
    def profiles(self) -> list[dict[str, Range]]:
        """For each optimisation profile, the Range of each ranged input; for a shape tensor, that of its values."""
        return [
            {
                name: Range(**ranges[tensor["name"]])
                for name, tensor in self._inputs.items()
                if tensor["name"] in ranges
            }
            for ranges in self._description["profiles"]
        ]

    @property
    def buckets(self) -> list[dict[str, Shape]]:
        """For each bucket, from the smallest, the shape of each input that varies."""
        profiles = self.profiles
        return [
            {name: bounds.opt for name, bounds in profiles[number].items()}
            for number in self._description["buckets"]
        ]

    @property
    def activation_bytes(self) -> int:
        """The GPU memory that each execution takes for the engine's intermediate values."""
        return int(self._description["activation_bytes"])

    def create_execution(
        self,
        *,
        cuda_graphs: bool = True,
        specialization: Specialization = "auto",
        move_graphs: bool | None = None,
        activations: "ActivationMemory | None" = None,
        pad: Pad | None = None,
        state: Mapping[str, str] | None = None,
    ) -> Execution:
        """An independent context. It keeps the engine loaded until it is closed.

        With `cuda_graphs`, `run` replays recurring calls as CUDA graphs. `move_graphs` says whether it may point a
        graph at new addresses by rewriting its kernels' arguments; by default, unless the engine has plugins.
        `specialization` says when TensorRT-RTX compiles kernels for a particular shape: for recurring shapes ("auto"),
        for each ("eager"), or "never". With `activations` it has no activation memory of its own.

        With `pad`, a value for each input or one for all, `run` fills a call between buckets to the next, and cuts
        its outputs back. `state` maps inputs to the outputs that stay on the GPU to be those inputs of the next call.
        In their names, `*` is any text.

        Raises SignatureError, naming the tensor, for an engine that cannot be run, and ArgumentError for a `pad` or
        `state` that does not fit it, or a `pad` whose values would reach an answer.
        """
        loaded = self._open()
        if activations is not None and not isinstance(activations, ActivationMemory):
            raise ArgumentError(f"activations is a {type(activations).__name__}; pass an ActivationMemory")
        return Execution(
            loaded,
            self._inputs,
            device=self.device,
            activations=None if activations is None else activations._native,
            cuda_graphs=cuda_graphs,
            move_graphs=move_graphs,
            specialization=specialization,
            pad=pad,
            state=state,
        )

    def __call__(self, inputs: Mapping[str, Any] | None = None, /, **named: Any) -> dict[str, Any]:
        """`Execution.run`, on an execution that the engine keeps for this thread until either ends.

        Give the inputs as keywords or as one mapping. `out`, `stream` and `cast` are run's, unless the engine has an
        input of that name and no mapping is given.
        """
        execution = self._execution_for_thread()
        keywords = self._run_keywords if inputs is None else _RUN_KEYWORDS
        options = {name: named.pop(name) for name in keywords if name in named} if named else {}
        if inputs is not None and named:
            raise ArgumentError(f"give the inputs as keywords or as one mapping, not both: {min(named)!r}")
        return execution.run(named if inputs is None else inputs, **options)

    def warm_up(self) -> None:
        """`Execution.warm_up`, on this thread's execution. Others compile nothing then, but capture their graphs."""
        self._execution_for_thread().warm_up()

    def refit(self, graph: Any, **options: Any) -> None:
        """Gives this engine, which must be `refittable`, the weights of another checkpoint, in place.

        The arguments are `open_engine`'s. Those left out are as when it was opened, except `samples`. The new entry
        is first saved and checked, and becomes `entry`. Calls on other threads wait while the weights are copied, so
        each answers with the old ones or with the new; executions, their graphs and their state stay.

        Raises RefitError if the new weights need an engine of their own, and what `open_engine` does. The engine
        then keeps its weights.
        """
        self._open()
        if self._refit is None:
            raise RefitError(
                f"{self!r} cannot be refitted: that needs refittable=True, and a backend that can build",
                kind="not_refittable",
            )
        self._refit(self, graph, options)

    def _open(self) -> _native.Engine:
        loaded = self._loaded
        if loaded is None:
            raise StateError("this engine is closed", kind="closed")
        return loaded

    def _how_rows_mix(self, inputs: Sequence[str]) -> str:
        """The rows are the first axis of these inputs. Empty if the engine computes each alone."""
        return str(json.loads(self._open().check_rows(json.dumps(inputs)))["why"])

    def _check_padding(self, pad: Pad) -> None:
        """Raises ArgumentError if filling any axis but the first with these values would change an answer."""
        self._open().check_padding(encode_pad(pad))

    def _pad_calls(self, pad: Pad) -> None:
        """Before the first call. It makes this thread's execution, so that a wrong `pad` fails here."""
        self._pad = pad
        try:
            self._execution_for_thread()
        except ArgumentError:
            self._pad = None
            raise

    def _make_spare_execution(self) -> None:
        """For `_take_execution`, which must be called before the engine is given `_pad` or `_activations`."""
        self._spare.append(self.create_execution())
        self._kept.add(self._spare[-1])

    def _prepare_spare_execution(self, shapes: Mapping[str, Shape]) -> None:
        """Makes its context for a call of these shapes, in which TensorRT-RTX loads its kernels."""
        # A failure shows again in that call.
        with contextlib.suppress(TensoracleError):
            if not self.shape_inputs:
                self._spare[-1]._native.prepare({name: shapes[name] for name in self._inputs})

    def _take_execution(self) -> Execution:
        try:
            return self._spare.pop()
        except IndexError:
            return self.create_execution(pad=self._pad, activations=self._activations)

    def _execution_for_thread(self) -> Execution:
        execution: Execution | None = getattr(self._threads, "execution", None)
        if execution is not None:
            return execution
        execution = self._take_execution()
        self._kept.add(execution)
        # Another thread may have closed the engine meanwhile, and missed this one.
        if self._loaded is None:
            execution.close()
        self._threads.execution = execution
        return execution

    def close(self) -> None:
        """Lets go of the engine. Its GPU memory is freed once the executions that you created are closed too."""
        self._loaded = self._plan = None
        while True:
            try:
                execution = self._kept.pop()
            except KeyError:
                return
            execution.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Engine {self.entry.name!r} {self.entry.key[:12]} on GPU {self.device}>"


class ActivationMemory:
    """GPU memory that executions of these engines can share: `create_execution(activations=memory)`.

    It is as large as the largest engine needs. Calls of the executions that share it take turns, on the GPU too. It
    is freed when it has been dropped and they are closed.
    """

    def __init__(self, *engines: Engine) -> None:
        if not engines or not all(isinstance(engine, Engine) for engine in engines):
            raise ArgumentError(
                "ActivationMemory takes the engines that will share it: ActivationMemory(a, b)"
            )
        devices = sorted({engine.device for engine in engines})
        if len(devices) > 1:
            raise ArgumentError(f"engines that share memory must be on one GPU; these are on {devices}")
        self.device = devices[0]
        self.size = max(engine.activation_bytes for engine in engines)
        self._native = _native.make_activations(self.device, self.size)

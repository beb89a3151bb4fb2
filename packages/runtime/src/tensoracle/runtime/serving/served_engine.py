"""An engine behind a Batcher: it checks requests, joins them into a batch, runs it and cuts the outputs apart."""

import contextlib
import logging
from collections.abc import Hashable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from tensoracle.core import ArgumentError, SignatureError, _native
from tensoracle.runtime.declaring.options import Shape
from tensoracle.runtime.running.engine import Engine
from tensoracle.runtime.running.execution import Execution
from tensoracle.runtime.serving.array_kinds import Restore, to_numpy
from tensoracle.runtime.serving.routing import Route, Router

if TYPE_CHECKING:
    import asyncio

Results = dict[str, Any]

_log = logging.getLogger("tensoracle")
# One batch is copied in or out while the other has the GPU.
EXECUTIONS = 2
_MAX_KNOWN_SHAPES = 4096


def _copy(array: NDArray[Any]) -> NDArray[Any]:
    """NumPy lets go of the GIL to copy over 500 elements. Among many callers, getting it back takes far longer."""
    if array.size <= 500 or array.nbytes > 1 << 17:
        return array.copy()
    return np.ndarray(array.shape, array.dtype, bytearray(array.tobytes()))


@dataclass(eq=False, slots=True, weakref_slot=True)
class Request:
    """One caller's, from its acceptance to its answer."""

    served: "ServedEngine"
    arrays: dict[str, NDArray[Any]]
    route: Route
    group: Hashable
    restore: Restore | None
    number: int = 0
    """Its place in the order of arrival."""
    future: "Future[Results] | asyncio.Future[Results] | None" = None
    """None once it is answered, so that the two do not keep each other alive."""


def rows_of(batch: Iterable[Request]) -> int:
    return sum([request.route.rows for request in batch])


def _size(batch: Sequence[Request]) -> int:
    return batch[0].route.size_for(rows_of(batch))


class ServedEngine:
    def __init__(self, engine: Engine, pad: Mapping[str, Any], max_batch: int | None, cast: bool) -> None:
        if not hasattr(engine, "create_execution"):
            raise ArgumentError(f"a Batcher takes an Engine, not {type(engine).__name__}")
        if engine.shape_inputs:
            raise SignatureError(
                f"input {engine.shape_inputs[0]!r} is a shape tensor, which a Batcher cannot join"
            )
        # Outputs whose size depends on the data cannot be shared out or cut back, so each request runs as it is.
        self._passes_on = bool(engine.lengths)
        outputs, pad = ({}, {}) if self._passes_on else (engine.outputs, pad)
        self._router = Router(engine.inputs, outputs, engine.profiles, pad, max_batch)
        engine._check_padding(self._router.pad)
        if mixing := engine._how_rows_mix(self._router.batched):
            _log.warning("the Batcher runs each request alone, since the engine mixes its rows: %s", mixing)
            self._router.joins_rows = False
        self._dtypes = {name: np.dtype(spec.dtype) for name, spec in engine.inputs.items()}
        self._cast = cast
        self._routes: dict[tuple[Shape, ...], Route] = {}
        self._cuts: dict[tuple[Shape, ...], dict[str, tuple[slice, ...]]] = {}
        self._outputs = list(engine.outputs)
        with contextlib.ExitStack() as stack:
            self.idle = [stack.enter_context(engine.create_execution()) for _ in range(EXECUTIONS)]
            if engine.buckets or not any(engine.profiles):
                for execution in self.idle:
                    execution.warm_up()
            stack.pop_all()
        self._executions = tuple(self.idle)
        self.pending = 0
        """Its requests that wait or run. The scheduler's lock guards this and `idle`."""

    def close(self) -> None:
        for execution in self._executions:
            execution.close()

    def _check_names(self, inputs: object) -> None:
        if not isinstance(inputs, Mapping):
            raise ArgumentError(f"a request maps input names to arrays; this is a {type(inputs).__name__}")
        for name in (*inputs, *self._dtypes):
            if name not in self._dtypes:
                raise ArgumentError(
                    f"{name!r} is not an input; those are {', '.join(map(repr, self._dtypes))}"
                )
            if name not in inputs:
                raise ArgumentError(f"input {name!r} is missing")

    def accept(self, inputs: Mapping[str, Any]) -> Request:
        """A request with its own copies of the arrays. Raises ArgumentError."""
        if type(inputs) is not dict or inputs.keys() != self._dtypes.keys():
            self._check_names(inputs)
        arrays, restore = {}, None
        for name, dtype in self._dtypes.items():
            value = inputs[name]
            if type(value) is np.ndarray and value.dtype == dtype:
                arrays[name] = _copy(value)
            else:
                arrays[name], own = to_numpy(value, dtype, name, self._cast)
                restore = restore or own
        shapes = tuple([array.shape for array in arrays.values()])
        if (route := self._routes.get(shapes)) is None:
            if len(self._routes) >= _MAX_KNOWN_SHAPES:
                self._routes.clear()
            route = self._routes[shapes] = self._router.route(dict(zip(arrays, shapes, strict=True)))
        # An input with no rows goes to the engine once, so only requests that agree in it can be joined.
        shared = [arrays[name].tobytes() for name in self._router.shared]
        return Request(self, arrays, route, (self, route.group, *shared), restore)

    def _join(self, batch: Sequence[Request], size: int) -> dict[str, NDArray[Any]]:
        if batch[0].route.fills(size):
            return batch[0].arrays
        joined, rows = dict(batch[0].arrays), rows_of(batch)
        is_padded = any(request.route.is_padded for request in batch)
        for name, row in batch[0].route.padded.items():
            array = joined[name] = np.empty((size, *row), self._dtypes[name])
            if is_padded and name in self._router.pad:
                array[:rows] = self._router.pad[name]
            start = 0
            for request in batch:
                stop = start + request.route.rows
                array[(slice(start, stop), *request.route.places[name])] = request.arrays[name]
                start = stop
            # A real row is sure to be one that the model can take.
            if rows < size:
                array[rows:] = array[0]
        return joined

    def _cut_for(self, route: Route, execution: Execution) -> Mapping[str, tuple[slice, ...]]:
        """Where the request's own outputs lie in a row of the padded ones."""
        key = tuple(shape[name in self._router.batched :] for name, shape in route.shapes.items())
        if (cut := self._cuts.get(key)) is None:
            rows = self._router.rows_to_probe(route.shapes)
            assert rows is not None
            ranged = {name: (rows, *route.shapes[name][1:]) for name in self._router.batched}
            execution.set_input_shapes({**route.shapes, **ranged})
            cut = {name: tuple(map(slice, execution.get_tensor_shape(name)[1:])) for name in self._outputs}
            if len(self._cuts) >= _MAX_KNOWN_SHAPES:
                self._cuts.clear()
            self._cuts[key] = cut
        return cut

    def start(self, batch: Sequence[Request], execution: Execution) -> _native.StartedCall | None:
        """Never waits. None if the execution has yet to compile or capture for this batch."""
        return execution._native.start(self._join(batch, _size(batch)))

    def run(
        self, batch: Sequence[Request], execution: Execution, started: _native.StartedCall | None = None
    ) -> list[Results]:
        size = _size(batch)
        outputs = execution._native.collect(started) if started else execution.run(self._join(batch, size))
        if self._passes_on:
            return [outputs]
        for name, output in outputs.items():
            if len(output) != size:
                raise SignatureError(
                    f"a batch of {size} rows gave {len(output)} in output {name!r}, so they cannot be shared out"
                )
        if batch[0].route.fills(size):
            return [outputs]
        results, start = [], 0
        for request in batch:
            route = request.route
            own = slice(start, start + route.rows)
            # Copies, since a view would keep the whole batch alive, and show it to every caller.
            if route.is_padded and self._router.outputs_vary:
                cut = self._cut_for(route, execution)
                results.append({name: _copy(output[(own, *cut[name])]) for name, output in outputs.items()})
            else:
                results.append({name: _copy(output[own]) for name, output in outputs.items()})
            start = own.stop
        return results

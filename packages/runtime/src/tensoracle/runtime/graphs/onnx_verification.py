"""The inputs on which an ONNX model's engine is checked: those of `verify=`, or made-up ones."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensoracle.core import BuildError
from tensoracle.core.dtypes import numpy_dtype
from tensoracle.runtime.declaration import Profile
from tensoracle.runtime.graphs.checked_shapes import answer_each, plan_shapes
from tensoracle.runtime.graphs.references import (
    Arrays,
    Reference,
    identify_arrays,
    resized,
)
from tensoracle.runtime.graphs.varying import Shapes, VaryingSizes, at_bound
from tensoracle.runtime.graphs.verify_inputs import parse_verify
from tensoracle.runtime.onnx_outline import Outline, Port


def _made_up(port: Port, shape: tuple[int, ...], random: "np.random.Generator") -> NDArray[Any]:
    dtype = numpy_dtype(port.dtype)
    if "mask" in port.name.lower():
        return np.ones(shape, dtype)
    if "float" in port.dtype:
        return np.asarray(random.standard_normal(shape, np.float32), dtype)
    # Every table has the rows 0 and 1. Bytes are pixels.
    return np.asarray(random.integers(0, 256 if port.dtype == "uint8" else 2, shape), dtype)


def _gives_values(port: Port, profile: Profile) -> bool:
    """Whether its Range is one of values, as a shape tensor's is."""
    bounds = profile.get(port.name)
    fixed = all(isinstance(size, int) for size in port.axes)
    return bounds is not None and fixed and "int" in port.dtype and not bounds.min == bounds.max == port.axes


class Verification:
    def __init__(self, verify: object, outline: Outline, profiles: Sequence[Profile]) -> None:
        """Raises ArgumentError for inputs that the model or the profiles do not take."""
        self._ports = outline.inputs
        self._values = {
            port.name: profiles[0][port.name].opt for port in self._ports if _gives_values(port, profiles[0])
        }
        self._profiles = [
            {name: bounds for name, bounds in profile.items() if name not in self._values}
            for profile in profiles
        ]
        self._given = parse_verify(verify, self._ports, self._profiles)

    def identify(self) -> object:
        return list(map(identify_arrays, self._given)) or "made-up inputs"

    def _make_up(self) -> Arrays:
        fixed = {
            port.name: tuple(size for size in port.axes if isinstance(size, int)) for port in self._ports
        }
        shapes, random = at_bound(self._profiles[0], fixed, "opt"), np.random.default_rng(0)
        return {
            port.name: np.array(self._values[port.name], port.dtype).reshape(shapes[port.name])
            if port.name in self._values
            else _made_up(port, shapes[port.name], random)
            for port in self._ports
        }

    def answers(self, run: Callable[[Arrays], Arrays], network_name: Callable[[str], str]) -> list[Reference]:
        """For each set of inputs, and for the first at other shapes. Raises BuildError."""

        def answer(inputs: Arrays) -> Reference:
            return Reference({network_name(name): array for name, array in inputs.items()}, run(inputs))

        def answer_at(shapes: Shapes) -> Reference:
            return answer({name: resized(array, shapes[name]) for name, array in listed[0].items()})

        listed = self._given or [self._make_up()]
        try:
            references = [answer(inputs) for inputs in listed]
        except BuildError as error:
            advice = (
                "" if self._given else "\nThose inputs were made up; give real ones, as in verify=[{'x': x}]."
            )
            raise BuildError(f"{error}{advice}", kind=error.kind) from None
        done = [{name: array.shape for name, array in inputs.items()} for inputs in listed]
        sizes = VaryingSizes({port.name: port.axes for port in self._ports}, self._profiles)
        return [*references, *answer_each(answer_at, plan_shapes(sizes, done[0]), done)]

"""The inputs on which an ONNX model's engine is checked: those of `verify=`, or made-up ones."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np

from tensoracle.core import BuildError
from tensoracle.runtime.declaration import Profile
from tensoracle.runtime.graphs.onnx_inputs import ATTEMPTS, MadeUpPort, Role, choose, make_up
from tensoracle.runtime.graphs.references import (
    Arrays,
    Reference,
    Shapes,
    at_bound,
    at_other_shapes,
    holds,
    identify_arrays,
    resized,
)
from tensoracle.runtime.graphs.verify_inputs import parse_verify
from tensoracle.runtime.onnx_outline import Outline, Port


class Session(Protocol):
    """The converter's, which gives the model's own answers. It raises BuildError."""

    source: str
    roles: Mapping[str, Role]

    def __call__(self, inputs: Arrays) -> Arrays: ...

    def slack(self, inputs: Arrays, outputs: Arrays) -> Mapping[str, float]: ...


def _gives_values(port: Port, profile: Profile) -> bool:
    """Whether its Range is one of values, as a shape tensor's is."""
    bounds = profile.get(port.name)
    fixed = all(isinstance(size, int) for size in port.axes)
    if bounds is None or not fixed or "int" not in port.dtype:
        return False
    # For one element, (1,) may be its shape or its value. A value of 1 suits both.
    return port.axes == (1,) or not bounds.min == bounds.max == port.axes


def _count_nonfinite(outputs: Arrays) -> int:
    floats = (array for array in outputs.values() if "float" in array.dtype.name)
    return sum(int(np.count_nonzero(~np.isfinite(array))) for array in floats)


class Verification:
    def __init__(
        self,
        verify: object,
        outline: Outline,
        profiles: Sequence[Profile],
        network_names: Mapping[str, str] | None = None,
    ) -> None:
        """`network_names` has TensorRT's name for each input.

        Raises ArgumentError for inputs that the model or the profiles do not take.
        """
        self._ports = outline.inputs
        self._network_names = network_names or {port.name: port.name for port in self._ports}
        shape_tensors = [port.name for port in self._ports if _gives_values(port, profiles[0])]
        self._values = [
            {name: profile[name].opt for name in shape_tensors if name in profile} for profile in profiles
        ]
        self._profiles = [
            {name: bounds for name, bounds in profile.items() if name not in shape_tensors}
            for profile in profiles
        ]
        self._fixed = {
            port.name: tuple(size for size in port.axes if isinstance(size, int)) for port in self._ports
        }
        self._given = parse_verify(verify, self._ports, self._profiles)
        self._roles: Mapping[str, Role] = {}
        self._attempt = 0
        self._first: tuple[Arrays, Arrays] | None = None

    def identify(self) -> object:
        return list(map(identify_arrays, self._given)) or "made-up inputs"

    def made_up_ports(self, shapes: Shapes) -> dict[str, MadeUpPort]:
        """How each input is made at these shapes. It is final once there has been an answer."""
        fitting = (
            values for values, own in zip(self._values, self._profiles, strict=True) if holds(own, shapes)
        )
        values = next(fitting, self._values[0])
        return {
            port.name: MadeUpPort(port.dtype, "fixed", values[port.name])
            if port.name in values
            else choose(port, self._roles, self._attempt)
            for port in self._ports
        }

    def make_up(self, shapes: Shapes | None = None, seed: int = 0) -> Arrays:
        """By default at the shapes that the engine is tuned for."""
        shapes, random = shapes or self._at("opt"), np.random.default_rng(seed)
        return {
            name: make_up(port, shapes[name], random) for name, port in self.made_up_ports(shapes).items()
        }

    def _at(self, bound: str) -> Shapes:
        return at_bound(self._profiles[0], self._fixed, bound)

    def _runs_at_least_shapes(self, run: Session) -> bool:
        """A length or an index that suits larger shapes may not."""
        try:
            return self._at("min") == self._at("opt") or bool(run(self.make_up(self._at("min"))))
        except BuildError:
            return False

    def _settle(self, run: Session) -> tuple[Arrays, Arrays]:
        """Chooses the attempt that the model takes best. Returns its inputs and outputs at the opt shapes."""
        self._roles = run.roles
        tried: dict[tuple[bool, int, int], tuple[Arrays, Arrays]] = {}
        errors = []
        for self._attempt in range(ATTEMPTS):
            inputs = self.make_up()
            try:
                outputs = run(inputs)
            except BuildError as error:
                errors.append(error)
                continue
            flaws = not self._runs_at_least_shapes(run), _count_nonfinite(outputs)
            tried[*flaws, self._attempt] = inputs, outputs
            if not any(flaws):
                break
        if not tried:
            raise BuildError(
                f"{errors[0]}\nThose inputs were made up for the check, and it took no others. Give real ones, as in "
                "verify=[{'x': x}] (--verify inputs.npz); or give verify=False (--no-verify), and go unchecked.",
                kind="reference",
            )
        self._attempt = min(tried)[-1]
        return tried[min(tried)]

    def _reference(self, run: Session, inputs: Arrays, outputs: Arrays | None = None) -> Reference:
        outputs = run(inputs) if outputs is None else outputs
        named = {self._network_names[name]: array for name, array in inputs.items()}
        return Reference(named, outputs, run.slack(inputs, outputs))

    def answer_at(self, run: Session, shapes: Shapes, seed: int) -> Reference:
        """The model's answer at any shapes, on fresh values that `seed` decides. Raises BuildError.

        `shapes` goes by the model's names or TensorRT's, and may leave out what is fixed. If the caller gave inputs,
        the model may need their like, so the first of them are cut or repeated instead.
        """
        shapes = {
            name: shapes.get(name, shapes.get(self._network_names[name], own))
            for name, own in self._fixed.items()
        }
        if self._given:
            return self._reference(
                run, {name: resized(array, shapes[name]) for name, array in self._given[0].items()}
            )
        self._first = self._first or self._settle(run)
        return self._reference(run, self.make_up(shapes, seed))

    def answers(self, run: Session) -> list[Reference]:
        """For each set of inputs, and at other shapes. Raises BuildError."""
        if self._given:
            listed = [(inputs, run(inputs)) for inputs in self._given]
        else:
            self._first = self._first or self._settle(run)
            listed = [self._first]
        done = [{name: array.shape for name, array in inputs.items()} for inputs, _ in listed]
        seeds = itertools.count(1)
        return [
            *(self._reference(run, *pair) for pair in listed),
            *at_other_shapes(lambda shapes: self.answer_at(run, shapes, next(seeds)), self._profiles, done),
        ]

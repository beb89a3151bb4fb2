"""The inputs on which an ONNX model's engine is checked: those of `verify=`, or made-up ones."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np

from tensoracle.core import BuildError
from tensoracle.runtime.declaring.options import Profile
from tensoracle.runtime.declaring.ports import Port
from tensoracle.runtime.graphs.checked_shapes import USUAL_SAMPLES, answer_each, plan_shapes
from tensoracle.runtime.graphs.made_up import MadeUp, Values, make_up
from tensoracle.runtime.graphs.onnx.inputs import ATTEMPTS, MadeUpPort, Role, choose, values_of
from tensoracle.runtime.graphs.onnx.outline import Outline
from tensoracle.runtime.graphs.references import (
    Arrays,
    Reference,
    References,
    Rows,
    identify_arrays,
    shapes_of,
    values_like,
)
from tensoracle.runtime.graphs.rows import examine_rows
from tensoracle.runtime.graphs.varying import Shapes, VaryingSizes, at_bound, holds
from tensoracle.runtime.graphs.verify_inputs import parse_verify


class Session(Protocol):
    """The converter's, which gives the model's own answers. It raises BuildError."""

    source: str

    @property
    def roles(self) -> Mapping[str, Role]: ...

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


def _answer(run: Session, made: MadeUp) -> Reference:
    return Reference(made.inputs, run(made.inputs), draws=made.draws)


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
        self._first: Reference | None = None

    def identify(self) -> object:
        return list(map(identify_arrays, self._given)) or "made-up inputs"

    def _values_at(self, shapes: Shapes) -> dict[str, Values]:
        """If the caller gave inputs, the model may need their like."""
        if self._given:
            return {name: values_like(array) for name, array in self._given[0].items()}
        fitting = (
            values for values, own in zip(self._values, self._profiles, strict=True) if holds(own, shapes)
        )
        values = next(fitting, self._values[0])
        return {
            port.name: values_of(
                MadeUpPort(port.dtype, "fixed", values[port.name])
                if port.name in values
                else choose(port, self._roles, self._attempt)
            )
            for port in self._ports
        }

    def make_up(self, shapes: Shapes | None = None, seed: int = 0) -> MadeUp:
        """By default at the shapes that the engine is tuned for."""
        shapes = shapes or self._at("opt")
        return make_up(self._values_at(shapes), shapes, seed, len(self._profiles) + USUAL_SAMPLES)

    def _at(self, bound: str) -> Shapes:
        return at_bound(self._profiles[0], self._fixed, bound)

    def _runs_at_least_shapes(self, run: Session) -> bool:
        """A length or an index that suits larger shapes may not."""
        try:
            return self._at("min") == self._at("opt") or bool(run(self.make_up(self._at("min")).inputs))
        except BuildError:
            return False

    def _settle(self, run: Session) -> Reference:
        """Chooses the attempt that the model takes best. Returns its answer at the opt shapes."""
        self._roles = run.roles
        tried: dict[tuple[bool, int, int], Reference] = {}
        errors = []
        for self._attempt in range(ATTEMPTS):
            try:
                answer = _answer(run, self.make_up())
            except BuildError as error:
                errors.append(error)
                continue
            flaws = not self._runs_at_least_shapes(run), _count_nonfinite(answer.outputs)
            tried[*flaws, self._attempt] = answer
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

    def _for_network(self, run: Session, sample: Reference) -> Reference:
        """With its slack, and its inputs under TensorRT's names."""
        names = self._network_names
        return replace(
            sample,
            inputs={names[name]: array for name, array in sample.inputs.items()},
            draws={names[name]: draw for name, draw in sample.draws.items()},
            slack=run.slack(sample.inputs, sample.outputs),
        )

    def answer_at(self, run: Session, extents: Shapes, seed: int) -> Reference | None:
        """The model's answer at any shapes, by TensorRT's names, on values that `seed` decides. Raises BuildError.

        A shape tensor gives its values in place of its shape. None if they are not those that are made up.
        """
        own = {name: extents[theirs] for name, theirs in self._network_names.items()}
        if not self._given:
            self._first = self._first or self._settle(run)
        made = self.make_up(own | {name: self._fixed[name] for name in self._values[0]}, seed)
        if any(
            own[name] not in (self._fixed[name], tuple(made.inputs[name].ravel())) for name in self._values[0]
        ):
            return None
        return self._for_network(run, _answer(run, made))

    def references(self, run: Session, precision: str, *, tries_rows: bool = True) -> References:
        """The answers to each set of inputs, and at other shapes. Raises BuildError."""
        if not self._given:
            self._first = self._first or self._settle(run)
        samples = [self._first] if self._first else [Reference(inputs, run(inputs)) for inputs in self._given]
        done, seeds = [shapes_of(sample.inputs) for sample in samples], itertools.count(1)
        sizes = VaryingSizes({port.name: port.axes for port in self._ports}, self._profiles)
        samples += answer_each(
            lambda shapes: _answer(run, self.make_up(shapes, next(seeds))), plan_shapes(sizes, done[0]), done
        )
        # An input that is an output too has one name here, and two in the engine.
        is_renamed = any(own != theirs for own, theirs in self._network_names.items())
        rows = Rows() if is_renamed or not tries_rows else examine_rows(run, sizes, samples)
        return References([self._for_network(run, sample) for sample in samples], run.source, precision, rows)

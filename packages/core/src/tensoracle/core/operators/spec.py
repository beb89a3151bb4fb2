"""What a bundle declares about one operator."""

import dataclasses
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Any

from tensoracle.core.errors import ArgumentError
from tensoracle.core.operators.formulas import Formula, names_in, parse_formula
from tensoracle.core.operators.tensor_types import ELEMENT_TYPES, TensorType, parse_tensor_type

_NAME = re.compile(r"[A-Za-z_][\w.]*::[A-Za-z_]\w*", re.ASCII)
_TABLES = ("inputs", "outputs", "workspace", "arguments", "defaults", "initial", "requires")
# A manifest sorts the keys of a table, and the order of these matters.
_ORDERED = ("inputs", "outputs")

Signature = Sequence[Sequence[str]]
"""A kernel's parameters, each with its name and type."""


@dataclass(frozen=True)
class OperatorSpec:
    """How a graph calls a kernel. Specs with the same `name` are overloads, which differ in their inputs' types.

    `name` is "domain::name". `inputs`, `outputs` and `workspace` give the kernel's pointers a type and axes, as in
    "fp32[rows, columns]"; `*rows` is any number of axes. `grid` and `block` are up to three formulas over the axes and
    the integer attributes, and `shared_memory` is one. The kernel's other parameters are axes, formulas from
    `arguments`, or the call's attributes, for which `defaults` may have values. `initial` names the outputs that start
    as zeros (0) or as a copy of an input. `requires` has pairs of formulas that must be equal, each under the words for
    its first. Raises ArgumentError for anything invalid.
    """

    name: str
    kernel: str
    inputs: Mapping[str, str]
    outputs: Mapping[str, str]
    grid: str | int | Sequence[str | int]
    block: str | int | Sequence[str | int]
    _: KW_ONLY
    shared_memory: str | int = 0
    workspace: Mapping[str, str] = field(default_factory=dict)
    arguments: Mapping[str, str | int] = field(default_factory=dict)
    defaults: Mapping[str, int | float | bool] = field(default_factory=dict)
    initial: Mapping[str, str | int] = field(default_factory=dict)
    requires: Mapping[str, Sequence[str | int]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not _NAME.fullmatch(self.name):
            raise ArgumentError(
                f'an operator is named {self.name!r}; give it a domain and a name, as in "mylib::scale"'
            )
        try:
            self._check_tables()
            self._check_names()
        except ArgumentError as error:
            raise ArgumentError(f"operator {self.name!r}: {error}") from None

    def _check_tables(self) -> None:
        if not isinstance(self.kernel, str):
            raise ArgumentError(f"kernel is {self.kernel!r}; expected a kernel's name")
        for name in _TABLES:
            if not isinstance(getattr(self, name), Mapping):
                raise ArgumentError(f"{name} is {getattr(self, name)!r}; expected a table of names")
        if not self.inputs or not self.outputs:
            raise ArgumentError("it needs at least one input and one output")
        if len(self.tensors) != len(self.inputs) + len(self.outputs) + len(self.workspace):
            raise ArgumentError(
                "two of its tensors have one name; to update an input, give the output a name of its own, and "
                "name the input in `initial`"
            )
        for name, value in self.defaults.items():
            if not isinstance(value, int | float) or not math.isfinite(value):
                raise ArgumentError(f"the default of {name!r} is {value!r}; expected a finite number")
        for name, start in self.initial.items():
            if name in self.inputs or name not in self.tensors:
                raise ArgumentError(f"initial names {name!r}, which is no output or workspace")
            copies = isinstance(start, str) and start in self.inputs
            if start != 0 and not (copies and self.tensors[str(start)].dtype == self.tensors[name].dtype):
                raise ArgumentError(f"initial gives {name!r} {start!r}; give 0, or an input of the same type")

    def _check_names(self) -> None:
        stars = {axis for name in self.inputs for axis in self.tensors[name].axes if isinstance(axis, str)}
        for name, tensor in self.tensors.items():
            for axis in tensor.axes:
                if isinstance(axis, str) and axis not in stars:
                    raise ArgumentError(f"{name!r} has the axes *{axis}, which no input has")
        for formula in self.formulas():
            if tensors := self.tensors.keys() & names_in(formula):
                raise ArgumentError(f"a formula has {min(tensors)!r}, which is a tensor and no number")

    @cached_property
    def tensors(self) -> dict[str, TensorType]:
        """The inputs, the outputs and the workspace, in that order."""
        given = {**self.inputs, **self.outputs, **self.workspace}
        return {name: parse_tensor_type(text, repr(name)) for name, text in given.items()}

    @cached_property
    def axes(self) -> set[str]:
        """The names that the inputs' shapes give values to."""
        given = [axis for name in self.inputs for axis in self.tensors[name].axes]
        single = [names_in(axis) for axis in given if not isinstance(axis, str) and len(axis) == 1]
        return {axis for axis in given if isinstance(axis, str)}.union(*single)

    @cached_property
    def extents(self) -> list[Formula]:
        """The grid's three, the block's three, and the shared memory."""
        formulas = []
        for what, given in (("grid", self.grid), ("block", self.block)):
            sizes = list(given) if isinstance(given, list | tuple) else [given]
            if not 1 <= len(sizes) <= 3:
                raise ArgumentError(f"{what} has {len(sizes)} sizes; give one to three")
            formulas += [parse_formula(size, what) for size in [*sizes, 1, 1][:3]]
        return [*formulas, parse_formula(self.shared_memory, "shared_memory")]

    @cached_property
    def computed(self) -> dict[str, Formula]:
        return {name: parse_formula(text, f"the argument {name!r}") for name, text in self.arguments.items()}

    @cached_property
    def required(self) -> list[tuple[Formula, Formula, str]]:
        for words, pair in self.requires.items():
            if not isinstance(pair, list | tuple) or len(pair) != 2:
                raise ArgumentError(f"requires gives {words!r} {pair!r}; give a size and what it must be")
        return [
            (parse_formula(found, words), parse_formula(wanted, words), words)
            for words, (found, wanted) in self.requires.items()
        ]

    def formulas(self) -> Iterator[Formula]:
        yield from (
            axis for tensor in self.tensors.values() for axis in tensor.axes if not isinstance(axis, str)
        )
        yield from (*self.extents, *self.computed.values())
        yield from (formula for own in self.required for formula in own[:2])

    def attributes(self, signature: Signature) -> dict[str, str]:
        """The type of each. One that only formulas use is an i64."""
        types = {name: "i64" for formula in self.formulas() for name in names_in(formula)}
        types |= {name: kind for name, kind in signature if not kind.startswith("*")}
        return {name: kind for name, kind in types.items() if name not in self.axes | self.computed.keys()}

    def check_against(self, signature: Signature) -> None:
        """Raises ArgumentError unless it gives each of the kernel's parameters a value of its type."""
        try:
            self._check_parameters({pair[0]: pair[1] for pair in signature})
        except ArgumentError as error:
            raise ArgumentError(f"operator {self.name!r}: {error}") from None

    def _check_parameters(self, parameters: Mapping[str, str]) -> None:
        for name, kind in parameters.items():
            tensor = self.tensors.get(name)
            if tensor is None and kind.startswith("*"):
                raise ArgumentError(f"the kernel's pointer {name!r} is no input, output or workspace")
            pointed = (
                "bool" if kind == "*i1" else ELEMENT_TYPES.get(kind.removeprefix("*") if "*" in kind else "")
            )
            if tensor is not None and kind != "*void" and pointed != tensor.dtype:
                raise ArgumentError(f"{name!r} is {tensor.text}, but kernel {self.kernel!r} takes {kind}")
        if lacking := [
            name for name in (*self.outputs, *self.workspace, *self.arguments) if name not in parameters
        ]:
            raise ArgumentError(f"kernel {self.kernel!r} has no parameter {lacking[0]!r}")
        attributes = self.attributes(list(parameters.items()))
        for name in (name for formula in self.formulas() for name in names_in(formula)):
            if name in self.computed and name not in self.axes:
                raise ArgumentError(f"a formula has the argument {name!r}; write its formula there instead")
            if attributes.get(name, "").startswith(("fp", "bf")):
                raise ArgumentError(f"a formula has {name!r}, which is {attributes[name]} and no integer")
        if unknown := self.defaults.keys() - attributes.keys():
            raise ArgumentError(f"defaults names {min(unknown)!r}; the attributes are {sorted(attributes)}")

    def to_manifest(self) -> dict[str, Any]:
        fields = {one.name: getattr(self, one.name) for one in dataclasses.fields(self)}
        fields |= {name: dict(fields[name]) for name in _TABLES}
        fields |= {name: [list(pair) for pair in fields[name].items()] for name in _ORDERED}
        # A bundle that does not use it keeps its digest, and stays readable by earlier releases.
        if not self.requires:
            del fields["requires"]
        # As text, since the manifest's digest must not depend on how a library prints a real number.
        return fields | {"defaults": {name: json.dumps(value) for name, value in self.defaults.items()}}

    @classmethod
    def from_manifest(cls, entry: Mapping[str, Any]) -> "OperatorSpec":
        """Raises ArgumentError."""
        try:
            fields = {**entry, **{name: dict(entry[name]) for name in _ORDERED}}
            fields["defaults"] = {name: json.loads(text) for name, text in entry["defaults"].items()}
            return cls(**fields)
        except ArgumentError:
            raise
        except (TypeError, KeyError, ValueError, AttributeError) as error:
            raise ArgumentError(f"an operator is malformed, or from a later tensoracle: {error}") from None

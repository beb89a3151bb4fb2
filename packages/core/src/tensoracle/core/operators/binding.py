"""One call of an operator: its inputs and attributes checked, and its formulas in terms of their sizes."""

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tensoracle.core.errors import BuildError
from tensoracle.core.operators.formulas import Formula, Size, fixed, names_in, substitute
from tensoracle.core.operators.spec import OperatorSpec, Signature
from tensoracle.core.operators.tensor_types import MOST_AXES, TensorType

Attributes = Mapping[str, object]


@dataclass(frozen=True)
class Operand:
    dtype: str
    shape: Sequence[int]
    """With -1 for a size that varies."""


@dataclass(frozen=True)
class Result:
    dtype: str
    shape: Sequence[Formula]


@dataclass(frozen=True)
class BoundOperator:
    """Its formulas have no names."""

    spec: OperatorSpec
    results: Mapping[str, Result]
    """The outputs, and then the workspace."""
    requirements: Sequence[tuple[Formula, Formula, str]]
    """Sizes that must turn out equal, and the words for the first."""
    arguments: Sequence[str | Formula | float]
    """For each of the kernel's parameters: a tensor's name, an integer or a real number."""
    extents: Sequence[Formula]


def choose_overload(overloads: Sequence[OperatorSpec], dtypes: Sequence[str], label: str) -> OperatorSpec:
    """The one whose inputs have these types. Raises BuildError, which starts with `label`."""
    for spec in overloads:
        if [spec.tensors[name].dtype for name in spec.inputs] == list(dtypes):
            return spec
    first = overloads[0]
    if len(dtypes) != len(first.inputs):
        why = f"it is given {len(dtypes)} inputs, and takes {len(first.inputs)}: {', '.join(first.inputs)}"
    else:
        nearest = max(
            overloads,
            key=lambda spec: sum(map(str.__eq__, (own.dtype for own in spec.tensors.values()), dtypes)),
        )
        name, dtype = next(
            (name, dtype)
            for name, dtype in zip(nearest.inputs, dtypes, strict=True)
            if nearest.tensors[name].dtype != dtype
        )
        declared = " or ".join(dict.fromkeys(spec.tensors[name].text for spec in overloads))
        why = f"its input {name!r} is {dtype}, and is declared {declared}"
    raise BuildError(f"{label}: {why}", kind="operator")


class _Binder:
    def __init__(self, spec: OperatorSpec, label: str) -> None:
        self._spec, self._label = spec, label
        self.numbers: dict[str, Formula] = {}
        self.reals: dict[str, float] = {}
        self.requirements: list[tuple[Formula, Formula, str]] = []
        self._stars: dict[str, list[Formula]] = {}

    def refusal(self, why: str) -> BuildError:
        return BuildError(f"{self._label}: {why}", kind="operator")

    def take_attributes(self, given: Attributes, types: Mapping[str, str]) -> None:
        if unknown := given.keys() - types.keys():
            known = f"its attributes are {', '.join(types)}" if types else "it has no attributes"
            raise self.refusal(f"it is given the attribute {min(unknown)!r}; {known}")
        for name, kind in types.items():
            value = given.get(name, self._spec.defaults.get(name))
            if value is None:
                raise self.refusal(f"it needs the attribute {name!r} ({kind}), which is not given")
            is_real = kind.startswith(("fp", "bf"))
            if is_real and isinstance(value, numbers.Real):
                self.reals[name] = float(value)
            elif not is_real and isinstance(value, numbers.Integral) and _fits(int(value), kind):
                self.numbers[name] = (int(value),)
            else:
                raise self.refusal(f"its attribute {name!r} is {value!r}, which is no {kind}")

    def _axes_of(
        self, name: str, number: int, operand: Operand
    ) -> list[tuple[Formula | str, list[Formula], int]]:
        """Each declared axis, the sizes that it stands for, and the position of the first."""
        declared = self._spec.tensors[name]
        sizes: list[Formula] = [
            (size if size >= 0 else Size(number, axis),) for axis, size in enumerate(operand.shape)
        ]
        starred = len(sizes) - len(declared.axes) + 1
        if starred < 0 or (starred != 1 and not any(isinstance(axis, str) for axis in declared.axes)):
            raise self._wrong_shape(name, operand, "")
        parts, start = [], 0
        for axis in declared.axes:
            count = starred if isinstance(axis, str) else 1
            parts.append((axis, sizes[start : start + count], start))
            start += count
        return parts

    def _wrong_shape(self, name: str, operand: Operand, more: str) -> BuildError:
        declared = self._spec.tensors[name].text
        return self.refusal(
            f"its input {name!r} has the shape {tuple(operand.shape)}, and is declared {declared}{more}"
        )

    def _name_axis(self, axis: Formula | str, sizes: list[Formula]) -> None:
        """A fixed size goes before one that varies, so that more of the graph has fixed shapes."""
        if isinstance(axis, str):
            known = self._stars.setdefault(axis, sizes)
            if len(known) == len(sizes):
                known[:] = [
                    new if fixed(old) is None and fixed(new) is not None else old
                    for old, new in zip(known, sizes, strict=True)
                ]
            self.numbers[axis] = substitute((1, *(term for size in known for term in (*size, "*"))), {})
        elif len(axis) == 1 and (names := names_in(axis)):
            old = self.numbers.setdefault(names[0], sizes[0])
            if fixed(old) is None and fixed(sizes[0]) is not None:
                self.numbers[names[0]] = sizes[0]

    def take_operands(self, operands: Sequence[Operand]) -> None:
        named = list(zip(self._spec.inputs, operands, strict=True))
        for number, (name, operand) in enumerate(named):
            for axis, sizes, _ in self._axes_of(name, number, operand):
                self._name_axis(axis, sizes)
        for number, (name, operand) in enumerate(named):
            for axis, sizes, start in self._axes_of(name, number, operand):
                expected = self._sizes(axis)
                if len(expected) != len(sizes):
                    raise self._wrong_shape(name, operand, f", where *{axis} is {len(expected)} axes")
                for position, (found, wanted) in enumerate(zip(sizes, expected, strict=True), start):
                    if found == wanted:
                        continue
                    if fixed(found) is not None and fixed(wanted) is not None:
                        raise self._wrong_shape(
                            name, operand, f", where axis {position} must be {fixed(wanted)}"
                        )
                    self.requirements.append((found, wanted, f"axis {position} of its input {name!r}"))

    def take_requirements(self) -> None:
        for given, expected, words in self._spec.required:
            found, wanted = self.number(given), self.number(expected)
            if found != wanted and fixed(found) is not None and fixed(wanted) is not None:
                raise self.refusal(f"{words} is {fixed(found)} instead of {fixed(wanted)}")
            if found != wanted:
                self.requirements.append((found, wanted, words))

    def number(self, formula: Formula) -> Formula:
        try:
            return substitute(formula, self.numbers)
        except ZeroDivisionError:
            raise self.refusal("one of its formulas divides by zero") from None

    def _sizes(self, axis: Formula | str) -> list[Formula]:
        return self._stars[axis] if isinstance(axis, str) else [self.number(axis)]

    def result(self, name: str, declared: TensorType) -> Result:
        shape = [size for axis in declared.axes for size in self._sizes(axis)]
        if len(shape) > MOST_AXES or any((fixed(size) or 0) < 0 for size in shape):
            sizes = tuple(-1 if fixed(size) is None else fixed(size) for size in shape)
            raise self.refusal(f"{name!r}, which is {declared.text}, would have the shape {sizes}")
        return Result(declared.dtype, shape)


def _fits(value: int, kind: str) -> bool:
    if kind in ("bool", "i1"):
        return value in (0, 1)
    bits = int(kind[1:])
    return (
        0 <= value < 1 << min(bits, 63) if kind.startswith("u") else -(1 << bits - 1) <= value < 1 << bits - 1
    )


def bind(
    spec: OperatorSpec, signature: Signature, operands: Sequence[Operand], attributes: Attributes, label: str
) -> BoundOperator:
    """`operands` are of the types of `spec`'s inputs. Raises BuildError, which starts with `label`."""
    binder = _Binder(spec, label)
    binder.take_attributes(attributes, spec.attributes(signature))
    binder.take_operands(operands)
    binder.take_requirements()

    def argument(name: str) -> str | Formula | float:
        if name in spec.tensors:
            return name
        return binder.reals[name] if name in binder.reals else binder.number(spec.computed.get(name, (name,)))

    return BoundOperator(
        spec,
        {name: binder.result(name, own) for name, own in spec.tensors.items() if name not in spec.inputs},
        binder.requirements,
        [argument(name) for name, _ in signature],
        list(map(binder.number, spec.extents)),
    )

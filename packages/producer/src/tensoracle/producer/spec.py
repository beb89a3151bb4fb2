"""What a model package declares about one kernel."""

import hashlib
import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any

from tensoracle.bundle.bundle import StrPath
from tensoracle.core import ArgumentError, _native
from tensoracle.core.operators import OperatorSpec
from tensoracle.producer.targets import parse_targets

_READY_MADE = (".cubin", ".fatbin", ".ptx")
_IDENTIFIER = re.compile(r"[A-Za-z_]\w*", re.ASCII)
# Options that would read files behind the producer's back, or make something other than a loadable cubin.
_REFUSED_OPTIONS = {
    r"-I|--?include-path": "use include_dirs",
    r"--?(pre-?)?include(=|\s|$)": "include the header from the source",
    r"--?(gpu-)?arch": "use targets",
    r"--?(use-|create-)?pch": "precompiled headers are not tracked",
    r"--?(dc|device-c|dlto|dlink-time-opt|optix-ir|(rdc|relocatable-device-code)=true)$": "it gives no cubin",
}


@dataclass(frozen=True)
class KernelSpec:
    """One variant of one kernel. Specs with the same `name` are variants, and share a signature.

    `source` is CUDA C++, or a ready-made .cubin, .fatbin or .ptx file. `signature` pairs each argument's name with
    a type such as "*fp16" or "i32". `divisible_by` gives powers of two: of a pointer's address in bytes, or of an
    integer's value. `symbol` is the C++ name, such as "ops::scale<float, 4>", where it differs from `name`.
    `targets` replaces the bundle's targets for this variant. Raises ArgumentError for anything invalid.
    """

    name: str
    source: StrPath
    signature: Sequence[tuple[str, str]] | Mapping[str, str]
    divisible_by: Mapping[str, int] = field(default_factory=dict)
    _: KW_ONLY
    symbol: str = ""
    variant: str = ""
    dynamic_shared_memory: int = 0
    defines: Mapping[str, str | int | float | bool | None] = field(default_factory=dict)
    include_dirs: Sequence[StrPath] = ()
    options: Sequence[str] = ()
    targets: Sequence[str] | None = None

    def __post_init__(self) -> None:
        try:
            for name, value in self._normalised().items():
                object.__setattr__(self, name, value)
            _native.check_cubin(json.dumps(self.declaration(), default=repr))
        except ArgumentError as error:
            raise ArgumentError(f"kernel {self.name!r}: {error}") from None

    def _normalised(self) -> dict[str, object]:
        for name in ("name", "symbol", "variant"):
            _expect(name, getattr(self, name), str, "a string")
        _expect("source", self.source, str | os.PathLike, "a path")
        _expect("divisible_by", self.divisible_by, Mapping, "a mapping such as {'y': 16}")
        _expect("defines", self.defines, Mapping, "a mapping such as {'TILE': 64}")
        for name, value in self.defines.items():
            if not _IDENTIFIER.fullmatch(str(name)):
                raise ArgumentError(f"{name!r} is not the name of a macro")
            _expect(f"the define {name}", value, str | int | float | None, "a string or a number")
        options = _items("options", self.options, str)
        for pattern, advice in _REFUSED_OPTIONS.items():
            for option in options:
                if re.match(pattern, option.strip()):
                    raise ArgumentError(f"the option {option!r} is not allowed; {advice}")
        folders = _items("include_dirs", self.include_dirs, str | os.PathLike)
        if self.ready_made and (self.defines or options or folders or self.targets):
            raise ArgumentError(
                "its source is compiled already, so it takes no defines, options, includes or targets"
            )
        return {
            "signature": _pairs(self.signature),
            "divisible_by": dict(self.divisible_by),
            "defines": dict(self.defines),
            "options": options,
            "source": _expanded(self.source),
            "include_dirs": tuple(map(_expanded, folders)),
            "targets": None
            if self.targets is None
            else tuple(t.spelled() for t in parse_targets(self.targets)),
        }

    @property
    def ready_made(self) -> bool:
        return Path(self.source).suffix.lower() in _READY_MADE

    def declaration(self) -> dict[str, Any]:
        """The fields that this spec gives to each of its entries in the manifest."""
        return {
            "kernel": self.name,
            "variant": self.variant or self._variant_from_rules(),
            "symbol": self.symbol or self.name,
            "signature": [list(pair) for pair in self.signature],
            "divisible_by": self.divisible_by,
            "dynamic_shared_memory": self.dynamic_shared_memory,
        }

    def _variant_from_rules(self) -> str:
        rules = "_".join(sorted(f"{name}{divisor}" for name, divisor in self.divisible_by.items()))
        return (rules or "generic") if len(rules) <= 40 else hashlib.sha256(rules.encode()).hexdigest()[:8]

    def compiler_options(self) -> list[str]:
        """The defines, in order of name, and then the options."""
        defines = []
        for name, value in sorted(self.defines.items()):
            defines.append(
                f"-D{name}"
                if value is None
                else f"-D{name}={int(value) if isinstance(value, bool) else value}"
            )
        return [*defines, *self.options]


def check_operators(operators: Sequence[OperatorSpec], specs: Sequence[KernelSpec]) -> None:
    """Raises ArgumentError unless each fits its kernel, and overloads differ in their inputs' types alone."""
    signatures = {spec.name: spec.declaration()["signature"] for spec in specs}
    earlier: dict[str, list[OperatorSpec]] = {}
    for operator in operators:
        _expect("an operator", operator, OperatorSpec, "an OperatorSpec")
        if operator.kernel not in signatures:
            raise ArgumentError(
                f"operator {operator.name!r} names the kernel {operator.kernel!r}; the kernels are "
                f"{', '.join(map(repr, signatures))}"
            )
        operator.check_against(signatures[operator.kernel])
        for other in earlier.setdefault(operator.name, []):
            same_names = [*other.inputs, "", *other.outputs] == [*operator.inputs, "", *operator.outputs]
            if not same_names or all(
                other.tensors[one].dtype == operator.tensors[one].dtype for one in other.inputs
            ):
                raise ArgumentError(
                    f"operator {operator.name!r} is declared twice; overloads must have the same inputs and "
                    "outputs, and differ in the type of an input"
                )
        earlier[operator.name].append(operator)


def _expect(what: str, value: object, kind: Any, description: str) -> None:
    if not isinstance(value, kind):
        raise ArgumentError(f"{what} is {value!r}; expected {description}")


def _expanded(path: StrPath) -> StrPath:
    return os.path.expanduser(path) if os.fspath(path).startswith("~") else path


def _items(what: str, value: Any, kind: Any) -> tuple[Any, ...]:
    items = tuple(value) if isinstance(value, Iterable) and not isinstance(value, kind) else (value,)
    for item in items:
        _expect(f"an item of {what}", item, kind, "a string")
    return items


def _pairs(signature: object) -> tuple[tuple[str, str], ...]:
    if isinstance(signature, str) or not isinstance(signature, Iterable):
        raise ArgumentError(
            f"signature is {signature!r}; expected pairs such as (('y', '*fp32'), ('n', 'i32'))"
        )
    pairs = []
    for pair in signature.items() if isinstance(signature, Mapping) else signature:
        match pair:
            case (str(name), str(kind)):
                pairs.append((name, kind))
            case _:
                raise ArgumentError(
                    f"the signature holds {pair!r}; expected a name and a type, such as ('n', 'i32')"
                )
    return tuple(pairs)

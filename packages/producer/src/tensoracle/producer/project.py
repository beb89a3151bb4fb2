"""kernels.toml: the specs and settings of one bundle. Paths in it are relative to the file."""

import dataclasses
import difflib
import os
import tomllib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from tensoracle.core import ArgumentError
from tensoracle.core.operators import OperatorSpec
from tensoracle.core.paths import user_path
from tensoracle.producer.sources import read_file, without_byte_order_mark
from tensoracle.producer.spec import KernelSpec, check_operators
from tensoracle.producer.targets import DEFAULT_TARGETS, parse_targets, with_ptx

_KERNEL_KEYS = [field.name for field in dataclasses.fields(KernelSpec)]
_OPERATOR_KEYS = [field.name for field in dataclasses.fields(OperatorSpec)]
_SHARED_KEYS = {"defines": dict, "include_dirs": list, "options": list}
_TOP_KEYS = ["kernel", "operator", "output", "targets", "ptx", *_SHARED_KEYS]


@dataclasses.dataclass(frozen=True)
class Project:
    specs: list[KernelSpec]
    output: Path
    targets: list[str]
    ptx: bool | str
    operators: list[OperatorSpec]


def _check_keys(table: Mapping[str, Any], known: Collection[str], where: str) -> None:
    for key in table:
        if key not in known:
            close = difflib.get_close_matches(key.lower(), known, n=1)
            hint = f"did you mean {close[0]!r}?" if close else f"it may have {', '.join(known)}"
            raise ArgumentError(f"{where} has the unknown key {key!r}; {hint}")


def _spec(table: dict[str, Any], shared: Mapping[str, Any], folder: Path, number: int) -> KernelSpec:
    where = f"kernel {table['name']!r}" if "name" in table else f"kernel number {number}"
    _check_keys(table, _KERNEL_KEYS, where)
    for key in ("name", "source", "signature"):
        if key not in table:
            raise ArgumentError(f"{where} has no {key!r}")
    spec = KernelSpec(**table)
    if not spec.ready_made:
        spec = dataclasses.replace(
            spec,
            defines={**shared["defines"], **spec.defines},
            options=[*shared["options"], *spec.options],
            include_dirs=[*spec.include_dirs, *shared["include_dirs"]],
        )
    return dataclasses.replace(
        spec, source=folder / spec.source, include_dirs=[folder / name for name in spec.include_dirs]
    )


def _operator(table: dict[str, Any], number: int) -> OperatorSpec:
    where = f"operator {table['name']!r}" if "name" in table else f"operator number {number}"
    _check_keys(table, _OPERATOR_KEYS, where)
    for key in ("name", "kernel", "inputs", "outputs", "grid", "block"):
        if key not in table:
            raise ArgumentError(f"{where} has no {key!r}")
    return OperatorSpec(**table)


def _project(top: dict[str, Any], folder: Path) -> Project:
    _check_keys(top, _TOP_KEYS, "the file")
    for key, kind in {**_SHARED_KEYS, "output": str}.items():
        if not isinstance(top.setdefault(key, kind()), kind):
            expected = {dict: "a table", list: "a list", str: "a string"}[kind]
            raise ArgumentError(f"{key} is {top[key]!r}; expected {expected}")
    tables = top.get("kernel")
    if not tables or not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
        raise ArgumentError("it declares no kernels; start each with a line [[kernel]]")
    targets, ptx = parse_targets(top.get("targets", DEFAULT_TARGETS)), top.get("ptx", False)
    with_ptx(targets, ptx)
    specs = [_spec(table, top, folder, number) for number, table in enumerate(tables, 1)]
    declared = top.get("operator", [])
    if not isinstance(declared, list) or not all(isinstance(table, dict) for table in declared):
        raise ArgumentError("start each operator with a line [[operator]], with two brackets")
    operators = [_operator(table, number) for number, table in enumerate(declared, 1)]
    check_operators(operators, specs)
    output = folder / user_path(top["output"] or "bundle")
    return Project(specs, output, [target.spelled() for target in targets], ptx, operators)


def read_project(path: Path) -> Project:
    """Raises ArgumentError, naming the file, for anything wrong in it."""
    path = user_path(path)
    try:
        return _project(tomllib.loads(without_byte_order_mark(read_file(path)).decode()), path.parent)
    except UnicodeDecodeError as error:
        raise ArgumentError(f"{os.fspath(path)}: byte {error.start} is not UTF-8; save it as UTF-8") from None
    except (tomllib.TOMLDecodeError, ArgumentError) as error:
        raise ArgumentError(f"{os.fspath(path)}: {error}") from None

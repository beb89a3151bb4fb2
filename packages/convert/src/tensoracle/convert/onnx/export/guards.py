"""What a traced program assumes of its inputs' sizes, and its answers where those assumptions fail."""

import linecache
import re
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch.export.graph_signature import InputKind, OutputKind

from tensoracle.convert.onnx.graph.origins import is_plumbing

Shapes = Mapping[str, tuple[int, ...]]

_aten = torch.ops.aten
# They state the assumptions, and compute nothing.
_ASSERTIONS = ("_assert", "sym_constrain_range")


@dataclass(frozen=True)
class Guard:
    """A condition on sizes that held while the program was traced."""

    condition: Any
    axes: Mapping[Any, tuple[str, int]]
    """For each symbol, the input and the axis whose size it is."""
    place: str
    """The line of the model that asked for it. Empty if torch did."""

    @property
    def numbers(self) -> frozenset[int]:
        finite = (number for number in self.condition.atoms(sympy.Number) if number.is_finite)
        return frozenset(abs(int(number)) for number in finite)

    def is_broken_at(self, shapes: Shapes) -> bool:
        sizes = {symbol: sympy.Integer(shapes[name][axis]) for symbol, (name, axis) in self.axes.items()}
        try:
            return self.condition.xreplace(sizes) is sympy.false
        except (ArithmeticError, AssertionError):
            return False


def place_of(guard: Any) -> str:
    frame = guard.sloc.framework_loc
    if isinstance(frame, traceback.FrameSummary):
        file, line = frame.filename, frame.lineno or 0
    elif match := re.search(r"(\S+):(\d+) in ", str(frame)):
        file, line = match[1], int(match[2])
    else:
        return ""
    code = linecache.getline(file, line).strip()
    return "" if is_plumbing(file) else f"{file}:{line}" + (f" (`{code}`)" if code else "")


def guards_of(program: torch.export.ExportedProgram, inputs: Sequence[str]) -> list[Guard]:
    """`inputs` are the names of the program's inputs, in order. Guards from the model's own lines come first."""
    traced = [
        node.meta["val"] for node in program.graph.nodes if node.name in program.graph_signature.user_inputs
    ]
    sizes = {
        (name, axis): size.node
        for name, tensor in zip(inputs, traced, strict=True)
        for axis, size in enumerate(tensor.shape)
        if isinstance(size, torch.SymInt)
    }
    axes = {size._expr: place for place, size in sizes.items()}
    noted = next(iter(sizes.values())).shape_env.guards if sizes else []
    guards = [Guard(guard.expr, axes, place_of(guard)) for guard in noted]
    return sorted(guards, key=lambda guard: not guard.place)


class _WithoutAssumptions(torch.fx.Interpreter):  # type: ignore[misc]
    """Computes what the ONNX model will, which has neither assertions nor strides."""

    def call_function(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if getattr(target, "__name__", "").startswith(_ASSERTIONS):
            return None
        if target is _aten.view.default and not args[0].is_contiguous():
            target = _aten.reshape.default
        return target(*args, **kwargs)


def run_program(program: torch.export.ExportedProgram, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Its outputs, at any sizes. Raises what its operators raise."""
    signature, given, held = program.graph_signature, iter(inputs), program.state_dict | program.constants
    operands = [
        next(given) if spec.kind == InputKind.USER_INPUT else held[spec.target]
        for spec in signature.input_specs
    ]
    results = _WithoutAssumptions(program.graph_module).run(*operands, enable_io_processing=False)
    pairs = zip(signature.output_specs, results, strict=True)
    return [result for spec, result in pairs if spec.kind == OutputKind.USER_OUTPUT]

"""Finds the line at which tracing takes a size that should vary for a constant, or lets a value decide a size."""

import contextlib
import inspect
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from tensoracle.convert.onnx.export.errors import SizeWasFixed, explain_counted_size
from tensoracle.convert.onnx.export.guards import place_of
from tensoracle.core import BuildError

_aten = torch.ops.aten
_COUNTING = (
    _aten.item.default,
    _aten.bincount.default,
    _aten._local_scalar_dense.default,
    _aten.repeat_interleave.self_Tensor,
    _aten.repeat_interleave.Tensor,
)
# They read only the shape of their first operand.
_MEASURING = ("sym_size", "sym_numel", "zeros_like", "ones_like", "full_like", "empty_like", "new_")


def _length(value: Any) -> Any:
    return value.shape[0] if isinstance(value, torch.Tensor) and value.ndim else len(value)


@contextlib.contextmanager
def varying_len(module: torch.nn.Module) -> Iterator[None]:
    """Python's len() must give an int, and so would fix a size. The files of the module's code get one that need not.

    To other threads it gives what len() does.
    """
    scopes = [
        vars(sys.modules.get(kind.__module__, torch))
        for own in module.modules()
        for kind in type(own).__mro__
    ]
    scopes += [
        value.__globals__
        for own in module.modules()
        for value in vars(own).values()
        if inspect.isfunction(value)
    ]
    changed = []
    for scope in scopes:
        if "len" not in scope and str(scope.get("__name__")).partition(".")[0] not in (
            "torch",
            "builtins",
            "tensoracle",
        ):
            scope["len"] = _length
            changed.append(scope)
    try:
        yield
    finally:
        for scope in changed:
            del scope["len"]


class SizeWatch:
    """Over the axes of the traced inputs that should vary."""

    def __init__(self, inputs: Mapping[str, torch.Tensor], varying: Mapping[str, Mapping[int, str]]) -> None:
        self._sizes = [
            (label, inputs[name].shape[axis])
            for name, axes in varying.items()
            for axis, label in axes.items()
        ]
        self._sizes = [(label, size.node) for label, size in self._sizes if isinstance(size, torch.SymInt)]
        self._replaced = 0

    def check(self, function: Any = None) -> None:
        """Raises SizeWasFixed. `function` is torch's that has just run; without it, the module's own code has."""
        if not self._sizes or self._replaced == len((known := self._sizes[0][1].shape_env).replacements):
            return
        self._replaced = len(known.replacements)
        for label, size in self._sizes:
            if not size.expr.is_number:
                continue
            if function is None:
                raise SizeWasFixed(
                    label, int(size.expr), line=place_of(known.guards[-1]) if known.guards else ""
                )
            raise SizeWasFixed(label, int(size.expr), function=getattr(function, "__name__", "call"))


def _from_values(program: torch.export.ExportedProgram) -> set[torch.fx.Node]:
    found = {node for node in program.graph.nodes if node.name in program.graph_signature.user_inputs}
    for node in program.graph.nodes:
        if not getattr(node.target, "__name__", "").startswith(_MEASURING) and found.intersection(
            node.all_input_nodes
        ):
            found.add(node)
    return found


def _reaching_outputs(nodes: Sequence[torch.fx.Node]) -> set[torch.fx.Node]:
    """With those that write in place, whose results need no reader."""
    needed = {
        nodes[-1],
        *(node for node in nodes if getattr(getattr(node.target, "_schema", None), "is_mutable", False)),
    }
    for node in reversed(nodes):
        if node in needed:
            needed.update(node.all_input_nodes)
    return needed


def refuse_counted_sizes(program: torch.export.ExportedProgram, module: torch.nn.Module) -> None:
    """Raises BuildError if a number that is read from the inputs' values becomes the size of a tensor."""
    nodes = list(program.graph.nodes)
    counting = [
        node for node in nodes if node.target in _COUNTING and free_unbacked_symbols(node.meta.get("val"))
    ]
    if not counting:
        return
    from_values, needed = _from_values(program), _reaching_outputs(nodes)
    for first in (node for node in counting if node in from_values):
        numbers, waiting = {first}, [first]
        while waiting:
            node = waiting.pop()
            if not isinstance(value := node.meta.get("val"), torch.Tensor):
                waiting += node.users.keys() - numbers
                numbers.update(node.users)
            elif node in needed and free_unbacked_symbols(value):
                raise BuildError(explain_counted_size(first, module), kind="export")

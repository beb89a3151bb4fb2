"""The sizes at which an export's assumptions fail.

A branch on a size is traced one way, and torch.export notes the condition as a guard, which ONNX then forgets. Many
guards are harmless, such as those about strides. So a size that breaks one is not refused, but checked.
"""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import sympy
import torch

Shapes = Mapping[str, tuple[int, ...]]

_log = logging.getLogger("tensoracle")
_MAX_SHAPES = 4


@dataclass(frozen=True)
class Axis:
    """One that varies."""

    name: str
    sizes: tuple[int, ...]
    """The bounds that were declared for it, in order."""


def unguarded_shapes(
    program: torch.export.ExportedProgram, shapes: Shapes, varying: Mapping[str, Mapping[int, Axis]]
) -> list[Shapes]:
    """A few of the declared shapes that each break another guard. `shapes` are those that were traced."""
    traced = [
        node.meta["val"] for node in program.graph.nodes if node.name in program.graph_signature.user_inputs
    ]
    places = [
        (name, index, axis, tensor.shape[index].node)
        for name, tensor in zip(shapes, traced, strict=True)
        for index, axis in varying.get(name, {}).items()
        if isinstance(tensor.shape[index], torch.SymInt)
    ]
    if not places:
        return []
    axes = {axis.name: axis for _, _, axis, _ in places}
    base = {axis.name: shapes[name][index] for name, index, axis, _ in places}

    def breaks(guard: Any, sizes: Mapping[str, int]) -> bool:
        values = {node._expr: sympy.Integer(sizes[axis.name]) for _, _, axis, node in places}
        try:
            return guard.xreplace(values) is sympy.false
        except (ArithmeticError, AssertionError):
            return False

    found: list[dict[str, int]] = []
    for guard in (guard.expr for guard in places[0][3].shape_env.guards):
        if len(found) == _MAX_SHAPES or any(breaks(guard, sizes) for sizes in found):
            continue
        marks = {abs(int(number)) + step for number in guard.atoms(sympy.Integer) for step in (-1, 0, 1)}
        candidates = [
            base | {name: size}
            for name, axis in axes.items()
            for size in sorted({*marks, *axis.sizes, base[name] + 1})
            # Every export assumes sizes above 1, and the smallest shapes are checked in any case.
            if max(axis.sizes[0], 2) <= size <= axis.sizes[-1]
        ]
        candidates.append({name: axis.sizes[-1] for name, axis in axes.items()})
        if sizes := next((sizes for sizes in candidates if breaks(guard, sizes)), None):
            _log.info("the export assumes %s, so the engine will be checked at %s too", guard, sizes)
            found.append(sizes)
    return [
        {
            name: tuple(
                sizes.get(varying[name][index].name, size) if index in varying.get(name, ()) else size
                for index, size in enumerate(shape)
            )
            for name, shape in shapes.items()
        }
        for sizes in found
    ]

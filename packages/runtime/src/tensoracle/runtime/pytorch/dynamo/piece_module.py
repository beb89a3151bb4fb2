"""One piece of a graph as a module, which can be compiled like any other."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

from tensoracle.runtime.declaring.dims import BATCH
from tensoracle.runtime.graphs.torch.identity import GeneratedCode
from tensoracle.runtime.pytorch.declarations import HEIGHT, LENGTH, WIDTH, Place
from tensoracle.runtime.pytorch.dynamo.cutting import Analysis, Region, Writer
from tensoracle.runtime.pytorch.dynamo.nodes import tensors_of, value_of
from tensoracle.runtime.pytorch.dynamo.symbols import as_text, expression_of, sources_in


class Piece(torch.nn.Module):  # type: ignore[misc]
    """Its tensors share the memory and the version counters of `weights`, and do not keep those objects alive."""

    def __init__(self, code: GeneratedCode, names: Sequence[str], weights: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self.training, self.code = False, code
        for name, weight in zip(names, weights, strict=True):
            self._parameters[name] = torch.nn.Parameter(weight.detach(), requires_grad=False)

    def forward(self, *inputs: Any) -> Any:
        return self.code.function(*self._parameters.values(), *inputs)


def _role(tensor: torch.Tensor, axis: int) -> str:
    if axis == 0:
        return BATCH
    is_image = tensor.ndim == 4 and axis >= 2 and tensor.is_floating_point()
    return (HEIGHT, WIDTH)[axis - 2] if is_image else LENGTH


class PieceCode:
    """An engine knows a size only as that of an input. So a size that no input has is passed as an empty tensor."""

    def __init__(self, analysis: Analysis, region: Region) -> None:
        self.weight_names = [node.name for node in region.inputs if node in analysis.weights]
        others = region.inputs[len(self.weight_names) :]
        self._count, self._device = len(others), analysis.device
        readable = sources_in(others)
        missing = [symbol for symbol in region.symbols if symbol not in readable]
        # An integer that is no tensor's size may be negative, so it is a constant of the call.
        self._extras = [
            (region.symbols.index(symbol), analysis.sources[symbol][1] is not None) for symbol in missing
        ]

        writer = Writer(analysis, region.inputs)
        extras = [writer.graph.placeholder(f"size_{symbol}") for symbol in missing]
        for symbol, extra, (_, is_size) in zip(missing, extras, self._extras, strict=True):
            writer.symbols[symbol] = writer.graph.call_method("size", (extra, 0)) if is_size else extra
        writer.read_symbols(others, region.symbols)
        for node in region.nodes:
            writer.copy(node)
        module = writer.finish(region.outputs)
        self.code = GeneratedCode(module.forward, module.code)

        tensors = [tensor for node in others for tensor in tensors_of(node)]
        sizes = [
            [(expression_of(size), _role(one, axis)) for axis, size in enumerate(one.shape)]
            for one in tensors
        ]
        for symbol, (_, is_size) in zip(missing, self._extras, strict=True):
            node, axis = analysis.sources[symbol]
            sizes += [[(symbol, _role(tensors_of(node)[0], axis or 0))]] if is_size else []
        self.axes, self.formulas = _name_axes(sizes)
        values = list(map(value_of, others))
        self.is_static = not region.symbols and all(
            isinstance(value, torch.Tensor) and not value.requires_grad for value in values
        )
        """Whether every call that passes Dynamo's guards has the same form and shapes."""

    def arguments(self, given: Sequence[Any]) -> tuple[Any, ...]:
        """From the region's arguments without its weights, those of the module."""
        if not self._extras:
            return tuple(given[: self._count])
        values = given[self._count :]
        extras = (
            torch.empty(values[number], dtype=torch.int32, device=self._device) if is_size else values[number]
            for number, is_size in self._extras
        )
        return (*given[: self._count], *extras)


def _name_axes(sizes: Sequence[Sequence[tuple[Any, str]]]) -> tuple[dict[str, list[Place]], dict[Place, str]]:
    """The axes that vary on their own, by name; and the formulas of those that follow from them."""
    places = [
        ((own, axis), size, role)
        for own, shape in enumerate(sizes)
        for axis, (size, role) in enumerate(shape)
        if size.free_symbols
    ]
    counts: Counter[str] = Counter()
    names: dict[Any, str] = {}
    axes: dict[str, list[Place]] = {}
    formulas = {}
    for place, size, role in sorted(places, key=lambda found: not found[1].is_Symbol):
        if not size.is_Symbol and (text := as_text(size, names)):
            formulas[place] = text
            continue
        if size not in names:
            counts[role] += 1
            names[size] = role if counts[role] == 1 else f"{role}_{counts[role]}"
        axes.setdefault(names[size], []).append(place)
    return axes, formulas

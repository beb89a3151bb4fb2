"""Show an ONNX model's inputs and outputs, what this backend lacks for it, and how to build it."""

import argparse
import collections
import contextlib
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from tensoracle.core import BackendError, BuildError
from tensoracle.core.frame import Outcome
from tensoracle.core.terminal import format_size
from tensoracle.runtime.backend.library import active_backend
from tensoracle.runtime.backend.shape_probe import ShapeProbe
from tensoracle.runtime.commands.suggested_sizes import shapes_at, suggest_sizes
from tensoracle.runtime.declaring.dims import Axes, Bounds, axis_name, format_axes, terms_of
from tensoracle.runtime.declaring.kernels import Kernels
from tensoracle.runtime.declaring.ports import Port
from tensoracle.runtime.graphs.onnx.files import read_model
from tensoracle.runtime.graphs.onnx.gaps import (
    INT8_RECIPE,
    explain_operators,
    explain_types,
    warn_of_shapeless,
)
from tensoracle.runtime.graphs.onnx.model import OnnxGraph, from_onnx
from tensoracle.runtime.graphs.onnx.outline import Node, Outline, needed_nodes, nodes_of, outline_of
from tensoracle.runtime.graphs.onnx.parsing import lacking_operators, parse_model

# Nothing in a model says what a shape tensor's values may be.
_GUESSED_VALUES = (1, 64, 512)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="an ONNX file")


def _cut_before(lacking: Sequence[Node], nodes: Sequence[Node], outline: Outline) -> list[str]:
    """The last tensors that can be computed from the inputs without those nodes."""
    live, lost = {port.name for port in outline.inputs}, set[str]()
    wanted = [port.name for port in outline.outputs]
    for node in nodes:
        if node in lacking or not lost.isdisjoint(node.inputs):
            lost.update(node.outputs)
            wanted += node.inputs
        elif not live.isdisjoint(node.inputs):
            live.update(node.outputs)
    computed = live - {port.name for port in outline.inputs}
    return [name for name in dict.fromkeys(wanted) if name in computed]


def _spell(name: str, separator: str, bounds: Sequence[Sequence[int]]) -> str:
    texts = ["x".join(map(str, shape)) for shape in bounds]
    return f"{repr(name) if ',' in name else name}{separator}{texts[0] if len(set(texts)) == 1 else '/'.join(texts)}"


def _size_flags(axes: Axes, bounds: Mapping[str, Bounds], values: Mapping[str, int]) -> list[str]:
    """`values` has the number of elements of each shape tensor."""
    ends = [shapes_at(axes, {name: own[end] for name, own in bounds.items()}) for end in range(3)]
    names = {
        name: [axis_name(own, index) for index, size in enumerate(own) if isinstance(size, str)]
        for name, own in axes.items()
    }
    shapes = [_spell(name, ":", [end[name] for end in ends]) for name in axes if None in names[name]]
    shapes += [
        _spell(name, ":", [[value] * count for value in _GUESSED_VALUES]) for name, count in values.items()
    ]
    terms = {
        term: None
        for own in names.values()
        if None not in own
        for axis in own
        for term in terms_of(str(axis))
    }
    dims = [_spell(term, "=", [[size] for size in bounds[term]]) for term in terms]
    return [
        part
        for flag, items in (("--dims", dims), ("--shapes", shapes))
        if items
        for part in (flag, ",".join(items))
    ]


def _probe(graph: OnnxGraph, notes: list[str]) -> ShapeProbe:
    """Without the converter, of the file as it is. Adds to `notes`."""
    try:
        return ShapeProbe(graph)
    except BackendError as error:
        if error.kind != "not_installed" or graph.rewrites.outputs:
            raise
        notes.append(str(error))
        return ShapeProbe(lambda network: parse_model(network, graph.path, graph._source()))


def _lacking(graph: OnnxGraph, nodes: Sequence[Node]) -> dict[str, list[Node]]:
    """By operator, the nodes that the backend has no layer for, and that no repair or kernel replaces."""
    lacking = lacking_operators(nodes)
    if lacking:
        with contextlib.suppress(BuildError, BackendError):
            model = graph._rewrite().model
            from tensoracle.convert.onnx import lower_operators

            lower_operators(model, Kernels().specs, {})
            left = {node.op_type for node in model.graph.all_nodes()}
            return {operator: own for operator, own in lacking.items() if operator in left}
    return lacking


def _suggest(path: str, outline: Outline, cut: list[str], notes: list[str]) -> list[str] | None:
    """The words of a `build` line, or None if TensorRT cannot import the model. Adds to `notes`."""
    axes = {port.name: port.axes for port in outline.inputs}
    try:
        probe = _probe(from_onnx(path, outputs=cut or None), notes)
    except (BuildError, BackendError) as error:
        notes += str(error).splitlines()
        return None
    bounds, checked = suggest_sizes(axes, lambda sizes: probe.fits(shapes_at(axes, sizes)))
    if bounds:
        notes.append(
            "The sizes below are guesses (min/opt/max) that fit the model; put in your own."
            if checked
            else "None of the usual sizes fits the model; put in your own (min/opt/max)."
        )
    notes += [
        f"{name!r} is a shape tensor: its range is one of values, and a guess." for name in probe.shape_inputs
    ]
    outputs = [part for name in cut for part in ("--outputs", name)]
    return ["tensoracle", "build", path, *outputs, *_size_flags(axes, bounds, probe.shape_inputs)]


def _described(port: Port) -> dict[str, Any]:
    return {"name": port.name, "dtype": port.dtype, "axes": port.axes if port.has_shape else None}


def execute(options: argparse.Namespace) -> Outcome:
    graph, backend = from_onnx(options.model), active_backend()
    outline, nodes = read_model(graph.path, outline_of), read_model(graph.path, nodes_of)
    lacking = _lacking(graph, nodes)
    notes = explain_types(outline)
    needed = [node for node in needed_nodes(nodes, outline) if node.operator in lacking]
    cut = _cut_before(needed, nodes, outline) if needed else []
    ways = explain_operators(backend, lacking, {}) if needed else []
    hopeless = notes or (needed and not cut) or INT8_RECIPE in ways
    words = None if hopeless else _suggest(options.model, outline, cut, notes)
    notes[:0] = [line for text in ways for line in text.splitlines()]
    notes[:0] = warn_of_shapeless(outline.inputs)

    size = sum(file.stat().st_size for file in graph.graph_files)
    operators = collections.Counter(node.operator for node in nodes)
    command = words and shlex.join(words)
    document: dict[str, Any] = {"path": graph.path, "size": size, "opset": outline.opset}
    document |= {
        "inputs": list(map(_described, outline.inputs)),
        "outputs": list(map(_described, outline.outputs)),
        "operators": dict(operators.most_common()),
    }
    document |= {"backend": backend.describe(), "lacking": list(lacking), "notes": notes, "build": command}

    width = max((len(port.name) for port in (*outline.inputs, *outline.outputs)), default=0)
    lines = [f"model    {options.model}: {format_size(size)}, opset {outline.opset}, {len(nodes)} nodes"]
    for role, ports in (("input", outline.inputs), ("output", outline.outputs)):
        for port in ports:
            shape = format_axes(port.axes) if port.has_shape else "no declared shape"
            lines.append(f"{role:<8} {port.name:<{width}}  {port.dtype:<8} {shape}")
    verdict = f"lacks {', '.join(lacking)}" if lacking else f"has all of its {len(operators)} operators"
    lines += [f"backend  {backend.name} {backend.version} {verdict}", "", *notes]
    lines.append(command or "No build line would work for this model as it is.")
    return Outcome(document, lines)

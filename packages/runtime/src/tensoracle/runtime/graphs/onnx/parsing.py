"""Gives a model to TensorRT's parser, and explains what the parser refuses."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tensoracle.core import BuildError
from tensoracle.runtime.backend.library import Backend, active_backend
from tensoracle.runtime.backend.log import ERRORS, UINT8_AS_INT8, Errors
from tensoracle.runtime.backend.onnx_parser import allow_unfused_attention, create_parser
from tensoracle.runtime.backend.shape_probe import empty_network
from tensoracle.runtime.graphs.onnx.build_failures import NO_GPU, in_plain_words, ways_around
from tensoracle.runtime.graphs.onnx.files import map_model, read_model
from tensoracle.runtime.graphs.onnx.gaps import (
    INT8_RECIPE,
    explain_operators,
    explain_types,
    is_foreign,
    lacking_nodes,
)
from tensoracle.runtime.graphs.onnx.outline import Node, needed_nodes, nodes_of, outline_of
from tensoracle.runtime.graphs.onnx.placeholders import without_placeholders

_MAX_REPORTED = 10
# The parser's C++ condition, with or without words for the user behind it.
_ASSERTION = re.compile(
    r"""^(?: (?:Assertion\ failed:\ )? false $
        | (?: Assertion\ failed:\ .*?:\ (?=[A-Z]) | false:\  | .*\ &&\ "(?=.*"$) ) (?P<words> .*? ) "? $ )""",
    re.VERBOSE,
)
# The parser's advice for asymmetric quantisation names a flag that only serves the DLA.
_ASYMMETRIC = ("ASYMMETRIC_QUANTIZATION", "shiftIsAllZeros", "Non-zero zero point")


@dataclass(frozen=True)
class Source:
    """What the caller gave, of which the file to parse may be a rewrite."""

    label: str
    path: Path | None
    origins: Mapping[str, str]
    """For a model from PyTorch, each node's place in the module."""


def _describe(error: Any, origins: Mapping[str, str]) -> str:
    lines = (line for line in error.desc().splitlines() if not NO_GPU.search(line))
    description = in_plain_words(" ".join(lines))
    description = _ASSERTION.sub(lambda match: match["words"] or "it is not supported.", description)
    if error.node() < 0 or not error.node_operator():
        return description
    name = repr(error.node_name()) if error.node_name() else "with no name"
    functions = "".join(f" in the function {function!r}" for function in error.local_function_stack()[::-1])
    place = f" in {origins[error.node_name()]}" if error.node_name() in origins else functions
    return f"node {name} ({error.node_operator()}, number {error.node()}){place}: {description}"


def _explain(
    parser: Any, lacking: Mapping[str, object], origins: Mapping[str, str], logged: list[str]
) -> list[str]:
    errors = [parser.get_error(index) for index in range(parser.num_errors)]
    for error in errors:
        quantises = error.node_operator() in ("QuantizeLinear", "DequantizeLinear")
        if any(words in error.desc() for words in _ASYMMETRIC) or (quantises and "has type" in error.desc()):
            return [
                f"It is quantised asymmetrically, or to uint8 or int32, as in node {error.node_name()!r}.",
                INT8_RECIPE,
            ]
    if any(UINT8_AS_INT8 in message for message in logged):
        return ["It is quantised to uint8.", INT8_RECIPE]
    lines = list(
        dict.fromkeys([_describe(error, origins) for error in errors] or map(in_plain_words, logged))
    )
    if len(lines) > _MAX_REPORTED:
        lines[_MAX_REPORTED:] = [f"and {len(lines) - _MAX_REPORTED} more"]
    return lines if lacking else [*lines, ways_around(origins)]


def _lacking(backend: Backend, parser: Any, path: Path, *, parsed: bool) -> dict[str, list[Node]]:
    nodes = read_model(path, nodes_of)
    # TensorRT's own plugins stand in for operators, so there only the parser can tell.
    if parsed and not backend.is_rtx:
        mistaken = (node for node in nodes if is_foreign(node) and parser.supports_operator(node.operator))
        return lacking_nodes(backend, parser.supports_operator, mistaken)
    if not parsed:
        errors = map(parser.get_error, range(parser.num_errors))
        by_plugin = {error.node_operator() for error in errors if backend.is_rtx and "plugin" in error.desc()}
        return lacking_nodes(
            backend, lambda name: parser.supports_operator(name) and name not in by_plugin, nodes
        )
    # TensorRT-RTX's builder fails on some that its parser takes, unless no output needs them.
    return lacking_nodes(backend, lambda _: True, needed_nodes(nodes, read_model(path, outline_of)))


def lacking_operators(nodes: Iterable[Node]) -> dict[str, list[Node]]:
    """By operator, the nodes that the active backend has no layer for."""
    _builder, network = empty_network()
    return lacking_nodes(active_backend(), create_parser(network).supports_operator, nodes)


def parse_model(network: Any, path: Path, source: Source) -> Any:
    """Adds the model to `network`. The parser that it returns owns the weights. Raises BuildError."""
    backend = active_backend()
    parser, first = create_parser(network), network.num_layers
    with map_model(path) as model, Errors(quiet=ERRORS) as errors:
        parsed = parser.parse(without_placeholders(model), str(path))
    if parsed:
        allow_unfused_attention(network, range(first, network.num_layers))
    lacking = _lacking(backend, parser, path, parsed=parsed)
    if parsed and not lacking and not any(UINT8_AS_INT8 in message for message in errors.messages):
        return parser

    lines = explain_types(read_model(path, outline_of))
    # For an operator that the parser claims, its own words are an assertion.
    if not lines and not any(map(parser.supports_operator, lacking)):
        lines = _explain(parser, lacking, source.origins, errors.messages)
    if lacking and source.path not in (None, path):
        # With the tensors' names as the caller knows them.
        known = read_model(source.path or path, nodes_of)
        lacking = {
            name: [node for node in known if node.operator == name] or own for name, own in lacking.items()
        }
    if INT8_RECIPE not in lines:
        lines += explain_operators(backend, lacking, source.origins)
    heading = f"{backend.name} {backend.version} cannot import {source.label}:"
    raise BuildError("\n  ".join([heading, *lines]), kind="onnx")

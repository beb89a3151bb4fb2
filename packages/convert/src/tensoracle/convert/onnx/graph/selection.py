"""The nodes that `keep_fp32` names."""

import difflib
import logging
from collections.abc import Sequence
from fnmatch import fnmatchcase

import onnx
import onnx_ir as ir

from tensoracle.convert.onnx.graph.origins import module_path
from tensoracle.core import ArgumentError

_log = logging.getLogger("tensoracle")
_FORMER_NAMES = "tensoracle.former_names"


def _names(node: ir.Node) -> list[str]:
    """Its operator, its own name and its results', the dotted path of each module around it, and what it inherited."""
    name = node.name or ""
    modules = name.split("/")[1:-1] if name.startswith("/") else module_path(node).split(".")
    paths = [".".join(modules[:count]) for count in range(1, len(modules) + 1)]
    results = (value.name for value in node.outputs)
    return list(filter(None, [node.op_type, name, *paths, *results, *node.meta.get(_FORMER_NAMES, ())]))


def inherit_names(node: ir.Node, served: ir.Node) -> None:
    """From now on, a pattern that names `served` as it is now selects both nodes."""
    if _FORMER_NAMES not in served.meta:
        served.meta[_FORMER_NAMES] = tuple(_names(served))
    node.meta[_FORMER_NAMES] = served.meta[_FORMER_NAMES]


def select_nodes(model: ir.Model, patterns: Sequence[str]) -> set[ir.Node]:
    """Raises ArgumentError for a pattern that matches nothing, unless it is one of ONNX's operators."""
    names = {node: _names(node) for node in model.graph.all_nodes()}
    selected: set[ir.Node] = set()
    for pattern in patterns:
        found = {
            node
            for node, own in names.items()
            if pattern in own or any(fnmatchcase(name, pattern) for name in own)
        }
        if not found and onnx.defs.has(pattern):
            _log.warning("keep_fp32 names the operator %s, which the model does not use", pattern)
        elif not found:
            close = difflib.get_close_matches(
                pattern, {name for own in names.values() for name in own}, 3, 0.3
            )
            raise ArgumentError(
                f"keep_fp32 has {pattern!r}, which matches no operator, node or module of the model"
                + (f"; the nearest names are {close}" if close else "")
            )
        selected |= found
    return selected

"""Where in a PyTorch module a node comes from."""

import ast
import functools
import importlib.util
import re
from collections.abc import Mapping, Sequence

import onnx_ir as ir

_SCOPES, _STACK = "pkg.torch.onnx.name_scopes", "pkg.torch.onnx.stack_trace"
_FRAME = re.compile(r'File "(?P<file>[^"]+)", line (?P<line>\d+), in .*(?:\n +(?P<code>(?!File ")\S.*))?')
_CALL = "pkg.torch.onnx.fx_node"
_ATEN = re.compile(r"target=torch\.ops\.aten\.(\w+)")
_PLUMBING = ("torch", "onnxscript", "onnx_ir", "sympy")
# A model may have been exported by another installation.
_PLUMBING_PATHS = re.compile(
    rf"-packages/(?:{'|'.join(_PLUMBING)})/|/tensoracle/(?:convert|runtime)/|/contextlib\.py"
)
# In a node's `meta`, which is not saved: the name of the aten operator that it was translated from.
ATEN_OPERATOR = "tensoracle.aten_operator"
# The attribute under which the export holds the caller's module.
HOLDER = "compiled_module"


def own_path(path: str) -> str:
    """A module's path as its owner knows it."""
    return path.removeprefix(HOLDER).removeprefix(".") if path.partition(".")[0] == HOLDER else path


def module_path(node: ir.Node) -> str:
    """Empty for the top module, and for a node that PyTorch did not export."""
    try:
        return own_path(ast.literal_eval(node.metadata_props[_SCOPES])[-2])
    except (KeyError, IndexError, ValueError, SyntaxError, TypeError):
        return ""


@functools.cache
def _plumbing_folders() -> tuple[str, ...]:
    """A folder above them may have one of their names too, as in /opt/torch/lib/site-packages/transformers."""
    specs = filter(None, map(importlib.util.find_spec, _PLUMBING))
    return tuple(f"{folder}/" for spec in specs for folder in spec.submodule_search_locations or ())


def is_plumbing(file: str) -> bool:
    """Whether a frame in this file says nothing about the model."""
    return file.startswith(("<", *_plumbing_folders())) or bool(_PLUMBING_PATHS.search(file))


def describe_place(path: str, frames: Sequence[tuple[str, int, str]]) -> str:
    """`frames` are (file, line, code), with the innermost last."""
    place = f"the module {path!r}" if path else "the top module"
    for file, line, code in [frame for frame in frames if not is_plumbing(frame[0])][-1:]:
        place += f", at {file}:{line}" + (f" (`{code}`)" if code else "")
    return place


def parse_stack(text: str) -> list[tuple[str, int, str]]:
    return [(match["file"], int(match["line"]), match["code"] or "") for match in _FRAME.finditer(text)]


def take_origins(model: ir.Model) -> dict[str, str]:
    """Names PyTorch's nodes by their modules, as `/encoder/0/node_linear`, and returns each name's place.

    The exporter's notes are removed: their paths and line numbers would make a miss of a moved file.
    """
    origins = {}
    for node in model.graph.all_nodes():
        if _SCOPES in node.metadata_props:
            path = module_path(node)
            node.name = "/".join(["", *filter(None, path.split(".")), node.name or node.op_type])
            origins[node.name] = describe_place(path, parse_stack(node.metadata_props.get(_STACK, "")))
        if call := _ATEN.search(node.metadata_props.get(_CALL, "")):
            node.meta[ATEN_OPERATOR] = call[1]
        node.metadata_props.clear()
        node.doc_string = None
    for graph in model.graphs():
        graph.metadata_props.clear()
    return origins


def describe_node(node: ir.Node, origins: Mapping[str, str]) -> str:
    """For an error. `origins` is what `take_origins` returned, or is empty."""
    if node.name and node.name in origins:
        return f"the {node.op_type} in {origins[node.name]}"
    if node.name:
        return f"the {node.op_type} node {node.name!r}"
    return f"the {node.op_type} that computes {next((one.name for one in node.outputs if one.name), '')!r}"

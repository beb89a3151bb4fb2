"""The faults of a model that the rewrites would stumble over.

onnx.checker also refuses what TensorRT takes: unsorted nodes, plugins with no domain, and linked data files.
"""

import contextlib
from collections.abc import Iterator, Sequence

import onnx
import onnx_ir as ir

from tensoracle.convert.onnx.graph.dependence import subgraphs
from tensoracle.core import BuildError


@contextlib.contextmanager
def refusing_invalid() -> Iterator[None]:
    """Makes a BuildError of what onnx-ir and `check_model` raise for an invalid model."""
    try:
        yield
    except (ValueError, ir.serde.SerdeError, ir.passes.PassError) as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        raise BuildError(
            f"the ONNX model is not valid: {str(cause).rstrip('.')}. Export it again."
        ) from error


def _is_defined(value: ir.Value) -> bool:
    return value.producer() is not None or value.is_graph_input() or value.is_initializer()


def _check_node(node: ir.Node, opset: int) -> None:
    label = f"the {node.op_type} that computes {[value.name for value in node.outputs]}"
    for value in node.inputs:
        if value is not None and not _is_defined(value):
            raise ValueError(f"{label} reads {value.name!r}, which no input, node or dense weight gives")
    if not node.domain and onnx.defs.has(node.op_type, opset):
        needed = onnx.defs.get_schema(node.op_type, opset).min_input
        if len(node.inputs) < needed:
            raise ValueError(f"{label} has {len(node.inputs)} of its {needed} operands")


def first_out_of_scope(graph: ir.Graph, outer: Sequence[ir.Graph] = ()) -> ir.Value | None:
    """A value that a node reads, although neither its own graph nor one around it gives that value."""
    visible = (*outer, graph)
    for node in graph:
        for value in filter(None, node.inputs):
            producer = value.producer()
            if (value.graph if producer is None else producer.graph) not in visible:
                return value
        for body in subgraphs(node):
            if found := first_out_of_scope(body, visible):
                return found
    return None


def check_model(model: ir.Model) -> None:
    """Raises ValueError."""
    for graph in model.graphs():
        for node in graph:
            _check_node(node, model.opset_imports.get("", 0))
        for value in graph.outputs:
            if not _is_defined(value):
                raise ValueError(f"nothing computes the output {value.name!r}")
        for name, value in graph.initializers.items():
            try:
                if value.const_value is not None:
                    value.const_value.numpy()
            except ValueError:
                raise ValueError(f"the data of {name!r} does not fit its shape {value.shape}") from None

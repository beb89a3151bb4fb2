"""Nodes that call an operator, and what is declared of it."""

from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir

from tensoracle.convert.onnx.graph.inserting import Inserter
from tensoracle.core.operators import OWN_DOMAIN, OperatorSpec
from tensoracle.core.operators.spec import Signature

Overloads = Sequence[tuple[OperatorSpec, Signature]]
FindOperator = Callable[[str], Overloads]
"""From a name such as "mylib::scale". It gives none for an operator that is not declared."""


def operator_name(node: ir.Node) -> str:
    return f"{node.domain}::{node.op_type}"


def call_own_operator(
    add: Inserter,
    name: str,
    operands: Sequence[ir.Value],
    results: Sequence[ir.DataType | None],
    **attributes: Any,
) -> list[ir.Value]:
    """Adds a node for one of the producer's operators, whose outputs have the types `results`."""
    values = [add.value(name, dtype) for dtype in results]
    add.node(name, operands, values, **attributes).domain = OWN_DOMAIN
    assert values[0].graph is not None
    values[0].graph.opset_imports.setdefault(OWN_DOMAIN, 1)
    return values

"""The sizes that vary in Dynamo's graph. Each number that follows from them is computed anew wherever it is used."""

from collections.abc import Iterable, Mapping
from typing import Any

import sympy
import torch
from torch.fx import Graph, Node, Proxy
from torch.fx.proxy import GraphAppendingTracer
from torch.utils._sympy.functions import FloorDiv
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from tensoracle.runtime.pytorch.dynamo.nodes import value_of

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)

Source = tuple[Node, int | None]
"""Where a symbol can be read: a tensor and its axis, or an integer."""


def expression_of(size: Any) -> Any:
    return size.node.expr if isinstance(size, _SYMBOLIC) else sympy.sympify(size)


def symbols_in(value: Any) -> set[Any]:
    if isinstance(value, torch.Tensor):
        return symbols_in(value.shape) if not value.is_nested else set()
    if isinstance(value, tuple | list):
        return set().union(*map(symbols_in, value))
    return set(value.node.expr.free_symbols) if isinstance(value, _SYMBOLIC) else set()


def sources_in(nodes: Iterable[Node]) -> dict[Any, Source]:
    """The symbols that can be read of these nodes. A tensor's axis is preferred."""
    from_tensors: dict[Any, Source] = {}
    from_integers: dict[Any, Source] = {}
    for node in nodes:
        value = value_of(node)
        if isinstance(value, torch.SymInt) and value.node.expr.is_Symbol:
            from_integers.setdefault(value.node.expr, (node, None))
        for axis, size in enumerate(
            value.shape if isinstance(value, torch.Tensor) and not value.is_nested else ()
        ):
            if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol:
                from_tensors.setdefault(size.node.expr, (node, axis))
    return from_integers | from_tensors


def is_formula(value: Any, known: Iterable[Any]) -> bool:
    """Whether it is a number, or a shape, that follows from the `known` symbols."""
    if isinstance(value, tuple | list):
        return bool(value) and all(is_formula(item, known) for item in value)
    return isinstance(value, (int, *_SYMBOLIC)) and symbols_in(value).issubset(known)


def write_formula(graph: Graph, value: Any, symbols: Mapping[Any, Node]) -> Any:
    """Appends to `graph` what computes `value` from the nodes that have the symbols."""
    if isinstance(value, tuple | list):
        items = tuple(write_formula(graph, item, symbols) for item in value)
        return graph.call_function(torch.Size, (items,)) if isinstance(value, torch.Size) else items
    if not isinstance(value, _SYMBOLIC):
        return value
    tracer = GraphAppendingTracer(graph)
    proxies = {symbol: Proxy(symbols[symbol], tracer) for symbol in symbols_in(value)}
    result = sympy_interp(PythonReferenceAnalysis, proxies, value.node.expr)
    return result.node if isinstance(result, Proxy) else result


def as_text(expression: Any, names: Mapping[Any, str]) -> str | None:
    """As `axes=` takes a size that follows from others. None if it needs more than sums, products and quotients."""
    if expression.is_Integer:
        return str(expression) if expression >= 0 else f"(0 - {-expression})"
    if expression.is_Symbol:
        return names.get(expression)
    sign = (
        " // "
        if isinstance(expression, FloorDiv)
        else " + "
        if expression.is_Add
        else " * "
        if expression.is_Mul
        else ""
    )
    terms = [as_text(term, names) for term in expression.args]
    return f"({sign.join(map(str, terms))})" if sign and all(terms) else None

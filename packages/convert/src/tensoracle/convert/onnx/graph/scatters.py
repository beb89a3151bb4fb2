"""Scatters that combine their updates, as by adding them, in one form: updates [N, C] go to rows of a table [R, C]."""

import math
from dataclasses import dataclass

import onnx_ir as ir

from tensoracle.convert.onnx.graph.layout import Size, count_to, cut, length, reshape, unsqueeze
from tensoracle.convert.onnx.graph.matching import all_nodes_of, is_op, operands, rank, size
from tensoracle.convert.onnx.graph.replacing import Replacement
from tensoracle.convert.onnx.graph.terms import INT64, Term, where

_AXES = "tensoracle.scatter_axes"


@dataclass(frozen=True)
class RowScatter:
    table: Term
    rows: Term
    """[N], none of them negative."""
    updates: Term


def reducing_scatters(model: ir.Model) -> list[ir.Node]:
    """TensorRT-RTX has none of these, and TensorRT only a plugin for some."""
    nodes = all_nodes_of(model, "ScatterND", "ScatterElements")
    return [node for node in nodes if node.attributes.get_string("reduction", "none") != "none"]


def combining_type(dtype: ir.DataType) -> ir.DataType:
    """One of at least 32 bits."""
    return (
        dtype
        if dtype.bitwidth >= 32
        else ir.DataType.FLOAT
        if dtype.is_floating_point()
        else ir.DataType.INT32
    )


def _axes(node: ir.Node) -> tuple[int | None, int | None]:
    """How many the table has, and how many of them the indices decide."""
    data, indices = operands(node)[:2]
    if is_op(node, "ScatterND"):
        return rank(data), size(indices, -1)
    count = rank(data) or rank(indices)
    return count, count


def remember_axes(model: ir.Model) -> None:
    """Before a pass that gives the scatters operands of unknown shapes."""
    for node in reducing_scatters(model):
        node.meta[_AXES] = _axes(node)


def by_rows(new: Replacement) -> RowScatter | None:
    """None if a rank, or the number of indices in a tuple, is unknown."""
    data, indices, updates = new[0], new[1].cast(INT64), new[2]
    count, indexed = new.old.meta.get(_AXES) or _axes(new.old)
    if not count or not indexed:
        return None
    sizes = [length(data, axis) for axis in range(count)]
    rows: Size = 0
    for axis in range(indexed):
        if is_op(new.old, "ScatterElements") and axis != new.attribute("axis", 0) % count:
            own = unsqueeze(count_to(data, length(indices, axis)), *range(1, count - axis))
        else:
            own = cut(indices, -1, axis, axis + 1) if is_op(new.old, "ScatterND") else indices
            own = where(own < 0, own + sizes[axis], own)
        rows = own + rows * sizes[axis] if axis else own
    assert isinstance(rows, Term)
    width = math.prod(sizes[indexed:])
    return RowScatter(reshape(data, -1, width), reshape(rows, -1), reshape(updates, -1, width))

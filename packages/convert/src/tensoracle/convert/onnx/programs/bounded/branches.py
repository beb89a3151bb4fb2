"""An If whose branches hold or read sizes that depend on the data. Both branches run, and the condition picks rows.

before:  y = If(c) then a [n, ...] else b [m, ...]
after:   y = Concat(Compress(a, c for each row), Compress(b, not c for each row))
"""

import onnx_ir as ir

from tensoracle.convert.onnx.graph.matching import rank, size
from tensoracle.convert.onnx.programs.bounded.step import Step, UnboundableError


def _move_out(step: Step, branch: ir.Graph) -> list[ir.Value]:
    """Returns its results."""
    results, nodes, graph = list(branch.outputs), list(branch), step.node.graph
    assert graph is not None
    branch.outputs.clear()
    branch.remove(nodes)
    for name, value in list(branch.initializers.items()):
        del branch.initializers[name]
        value.name = step.add.editor.fresh_name(name)
        graph.register_initializer(value)
    graph.insert_before(step.node, nodes)
    return results


def _rows_if(step: Step, value: ir.Value, condition: ir.Value) -> ir.Value:
    add = step.add
    shape = add("Shape", value)
    shape.shape = ir.Shape([step.rank(value)])
    count = add.slice(shape, 0, 0, 1)
    count.shape = ir.Shape([1])
    flags = add("Expand", condition, count)
    flags.shape = ir.Shape([None])
    rows = add("Compress", value, flags, axis=0)
    rows.shape = ir.Shape([None, *(size(value, axis) for axis in range(1, step.rank(value)))])
    return rows


def run_both(step: Step) -> None:
    """The new nodes stand before the If, which goes, and they are yet to be bounded."""
    add, pairs = (
        step.add,
        zip(*(_move_out(step, step.attribute(name)) for name in ("then_branch", "else_branch")), strict=True),
    )
    chosen = add("Reshape", step.input(), add.constant([], ir.DataType.INT64))
    other, results = add("Not", chosen), []
    chosen.shape = other.shape = ir.Shape([])
    for (one, another), result in zip(pairs, step.node.outputs, strict=True):
        inner = [[size(value, axis) for axis in range(1, step.rank(value))] for value in (one, another)]
        if rank(one) != rank(another) or inner[0] != inner[1] or None in inner[0]:
            raise UnboundableError("its branches give shapes that may differ in more than their first axis")
        if rank(one):
            results.append(add("Concat", _rows_if(step, one, chosen), _rows_if(step, another, other), axis=0))
        else:
            results.append(add("Where", chosen, one, another))
        result.shape = ir.Shape([None, *inner[0]] if rank(one) else [])
    add.replace(results)

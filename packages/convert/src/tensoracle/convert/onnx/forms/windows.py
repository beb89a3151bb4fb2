"""Window attention, as in Swin: partition the image into windows before its layer normalisation, not after.

    before:  y = x + merge(attention(partition(LayerNorm(x))))        x is [B, 56, 56, C]
    after:   w = partition(x)                                         w is [B * 64, 49, C]
             y = merge(w + attention(LayerNorm(w)))

`partition` is any chain of Reshape, Transpose, Slice and Concat that moves whole rows, a row being the C values of one
pixel. It may include Swin's cyclic shift. `merge` must put every row back. A layer normalisation treats each row alone,
so it gives the same values on either side of the partition.

TensorRT needs two kernels for a normalisation whose rows are then moved. If they are moved first it needs one, provided
that the residual sum is taken in the windows too.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from tensoracle.convert.onnx.forms.bias_folding import moved_rows
from tensoracle.convert.onnx.graph.editing import Editor
from tensoracle.convert.onnx.graph.linear import linear_of
from tensoracle.convert.onnx.graph.matching import (
    depends_on,
    is_op,
    made_by,
    nodes_of,
    operands,
    rank,
    readers,
)
from tensoracle.convert.onnx.graph.views import NoViewError, Tracer

_MOVES = ("Reshape", "Transpose", "Slice", "Concat")


@dataclass(frozen=True)
class _Moves:
    """A chain of nodes that only moves the rows of `source`: a partition or a merge."""

    source: ir.Value
    steps: list[ir.Node]
    """In an order in which they can run. The last gives the result."""

    def of_places(self, tracer: Tracer, places: NDArray[Any]) -> NDArray[Any]:
        """Runs the chain in NumPy on `places`, which has one number in the place of each row. Raises NoViewError."""
        made = {self.source: places}
        for node in self.steps:
            first, result = made[operands(node)[0]], node.outputs[0]
            if node.op_type == "Reshape":
                made[result] = first.reshape(*tracer.shape(result)[:-1], 1)
            elif node.op_type == "Concat":
                parts = [made[one] for one in operands(node)]
                made[result] = np.concatenate(parts, node.attributes.get_int("axis", 0))
            else:
                made[result] = tracer.step(first, result)
        return made[self.steps[-1].outputs[0]]

    def of(self, editor: Editor, where: ir.Node, value: ir.Value) -> ir.Value:
        """Adds a copy of the chain before `where`, which starts at `value`."""
        made = {self.source: value}
        for node in self.steps:
            made[node.outputs[0]] = editor.repeat(where, node, [made.get(one, one) for one in operands(node)])
        return made[self.steps[-1].outputs[0]]


def _moves_before(value: ir.Value) -> _Moves | None:
    """The chain that ends in `value`. None unless it starts at one tensor, and has a Transpose."""
    steps: dict[ir.Node, None] = {}
    sources = set()

    def visit(current: ir.Value) -> None:
        node = made_by(current, *_MOVES)
        if not node or not (moved := moved_rows(node)):
            sources.add(current)
        elif node not in steps:
            for one in moved:
                visit(one)
            steps[node] = None

    visit(value)
    turns = any(is_op(node, "Transpose") for node in steps)
    return _Moves(sources.pop(), list(steps)) if turns and len(sources) == 1 else None


def _undoes(back: _Moves, there: _Moves) -> bool:
    """Numbers the rows, sends them through both chains, and looks whether each is where it was."""
    tracer = Tracer()
    try:
        shape = tracer.shape(there.source)[:-1]
        places = np.arange(np.prod(shape)).reshape(*shape, 1)
        if tracer.shape(back.source) != tracer.shape(there.steps[-1].outputs[0]):
            return False
        return np.array_equal(back.of_places(tracer, there.of_places(tracer, places)), places)
    # Axes whose names do not tell how they are related get sizes that do not fit.
    except (NoViewError, ValueError):
        return False


def _in_windows(editor: Editor, there: _Moves, norm: ir.Node) -> None:
    """`there` partitions the result of `norm`. Nothing changes unless a residual sum merges the windows again."""
    (image, *affine), last = operands(norm), there.steps[-1]
    for addition in (node for node in readers(image) if is_op(node, "Add") and node.graph is norm.graph):
        others = [one for one in operands(addition) if one is not image]
        back = _moves_before(others[0]) if others else None
        if back and depends_on([back.source], last.outputs[0]) and _undoes(back, there):
            windows = there.of(editor, last, image)
            editor.replace(last.outputs[0], editor.repeat(last, norm, [windows, *affine], axis=-1))
            total = editor.apply(addition, "Add", windows, back.source)
            total.shape = windows.shape
            editor.replace(addition.outputs[0], back.of(editor, addition, total))
            return


def normalise_in_windows(model: ir.Model) -> bool:
    editor = Editor(model)
    layers = filter(None, map(linear_of, nodes_of(model, "MatMul")))
    for there in filter(None, map(_moves_before, dict.fromkeys(layer.source for layer in layers))):
        norm = made_by(there.source, "LayerNormalization")
        if not norm or len(norm.outputs) > 1 or any(rank(one) != 1 for one in operands(norm)[1:]):
            continue
        if norm.attributes.get_int("axis", -1) in (-1, (rank(there.source) or 0) - 1):
            _in_windows(editor, there, norm)
    return editor.has_added

"""Replacing nodes with formulas that are written in terms, and that may ask for the shapes of their steps."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import onnx_ir as ir
from numpy.typing import NDArray

from tensoracle.convert.onnx.graph.editing import Editor
from tensoracle.convert.onnx.graph.inferring import infer_node
from tensoracle.convert.onnx.graph.inserting import Inserter
from tensoracle.convert.onnx.graph.matching import operand
from tensoracle.convert.onnx.graph.terms import Term, is_typed


class Replacement:
    """A Writer of the nodes that take the place of `old`. Each gets the keys `marks` in its `meta`."""

    def __init__(self, editor: Editor, old: ir.Node, marks: Sequence[str] = ()) -> None:
        self.old, self.opset, self.editor = old, editor.opset, editor
        self._new, self._marks = Inserter(editor, old), marks

    def optional(self, index: int) -> Term | None:
        """The old node's operand, unless it is left out."""
        if (value := operand(self.old, index)) is None:
            return None
        tensor = ir.convenience.get_const_tensor(value)
        if tensor is not None:
            value.dtype, value.shape = tensor.dtype, ir.Shape(tensor.shape.numpy())
        assert value.dtype is not None
        return Term(self, value, value.dtype)

    def __getitem__(self, index: int) -> Term:
        term = self.optional(index)
        assert term is not None
        return term

    def attribute(self, name: str, default: Any = None) -> Any:
        return self.old.attributes[name].value if name in self.old.attributes else default

    def constant(self, array: NDArray[Any]) -> ir.Value:
        return self._new.constant(array, None)

    def node(self, op: str, inputs: Sequence[ir.Value], dtype: ir.DataType, **attributes: Any) -> ir.Value:
        result = self._new.value(op, dtype)
        node = self._new.node(op, inputs, [result], **attributes)
        node.meta.update(dict.fromkeys(self._marks, True))
        infer_node(node, self.opset)
        return result

    def finish(self, results: Term | Sequence[Term | None]) -> None:
        """`results` take over the names and the uses of the old node's, and that node goes."""
        graph, name = self.old.graph, self.old.name
        assert graph is not None
        for old, new in zip(
            self.old.outputs, [results] if isinstance(results, Term) else results, strict=False
        ):
            if new is not None and old.name:
                # A result may be an operand, or stand for two of the old ones, and must keep its name then.
                own = new.apply("Identity").value
                old.shape = own.shape if old.shape is None else old.shape
                self.editor.replace(old, own)
                if (last := own.producer()) and name:
                    last.name, name = name, None
        graph.remove(self.old, safe=True)


Formula: TypeAlias = Callable[[Replacement], Term | Sequence[Term | None] | None]
"""It gives a node's results, or None to leave the node as it is."""


def replace_each(
    model: ir.Model, nodes: Iterable[ir.Node], formula: Formula, marks: Sequence[str] = ()
) -> bool:
    """Returns whether it replaced any. A node with an operand of an unknown type stays."""
    editor, changed = Editor(model), False
    for node in filter(is_typed, nodes):
        replacement = Replacement(editor, node, marks)
        if (results := formula(replacement)) is not None:
            replacement.finish(results)
            changed = True
    return changed

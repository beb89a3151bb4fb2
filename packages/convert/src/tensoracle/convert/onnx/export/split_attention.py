"""A decoder's attention, with the positions split into P parts as in Flash-Decoding.

    before:  SplitAttention(q [B, H, T, D], k [B, G, C, D], v [B, G, C, D], visible, bias, sinks)
    after:   w = Softmax(Where(visible, (k @ (q as [B, G, H / G * T, D])^T)^T + bias, a large negative number))
             Sum over the parts of (w as [B, G, P, H / G * T, C / P] @ v as [B, G, P, C / P, D])

A fused kernel gives each head one block of threads, which reads its whole cache while most of the GPU idles. Here each
part has its own. Grouped queries are rows of one product, so no key is repeated. `visible` and `bias` broadcast to
[B, G, H / G, T, C], and `sinks` has the logit of each head's attention sink. The scores are never rounded to 16 bits:
those of some models are in the thousands.

The step is exported with one node for all this. That halves the export's time, and keeps other passes out of it.
"""

from typing import Any

import onnx_ir as ir

from tensoracle.convert.onnx.graph.editing import Editor
from tensoracle.convert.onnx.graph.element_types import FLOAT
from tensoracle.convert.onnx.graph.matching import operand, operands

_DOMAIN, _OPERATOR = "tensoracle_step", "SplitAttention"
_HIDDEN = -1e30
_SWAPPED = [0, 1, 3, 2]


class _Writer:
    def __init__(self, editor: Editor, node: ir.Node, dtype: ir.DataType) -> None:
        self._editor, self._node, self._dtype = editor, node, dtype
        self._heads, self._groups, self._part, self._key_width, self._value_width = (
            node.attributes[name].as_int() for name in ("heads", "groups", "part", "key_width", "value_width")
        )
        # A product with one row gets a kernel without tensor cores, which is several times slower than two rows.
        self._copies = 2 if self._heads == self._groups else 1
        self._positions = editor.add(node, "Shape", [operands(node)[1]], ir.DataType.INT64, start=2, end=3)

    def _op(self, name: str, first: ir.Value, *others: Any, **attributes: Any) -> ir.Value:
        return self._editor.apply(self._node, name, first, *others, **attributes)

    def _cast(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        return value if value.dtype == dtype else self._editor.cast(self._node, value, dtype)

    def _shape(self, leading: list[int], size: ir.Value, trailing: list[int]) -> ir.Value:
        before = self._editor.constant(ir.tensor(leading, dtype=ir.DataType.INT64), "sizes")
        return self._op("Concat", before, size, *([trailing] if trailing else []), axis=0)

    def _scores(self) -> ir.Value:
        """In fp32, as [B, G, rows, T, C]."""
        node, op = self._node, self._op
        query, key = (self._cast(own, self._dtype) for own in operands(node)[:2])
        query = op("Reshape", query, [0, self._groups, -1, self._key_width])
        query = op("Concat", query, query, axis=2) if self._copies == 2 else query
        # As the left operand, the keys need no transposed copy.
        query = op("Transpose", self._cast(query, FLOAT), perm=_SWAPPED)
        scores = op("Transpose", op("MatMul", self._cast(key, FLOAT), query), perm=_SWAPPED)
        if (scale := node.attributes["scale"].as_float()) != 1:
            scores = op("Mul", scores, scale)
        rows = self._heads // self._groups * self._copies
        scores = op("Reshape", scores, self._shape([0, 0, rows, -1], self._positions, []))
        if cap := node.attributes["softcap"].as_float():
            scores = op("Mul", op("Tanh", op("Div", scores, cap)), cap)
        if bias := operand(node, 4):
            scores = op("Add", scores, op("Max", self._cast(bias, FLOAT), _HIDDEN))
        if visible := operand(node, 3):
            hidden = self._editor.constant(ir.tensor(_HIDDEN, dtype=FLOAT), "hidden")
            scores = self._editor.add(node, "Where", [visible, scores, hidden], FLOAT)
        return scores

    def _weights(self, scores: ir.Value) -> ir.Value:
        op = self._op
        top = op("ReduceMax", scores, [-1])
        powers = op("Exp", op("Sub", scores, top))
        total = op("ReduceSum", powers, [-1])
        if sinks := operand(self._node, 5):
            by_group = op("Reshape", self._cast(sinks, FLOAT), [1, self._groups, -1, 1, 1])
            total = op("Add", total, op("Exp", op("Sub", by_group, top)))
        return self._cast(op("Div", powers, total), self._dtype)

    def write(self) -> ir.Value:
        op, width, dtype = self._op, self._value_width, self._node.outputs[0].dtype
        parts = op("Div", self._positions, [self._part])
        weights = op("Reshape", self._weights(self._scores()), self._shape([0, 0, -1], parts, [self._part]))
        value = op("Reshape", self._cast(operands(self._node)[2], self._dtype), [0, 0, -1, self._part, width])
        pieces = op("MatMul", op("Transpose", weights, perm=[0, 1, 3, 2, 4]), value)
        result = op("ReduceSum", self._cast(pieces, FLOAT), [2], keepdims=0)
        if self._copies == 2:
            result = op("Slice", op("Reshape", result, [0, 0, 2, -1, width]), [0], [1], [2])
        return op("Reshape", self._cast(result, dtype or self._dtype), [0, self._heads, -1, width])


def write_split_attention(model: ir.Model, dtype: ir.DataType) -> None:
    """`dtype` is that of the products."""
    editor = Editor(model)
    for node in [own for own in model.graph if (own.domain, own.op_type) == (_DOMAIN, _OPERATOR)]:
        editor.replace(node.outputs[0], _Writer(editor, node, dtype).write())
        model.graph.remove(node, safe=True)
    model.opset_imports.pop(_DOMAIN, None)

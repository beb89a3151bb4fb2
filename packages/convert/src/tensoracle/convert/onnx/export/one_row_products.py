"""Where a model has attention code of its own, its products with a KV cache never have one row.

    before:  y = q [..., T, D] @ a view of the cache
    after:   y = the first T rows of Concat(q, q) @ that view

For one row TensorRT-RTX takes a kernel that is slow, and that gives wrong answers if a scale and a bias follow, as in
Bloom: only the first head gets its scale.
"""

from collections.abc import Iterable

import onnx_ir as ir

from tensoracle.convert.onnx.export.kv_cache import VIEWS
from tensoracle.convert.onnx.graph.editing import Editor
from tensoracle.convert.onnx.graph.matching import is_op, operands


def double_rows_over_caches(model: ir.Model, names: Iterable[str]) -> None:
    """`names` are the inputs that are caches."""
    editor, wanted = Editor(model), set(names)
    views = {value for value in model.graph.inputs if value.name in wanted}
    for node in list(model.graph):
        if is_op(node, "Cast", *VIEWS) and node.inputs[0] in views:
            views.add(node.outputs[0])
        elif is_op(node, "MatMul") and node.inputs[1] in views:
            left, right = operands(node)
            rows = editor.add(node, "Shape", [left], ir.DataType.INT64, start=-2, end=-1)
            product = editor.apply(node, "MatMul", editor.apply(node, "Concat", left, left, axis=-2), right)
            editor.replace(node.outputs[0], editor.apply(node, "Slice", product, [0], rows, [-2]))
            model.graph.remove(node, safe=True)

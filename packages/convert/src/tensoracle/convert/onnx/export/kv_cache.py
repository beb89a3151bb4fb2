"""A decoder's step writes its new keys and values into a KV cache of fixed size, in place.

    before:  attention reads the input past [B, H, C, D], and new [B, H, T, D] is an output
    after:   present = TensorScatter(past, new, start [B]) is the output, and attention reads that

The step is exported as if its cache were already written. So no pass meets the update, or puts a cast or a guard
between the cache and its output, which TensorRT then gives one address.
"""

from collections.abc import Iterable

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from tensoracle.convert.onnx.graph.editing import Editor
from tensoracle.convert.onnx.graph.matching import is_op, size

VIEWS = ("Transpose", "Reshape", "Unsqueeze", "Expand", "Slice")


def _read_narrow(editor: Editor, wide: ir.Value, narrow: ir.Value) -> None:
    """An fp32 module widens a 16-bit cache, and its products narrow a view of that again. They get a view of it."""
    for node in wide.consumers():
        if is_op(node, "Cast") and node.outputs[0].dtype == narrow.dtype:
            node.outputs[0].replace_all_uses_with(narrow)
        elif is_op(node, *VIEWS) and node.inputs[0] is wide:
            view = editor.repeat(node, node, [narrow, *node.inputs[1:]])
            view.type = narrow.type
            _read_narrow(editor, node.outputs[0], view)


def read_caches_as_they_are(model: ir.Model, names: Iterable[str]) -> None:
    """Removes the casts that would copy these inputs."""
    editor, wanted = Editor(model), set(names)
    for value in model.graph.inputs:
        for node in value.consumers() if value.name in wanted else ():
            if is_op(node, "Cast"):
                _read_narrow(editor, node.outputs[0], value)


def update_cache_in_place(model: ir.Model, names: Iterable[str]) -> None:
    """For each name, from the input `past.NAME` and the output `new.NAME` to the output `present.NAME`."""
    editor, graph = Editor(model), model.graph
    inputs = {value.name: value for value in graph.inputs}
    places = {value.name: index for index, value in enumerate(graph.outputs)}
    for name in names:
        past, place = inputs[f"past.{name}"], places[f"new.{name}"]
        assert past.dtype is not None
        # The export may take the batch's size from any input, also for an earlier layer.
        uses = [(node, index) for node, index in past.uses() if not is_op(node, "Shape")]
        # TensorRT must know the heads and their width at once, and cannot infer them through every reshape.
        sizes = editor.constant(ir.tensor(np.array([0, size(past, 1), 0, size(past, 3)])), "heads")
        operands = [
            past,
            editor.add(graph, "Reshape", [graph.outputs[place], sizes], past.dtype),
            inputs["start"],
        ]
        present = graph.outputs[place] = editor.add(graph, "TensorScatter", operands, past.dtype)
        present.name, present.shape = f"present.{name}", past.shape
        for node, index in uses:
            node.replace_input_with(index, present)
    graph.sort()
    common.RemoveUnusedNodesPass()(model)

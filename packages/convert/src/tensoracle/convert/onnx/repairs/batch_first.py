"""A batch-first LSTM, GRU or RNN becomes a sequence-first one.

    before:  LSTM<layout=1>(x [B, T, C])                                   [B, T, directions, hidden]
    after:   Transpose(LSTM<layout=0>(Transpose(x) [T, B, C]))             the states are transposed likewise

TensorRT's parser ignores `layout`, and so would take the batch for the sequence.
"""

import onnx_ir as ir

from tensoracle.convert.onnx.graph.editing import Editor
from tensoracle.convert.onnx.graph.inserting import Inserter
from tensoracle.convert.onnx.graph.matching import all_nodes_of

RECURRENT = ("RNN", "GRU", "LSTM")
# The sequence, and the first hidden and cell states.
_BATCHED_OPERANDS = (0, 5, 6)
_SWAP = [1, 0, 2]
# From (step, direction, batch, hidden) to (batch, step, direction, hidden).
_BATCH_TO_FRONT = [2, 0, 1, 3]


def _swapped(new: Inserter, value: ir.Value) -> ir.Value:
    result = new("Transpose", value, perm=_SWAP)
    result.shape = value.shape and ir.Shape([value.shape[axis] for axis in _SWAP])
    return result


def put_steps_first(model: ir.Model) -> bool:
    nodes = [node for node in all_nodes_of(model, *RECURRENT) if node.attributes.get_int("layout", 0)]
    if not nodes:
        return False
    editor = Editor(model)
    for node in nodes:
        new = Inserter(editor, node)
        given = [
            _swapped(new, value) if value and index in _BATCHED_OPERANDS else value
            for index, value in enumerate(node.inputs)
        ]
        steps, *states = new.repeat(given, layout=0)
        new.replace([new("Transpose", steps, perm=_BATCH_TO_FRONT), *(_swapped(new, one) for one in states)])
    return True

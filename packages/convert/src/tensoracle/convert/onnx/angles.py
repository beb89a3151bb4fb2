"""Tables of sines and cosines that the model computes for its positions, and repeats for each head.

TensorRT would compute them inside the first kernel that reads them, which then takes tens of microseconds.
"""

import numpy as np
import onnx_ir as ir

from tensoracle.convert.onnx.editing import Editor
from tensoracle.convert.onnx.matching import made_by, nodes_of, only_reader, operands, rank, scaling, size

_MOST_WIDTH = 256


def _is_table(cast: ir.Node) -> bool:
    value, repeated = operands(cast)[0], only_reader(cast.outputs[0], "Unsqueeze") is not None
    if spread := made_by(value, "Unsqueeze"):
        value, repeated = operands(spread)[0], True
    value = scaled[0] if (scaled := scaling(value.producer())) else value
    return repeated and made_by(value, "Sin", "Cos") is not None


def tabulate_angles(model: ir.Model) -> None:
    """TensorRT joins nothing across a product, and that with the identity matrix is exact."""
    editor = Editor(model)
    for cast in filter(_is_table, nodes_of(model, "Cast")):
        table = cast.outputs[0]
        if (rank(table) or 0) > 1 and 1 < (width := size(table, -1) or 0) <= _MOST_WIDTH:
            editor.follow(cast, editor.apply(cast, "MatMul", table, np.eye(width)))

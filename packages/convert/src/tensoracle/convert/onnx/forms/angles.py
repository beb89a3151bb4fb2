"""Tables of sines and cosines that the model computes for its positions, and repeats for each head.

TensorRT would compute them inside the first kernel that reads them, which then takes tens of microseconds.
"""

import numpy as np
import onnx_ir as ir

from tensoracle.convert.onnx.graph.editing import Editor
from tensoracle.convert.onnx.graph.matching import (
    made_by,
    nodes_of,
    only_reader,
    operands,
    rank,
    scaling,
    size,
)

_MOST_WIDTH = 256


def _angles_of(cast: ir.Node) -> ir.Value | None:
    """None unless it rounds such a table."""
    table, value = cast.outputs[0], operands(cast)[0]
    repeated = only_reader(table, "Unsqueeze") is not None
    if spread := made_by(value, "Unsqueeze"):
        value, repeated = operands(spread)[0], True
    value = scaled[0] if (scaled := scaling(value.producer())) else value
    fits = (rank(table) or 0) > 1 and 1 < (size(table, -1) or 0) <= _MOST_WIDTH
    wave = made_by(value, "Sin", "Cos")
    return operands(wave)[0] if wave and repeated and fits else None


def materialise_rotary_tables(model: ir.Model) -> bool:
    """TensorRT joins nothing across a product, and that with the identity matrix is exact."""
    editor = Editor(model)
    alike: dict[object, list[ir.Node]] = {}
    for cast in nodes_of(model, "Cast"):
        if angles := _angles_of(cast):
            table = cast.outputs[0]
            alike.setdefault((angles, table.dtype, str(table.shape)), []).append(cast)
    for casts in alike.values():
        node, width = casts[0], size(casts[0].outputs[0], -1) or 0
        tables = [editor.repeat(node, cast, operands(cast)) for cast in casts]
        joined = editor.apply(node, "Concat", *tables, axis=-1)
        joined = editor.apply(node, "MatMul", joined, np.eye(len(casts) * width))
        for index, cast in enumerate(casts):
            part = editor.apply(node, "Slice", joined, [index * width], [(index + 1) * width], [-1])
            editor.replace(cast.outputs[0], part)
    # The sines may be computed after the place of the cosines' Cast.
    model.graph.sort()
    return editor.has_added

"""The sine and cosine tables of rotary position embeddings are computed once, in a kernel of their own.

    before:  cos, sin = Cast(Cos(angles)), Cast(Sin(angles))               [B, T, D], then broadcast over the heads
    after:   both = Concat(Cast(Cos(angles)), Cast(Sin(angles))) @ I       [B, T, 2 * D]
             cos, sin = both[..., :D], both[..., D:]

TensorRT would compute them inside the first kernel that reads them, again for each head, and that kernel would then
take tens of microseconds. It fuses nothing across a matrix product, and a product with the identity matrix I is exact.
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
    """The angles, if `cast` rounds their sines or cosines to 16 bits for use by every head."""
    table, value = cast.outputs[0], operands(cast)[0]
    repeated = only_reader(table, "Unsqueeze") is not None
    if spread := made_by(value, "Unsqueeze"):
        value, repeated = operands(spread)[0], True
    value = scaled[0] if (scaled := scaling(value.producer())) else value
    fits = (rank(table) or 0) > 1 and 1 < (size(table, -1) or 0) <= _MOST_WIDTH
    wave = made_by(value, "Sin", "Cos")
    return operands(wave)[0] if wave and repeated and fits else None


def materialise_rotary_tables(model: ir.Model) -> bool:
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

"""A padding mask that is indexed element by element, as transformers does it, is read as it is.

    before:  GatherND(mask [B, T], the pairs (b, t) in order, as [B, 1, 1, T, 2])       [B, 1, 1, T]
    after:   Unsqueeze(mask, [1, 2])                                                    with a Slice if mask is larger

That saves computing the indices, and the lookup.
"""

import numpy as np
import onnx_ir as ir

from tensoracle.convert.onnx.graph.editing import Editor
from tensoracle.convert.onnx.graph.matching import constant, is_op, made_by, operands, rank, scalar
from tensoracle.convert.onnx.graph.padding_masks import counts


def _is_place(coordinate: ir.Value, shape: ir.Shape, axis: int) -> bool:
    """Whether it holds, for each element of `shape`, that element's place along `axis`."""
    column = made_by(coordinate, "Unsqueeze")
    if not column or scalar(operands(column)[1]) not in (-1, len(shape)):
        return False
    value = operands(column)[0]
    value = operands(spread)[0] if (spread := made_by(value, "Expand")) else value
    expected = [own if index == axis else 1 for index, own in enumerate(shape)]
    return value.shape == expected and not shape.is_unknown_dim(axis) and counts(value)


def _are_places(indices: ir.Value, shape: ir.Shape) -> bool:
    """Whether they are each element's places along the first and the last axis of `shape`."""
    if (numbers := constant(indices)) is not None:
        places = np.indices(numbers.shape[:-1])
        return np.array_equal(numbers, np.stack([places[0], places[-1]], axis=-1))
    both = made_by(indices, "Concat")
    if not both or len(both.inputs) != 2 or both.attributes.get_int("axis", 0) not in (-1, len(shape)):
        return False
    return all(
        _is_place(one, shape, axis) for one, axis in zip(operands(both), (0, len(shape) - 1), strict=True)
    )


def slice_padding_masks(model: ir.Model) -> bool:
    editor = Editor(model)
    for node in [node for node in model.graph if is_op(node, "GatherND")]:
        (table, indices), shape = operands(node), node.outputs[0].shape
        if node.attributes.get_int("batch_dims", 0) or rank(table) != 2 or shape is None or len(shape) < 3:
            continue
        if set(shape[1:-1]) != {1} or not _are_places(indices, shape):
            continue
        if table.shape != [shape[0], shape[-1]]:
            sizes = editor.add(node, "Shape", [indices], ir.DataType.INT64)
            table = editor.apply(
                node, "Slice", table, [0, 0], editor.apply(node, "Gather", sizes, [0, len(shape) - 1])
            )
        editor.replace(
            node.outputs[0], editor.apply(node, "Unsqueeze", table, list(range(1, len(shape) - 1)))
        )
    return editor.has_added

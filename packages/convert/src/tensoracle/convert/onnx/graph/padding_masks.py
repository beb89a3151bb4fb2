"""Recognising the pieces of a padding mask, which transformers builds from ranges and then repeats for each query."""

import numpy as np
import onnx_ir as ir

from tensoracle.convert.onnx.graph.matching import constant, made_by, operands, scalar


def counts(value: ir.Value) -> bool:
    """Whether its elements are 0, 1, 2 and so on."""
    while node := made_by(value, "Unsqueeze"):
        value = operands(node)[0]
    if (numbers := constant(value)) is not None:
        return np.array_equal(numbers.ravel(), np.arange(numbers.size))
    counting = made_by(value, "Range")
    return counting is not None and [scalar(one) for one in operands(counting)[::2]] == [0, 1]


def _always(value: ir.Value) -> bool:
    if (truths := constant(value)) is not None:
        return bool(truths.all())
    if comparison := made_by(value, "GreaterOrEqual"):
        return counts(operands(comparison)[0]) and scalar(operands(comparison)[1]) == 0
    both = made_by(value, "And")
    return both is not None and all(map(_always, operands(both)))


def unrepeated(mask: ir.Value) -> ir.Value:
    """The same mask for a node that broadcasts it. An attention's kernel then reads one row, not one for each query."""
    if spread := made_by(mask, "Expand"):
        return unrepeated(operands(spread)[0])
    both = made_by(mask, "And")
    deciding = [one for one in operands(both) if not _always(one)] if both else []
    return unrepeated(deciding[0]) if len(deciding) == 1 else mask

"""Finding the 2-D convolutions that have constant weights, one group and no dilation. This is not a pass."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from tensoracle.convert.onnx.graph.matching import constant, is_constant, nodes_of, operands, rank, size


@dataclass(frozen=True)
class Convolution:
    node: ir.Node
    weights: NDArray[Any]
    bias: NDArray[Any]
    """Zeros if it has none."""
    strides: list[int]
    pads: list[int]

    @property
    def image(self) -> ir.Value:
        return operands(self.node)[0]

    @property
    def result(self) -> ir.Value:
        return self.node.outputs[0]

    @property
    def is_pointwise(self) -> bool:
        return self.weights.shape[2:] == (1, 1) and not any(self.pads)


def window_of(node: ir.Node) -> tuple[list[int], list[int]] | None:
    """The strides and the pads of a Conv or a MaxPool. None if it has a dilation, a ceil_mode or automatic pads."""
    settings = node.attributes
    if set(settings.get_ints("dilations", [1])) != {1} or settings.get_int("ceil_mode", 0) != 0:
        return None
    if settings.get_string("auto_pad", "NOTSET") not in ("NOTSET", "VALID"):
        return None
    return list(settings.get_ints("strides", [1, 1])), list(settings.get_ints("pads", [0] * 4))


def sides_of(image: ir.Value) -> list[int]:
    """Its height and width, with 0 for one that is not fixed."""
    return [size(image, axis) or 0 for axis in (2, 3)]


def convolutions_of(model: ir.Model) -> list[Convolution]:
    found = []
    for node in nodes_of(model, "Conv"):
        given, window = operands(node)[1:], window_of(node)
        if not window or node.attributes.get_int("group", 1) != 1:
            continue
        if rank(given[0]) == 4 and all(map(is_constant, given)):
            weights, *bias = (np.asarray(constant(one)) for one in given)
            filled = bias[0] if bias else np.zeros(len(weights), weights.dtype)
            found.append(Convolution(node, weights, filled, *window))
    return found

"""Finding the convolutions that have constant weights, one group and no dilation. This is not a pass."""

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


def window_of(node: ir.Node, axes: int = 2) -> tuple[list[int], list[int]] | None:
    """The strides and the pads of a Conv or a MaxPool. None if it has a dilation, a ceil_mode or automatic pads."""
    settings = node.attributes
    if set(settings.get_ints("dilations", [1])) != {1} or settings.get_int("ceil_mode", 0) != 0:
        return None
    if settings.get_string("auto_pad", "NOTSET") not in ("NOTSET", "VALID"):
        return None
    return list(settings.get_ints("strides", [1] * axes)), list(settings.get_ints("pads", [0] * 2 * axes))


def sides_of(image: ir.Value) -> list[int]:
    """Its height and width, with 0 for one that is not fixed."""
    return [size(image, axis) or 0 for axis in (-2, -1)]


def convolution_of(node: ir.Node) -> Convolution | None:
    """Of an image or of a video."""
    given = operands(node)[1:]
    if (
        rank(given[0]) not in (4, 5)
        or not all(map(is_constant, given))
        or node.attributes.get_int("group", 1) != 1
    ):
        return None
    weights, *bias = (np.asarray(constant(one)) for one in given)
    if not (window := window_of(node, weights.ndim - 2)):
        return None
    return Convolution(node, weights, bias[0] if bias else np.zeros(len(weights), weights.dtype), *window)


def convolutions_of(model: ir.Model, axes: int = 2) -> list[Convolution]:
    """Those whose windows have that many axes."""
    found = filter(None, map(convolution_of, nodes_of(model, "Conv")))
    return [layer for layer in found if len(layer.strides) == axes]

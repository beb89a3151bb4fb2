"""Sub-pixel convolution: a 3 x 3 convolution of a doubled image reads the small image. This is not a pass.

    before:  Conv(Resize<nearest>(x [N, C, 64, 64], 2), W [M, C, 3, 3])                    [N, M, 128, 128]
    after:   four convolutions of x with weights of [M, C, 2, 2], each for one pixel of every 2 x 2

A window of 3 x 3 covers only 2 x 2 of the original pixels, so the weights that meet the same one can be added up. Each
of the four places in a doubled pixel gets sums of its own. That leaves four ninths of the products.
"""

import itertools
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from tensoracle.convert.onnx.forms.convolution import Convolution
from tensoracle.convert.onnx.graph.matching import constant, made_by, only_reader, operand, operands, size

# The pairs of coordinate_transformation_mode and nearest_mode that take pixel i // 2 for pixel i.
_REPEATING = {
    ("asymmetric", "floor"),
    ("asymmetric", "round_prefer_floor"),
    *itertools.product(("half_pixel", "pytorch_half_pixel"), ("round_prefer_floor", "round_prefer_ceil")),
}
# For an even and an odd place, which of the three taps meet each of the two pixels.
_MEETINGS = np.array([[[1, 0, 0], [0, 1, 1]], [[1, 1, 0], [0, 0, 1]]], np.float32)


def _doubles(resize: ir.Node) -> bool:
    get, source, result = resize.attributes.get_string, operands(resize)[0], resize.outputs[0]
    rounding = get("coordinate_transformation_mode", "half_pixel"), get("nearest_mode", "round_prefer_floor")
    if get("mode", "nearest") != "nearest" or rounding not in _REPEATING or "axes" in resize.attributes:
        return False
    if (given := operand(resize, 2)) and (scales := constant(given)) is not None and scales.size:
        return bool(scales.tolist() == [1, 1, 2, 2])
    sizes = [size(source, axis) or -1 for axis in range(4)]
    return bool(operand(resize, 3)) and result.shape == [*sizes[:2], 2 * sizes[2], 2 * sizes[3]]


def small_image_of(layer: Convolution) -> ir.Value | None:
    """If `layer` is such a convolution, what was doubled for it."""
    resize = made_by(layer.image, "Resize")
    is_dense = layer.weights.shape[2:] == (3, 3) and layer.strides == [1, 1] and layer.pads == [1] * 4
    is_alone = only_reader(layer.image, "Conv") is layer.node
    return operands(resize)[0] if resize and is_dense and is_alone and _doubles(resize) else None


def sub_pixel_weights(weights: NDArray[Any]) -> NDArray[Any] | None:
    """[M, C, 3, 3] -> [4, M, C, 2, 2], for the places of a doubled pixel in reading order. None if a sum overflows."""
    summed = np.einsum(
        "mcij,pai,qbj->pqmcab", weights.astype(np.float32), _MEETINGS, _MEETINGS, optimize=True
    )
    with np.errstate(over="ignore"):
        rounded: NDArray[Any] = summed.reshape(4, *summed.shape[2:]).astype(weights.dtype)
    return rounded if np.isfinite(rounded).all() else None

"""Sub-pixel convolution: a 3 x 3 convolution of a doubled image, as in diffusion models, reads the small image.

    before:  Conv(Resize<nearest>(x [N, C, 64, 64], 2), W [M, C, 3, 3])                    [N, M, 128, 128]
    after:   p = Conv<pads=1>(x, W' [4 * M, C, 2, 2])                                      [N, 4 * M, 65, 65]
             DepthToSpace(Concat(four shifted Slices of p))

A window of 3 x 3 covers only 2 x 2 of the original pixels, so the weights that meet the same one can be added up. Each
of the four places in a doubled pixel gets sums of its own. That leaves four ninths of the products.
"""

import itertools
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from tensoracle.convert.onnx.forms.convolution import Convolution, convolutions_of
from tensoracle.convert.onnx.graph.editing import TO_THE_END, Editor
from tensoracle.convert.onnx.graph.matching import constant, made_by, only_reader, operand, operands, size

# The pairs of coordinate_transformation_mode and nearest_mode that take pixel i // 2 for pixel i.
_REPEATING = {
    ("asymmetric", "floor"),
    ("asymmetric", "round_prefer_floor"),
    *itertools.product(("half_pixel", "pytorch_half_pixel"), ("round_prefer_floor", "round_prefer_ceil")),
}
# For an even and an odd place, which of the three taps meet each of the two pixels.
_MEETINGS = np.array([[[1, 0, 0], [0, 1, 1]], [[1, 1, 0], [0, 0, 1]]], np.float32)
# With fewer, putting the results in order takes longer than the products that are saved.
_LEAST_CHANNELS = 256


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


def convolve_before_upsampling(model: ir.Model) -> bool:
    editor = Editor(model)
    for layer in convolutions_of(model):
        node, (count, channels) = layer.node, layer.weights.shape[:2]
        if channels < _LEAST_CHANNELS or not (image := small_image_of(layer)):
            continue
        if (weights := sub_pixel_weights(layer.weights)) is None:
            continue
        places = editor.apply(
            node, "Conv", image, np.concatenate(weights), np.tile(layer.bias, 4), pads=[1] * 4
        )
        parts = []
        for place, shifts in enumerate(np.ndindex(2, 2)):
            ends = [(place + 1) * count, *(TO_THE_END if own else -1 for own in shifts)]
            parts.append(editor.apply(node, "Slice", places, [place * count, *shifts], ends, [1, 2, 3]))
        joined = editor.apply(node, "Concat", *parts, axis=1)
        editor.replace(layer.result, editor.apply(node, "DepthToSpace", joined, blocksize=2))
    return editor.has_added

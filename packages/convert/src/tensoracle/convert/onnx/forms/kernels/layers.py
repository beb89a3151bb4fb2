"""Linear layers and convolutions, each with the elementwise nodes that a kernel can do for it. This is not a pass."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from tensoracle.convert.onnx.forms.activations import Activation, activation_after
from tensoracle.convert.onnx.forms.convolution import convolution_of
from tensoracle.convert.onnx.forms.kernels.sizes import Sizes
from tensoracle.convert.onnx.forms.kernels.upsampling import small_image_of, sub_pixel_weights
from tensoracle.convert.onnx.graph.linear import linear_of
from tensoracle.convert.onnx.graph.matching import (
    constant,
    is_constant,
    is_op,
    only_reader,
    operands,
    rank,
    readers,
    size,
)


@dataclass(frozen=True)
class Window:
    """A convolution's. Each list has the slowest axis first, and the pads after the image follow those before it."""

    strides: Sequence[int] = ()
    pads: Sequence[int] = ()


@dataclass(frozen=True)
class Layer:
    """result = activation(source * weights + bias + addend), times the second half of the columns if it is gated."""

    source: ir.Value
    weights: NDArray[Any]
    """[places, columns, *taps, channels]. There are four places if it upsamples, and otherwise one."""
    bias: NDArray[np.float32]
    result: ir.Value
    window: Window = field(default_factory=Window)
    addend: ir.Value | None = None
    adds_by_image: bool = False
    """Whether the addend is the same for all of an image's pixels."""
    activation: Activation | None = None
    is_gated: bool = False

    @property
    def taps(self) -> tuple[int, ...]:
        return self.weights.shape[2:-1]

    @property
    def columns(self) -> int:
        """Of the result."""
        return len(self.bias) // (2 if self.is_gated else 1)


def _product_at(node: ir.Node) -> Layer | None:
    """Weights that others use too stay where they are, since each kernel would hold a copy."""
    if len(operands(node)) < 2 or len(operands(node)[1].uses()) > 1:
        return None
    if is_op(node, "MatMul") and (linear := linear_of(node)):
        weights = np.asarray(constant(linear.weights)).T
        return Layer(linear.source, weights[None], np.zeros(len(weights), np.float32), node.outputs[0])
    if not is_op(node, "Conv") or not (found := convolution_of(node)):
        return None
    bias, image = found.bias.astype(np.float32), small_image_of(found)
    if image and (places := sub_pixel_weights(found.weights)) is not None:
        return Layer(image, np.moveaxis(places, 2, -1), bias, found.result, Window([1, 1], [1, 1, 0, 0]))
    weights = np.moveaxis(found.weights, 1, -1)[None]
    return Layer(found.image, weights, bias, found.result, Window(found.strides, found.pads))


def _other_operand(node: ir.Node, value: ir.Value) -> ir.Value:
    left, right = operands(node)
    return right if left is value else left


def by_channel(value: ir.Value, count: int, axes: int, axes_behind: int) -> NDArray[np.float32] | None:
    """`count` numbers, if `value` is a constant that varies only along that axis of a tensor with `axes` axes."""
    if (numbers := constant(value)) is None or numbers.ndim > axes:
        return None
    is_along = numbers.ndim > axes_behind and numbers.shape[-1 - axes_behind] == numbers.size == count
    return np.resize(numbers.astype(np.float32), count) if is_along or numbers.size == 1 else None


def _scaled(weights: NDArray[Any], factors: NDArray[np.float32]) -> NDArray[Any] | None:
    """None if their type cannot hold them well."""
    exact = weights.astype(np.float32) * factors.reshape(-1, *[1] * (weights.ndim - 2))
    with np.errstate(over="ignore"):
        rounded: NDArray[Any] = exact.astype(weights.dtype)
    # Ordinary rounding stays below this limit. Weights that overflow, or become subnormal, do not.
    limit = float(ml_dtypes.finfo(weights.dtype).eps) / 3 * np.linalg.norm(exact)
    return rounded if np.linalg.norm(rounded.astype(np.float32) - exact) <= limit else None


def _with_constants(layer: Layer, axes: int) -> Layer:
    """Takes in the biases and the scales that follow, such as a layer scale."""
    while node := only_reader(layer.result, "Add", "Mul"):
        numbers = by_channel(_other_operand(node, layer.result), len(layer.bias), axes, len(layer.taps))
        if numbers is None:
            break
        if node.op_type == "Add":
            layer = replace(layer, bias=layer.bias + numbers, result=node.outputs[0])
        elif (weights := _scaled(layer.weights, numbers)) is not None:
            layer = replace(layer, weights=weights, bias=layer.bias * numbers, result=node.outputs[0])
        else:
            break
    return layer


def comparable_shapes(sizes: Sizes, *values: ir.Value) -> list[tuple[Any, ...]] | None:
    """Axes that are equal here are so in every call. None if some are unknown."""
    generic, named = list(map(sizes.generic, values)), list(map(sizes.declared, values))
    if None not in generic:
        return [own or () for own in generic]
    known = [tuple(own) for own in named if own is not None and not own.has_unknown_dim()]
    return known if len(known) == len(values) else None


def _with_addend(layer: Layer, sizes: Sizes) -> Layer:
    node = only_reader(layer.result, "Add")
    if not node or (other := _other_operand(node, layer.result)) is layer.result or is_constant(other):
        return layer
    own, given = comparable_shapes(sizes, layer.result, other) or ((), None)
    if given != own and not (layer.taps and given == (*own[:2], *[1] * len(layer.taps))):
        return layer
    return replace(layer, addend=other, adds_by_image=given != own, result=node.outputs[0])


def _gated(gates: Layer, activation: Activation, weighed: Layer) -> Layer | None:
    product = only_reader(activation.result, "Mul")
    if (
        not product
        or only_reader(weighed.result, "Mul") is not product
        or weighed.result is activation.result
    ):
        return None
    weights, bias = np.concatenate([gates.weights, weighed.weights], 1), np.append(gates.bias, weighed.bias)
    return Layer(gates.source, weights, bias, product.outputs[0], activation=activation, is_gated=True)


def _halves(layer: Layer) -> list[Layer]:
    """Empty unless its result is only cut in two, along the columns."""
    nodes, count, last = readers(layer.result), len(layer.bias), (-1, (rank(layer.result) or 0) - 1)
    parts: dict[range, ir.Value] = {}
    for node in nodes:
        numbers = [own.tolist() if own is not None else None for own in map(constant, operands(node)[1:])]
        if is_op(node, "Split") and len(node.outputs) == 2 and node.attributes.get_int("axis", 0) in last:
            edge = size(node.outputs[0], -1) or 0
            parts |= {range(edge): node.outputs[0], range(edge, count): node.outputs[1]}
        elif is_op(node, "Slice") and len(numbers) + 1 == len(node.inputs) > 3 and all(numbers):
            (start, *more), (end, *_), (axis, *_), *steps = filter(None, numbers)
            if axis in last and not more and steps in ([], [[1]]):
                parts[range(count)[start:end]] = node.outputs[0]
    wanted = [range(count // 2), range(count // 2, count)]
    if count % 2 or set(parts) != set(wanted) or layer.result.is_graph_output():
        return []
    if {value.producer() for value in parts.values()} != set(nodes):
        return []
    return [
        Layer(
            layer.source, layer.weights[:, own.start : own.stop], layer.bias[own.start : own.stop], parts[own]
        )
        for own in wanted
    ]


def _with_gate(layer: Layer, axes: int) -> Layer | None:
    """For activation(a) * b, where a and b are the halves of one layer, or two layers of one input."""
    if not (pair := _halves(layer)):
        siblings = filter(
            None, (_product_at(node) for node in readers(layer.source) if is_op(node, "MatMul"))
        )
        alike = [
            own for own in siblings if own.source is layer.source and own.weights.shape == layer.weights.shape
        ]
        pair = [_with_constants(own, axes) for own in alike] if len(alike) == 2 else []
    for gates, weighed in (pair, pair[::-1]) if pair else ():
        if (activation := activation_after(gates.result)) and (found := _gated(gates, activation, weighed)):
            return found
    return None


def layer_at(node: ir.Node, sizes: Sizes) -> Layer | None:
    """The one that starts with this MatMul or Conv."""
    if not (layer := _product_at(node)) or not (axes := len(sizes.declared(layer.source) or ())):
        return None
    layer = _with_constants(layer, axes)
    if not layer.taps and (gated := _with_gate(layer, axes)):
        return gated
    layer = _with_addend(layer, sizes)
    if activation := activation_after(layer.result):
        return replace(layer, activation=activation, result=activation.result)
    return layer

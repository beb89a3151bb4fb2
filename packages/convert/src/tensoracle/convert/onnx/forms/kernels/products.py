"""Large linear layers and convolutions call tensoracle's kernel, which also does what follows them.

    before:  Gelu(x @ W + bias),  Silu(x @ Wa) * (x @ Wb),  (x @ W + bias) * scale + residual,  Relu(Conv(x) + residual)
    after:   tensoracle::linear_...(x, W, bias, residual),  tensoracle::conv2d_...(x with its channels last, ...)

That saves a kernel which reads and writes the whole result. It sums in fp32, which costs TensorRT-RTX a tenth more time
for a product, and twice the time for a convolution. The producer's operators/product.py declares the operators.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from tensoracle.convert.onnx.forms.kernels import product_costs
from tensoracle.convert.onnx.forms.kernels.channels_last import keep_channels_last, turned
from tensoracle.convert.onnx.forms.kernels.layers import Layer, layer_at
from tensoracle.convert.onnx.forms.kernels.norms import group_norms_of
from tensoracle.convert.onnx.forms.kernels.product_costs import Tiling, Work
from tensoracle.convert.onnx.forms.kernels.sizes import Sizes, smallest_sizes
from tensoracle.convert.onnx.graph.editing import Editor
from tensoracle.convert.onnx.graph.element_types import FLOAT
from tensoracle.convert.onnx.graph.inserting import Inserter
from tensoracle.convert.onnx.graph.matching import is_op, made_by, nodes_of, operands, readers
from tensoracle.convert.onnx.graph.target import Target
from tensoracle.convert.onnx.programs.nodes import call_own_operator

# The kernel stores 8 columns at a time, orders them in groups of 32, and sums 64 channels at a time.
_PIECE, _GROUP, _STEP = 8, 32, 64
# TMA's limit.
_MOST_STRIDE = 8


@dataclass(frozen=True)
class _Choice:
    layer: Layer
    work: Work
    smallest: Work
    tiling: Tiling


def _padded(array: NDArray[Any], axis: int, multiple: int) -> NDArray[Any]:
    pads = [(0, 0)] * array.ndim
    pads[axis] = (0, -array.shape[axis] % multiple)
    return np.pad(array, pads) if pads[axis][1] else array


def _in_tiles(array: NDArray[Any], layer: Layer, tiling: Tiling) -> NDArray[Any]:
    """For [places, columns, terms]. Each group of gates comes before the group that it weighs."""
    if layer.is_gated:
        halves = _padded(array.reshape(2, layer.columns, -1), 1, _GROUP)
        array = halves.reshape(2, -1, _GROUP, array.shape[2]).swapaxes(0, 1).reshape(1, -1, array.shape[2])
    return _padded(array, 1, tiling.columns)


def _packed_weights(layer: Layer, tiling: Tiling) -> NDArray[Any]:
    weights = _padded(layer.weights, -1, _STEP)
    weights = _in_tiles(weights.reshape(*weights.shape[:2], -1), layer, tiling)
    # A thread has pair q of each 8 columns. So the 8 that it is to store go to those places.
    return weights.reshape(-1, 4, 4, 2, weights.shape[2]).swapaxes(1, 2).reshape(-1, weights.shape[2])


def _work(layer: Layer, sizes: Sizes) -> Work | None:
    """None if the kernel cannot take the layer."""
    places, _, *taps, channels = layer.weights.shape
    if not (shape := sizes.usual(layer.source)) or 0 in shape or channels % _PIECE or layer.columns % _PIECE:
        return None
    strides, pads = layer.window.strides, layer.window.pads
    if max(strides, default=1) > _MOST_STRIDE or min(pads, default=0) < 0 or not layer.columns:
        return None
    sides = [
        (side + before + after - count) // stride + 1
        for side, count, stride, before, after in zip(
            shape[2:], taps, strides, pads, pads[len(taps) :], strict=False
        )
    ]
    return Work(
        (shape[0], *sides) if taps else (int(np.prod(shape[:-1])),),
        channels,
        layer.columns,
        tuple(taps),
        tuple(strides),
        upsamples=places > 1,
        has_addend=layer.addend is not None and not layer.adds_by_image,
        is_smooth=bool(layer.activation and layer.activation.curve),
        is_gated=layer.is_gated,
    )


def _name(layer: Layer, tiling: Tiling) -> str:
    kind = "upconv2d" if len(layer.weights) > 1 else f"conv{len(layer.taps)}d" if layer.taps else "linear"
    words = [kind, tiling.name]
    words += ["shift" if layer.adds_by_image else "residual"] if layer.addend else []
    words += ["smooth" if layer.activation.curve else "relu"] if layer.activation else []
    return "_".join([*words, "gated"] if layer.is_gated else words)


def _attributes(layer: Layer, work: Work, tiling: Tiling) -> dict[str, Any]:
    attributes: dict[str, Any] = {"columns": layer.columns}
    if layer.activation and layer.activation.curve:
        attributes |= zip(("slope", "bend", "twist"), layer.activation.curve, strict=True)
    if count := len(layer.taps):
        strides, pads = layer.window.strides, layer.window.pads
        lists = {"taps": layer.taps, "stride": strides, "pad": pads[:count], "pad_after": pads[count:]}
        for name, own in (lists | {"box": product_costs.box_of(work, tiling.rows)[1:]}).items():
            attributes |= {
                f"{name}_{axis}": int(number) for axis, number in zip("zyx"[-count:], own, strict=True)
            }
    return attributes


def _call_kernel(editor: Editor, layer: Layer, work: Work, tiling: Tiling) -> None:
    last = layer.result.producer()
    assert last is not None
    add, dtype, axes = Inserter(editor, last), layer.result.dtype, len(layer.taps) + 2

    def operand(value: ir.Value) -> ir.Value:
        return turned(add, value, axes, to_last=True) if layer.taps else value

    bias = _in_tiles(layer.bias.reshape(1, -1, 1), layer, tiling).ravel()
    given = [
        operand(layer.source),
        add.constant(_packed_weights(layer, tiling), dtype),
        add.constant(bias, FLOAT),
    ]
    if layer.addend and layer.adds_by_image:
        given.append(add.along("Squeeze", layer.addend, list(range(2, axes))))
    elif layer.addend:
        given.append(operand(layer.addend))
    (result,) = call_own_operator(
        add, _name(layer, tiling), given, [dtype], **_attributes(layer, work, tiling)
    )
    if layer.taps:
        shape = list(layer.result.shape or [None] * axes)
        result.shape = ir.Shape([shape[0], *shape[2:], layer.columns])
        result = turned(add, result, axes, to_last=False)
    editor.replace(layer.result, result)


def _is_joined_by_tensorrt(layer: Layer) -> bool:
    """As the queries, keys and values of an attention that TensorRT runs."""
    is_bare = not (layer.taps or layer.bias.any() or layer.addend or layer.activation)
    return is_bare and sum(is_op(node, "MatMul") for node in readers(layer.source)) > 1


def _has_channels_last(image: ir.Value, ours: set[ir.Value]) -> bool:
    """Whether it will, once those values are the results of our kernels."""
    if joined := made_by(image, "Concat", "Identity"):
        return all(_has_channels_last(own, ours) for own in operands(joined))
    return image in ours or made_by(image, "Transpose") is not None


class _Chooser:
    def __init__(self, model: ir.Model, target: Target) -> None:
        self._model, self.sizes = model, Sizes(model, target)
        self._least = smallest_sizes(model, target) or self.sizes

    def choose(self, node: ir.Node) -> _Choice | None:
        if not (layer := layer_at(node, self.sizes)) or _is_joined_by_tensorrt(layer):
            return None
        work, smallest = _work(layer, self.sizes), _work(layer, self._least)
        if work and smallest and (tiling := product_costs.tiling_for(work, smallest)):
            return _Choice(layer, work, smallest, tiling)
        return None

    def paying_operators(self) -> list[str]:
        """Of MatMul and Conv, those whose layers gain as a whole."""
        linear, convolving = (
            list(filter(None, map(self.choose, nodes_of(self._model, op)))) for op in ("MatMul", "Conv")
        )
        norms = {norm.result for norm in group_norms_of(self._model, self.sizes)}
        ours = norms | {own.layer.result for own in convolving}
        copied = {own.layer.source for own in convolving if not _has_channels_last(own.layer.source, ours)}
        pays = {
            "MatMul": product_costs.linear_layers_pay([own.smallest for own in linear]),
            "Conv": product_costs.convolutions_pay(
                [own.smallest for own in convolving], len(copied), has_group_norms=bool(norms)
            ),
        }
        return [op for op in pays if pays[op]]


def use_product_kernels(model: ir.Model, target: Target) -> bool:
    editor, chooser = Editor(model), _Chooser(model, target)
    operators, done = chooser.paying_operators(), set[ir.Value]()
    # Each is matched anew, since an earlier call may have taken its addend's place, or its Add.
    for choice in filter(None, map(chooser.choose, nodes_of(model, *operators))):
        # Both halves of a gated pair find the pair.
        if choice.layer.result not in done:
            chooser.sizes.declared(choice.layer.result)
            _call_kernel(editor, choice.layer, choice.work, choice.tiling)
            done.add(choice.layer.result)
    if editor.has_added and "Conv" in operators:
        keep_channels_last(model)
    return editor.has_added

"""fp32 matrix products at full precision on TensorRT-RTX, which rounds their operands to TF32's 11 bits.

    a @ b   becomes   concat(low(a), high(a), top(a)) @ concat(finite(b), low(b), top(b))

along the axis that is summed. high(x) is x rounded to bfloat16, which TF32 holds exactly, and low(x) is the rest, so
about 20 bits of each operand count. top(x) is high(x) with the infinities and NaN of x, which thus meet no zero that
they would not meet in a @ b. The C++ headers add the same layers, in detail/split_products.hpp.
"""

from dataclasses import dataclass
from typing import Any

from tensoracle.core import BuildError
from tensoracle.runtime.backend.library import trt

_LARGEST_BFLOAT16 = 3.38e38
_MOVING = ("SHUFFLE", "IDENTITY", "UNSQUEEZE", "SQUEEZE")


@dataclass(frozen=True)
class _Parts:
    finite: Any
    high: Any
    low: Any
    top: Any


def _kind(layer: Any) -> str:
    """The layer's own type, for which an activation or a pooling gives its function."""
    return "" if layer is None else str(trt.ILayer.type.fget(layer).name)


def _summed_axes(layer: Any) -> tuple[int, int] | None:
    """In each operand. None for an equation that sums no axis of both."""
    # The bindings hand out a parser's layers as the base class.
    if _kind(layer) == "MATRIX_MULTIPLY":
        layer.__class__ = trt.IMatrixMultiplyLayer
        left, right = (len(layer.get_input(index).shape) for index in (0, 1))
        return (
            left - (2 if layer.op0 == trt.MatrixOperation.TRANSPOSE else 1),
            right - (2 if layer.op1 == trt.MatrixOperation.NONE else 1),
        )
    layer.__class__ = trt.IEinsumLayer
    operands, _, result = layer.equation.replace(" ", "").partition("->")
    first, second = operands.split(",")
    summed = [label for label in first if label in second and label not in result]
    return (first.index(summed[0]), second.index(summed[0])) if summed else None


class ProductSplitter:
    def __init__(self, network: Any) -> None:
        self._network = network
        layers = [network.get_layer(index) for index in range(network.num_layers)]
        kinds = list(map(_kind, layers))
        wide = [
            layer
            for layer, kind in zip(layers, kinds, strict=True)
            if kind in ("MATRIX_MULTIPLY", "EINSUM", "ATTENTION_INPUT")
            and (kind != "EINSUM" or layer.num_inputs == 2)
            and layer.get_input(0).dtype == trt.float32
        ]
        # The bindings give one object for each tensor, for as long as it is held.
        self._producers = {
            layer.get_output(index): layer for layer in layers if wide for index in range(layer.num_outputs)
        }
        wide = list(filter(self._needs_splitting, wide))
        self._attentions = [layer for layer in wide if _kind(layer) == "ATTENTION_INPUT"]
        self._products = [
            (layer, axes) for layer in wide if layer not in self._attentions and (axes := _summed_axes(layer))
        ]
        self._parts: dict[Any, _Parts] = {}

    @property
    def has_products(self) -> bool:
        return bool(self._products or self._attentions)

    def split(self, *, allow_attention: bool = False) -> None:
        """Raises BuildError for an fp32 attention, whose inner products cannot be reached."""
        if self._attentions and not allow_attention:
            raise BuildError(
                f"layer {self._attentions[0].name!r} is an attention in fp32, which TensorRT-RTX computes in TF32. "
                "Write it as two matrix products and a softmax, compute it in 16 bits, or set tf32 to accept that."
            )
        for layer, (left_axis, right_axis) in self._products:
            left, right = (self._parts_of(layer.get_input(index)) for index in (0, 1))
            layer.set_input(0, self._joined([left.low, left.high, left.top], left_axis))
            layer.set_input(1, self._joined([right.finite, right.low, right.top], right_axis))

    def _origin_of(self, operand: Any) -> Any:
        """The layer that computes the operand's values, behind any that only move them. None for an input."""
        layer: Any = self._producers.get(operand)
        return self._origin_of(layer.get_input(0)) if _kind(layer) in _MOVING else layer

    def _needs_splitting(self, layer: Any) -> bool:
        """Casts from 16 bits only ask for sums in fp32, and quantised operands are fused with their product."""
        origins = [self._origin_of(layer.get_input(index)) for index in (0, 1)]
        widened = all(
            _kind(origin) == "CAST" and origin.get_input(0).dtype in (trt.float16, trt.bfloat16)
            for origin in origins
        )
        return not widened and "DEQUANTIZE" not in map(_kind, origins)

    def _parts_of(self, operand: Any) -> _Parts:
        if operand not in self._parts:
            network, minus = self._network, trt.ElementWiseOperation.SUB
            clip = network.add_activation(operand, trt.ActivationType.CLIP)
            clip.alpha, clip.beta = -_LARGEST_BFLOAT16, _LARGEST_BFLOAT16
            finite = clip.get_output(0)
            rounded = network.add_cast(finite, trt.bfloat16).get_output(0)
            high = network.add_cast(rounded, trt.float32).get_output(0)
            low = network.add_elementwise(finite, high, minus).get_output(0)
            top = network.add_elementwise(operand, low, minus).get_output(0)
            self._parts[operand] = _Parts(finite, high, low, top)
        return self._parts[operand]

    def _joined(self, pieces: list[Any], axis: int) -> Any:
        layer = self._network.add_concatenation(pieces)
        layer.axis = axis
        return layer.get_output(0)

"""Formulas for onnxruntime's fused products, activations and norms."""

import math
from typing import Any

from tensoracle.convert.onnx.graph.element_types import FLOAT
from tensoracle.convert.onnx.graph.inserting import INT32
from tensoracle.convert.onnx.graph.layout import (
    count_to,
    cut,
    length,
    reshape,
    transpose,
    unsqueeze,
    vector,
    zeros,
)
from tensoracle.convert.onnx.graph.matching import rank
from tensoracle.convert.onnx.graph.replacing import Formula, Replacement
from tensoracle.convert.onnx.graph.terms import Term

LAYER_NORM_OPSET, _GELU_OPSET = 17, 20
_PLAIN_ACTIVATIONS = ("Relu", "Tanh", "Sigmoid", "Softplus", "Softsign", "HardSwish")
# The others, with their parameters.
_PARAMETERS = {
    **dict.fromkeys(("LeakyRelu", "Elu", "ThresholdedRelu"), ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
}


class Unsupported(Exception):
    """Its text says what the node has."""


def plus(x: Term, *others: Term | None) -> Term:
    return sum((other for other in others if other is not None), x)


def known_rank(x: Term) -> int:
    if (count := rank(x.value)) is None:
        raise Unsupported(f"an operand of an unknown rank, {x.value.name!r}")
    return count


def refuse_results(new: Replacement, *positions: int) -> None:
    for value in (value for position, value in enumerate(new.old.outputs) if position in positions):
        if value.uses() or value.is_graph_output():
            raise Unsupported(f"the further result {value.name!r}")


def _others(new: Replacement) -> dict[str, Any]:
    return {name: own for name, own in new.old.attributes.items() if not name.startswith("activation")}


def _activated(x: Term, new: Replacement) -> Term:
    name, listed = new.attribute("activation"), list(new.attribute("activation_params", ()))
    if name == "Clip":
        return x.apply("Max", listed[0]).apply("Min", listed[1])
    if name in _PLAIN_ACTIVATIONS or name is None:
        return x.apply(name) if name else x
    if name not in _PARAMETERS:
        raise Unsupported(f"the activation {name}")
    given = dict(zip(_PARAMETERS[name], listed, strict=False))
    given |= {
        own: value for own in _PARAMETERS[name] if (value := new.attribute(f"activation_{own}")) is not None
    }
    return x.apply(name, **given)


def _fused_conv(new: Replacement) -> Term:
    product = new[0].apply("Conv", *filter(None, (new[1], new.optional(2))), **_others(new))
    return _activated(plus(product, new.optional(3)), new)


def _nhwc_conv(new: Replacement) -> Term:
    x, weights = (transpose(own, 0, 3, 1, 2) for own in (new[0], new[1]))
    return transpose(x.apply("Conv", weights, *filter(None, [new.optional(2)]), **_others(new)), 0, 2, 3, 1)


def _fused_gemm(new: Replacement) -> Term:
    return _activated(new[0].apply("Gemm", *filter(None, (new[1], new.optional(2))), **_others(new)), new)


def _fused_matmul(new: Replacement) -> Term:
    def turned(x: Term, side: str) -> Term:
        batch, last = new.attribute(f"transBatch{side}"), new.attribute(f"trans{side}")
        order = list(range(known_rank(x))) if batch or last else []
        order = [*order[1:-1], 0, order[-1]] if batch else order
        return transpose(x, *order[:-2], *order[-2:][:: -1 if last else 1])

    product, alpha = turned(new[0], "A").apply("MatMul", turned(new[1], "B")), new.attribute("alpha", 1)
    return product if alpha == 1 else product * alpha


def _gelu(x: Term) -> Term:
    return (
        x.apply("Gelu") if x.writer.opset >= _GELU_OPSET else x * ((x / math.sqrt(2)).apply("Erf") + 1) * 0.5
    )


def _fast_gelu(x: Term) -> Term:
    if x.writer.opset >= _GELU_OPSET:
        return x.apply("Gelu", approximate="tanh")
    return x * 0.5 * (((x + x.apply("Pow", 3) * 0.044715) * math.sqrt(2 / math.pi)).apply("Tanh") + 1)


def _bias_split_gelu(new: Replacement) -> Term:
    x, width = new[0] + new[1], length(new[1], 0)
    half = width // 2 if isinstance(width, int) else width / 2
    return cut(x, -1, 0, half) * _gelu(cut(x, -1, half, width))


def _normalised(x: Term, axes: list[int], epsilon: float, *, centres: bool) -> Term:
    """The statistics are taken in fp32, as in onnxruntime."""
    wide = x.cast(FLOAT)
    wide = wide - wide.reduce("ReduceMean", axes) if centres else wide
    return (wide / (wide.apply("Pow", 2).reduce("ReduceMean", axes) + epsilon).apply("Sqrt")).cast(x.dtype)


def _norm(x: Term, scale: Term, shift: Term | None, epsilon: float, axis: int = -1, *, centres: bool) -> Term:
    if centres and x.writer.opset >= LAYER_NORM_OPSET:
        return x.apply("LayerNormalization", scale, *filter(None, [shift]), axis=axis, epsilon=epsilon)
    axes = list(range(axis if axis < 0 else axis - known_rank(x), 0))
    return plus(_normalised(x, axes, epsilon, centres=centres).cast(scale.dtype) * scale, shift)


def _layer_norm(new: Replacement) -> Term:
    refuse_results(new, 1, 2)
    settings = new.attribute("epsilon", 1e-5), new.attribute("axis", -1)
    return _norm(new[0], new[1], new.optional(2), *settings, centres="Simplified" not in new.old.op_type)


def _skip_norm(new: Replacement) -> list[Term | None]:
    refuse_results(new, 1, 2)
    centres = "Simplified" not in new.old.op_type
    total, shift = plus(new[0], new.optional(3 + centres), new[1]), new.optional(3) if centres else None
    return [_norm(total, new[2], shift, new.attribute("epsilon", 1e-12), centres=centres), None, None, total]


def _embed_norm(new: Replacement) -> list[Term | None]:
    """Its second result is the number of tokens in each row, which an Attention takes for a mask."""
    ids, segments, mask = new[0], new.optional(1), new.optional(7)
    places = new.optional(8) or count_to(ids, length(ids, 1))
    total = plus(
        new[2].apply("Gather", ids),
        new[3].apply("Gather", places),
        segments and new[4].apply("Gather", segments),
    )
    counts = (
        reshape(mask.equals(1).cast(INT32).reduce("ReduceSum", [1]), -1)
        if mask
        else zeros(ids, vector(ids, [length(ids, 0)]), INT32)
    )
    return [_norm(total, new[5], new[6], new.attribute("epsilon", 1e-12), centres=True), counts, total]


def _group_norm(new: Replacement) -> list[Term | None]:
    """SkipGroupNorm too. The image is [N, height, width, C], unless `channels_last` is 0."""
    skip, last = new.optional(3), new.attribute("channels_last", 1)
    total = plus(new[0], skip and (unsqueeze(skip, 1, 2) if known_rank(skip) == 2 else skip), new.optional(4))
    image = transpose(total, 0, 3, 1, 2) if last else total
    groups = _normalised(
        reshape(image, 0, new.attribute("groups"), -1), [2], new.attribute("epsilon", 1e-5), centres=True
    )
    scale, shift = (unsqueeze(own.cast(total.dtype), 1, 2) for own in (new[1], new[2]))
    result = groups.apply("Reshape", image.shape()) * scale + shift
    result = result * result.apply("Sigmoid") if new.attribute("activation") else result
    return [transpose(result, 0, 2, 3, 1) if last else result, total]


FORMULAS: dict[str, Formula] = {
    "FusedConv": _fused_conv,
    "NhwcConv": _nhwc_conv,
    "FusedGemm": _fused_gemm,
    "FusedMatMul": _fused_matmul,
    "TransposeMatMul": _fused_matmul,
    "Gelu": lambda new: _gelu(new[0]),
    "BiasGelu": lambda new: _gelu(new[0] + new[1]),
    "FastGelu": lambda new: _fast_gelu(plus(new[0], new.optional(1))),
    "GemmFastGelu": lambda new: _fast_gelu(plus(new[0].apply("MatMul", new[1]), new.optional(2))),
    "QuickGelu": lambda new: new[0] * (new[0] * new.attribute("alpha", 1.702)).apply("Sigmoid"),
    "BiasSplitGelu": _bias_split_gelu,
    "BiasAdd": lambda new: new[0] + new[1] + new[2],
    "LayerNormalization": _layer_norm,
    "SimplifiedLayerNormalization": _layer_norm,
    "SkipLayerNormalization": _skip_norm,
    "SkipSimplifiedLayerNormalization": _skip_norm,
    "EmbedLayerNormalization": _embed_norm,
    "GroupNorm": _group_norm,
    "SkipGroupNorm": _group_norm,
}

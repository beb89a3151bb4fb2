"""GPT-2 as a graph function, over a cache of keys and values that it updates in place."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensoracle.runtime import constant, tensorrt_dtype, trt

Tensor = Any
NO_TOKEN = -1


def graph(network: Any, weights: Mapping[str, NDArray[Any]], layers: int, heads: int) -> None:
    """Maps `ids` (1, length), which may end in NO_TOKEN, to the `logits` that follow the last token.

    Each `past.X` is state, and has an output `present.X`. What padding writes to the cache lies past the position, so
    it is masked until a later step overwrites it.
    """
    model = Gpt2(network, {name.removeprefix("transformer."): weights[name] for name in weights}, heads)
    ids = network.add_input("ids", trt.int32, (1, -1))
    ids.set_dimension_name(1, "length")
    start = network.add_input("past.position", trt.int32, (1,))
    real = model.cast(model.apply("GREATER", ids, model.number(NO_TOKEN, 2)), "int32")
    count = network.add_reduce(real, trt.ReduceOperation.SUM, 1 << 1, False).get_output(0)
    model.output("present.position", model.apply("SUM", start, count))

    every = np.arange(model.capacity, dtype=np.int32)
    offsets = network.add_slice(constant(network, every[None]), (0, 0), (1, 1), (1, 1))
    offsets.set_input(2, network.add_shape(ids).get_output(0))
    positions = model.apply("SUM", offsets.get_output(0), model.reshape(start, (1, 1)))
    later = model.apply(
        "GREATER", constant(network, every[None, None, None]), model.reshape(positions, (1, 1, -1, 1))
    )
    bias = model.apply("PROD", model.cast(later, "float16"), model.number(-30000, 4, "float16"))

    words = model.constant("wte.weight")
    tokens = model.gather(words, model.apply("MAX", ids, model.number(0, 2)), 0)
    places = model.gather(model.constant("wpe.weight"), positions, 0)
    # The sum that runs through the layers reaches thousands, so it stays in fp32.
    hidden = model.apply("SUM", model.cast(tokens, "float32"), model.cast(places, "float32"))
    for index in range(layers):
        hidden = model.block(hidden, bias, start, index)
    last = model.gather(hidden, model.apply("SUB", count, model.number(1, 1)), 1)
    last = model.reshape(model.normalize(last, "ln_f"), (1, -1))
    model.output("logits", model.cast(model.project(last, words, transposed=True), "float32"))


class Gpt2:
    def __init__(self, network: Any, weights: Mapping[str, NDArray[Any]], heads: int) -> None:
        self.network, self.weights, self.heads = network, weights, heads
        self.capacity, self.width = weights["wpe.weight"].shape

    def block(self, hidden: Tensor, bias: Tensor, start: Tensor, index: int) -> Tensor:
        name, head = f"h.{index}", self.width // self.heads
        normal = self.normalize(hidden, f"{name}.ln_1")
        query, key, value = (
            self.reshape(
                self.linear(normal, f"{name}.attn.c_attn", part, 3), (1, -1, self.heads, head), (0, 2, 1, 3)
            )
            for part in range(3)
        )
        keys, values = (
            self.remember(key, start, f"{index}.key"),
            self.remember(value, start, f"{index}.value"),
        )
        query = self.apply("PROD", query, self.number(1 / math.sqrt(head), 4, "float16"))
        softmax = self.network.add_softmax(
            self.apply("SUM", self.multiply(query, keys, transposed=True), bias)
        )
        softmax.axes = 1 << 3
        merged = self.network.add_shuffle(self.multiply(softmax.get_output(0), values))
        merged.first_transpose, merged.reshape_dims = (0, 2, 1, 3), (1, -1, self.width)
        attended = self.linear(merged.get_output(0), f"{name}.attn.c_proj")
        hidden = self.apply("SUM", hidden, self.cast(attended, "float32"))
        wide = self.linear(self.normalize(hidden, f"{name}.ln_2"), f"{name}.mlp.c_fc")
        wide = self.network.add_activation(wide, trt.ActivationType.GELU_TANH).get_output(0)
        return self.apply("SUM", hidden, self.cast(self.linear(wide, f"{name}.mlp.c_proj"), "float32"))

    def remember(self, new: Tensor, start: Tensor, name: str) -> Tensor:
        shape = (1, self.heads, self.capacity, self.width // self.heads)
        past = self.network.add_input(f"past.{name}", trt.float16, shape)
        present = self.network.add_kv_cache_update(past, new, start, trt.KVCacheMode.LINEAR).get_output(0)
        self.output(f"present.{name}", present)
        return present

    def linear(self, x: Tensor, name: str, part: int = 0, parts: int = 1) -> Tensor:
        matrix, bias = (
            np.split(self.weights[f"{name}.{kind}"], parts, -1)[part] for kind in ("weight", "bias")
        )
        product = self.project(x, constant(self.network, matrix[None], "float16"))
        return self.apply("SUM", product, constant(self.network, bias[None, None], "float16"))

    def project(self, x: Tensor, matrix: Tensor, *, transposed: bool = False) -> Tensor:
        """The casts ask TensorRT to multiply in fp16 and add up in fp32, as PyTorch does."""
        wide = self.multiply(self.cast(x, "float32"), self.cast(matrix, "float32"), transposed=transposed)
        return self.cast(wide, "float16")

    def normalize(self, x: Tensor, name: str) -> Tensor:
        scale, shift = (
            constant(self.network, self.weights[f"{name}.{kind}"][None, None], "float32")
            for kind in ("weight", "bias")
        )
        layer = self.network.add_normalization_v2(x, scale, shift, 1 << 2)
        layer.epsilon = 1e-5
        return self.cast(layer.get_output(0), "float16")

    def constant(self, name: str) -> Tensor:
        return constant(self.network, self.weights[name], "float16")

    def number(self, value: float, rank: int, dtype: str = "int32") -> Tensor:
        return constant(self.network, np.full((1,) * rank, value), dtype)

    def output(self, name: str, x: Tensor) -> None:
        x.name = name
        self.network.mark_output(x)

    def gather(self, x: Tensor, indices: Tensor, axis: int) -> Tensor:
        return self.network.add_gather(x, indices, axis).get_output(0)

    def cast(self, x: Tensor, dtype: str) -> Tensor:
        return self.network.add_cast(x, tensorrt_dtype(dtype)).get_output(0)

    def apply(self, operation: str, left: Tensor, right: Tensor) -> Tensor:
        kind = getattr(trt.ElementWiseOperation, operation)
        return self.network.add_elementwise(left, right, kind).get_output(0)

    def multiply(self, left: Tensor, right: Tensor, *, transposed: bool = False) -> Tensor:
        form = trt.MatrixOperation.TRANSPOSE if transposed else trt.MatrixOperation.NONE
        return self.network.add_matrix_multiply(left, trt.MatrixOperation.NONE, right, form).get_output(0)

    def reshape(self, x: Tensor, shape: tuple[int, ...], then: tuple[int, ...] | None = None) -> Tensor:
        layer = self.network.add_shuffle(x)
        layer.reshape_dims = shape
        if then:
            layer.second_transpose = then
        return layer.get_output(0)

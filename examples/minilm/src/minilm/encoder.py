"""A BERT encoder with mean pooling, written with TensorRT's network API."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensoracle.runtime import constant, tensorrt_dtype, trt

Tensor = Any  # trt.ITensor: TensorRT's bindings carry no types


@dataclass(frozen=True)
class Config:
    layers: int = 6
    heads: int = 12
    epsilon: float = 1e-12
    dtype: str = "float16"


def graph(network: Any, weights: Mapping[str, NDArray[Any]], config: Config) -> None:
    """Maps `ids` and `mask`, both int32 (batch, length), to unit-length `embeddings`, float32 (batch, width)."""
    model = Encoder(network, weights, config)
    ids = network.add_input("ids", trt.int32, (-1, -1))
    mask = network.add_input("mask", trt.int32, (-1, -1))
    for tensor in (ids, mask):
        tensor.set_dimension_name(0, "batch")
        tensor.set_dimension_name(1, "length")
    embeddings = model.pool(model.encode(ids, mask), mask)
    embeddings.name = "embeddings"
    network.mark_output(embeddings)


class Encoder:
    def __init__(self, network: Any, weights: Mapping[str, NDArray[Any]], config: Config) -> None:
        self.network, self.weights, self.config = network, weights, config

    def encode(self, ids: Tensor, mask: Tensor) -> Tensor:
        hidden = self.embed(ids)
        # 0 for a token and -10000 for padding, added to the attention scores: (batch, 1, 1, length).
        keep = self.reshape(self.cast(mask, self.config.dtype), (0, 0, 1, 1), then=(0, 2, 3, 1))
        bias = self.apply("PROD", self.apply("SUB", keep, self.scalar(1, rank=4)), self.scalar(10000, rank=4))
        for index in range(self.config.layers):
            layer = f"encoder.layer.{index}"
            attended = self.attend(hidden, bias, f"{layer}.attention.self")
            hidden = self.project_and_add(attended, hidden, f"{layer}.attention.output")
            wide = self.linear(hidden, f"{layer}.intermediate.dense")
            wide = self.network.add_activation(wide, trt.ActivationType.GELU_ERF).get_output(0)
            hidden = self.project_and_add(wide, hidden, f"{layer}.output")
        return hidden

    def embed(self, ids: Tensor) -> Tensor:
        table = self.constant(self.weights["embeddings.word_embeddings.weight"])
        words = self.network.add_gather(table, ids, 0).get_output(0)
        # Every token is of type 0, so that type's vector is folded into the positions.
        positions = self.weights["embeddings.position_embeddings.weight"].astype(np.float32)
        positions += self.weights["embeddings.token_type_embeddings.weight"][0]
        # The first `length` positions: the slice's size is (1, length, width), computed at run time.
        shape = self.network.add_shape(words).get_output(0)
        size = self.apply("MIN", shape, constant(self.network, [1, *positions.shape], "int64"))
        used = self.network.add_slice(self.constant(positions[None]), (0, 0, 0), (1, 1, 1), (1, 1, 1))
        used.set_input(2, size)
        return self.normalize(self.apply("SUM", words, used.get_output(0)), "embeddings.LayerNorm")

    def attend(self, hidden: Tensor, bias: Tensor, name: str) -> Tensor:
        width = self.weights[f"{name}.query.weight"].shape[0]
        head = width // self.config.heads
        query, key, value = (
            self.reshape(
                self.linear(hidden, f"{name}.{part}"), (0, 0, self.config.heads, head), then=(0, 2, 1, 3)
            )
            for part in ("query", "key", "value")
        )
        scores = self.apply(
            "PROD", self.multiply(query, key, transposed=True), self.scalar(1 / math.sqrt(head), rank=4)
        )
        softmax = self.network.add_softmax(self.apply("SUM", scores, bias))
        softmax.axes = 1 << 3
        merged = self.network.add_shuffle(self.multiply(softmax.get_output(0), value))
        merged.first_transpose = (0, 2, 1, 3)
        merged.reshape_dims = (0, 0, width)
        return merged.get_output(0)

    def pool(self, hidden: Tensor, mask: Tensor) -> Tensor:
        """The mean over real tokens, at unit length. Normalising cancels the division by their number."""
        keep = self.reshape(self.cast(mask, "float32"), (0, 0, 1))
        total = self.total(self.apply("PROD", self.cast(hidden, "float32"), keep), keep_axis=False)
        squares = self.total(self.apply("PROD", total, total), keep_axis=True)
        squares = self.apply("MAX", squares, constant(self.network, [[1e-24]], "float32"))
        return self.apply(
            "DIV", total, self.network.add_unary(squares, trt.UnaryOperation.SQRT).get_output(0)
        )

    def project_and_add(self, x: Tensor, residual: Tensor, name: str) -> Tensor:
        return self.normalize(
            self.apply("SUM", self.linear(x, f"{name}.dense"), residual), f"{name}.LayerNorm"
        )

    def linear(self, x: Tensor, name: str) -> Tensor:
        product = self.multiply(x, self.constant(self.weights[f"{name}.weight"][None]), transposed=True)
        return self.apply("SUM", product, self.constant(self.weights[f"{name}.bias"][None, None]))

    def normalize(self, x: Tensor, name: str) -> Tensor:
        scale, shift = (
            self.constant(self.weights[f"{name}.{part}"][None, None]) for part in ("weight", "bias")
        )
        layer = self.network.add_normalization_v2(x, scale, shift, 1 << 2)
        layer.epsilon = self.config.epsilon
        return layer.get_output(0)

    def constant(self, values: NDArray[Any]) -> Tensor:
        return constant(self.network, values, self.config.dtype)

    def scalar(self, value: float, *, rank: int) -> Tensor:
        return self.constant(np.full((1,) * rank, value))

    def cast(self, x: Tensor, dtype: str) -> Tensor:
        return self.network.add_cast(x, tensorrt_dtype(dtype)).get_output(0)

    def apply(self, operation: str, left: Tensor, right: Tensor) -> Tensor:
        return self.network.add_elementwise(
            left, right, getattr(trt.ElementWiseOperation, operation)
        ).get_output(0)

    def multiply(self, left: Tensor, right: Tensor, *, transposed: bool = False) -> Tensor:
        form = trt.MatrixOperation.TRANSPOSE if transposed else trt.MatrixOperation.NONE
        return self.network.add_matrix_multiply(left, trt.MatrixOperation.NONE, right, form).get_output(0)

    def total(self, x: Tensor, *, keep_axis: bool) -> Tensor:
        """The sum over axis 1."""
        return self.network.add_reduce(x, trt.ReduceOperation.SUM, 1 << 1, keep_axis).get_output(0)

    def reshape(self, x: Tensor, shape: tuple[int, ...], *, then: tuple[int, ...] | None = None) -> Tensor:
        """Reshapes (0 keeps an axis's size), and `then` transposes."""
        layer = self.network.add_shuffle(x)
        layer.reshape_dims = shape
        if then:
            layer.second_transpose = then
        return layer.get_output(0)

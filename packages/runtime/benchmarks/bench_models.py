"""The models that the benchmarks run, with seeded weights except for MiniLM's."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minilm.encoder import Config, graph
from tensoracle.core import Weights
from tensoracle.runtime import EngineOptions, Range, as_weights, constant, trt

Arrays = dict[str, NDArray[Any]]
LENGTH = 128
_STAGES = ((64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2))


@dataclass(frozen=True)
class Model:
    graph: Callable[[Any, Weights], object]
    options: EngineOptions
    inputs: Callable[[int], Arrays]


def _save(path: Path, make: Callable[[np.random.Generator], Arrays]) -> Path:
    if not path.exists():
        from safetensors.numpy import save_file

        save_file(
            {name: array.astype(np.float16) for name, array in make(np.random.default_rng(0)).items()}, path
        )
    return path


def _batches(*shape: int) -> Range:
    return Range((1, *shape), (1, *shape), (32, *shape))


def _tokens(batch: int) -> Arrays:
    ids = np.random.default_rng(batch).integers(1000, 30000, (batch, LENGTH), np.int32)
    return {"ids": ids, "mask": np.ones_like(ids)}


def _noise(shape: tuple[int, ...], batch: int) -> Arrays:
    return {"x": np.random.default_rng(batch).standard_normal((batch, *shape)).astype(np.float16)}


def _encoder(name: str, weights: Path, config: Config) -> Model:
    inputs = {"ids": _batches(LENGTH), "mask": _batches(LENGTH)}
    return Model(
        functools.partial(graph, config=config), {"name": name, "weights": weights, "inputs": inputs}, _tokens
    )


def _bert_weights(random: np.random.Generator) -> Arrays:
    shapes = {
        f"embeddings.{name}_embeddings.weight": (rows, 768)
        for name, rows in [("word", 30522), ("position", 512), ("token_type", 2)]
    }
    dense = {
        f"attention.{part}": (768, 768) for part in ("self.query", "self.key", "self.value", "output.dense")
    }
    dense |= {"intermediate.dense": (3072, 768), "output.dense": (768, 3072)}
    weights = {}
    norms = ["embeddings.LayerNorm"]
    for layer in (f"encoder.layer.{index}" for index in range(12)):
        norms += [f"{layer}.attention.output.LayerNorm", f"{layer}.output.LayerNorm"]
        for name, shape in dense.items():
            shapes[f"{layer}.{name}.weight"] = shape
            weights[f"{layer}.{name}.bias"] = random.normal(0, 0.02, shape[0])
    for norm in norms:
        weights |= {
            f"{norm}.weight": random.normal(1, 0.02, 768),
            f"{norm}.bias": random.normal(0, 0.02, 768),
        }
    return weights | {
        name: 0.02 * random.standard_normal(shape, np.float32) for name, shape in shapes.items()
    }


def bert(folder: Path) -> Model:
    return _encoder(
        "bert-base", _save(folder / "bert.safetensors", _bert_weights), Config(layers=12, heads=12)
    )


def minilm(source: str) -> Model:
    from minilm import Model as Source

    return _encoder("minilm", Source(source).folder, Config())


def _resnet_weights(random: np.random.Generator) -> Arrays:
    """Batch normalisation is folded in, as a deployment has it."""
    shapes, channels = {"stem": (64, 3, 7, 7), "head": (1000, 2048, 1, 1)}, 64
    for stage, (width, blocks, _) in enumerate(_STAGES):
        shapes[f"{stage}.shortcut"] = (4 * width, channels, 1, 1)
        for block in range(blocks):
            shapes[f"{stage}.{block}.a"] = (width, channels, 1, 1)
            shapes[f"{stage}.{block}.b"] = (width, width, 3, 3)
            shapes[f"{stage}.{block}.c"] = (channels := 4 * width, width, 1, 1)
    kernels = {name: random.normal(0, np.prod(shape[1:]) ** -0.5, shape) for name, shape in shapes.items()}
    return kernels | {f"{name}.bias": random.normal(0, 0.02, shape[0]) for name, shape in shapes.items()}


def _finish(network: Any, layer: Any) -> None:
    layer.get_output(0).name = "y"
    network.mark_output(layer.get_output(0))


def _resnet_graph(network: Any, weights: Weights) -> None:
    def convolve(x: Any, name: str, stride: int = 1) -> Any:
        channels, _, size, _ = weights[name].shape
        kernel, bias = (as_weights(network, weights[part]) for part in (name, f"{name}.bias"))
        layer = network.add_convolution_nd(x, channels, (size, size), kernel, bias)
        layer.stride_nd, layer.padding_nd = (stride, stride), (size // 2, size // 2)
        return layer.get_output(0)

    def relu(x: Any) -> Any:
        return network.add_activation(x, trt.ActivationType.RELU).get_output(0)

    x = relu(convolve(network.add_input("x", trt.float16, (-1, 3, 224, 224)), "stem", 2))
    pool = network.add_pooling_nd(x, trt.PoolingType.MAX, (3, 3))
    pool.stride_nd, pool.padding_nd = (2, 2), (1, 1)
    x = pool.get_output(0)
    for stage, (_, blocks, stride) in enumerate(_STAGES):
        for block in range(blocks):
            inner = relu(
                convolve(
                    relu(convolve(x, f"{stage}.{block}.a")), f"{stage}.{block}.b", 1 if block else stride
                )
            )
            shortcut = x if block else convolve(x, f"{stage}.shortcut", stride)
            x = relu(
                network.add_elementwise(
                    convolve(inner, f"{stage}.{block}.c"), shortcut, trt.ElementWiseOperation.SUM
                ).get_output(0)
            )
    logits = network.add_shuffle(
        convolve(network.add_reduce(x, trt.ReduceOperation.AVG, 0b1100, True).get_output(0), "head")
    )
    logits.reshape_dims = (0, 1000)
    _finish(network, logits)


def resnet(folder: Path) -> Model:
    weights = _save(folder / "resnet.safetensors", _resnet_weights)
    options: EngineOptions = {"name": "resnet-50", "weights": weights, "inputs": {"x": _batches(3, 224, 224)}}
    return Model(_resnet_graph, options, functools.partial(_noise, (3, 224, 224)))


def _one_layer_graph(network: Any, weights: Weights) -> None:
    _finish(
        network,
        network.add_activation(network.add_input("x", trt.float16, (-1, 1024)), trt.ActivationType.RELU),
    )


def one_layer() -> Model:
    return Model(
        _one_layer_graph,
        {"name": "one layer", "inputs": {"x": _batches(1024)}},
        functools.partial(_noise, (1024,)),
    )


def _table_graph(network: Any, weights: Weights) -> None:
    _finish(
        network,
        network.add_gather(
            constant(network, weights["table"]), network.add_input("ids", trt.int32, (1, LENGTH)), 0
        ),
    )


def gibibyte_table(folder: Path) -> Model:
    weights = _save(
        folder / "table.safetensors",
        lambda random: {"table": random.integers(0, 2048, (1 << 19, 1024), np.int16)},
    )
    return Model(
        _table_graph, {"name": "table", "weights": weights}, lambda batch: {"ids": _tokens(batch)["ids"]}
    )

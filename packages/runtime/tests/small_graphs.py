"""Networks for the tests, each with its answer in NumPy. Child processes import this too."""

import functools
import re
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from tensoracle.core import CacheMissError
from tensoracle.runtime import Range, build_engine, constant, tensorrt_dtype, trt

# Cycles for torch.cuda._sleep.
MILLISECOND = 2_000_000
WIDTH = 64
ROWS = Range((1, WIDTH), (4, WIDTH), (256, WIDTH))


def finish(network, tensor, name="y"):
    tensor.name = name
    network.mark_output(tensor)


def key_of(graph, **options):
    """The start of the key that a graph has, without building it."""
    try:
        return build_engine(graph, **{"name": "m"} | options, no_build=True).key[:12]
    except CacheMissError as error:
        return re.search(r"\((\w{12})\)", str(error))[1]


def affine(network, weights, rows=-1):
    """y = x * scale + shift, exactly, in fp32."""
    x = network.add_input("x", trt.float32, (rows, WIDTH))
    scaled = network.add_elementwise(
        x, constant(network, weights["scale"]), trt.ElementWiseOperation.PROD
    ).get_output(0)
    finish(
        network,
        network.add_elementwise(
            scaled, constant(network, weights["shift"]), trt.ElementWiseOperation.SUM
        ).get_output(0),
    )


def affine_options(folder, scale=2.0):
    path = Path(folder, "affine.safetensors")
    save_file(
        {"scale": np.full((1, WIDTH), scale, np.float32), "shift": np.ones((1, WIDTH), np.float32)}, path
    )
    return {"name": "affine", "graph_version": "1", "weights": str(path), "inputs": {"x": ROWS}}


def mlp(network, weights, precision="float16", quantized=None):
    """Ten products with tanh between them: enough kernels for a CUDA graph to matter. fp32 in and out."""

    def cast(tensor, dtype):
        return network.add_cast(tensor, tensorrt_dtype(dtype)).get_output(0)

    def through_quantization(tensor, largest):
        if not quantized:
            return tensor
        scale = constant(network, largest / (127 if quantized == "int8" else 448), precision)
        narrow = network.add_quantize(tensor, scale, tensorrt_dtype(quantized)).get_output(0)
        return network.add_dequantize(narrow, scale, tensorrt_dtype(precision)).get_output(0)

    hidden = cast(network.add_input("x", trt.float32, (-1, WIDTH)), precision)
    for name in weights:
        matrix = through_quantization(
            constant(network, weights[name], precision), np.abs(weights[name]).max()
        )
        none = trt.MatrixOperation.NONE
        product = network.add_matrix_multiply(
            through_quantization(hidden, 1.0), none, matrix, none
        ).get_output(0)
        hidden = network.add_activation(product, trt.ActivationType.TANH).get_output(0)
    finish(network, cast(hidden, "float32"))


@functools.cache
def mlp_weights(layers=10):
    random = np.random.default_rng(0)
    return {
        f"w{index}": np.linalg.qr(random.standard_normal((WIDTH, WIDTH)))[0].astype(np.float32, order="C")
        for index in range(layers)
    }


def mlp_options(folder, layers=10):
    save_file(mlp_weights(layers), Path(folder, "mlp.safetensors"))
    return {"name": "mlp", "weights": str(Path(folder, "mlp.safetensors")), "inputs": {"x": ROWS}}


def mlp_answer(x, layers=10):
    hidden = np.asarray(x, np.float64)
    for matrix in mlp_weights(layers).values():
        hidden = np.tanh(hidden @ matrix)
    return hidden


def close_to_mlp(found, x):
    return np.abs(np.asarray(found) - mlp_answer(x)).max() < 5e-3


def random_rows(rows, seed=0):
    return np.random.default_rng(seed).uniform(-1, 1, (rows, WIDTH)).astype(np.float32)


def sum_and_difference(network, weights, dtype="float32"):
    a, b = (network.add_input(name, tensorrt_dtype(dtype), (-1, 4)) for name in "ab")
    for tensor in (a, b):
        tensor.set_dimension_name(0, "rows")
    finish(network, network.add_elementwise(a, b, trt.ElementWiseOperation.SUM).get_output(0), "sum")
    finish(network, network.add_elementwise(a, b, trt.ElementWiseOperation.SUB).get_output(0), "difference")


PAIR_OPTIONS = {"name": "pair", "inputs": dict.fromkeys("ab", Range((0, 4), (2, 4), (64, 4)))}


def reshaped(network, weights, dtype="int64"):
    """y = -x, in the shape that the shape tensor `sizes` gives."""
    negated = network.add_unary(network.add_input("x", trt.float32, (4, 6)), trt.UnaryOperation.NEG)
    layer = network.add_shuffle(negated.get_output(0))
    layer.set_input(1, network.add_input("sizes", tensorrt_dtype(dtype), (2,)))
    finish(network, layer.get_output(0))


def cache_update(network, weights):
    """present = past, with `new` written at position `at`. TensorRT does that in place."""
    past, new = (
        network.add_input("past", trt.float32, (1, 2, 16, 4)),
        network.add_input("new", trt.float32, (1, 2, 1, 4)),
    )
    layer = network.add_kv_cache_update(
        past, new, network.add_input("at", trt.int32, (1,)), trt.KVCacheMode.LINEAR
    )
    finish(network, layer.get_output(0), "present")

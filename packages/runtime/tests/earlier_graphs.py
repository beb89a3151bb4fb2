"""The graphs of the entries in data/release_0_1, which that release made with `python earlier_graphs.py FOLDER`."""

import dataclasses
import sys
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from tensoracle.runtime import Range, as_weights, build_engine, constant, trt


def _finish(network, layer):
    layer.get_output(0).name = "y"
    network.mark_output(layer.get_output(0))


def model(network, weights, alpha=0.1, value=2.0, tensor="kernel", touch=None):
    x = network.add_input("x", trt.float32, (-1, 2, 4, 4))
    layer = network.add_convolution_nd(x, 2, (1, 1), as_weights(network, weights[tensor]))
    layer = network.add_pooling_nd(layer.get_output(0), trt.PoolingType.AVERAGE, (2, 2))
    layer = network.add_activation(layer.get_output(0), trt.ActivationType.LEAKY_RELU)
    layer.alpha = alpha
    factor = network.add_cast(constant(network, [[[[value]]]], "bfloat16"), trt.float32).get_output(0)
    scaled = network.add_elementwise(layer.get_output(0), factor, trt.ElementWiseOperation.PROD).get_output(0)
    layer = network.add_shuffle(scaled)
    layer.set_input(1, network.add_shape(scaled).get_output(0))
    layer.second_transpose = (0, 1, 3, 2)
    _finish(network, layer)
    if touch:
        touch(network)


def named(network, weights):
    model(network, weights)
    network.get_input(0).set_dimension_name(0, "batch")


_RAW = np.full(4, 0x4000, np.uint16)


def raw(network, weights):
    """That release recorded nothing of these weights' values."""
    values = network.add_constant((4,), trt.Weights(trt.bfloat16, _RAW.ctypes.data, 4)).get_output(0)
    x = network.add_input("x", trt.bfloat16, (4,))
    _finish(network, network.add_elementwise(x, values, trt.ElementWiseOperation.PROD))


def config(value):
    return dataclasses.dataclass(type("Config", (), {"value": value}))()


def options(folder, name):
    path = Path(folder, "weights.safetensors")
    save_file({"kernel": np.float32([1, 2, 3, 4]), "other": np.float32([4, 3, 2, 1])}, path)
    return {"name": name, "weights": path, "inputs": {"x": Range((1, 2, 4, 4), (1, 2, 4, 4), (8, 2, 4, 4))}}


if __name__ == "__main__":
    here = sys.argv[1]
    # No test loads these entries, and real plans would take a megabyte.
    trt.Builder.build_serialized_network = lambda *_: b"no plan"
    build_engine(model, **options(here, "model"), cache_dir=here)
    build_engine(named, **options(here, "named"), cache_dir=here)
    build_engine(raw, name="raw", cache_dir=here)
    build_engine(model, **options(here, "versioned"), graph_version="1", cache_dir=here)
    build_engine(
        model, **options(here, "config"), graph_version="1", params={"c": config(2.0)}, cache_dir=here
    )

"""A small network with plain, derived, tied and integer constants, its checkpoints, and its answer in NumPy."""

from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file
from small_graphs import ROWS, WIDTH, finish

from tensoracle.runtime import constant, trt


def layered(network, weights):
    def apply(operation, left, right):
        return network.add_elementwise(left, right, getattr(trt.ElementWiseOperation, operation)).get_output(
            0
        )

    none = trt.MatrixOperation.NONE
    x = network.add_input("x", trt.float32, (-1, WIDTH))
    hidden = network.add_matrix_multiply(x, none, constant(network, weights["matrix"].T), none).get_output(0)
    hidden = network.add_activation(hidden, trt.ActivationType.TANH).get_output(0)
    hidden = apply("PROD", hidden, constant(network, weights["scale"]))
    hidden = apply("SUM", hidden, constant(network, weights["shift"] + weights["scale"]))
    hidden = network.add_gather(hidden, constant(network, weights["order"]), 1).get_output(0)
    finish(network, apply("PROD", hidden, constant(network, weights["gain"])))


def checkpoint(folder, seed, **changed):
    """The options of `layered` with weights of this seed. Those of seed 0 are as a model starts: ones and zeros."""
    random = np.random.default_rng(seed)
    tensors = {
        "matrix": random.normal(0, 0.2, (WIDTH, WIDTH)).astype(np.float32),
        "scale": random.normal(1, 0.3 * bool(seed), (1, WIDTH)).astype(np.float32),
        "shift": random.normal(0, 0.3 * bool(seed), (1, WIDTH)).astype(np.float32),
        "gain": random.normal(1, 0.3 * bool(seed), (1, WIDTH)).astype(np.float32),
        "order": np.arange(WIDTH, dtype=np.int32),
    }
    path = Path(folder, f"{seed}{''.join(changed)}.safetensors")
    save_file(tensors | changed, path)
    return {"name": "layered", "weights": str(path), "inputs": {"x": ROWS}, "refittable": True, "tf32": True}


def answer(options, x):
    weights = load_file(options["weights"])
    hidden = (
        np.tanh(x.astype(np.float64) @ weights["matrix"].T) * weights["scale"]
        + weights["shift"]
        + weights["scale"]
    )
    return hidden[:, weights["order"]] * weights["gain"]


def is_right(y, options, x):
    return np.abs(y - answer(options, x)).max() < 1e-2

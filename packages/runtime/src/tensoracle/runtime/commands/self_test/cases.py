"""The self-test's networks, each with its answer in NumPy's float64."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensoracle.core import Weights
from tensoracle.runtime.backend.constants import constant
from tensoracle.runtime.backend.library import trt
from tensoracle.runtime.backend.programs.add_operator import add_operator
from tensoracle.runtime.declaring.options import Range

Arrays = Mapping[str, NDArray[Any]]
_WIDTH, _LAYERS = 64, 3


@dataclass(frozen=True)
class Case:
    """A network with the output `y`."""

    graph: Callable[[Any, Weights], None] | Path
    """A graph function, or an ONNX file."""
    draw: Callable[[np.random.Generator, int], Arrays]
    """Random inputs of one of the `sizes`."""
    answer: Callable[[Arrays], NDArray[Any]]
    sizes: tuple[int, ...]
    weights: Arrays = field(default_factory=dict)
    inputs: Mapping[str, Range] | None = None
    has_plugin: bool = False
    kernels: Path | None = None


def _uniform(random: np.random.Generator, *shape: int) -> NDArray[np.float32]:
    return random.uniform(-1, 1, shape).astype(np.float32)


def _perceptron(network: Any, weights: Weights, *, rows: int, dtype: str, negates: bool) -> None:
    x = network.add_input("x", trt.float32, (rows, _WIDTH))
    hidden = network.add_cast(x, getattr(trt, dtype)).get_output(0)
    plain = trt.MatrixOperation.NONE
    for layer in range(_LAYERS):
        matrix = constant(network, weights[f"w{layer}"], dtype)
        product = network.add_matrix_multiply(hidden, plain, matrix, plain).get_output(0)
        hidden = network.add_activation(product, trt.ActivationType.TANH).get_output(0)
        if negates and layer == 0:
            hidden = add_operator(network, "self_test::negate", hidden)
    y = network.add_cast(hidden, trt.float32).get_output(0)
    y.name = "y"
    network.mark_output(y)


def _perceptron_case(dtype: str, *sizes: int, negates: bool = False) -> Case:
    """One that `negates` is a program: a kernel changes the sign after the first layer, and so that of the answer."""
    random = np.random.default_rng(0)
    weights = {f"w{layer}": _uniform(random, _WIDTH, _WIDTH) / 4 for layer in range(_LAYERS)}
    ranged = len(sizes) > 1
    return Case(
        functools.partial(_perceptron, rows=-1 if ranged else sizes[0], dtype=dtype, negates=negates),
        lambda random, rows: {"x": _uniform(random, rows, _WIDTH)},
        lambda inputs: (
            (-1 if negates else 1)
            * functools.reduce(
                lambda hidden, matrix: np.tanh(hidden @ matrix),
                weights.values(),
                inputs["x"].astype(np.float64),
            )
        ),
        sizes,
        weights,
        {"x": Range(*((rows, _WIDTH) for rows in sizes))} if ranged else None,
        kernels=Path(__file__).parent / "bundle" if negates else None,
    )


def _convolution_answer(inputs: Arrays) -> NDArray[Any]:
    """convolution.onnx: a 3 by 3 convolution to four channels, a ReLU, and a softmax over each row."""
    kernel = (np.arange(4 * 2 * 9).reshape(4, 2, 3, 3) % 7 - 3) / 8
    windows = np.lib.stride_tricks.sliding_window_view(inputs["x"], (3, 3), axis=(2, 3))
    raised: NDArray[Any] = np.exp(np.maximum(np.einsum("nchwij,ocij->nohw", windows, kernel), 0))
    return np.asarray(raised / raised.sum(-1, keepdims=True))


def _draw_region(random: np.random.Generator, side: int) -> Arrays:
    left, top = random.integers(0, side - 4, 2, endpoint=True)
    return {
        "x": _uniform(random, 1, 2, side, side),
        "regions": np.array([[left, top, left + 4, top + 4]], np.float32),
        "images": np.zeros(1, np.int64),
    }


def _region_answer(inputs: Arrays) -> NDArray[Any]:
    """roi_align.onnx: on a region of whole pixels, RoiAlign is an average over 2 by 2 of them."""
    left, top, right, bottom = inputs["regions"][0].astype(int)
    region = inputs["x"][:, :, top:bottom, left:right].astype(np.float64)
    return np.asarray(region.reshape(1, 2, 2, 2, 2, 2).mean((3, 5)))


def all_cases() -> dict[str, Case]:
    here = Path(__file__).parent
    return {
        "fixed": _perceptron_case("float32", 8),
        "ranged": _perceptron_case("float16", 1, 5, 32),
        "onnx": Case(
            here / "convolution.onnx",
            lambda random, side: {"x": _uniform(random, 1, 2, side, side)},
            _convolution_answer,
            (8,),
        ),
        "program": _perceptron_case("float32", 1, 5, 32, negates=True),
        "plugin": Case(here / "roi_align.onnx", _draw_region, _region_answer, (8,), has_plugin=True),
    }

"""Finding the activation behind a value, however it is spelled. This is not a pass.

Models write a GELU in a dozen ways. So the smooth functions of one value that follow it are evaluated on a grid of
numbers, and compared with the activations that the kernels have.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from tensoracle.convert.onnx.forms.gelu import EXACT_GELU, LARGEST_SQUARE
from tensoracle.convert.onnx.graph.element_types import FLOATS
from tensoracle.convert.onnx.graph.matching import each_reader, only_reader, operands, rank, readers, scalar

Numbers = NDArray[np.float64]
_TANH_GELU = (math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi), 0.0)
_GRID = np.concatenate(
    [[1], np.linspace(-8, 8, 129), np.geomspace(8, 65504, 16), -np.geomspace(8, 65504, 16)]
)
# Errors count against these, so that small numbers keep their digits too.
_SCALES = np.maximum(np.clip(np.abs(_GRID), 1e-6, 1), np.abs(_GRID) / 4)
# The two GELUs differ by 5e-4. Constants that were rounded to bfloat16 move one by less than this.
_TOLERANCE = 3e-4
_MOST_NODES = 16


def _sigmoid(x: Numbers) -> Numbers:
    return np.asarray((1 + np.tanh(x / 2)) / 2)


def _smooth(x: Numbers, slope: float, bend: float, twist: float) -> Numbers:
    square = np.minimum(x * x, LARGEST_SQUARE)
    return x * _sigmoid(x * (slope + square * (bend + square * twist)))


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Pow": np.power,
    "Tanh": np.tanh,
    "Sigmoid": _sigmoid,
    "Erf": np.vectorize(math.erf),
}


@dataclass(frozen=True)
class Activation:
    result: ir.Value
    curve: tuple[float, float, float] | None
    """It is x * sigmoid(slope * x + bend * x^3 + twist * x^5) with these three, or else a ReLU."""


def _evaluate(node: ir.Node, known: dict[ir.Value, Any], *, with_casts: bool) -> Any:
    """None unless it is a smooth function of the known values and of single numbers."""
    given: list[Any] = [
        known.get(one, scalar(one) if rank(one) in (0, 1) else None) for one in operands(node)
    ]
    if node.domain or any(own is None for own in given):
        return None
    if node.op_type == "Cast":
        return given[0] if with_casts and node.outputs[0].dtype in FLOATS.values() else None
    if node.op_type == "Gelu":
        is_exact = node.attributes.get_string("approximate", "none") == "none"
        return _smooth(given[0], *(EXACT_GELU if is_exact else _TANH_GELU))
    with np.errstate(all="ignore"):
        return _FUNCTIONS[node.op_type](*given) if node.op_type in _FUNCTIONS else None


def _function_after(x: ir.Value, *, with_casts: bool) -> tuple[ir.Value, Numbers] | None:
    """The one value through which the rest of the graph reads `x`, and what it makes of the grid."""
    known, waiting = {x: _GRID}, readers(x)
    while waiting and len(known) < _MOST_NODES:
        node = waiting.pop(0)
        is_new = node.graph is x.graph and node.outputs[0] not in known
        if is_new and (numbers := _evaluate(node, known, with_casts=with_casts)) is not None:
            known[node.outputs[0]] = numbers
            waiting += readers(node.outputs[0])
    leaving = [
        value
        for value in known
        if value.is_graph_output() or any(node.outputs[0] not in known for node in each_reader(value))
    ]
    return (leaving[0], known[leaving[0]]) if len(leaving) == 1 and leaving[0].dtype == x.dtype else None


def _curve_of(numbers: Numbers) -> tuple[float, float, float] | None:
    # The grid starts with 1, where x * sigmoid(slope * x) tells its slope.
    slopes = [math.log(numbers[0] / (1 - numbers[0]))] if 0.6 < numbers[0] < 0.99 else []
    errors = {
        curve: np.max(np.abs(_smooth(_GRID, *curve) - numbers) / _SCALES)
        for curve in (EXACT_GELU, _TANH_GELU, *((slope, 0.0, 0.0) for slope in slopes))
    }
    nearest = min(errors, key=errors.__getitem__)
    return nearest if errors[nearest] < _TOLERANCE else None


def activation_after(x: ir.Value) -> Activation | None:
    """None unless the activation is all that reads `x`."""
    if relu := only_reader(x, "Relu"):
        return Activation(relu.outputs[0], None)
    for with_casts in (False, True):
        if (found := _function_after(x, with_casts=with_casts)) and (curve := _curve_of(found[1])):
            return Activation(found[0], curve)
    return None

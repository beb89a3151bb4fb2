"""How far a model's answer moves when its near ties fall the other way.

A top-k, an argmax, a comparison or a rounding turns an error in the last digit into another answer, so a sound engine
may differ widely from its source there. To measure by how much, the source is run with noise on their operands:

    TopK(x)      ->  TopK(x + jitter * noise * (|x| + mean |x|))
    Equal(a, b)  ->  |a - b| <= jitter * |a|

The *jitter* is the relative size of that noise; with 0, the model gives its own answer exactly. An output's *slack* is
how far the noise moves it, with a margin. The check adds the slack to its limit for that output.
"""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from tensoracle.convert.onnx.graph.dependence import MOVING, Dataflow
from tensoracle.convert.onnx.graph.editing import Editor
from tensoracle.convert.onnx.graph.element_types import FLOAT
from tensoracle.convert.onnx.graph.inserting import Inserter
from tensoracle.convert.onnx.graph.matching import is_op, operands
from tensoracle.core import BuildError

Arrays = Mapping[str, NDArray[Any]]
_RANKING = ("TopK", "ArgMax", "ArgMin", "Hardmax")
_THRESHOLDS = (
    *("Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Sign", "ThresholdedRelu", "Shrink"),
    *("Round", "Floor", "Ceil", "Mod"),
)
_FIRST_OPSET_OF_WHERE = 9
# Beyond it, a value is a mask's sentinel, and says nothing of the others' size.
_SENTINEL = 1e4
_TRIALS = 8
# The trials are few, so an engine may move further than any of them.
_MARGIN = 3
# With this much slack, more trials would change nothing.
_UNBOUNDED = 1.0


def _is_float(value: ir.Value) -> bool:
    return value.dtype in (FLOAT, ir.DataType.DOUBLE)


def _inexact(model: ir.Model, flow: Dataflow) -> set[ir.Value]:
    """The floats that an engine computes from its inputs, and so with errors of its own."""
    computed = (
        value
        for node in model.graph.all_nodes()
        for value in node.outputs
        if not is_op(node, "Cast", *MOVING) and value in flow.from_values and _is_float(value)
    )
    return set(filter(_is_float, flow.after(computed)))


def _decides(node: ir.Node, inexact: set[ir.Value]) -> bool:
    if is_op(node, "Equal"):
        return inexact.issuperset(operands(node))
    truncates = is_op(node, "Cast") and ir.DataType(node.attributes.get_int("to", 0)).is_integer()
    return (truncates or is_op(node, *_RANKING, *_THRESHOLDS)) and not inexact.isdisjoint(operands(node))


def _jittered(new: Inserter, value: ir.Value, jitter: ir.Value, *, spares_whole_numbers: bool) -> ir.Value:
    magnitude = new("Abs", value)
    magnitude = new("Where", new("Less", magnitude, _SENTINEL), magnitude, 0)
    scale = new("Add", magnitude, new("ReduceMean", magnitude, keepdims=0))
    noise = new("RandomNormalLike", value, seed=float(len(value.name or "")))
    moved = new("Add", value, new("Mul", new("Mul", noise, scale), jitter))
    if not spares_whole_numbers:
        return moved
    # A Relu's zeros and a mask's ones are exact in an engine too.
    return new("Where", new("Greater", value, new("Floor", value)), moved, value)


def _add_jitter(new: Inserter, node: ir.Node, jitter: ir.Value, inexact: set[ir.Value]) -> None:
    given = operands(node)
    jitter = new.cast(jitter, given[0].dtype or FLOAT)
    if is_op(node, "Equal"):
        is_near = new("Less", new("Abs", new("Sub", *given)), new("Mul", new("Abs", given[0]), jitter))
        node.replace_input_with(1, new("Where", is_near, *given))
        return
    index = next(index for index, value in enumerate(given) if value in inexact)
    moved = _jittered(new, given[index], jitter, spares_whole_numbers=not is_op(node, *_RANKING))
    node.replace_input_with(index, moved)


def _movement(found: NDArray[Any], expected: NDArray[Any]) -> float:
    """In the check's own measures: the relative L2 error, or the share of the elements that changed."""
    if found.shape != expected.shape:
        return _UNBOUNDED
    if "float" not in expected.dtype.name:
        return np.count_nonzero(found != expected) / max(expected.size, 1)
    usual = (
        np.isfinite(found) & np.isfinite(expected) & ((found != expected) | (np.abs(expected) < _SENTINEL))
    )
    found, expected = found[usual].astype(np.float64), expected[usual].astype(np.float64)
    change = np.abs(found - expected)
    if not change.any():
        return 0
    far_off = change > (np.abs(expected) + np.median(np.abs(expected))) / 4
    return max(float(np.linalg.norm(change) / (np.linalg.norm(expected) or 1)), float(far_off.mean()))


class NearTies:
    def __init__(self, model: ir.Model) -> None:
        """If the model has such choices, it gains an input for the jitter."""
        flow = Dataflow(model)
        inexact = _inexact(model, flow)
        choices = [node for node in model.graph.all_nodes() if _decides(node, inexact)]
        affected = flow.after(value for node in choices for value in node.outputs)
        self._outputs = [str(value.name) for value in model.graph.outputs if value in affected]
        self._input: str | None = None
        if not self._outputs or model.opset_imports.get("", 1) < _FIRST_OPSET_OF_WHERE:
            return
        editor = Editor(model)
        self._input = editor.fresh_name("jitter")
        jitter = ir.Value(name=self._input, type=ir.TensorType(FLOAT), shape=ir.Shape([]))
        model.graph.inputs.append(jitter)
        for node in choices:
            _add_jitter(Inserter(editor, node), node, jitter, inexact)

    def inputs_for(self, jitter: float) -> dict[str, NDArray[Any]]:
        return {self._input: np.array(jitter, np.float32)} if self._input else {}

    def slack(self, jittered: Callable[[], Arrays], outputs: Arrays) -> dict[str, float]:
        """For those of `outputs` that move. `jittered` answers the same inputs, with fresh noise on each call."""
        slack = dict.fromkeys(self._outputs, 0.0)
        for _ in range(_TRIALS if self._input else 0):
            # The noise may push an index out of its table.
            with contextlib.suppress(BuildError):
                found = jittered()
                for name in slack:
                    slack[name] = max(slack[name], _MARGIN * _movement(found[name], outputs[name]))
            if min(slack.values()) >= _UNBOUNDED:
                break
        return {name: amount for name, amount in slack.items() if amount}

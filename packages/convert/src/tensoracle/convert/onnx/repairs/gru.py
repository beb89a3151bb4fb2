"""A GRU is written out as its formula: in a Scan over the steps, or unrolled for a fixed sequence of up to eight.

    before:  GRU(x [T, B, C], W, R, bias)                                  [T, directions, B, hidden]
    after:   for each step, with the state h [B, hidden]:
             z = f(x Wz + h Rz + bz)        r = f(x Wr + h Rr + br)
             n = g(x Wn + (r * h) Rn + bn), or with linear_before_reset g(x Wn + Wbn + r * (h Rn + Rbn))
             h = n + z * (h - n)

With TensorRT-RTX, the loop that the parser makes of a GRU can end the process when it is first run.
"""

from collections.abc import Callable, Mapping
from typing import Any

import onnx_ir as ir

from tensoracle.convert.onnx.graph.editing import Editor
from tensoracle.convert.onnx.graph.inserting import INT32, Inserter
from tensoracle.convert.onnx.graph.matching import all_nodes_of, operand, operands, size
from tensoracle.convert.onnx.graph.origins import describe_node
from tensoracle.core import BuildError

_MOST_UNROLLED = 8
# The activations that are operators too, with the parameters that each takes.
_ACTIVATIONS = {
    **dict.fromkeys(("Sigmoid", "Tanh", "Relu", "Softsign", "Softplus"), ()),
    **dict.fromkeys(("LeakyRelu", "ThresholdedRelu", "Elu"), ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
}
_FIRST_OPSET_OF_SCAN = 9
_GATES = range(3)

Activation = tuple[str, dict[str, Any]]
Step = Callable[[Inserter, ir.Value, list[ir.Value]], ir.Value]


def _refusal(node: ir.Node, origins: Mapping[str, str], why: str, way_out: str) -> BuildError:
    return BuildError(
        f"TensorRT's own GRU can end the process, and {describe_node(node, origins)} cannot be written in simpler "
        f"operators, since {why}. Export the model {way_out}.",
        kind="onnx",
    )


def _activations(node: ir.Node, origins: Mapping[str, str]) -> list[Activation]:
    """Two for each direction."""
    parameters = {
        name: list(node.attributes.get_floats(f"activation_{name}", ())) for name in ("alpha", "beta")
    }
    by_lower_case = {op.lower(): op for op in _ACTIVATIONS}
    found = []
    for name in node.attributes.get_strings("activations", ["Sigmoid", "Tanh"] * 2):
        if (op := by_lower_case.get(name.lower())) is None:
            raise _refusal(
                node, origins, f"its activation is {name}", f"with one of {', '.join(_ACTIVATIONS)}"
            )
        found.append((op, {own: parameters[own].pop(0) for own in _ACTIVATIONS[op] if parameters[own]}))
    return found


class _Direction:
    """The weights of one direction, by gate."""

    def __init__(self, new: Inserter, node: ir.Node, index: int, activations: list[Activation]) -> None:
        sequence, weights, recurrences = operands(node)[:3]
        self._activations, self._clip = activations[2 * index :], node.attributes.get_float("clip")
        self._resets_late = node.attributes.get_int("linear_before_reset", 0)
        self.width = node.attributes.get_int("hidden_size", 0) or size(recurrences, 2) or 0

        def part(stacked: ir.Value, gate: int) -> ir.Value:
            # ONNX stacks the gates z, r and n along axis 1. The biases have those three for W, and then for R.
            own = new.along("Squeeze", new.slice(stacked, 0, index, index + 1), [0])
            return new.slice(own, 0, gate * self.width, (gate + 1) * self.width)

        self._matrices = [new("Transpose", part(recurrences, gate), perm=[1, 0]) for gate in _GATES]
        # The products with the sequence need no state, so they are computed for all steps at once.
        self.projected = [
            new("MatMul", sequence, new("Transpose", part(weights, gate), perm=[1, 0])) for gate in _GATES
        ]
        self._late_bias = None
        if biases := operand(node, 3):
            for gate in _GATES:
                bias, recurrent = part(biases, gate), part(biases, gate + len(_GATES))
                if gate == _GATES[-1] and self._resets_late:
                    self._late_bias = recurrent
                else:
                    bias = new("Add", bias, recurrent)
                self.projected[gate] = new("Add", self.projected[gate], bias)

    def _activate(self, new: Inserter, which: int, projected: ir.Value, recurrent: ir.Value) -> ir.Value:
        total = new("Add", projected, recurrent)
        if self._clip is not None:
            total = new("Min", new("Max", total, -self._clip), self._clip)
        op, parameters = self._activations[which]
        return new(op, total, **parameters)

    def step(self, new: Inserter, state: ir.Value, given: list[ir.Value]) -> ir.Value:
        """`given` is this step's slice of `projected`, and then, if the rows have lengths, of their steps left."""
        update, reset = (
            self._activate(new, 0, given[gate], new("MatMul", state, self._matrices[gate])) for gate in (0, 1)
        )
        if self._resets_late:
            recurrent = new("MatMul", state, self._matrices[2])
            recurrent = new(
                "Mul", reset, new("Add", recurrent, self._late_bias) if self._late_bias else recurrent
            )
        else:
            recurrent = new("MatMul", new("Mul", reset, state), self._matrices[2])
        candidate = self._activate(new, 1, given[2], recurrent)
        following = new("Add", candidate, new("Mul", update, new("Sub", state, candidate)))
        return new("Where", new("Greater", given[3], 0), following, state) if given[3:] else following


def _unrolled(
    new: Inserter, step: Step, state: ir.Value, sequences: list[ir.Value], order: range
) -> tuple[ir.Value, ir.Value]:
    states = {}
    for time in order:
        given = [new.along("Squeeze", new.slice(one, 0, time, time + 1), [0]) for one in sequences]
        state = step(new, state, given)
        states[time] = new.along("Unsqueeze", state, [0])
    return state, new("Concat", *(states[time] for time in sorted(states)), axis=0)


def _scanned(
    new: Inserter, step: Step, state: ir.Value, sequences: list[ir.Value], *, backwards: bool
) -> tuple[ir.Value, ir.Value]:
    inputs = [new.value("step", value.dtype) for value in (state, *sequences)]
    body = ir.Graph(inputs, [], nodes=[], name="step")
    inner = new.within(body)
    following = step(inner, inputs[0], inputs[1:])
    body.outputs.extend([following, inner("Identity", following)])
    last, states = (new.value("Scan", state.dtype) for _ in range(2))
    new.node(
        "Scan",
        [state, *sequences],
        [last, states],
        body=body,
        num_scan_inputs=len(sequences),
        scan_input_directions=[int(backwards)] * len(sequences),
        scan_output_directions=[int(backwards)],
    )
    return last, states


def _steps_left(new: Inserter, sequence: ir.Value, lengths: ir.Value) -> ir.Value:
    """Of the shape (step, batch, 1). It is positive until a row's end."""
    times = new.cast(new.count_to(new.size(sequence, 0)), INT32)
    return new("Sub", new.along("Unsqueeze", lengths, [1]), new.along("Unsqueeze", times, [1, 2]))


def _write_out(new: Inserter, node: ir.Node, activations: list[Activation]) -> None:
    (sequence, weights), lengths, first = operands(node)[:2], operand(node, 4), operand(node, 5)
    sequence.type = sequence.type or weights.type
    left = [_steps_left(new, sequence, lengths)] if lengths else []
    direction = node.attributes.get_string("direction", "forward")
    lasts, outputs = [], []
    for index, backwards in enumerate(
        [False, True] if direction == "bidirectional" else [direction == "reverse"]
    ):
        own = _Direction(new, node, index, activations)
        if first:
            state = new.along("Squeeze", new.slice(first, 0, index, index + 1), [0])
        else:
            shape = new("Concat", new.slice(new("Shape", sequence), 0, 1, 2), [own.width], axis=0)
            state = new("Expand", new.constant([[0]], sequence.dtype), shape)
        if _is_short(node):
            order = range(size(sequence, 0) or 0)[:: -1 if backwards else 1]
            last, states = _unrolled(new, own.step, state, own.projected + left, order)
        else:
            last, states = _scanned(new, own.step, state, own.projected + left, backwards=backwards)
        if left:
            states = new("Where", new("Greater", left[0], 0), states, 0)
        lasts.append(new.along("Unsqueeze", last, [0]))
        outputs.append(new.along("Unsqueeze", states, [1]))
    new.replace([new("Concat", *outputs, axis=1), new("Concat", *lasts, axis=0)])


def _is_short(node: ir.Node) -> bool:
    return 0 < (size(operands(node)[0], 0) or 0) <= _MOST_UNROLLED


def write_out_grus(model: ir.Model, origins: Mapping[str, str]) -> bool:
    """It takes the steps to be the first axis. Raises BuildError."""
    nodes = all_nodes_of(model, "GRU")
    if not nodes:
        return False
    long = next((node for node in nodes if not _is_short(node)), None)
    if long and model.opset_imports[""] < _FIRST_OPSET_OF_SCAN:
        # No other operator changed its operands in that set.
        if all_nodes_of(model, "Upsample", "Scan"):
            raise _refusal(long, origins, "its operator set has no Scan", "with operator set 9 or later")
        model.opset_imports[""] = _FIRST_OPSET_OF_SCAN
    editor = Editor(model)
    for node in nodes:
        _write_out(Inserter(editor, node), node, _activations(node, origins))
    return True

"""Stand-ins for nn.RNN, which torch.export unrolls, and for an LSTM with a projection, which ONNX lacks."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnxscript import opset18

from tensoracle.convert.onnx.export.errors import ValueDecidesSize
from tensoracle.convert.onnx.export.standing_in import StandIn, stands_in
from tensoracle.convert.onnx.export.translating import TRANSLATIONS

Layer = Callable[[Any, Sequence[Any], Sequence[Any]], tuple[Any, Sequence[Any]]]
"""From a sequence [T, B, C], the first states and one direction's weights, to the outputs and the last states."""


@torch.library.custom_op("tensoracle_export::recur", mutates_args=())  # type: ignore[untyped-decorator]
def _recur(
    x: torch.Tensor, w: torch.Tensor, r: torch.Tensor, bias: torch.Tensor, first: torch.Tensor, kind: str
) -> tuple[torch.Tensor, torch.Tensor]:
    """ONNX's RNN with the activation `kind`, from the state `first`; or its LSTM, from that cell and a state of zero.

    Returns each step's state, and the last state or cell.
    """
    state, cell, states = torch.zeros_like(first) if kind == "LSTM" else first, first, []
    for step in x @ w.T + bias:
        total = step + state @ r.T
        if kind == "LSTM":
            admit, emit, keep, new = total.chunk(4, 1)
            cell = keep.sigmoid() * cell + admit.sigmoid() * new.tanh()
            state = emit.sigmoid() * cell.tanh()
        else:
            state = cell = getattr(total, kind.lower())()
        states.append(state)
    return torch.stack(states), cell


@_recur.register_fake  # type: ignore[untyped-decorator]
def _shapes(x: Any, w: Any, r: Any, bias: Any, first: Any, kind: str) -> tuple[Any, Any]:
    return x.new_empty(*x.shape[:2], r.shape[1]), x.new_empty(x.shape[1], r.shape[1])


def _translate(x: ir.Value, w: ir.Value, r: ir.Value, bias: ir.Value, first: ir.Value, kind: str) -> Any:
    assert r.shape is not None
    op: Any = opset18
    front, second = (op.Constant(value=ir.tensor(np.array([axis]))) for axis in (0, 1))
    # ONNX has one bias for each of the two products.
    both = op.Concat(bias, op.Sub(bias, bias), axis=0)
    *weights, start = (op.Unsqueeze(own, front) for own in (w, r, both, first))
    if kind == "LSTM":
        states, _, last = op.LSTM(x, *weights, None, None, start, hidden_size=r.shape[1])
    else:
        states, last = op.RNN(x, *weights, None, start, hidden_size=r.shape[1], activations=[kind])
    return op.Squeeze(states, second), op.Squeeze(last, front)


TRANSLATIONS[torch.ops.tensoracle_export.recur.default] = _translate


def _bias(weights: Sequence[Any]) -> Any:
    return weights[2] + weights[3] if len(weights) > 3 else weights[0].new_zeros(len(weights[0]))


def _plain_layer(activation: str) -> Layer:
    def layer(x: Any, first: Sequence[Any], weights: Sequence[Any]) -> tuple[Any, Sequence[Any]]:
        states, last = _recur(x, weights[0], weights[1], _bias(weights), first[0], activation)
        return states, [last]

    return layer


def _projected_layer(x: Any, first: Sequence[Any], weights: Sequence[Any]) -> tuple[Any, Sequence[Any]]:
    """h = m P^T, so h R^T = m (R P)^T: a plain LSTM in m. The first h enters as more columns of the first x."""
    w, r, projection = weights[0], weights[1], weights[-1]
    is_first = torch.arange(x.shape[0], device=x.device)[:, None, None] == 0
    wider = torch.cat([x, torch.where(is_first, first[0], 0)], 2)
    # ONNX has the gates in another order.
    ordered = (
        torch.cat([own.chunk(4)[gate] for gate in (0, 3, 1, 2)])
        for own in (torch.cat([w, r], 1), r @ projection, _bias(weights))
    )
    states, cell = _recur(wider, *ordered, first[1], "LSTM")
    states = states @ projection.T
    return states, [states[-1], cell]


def _stack(layer: Layer) -> StandIn:
    def run(x: Any, first: Any, weights: Any, _: bool, depth: int, *settings: Any) -> Any:
        *_unused, bidirectional, batch_first = settings
        first, directions = first if isinstance(first, list | tuple) else [first], 1 + bidirectional
        if len(first) == 2 and first[0].shape[2] == first[1].shape[2]:
            return NotImplemented
        x, lasts, each = x.transpose(0, 1) if batch_first else x, [], len(weights) // (depth * directions)
        for level in range(depth):
            outputs = []
            for index in range(level * directions, (level + 1) * directions):
                backwards, own = index % directions, weights[index * each : (index + 1) * each]
                states, last = layer(x.flip(0) if backwards else x, [one[index] for one in first], own)
                outputs.append(states.flip(0) if backwards else states)
                lasts.append(last)
            x = torch.cat(outputs, 2)
        return x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*lasts, strict=True))

    return run


stands_in("rnn_tanh")(_stack(_plain_layer("Tanh")))
stands_in("rnn_relu")(_stack(_plain_layer("Relu")))
stands_in("lstm")(_stack(_projected_layer))


@stands_in("_pack_padded_sequence")
def _pack(*_: Any, **__: Any) -> Any:
    raise ValueDecidesSize(
        "A packed sequence has as many rows as its lengths add up to",
        "Run the layer on the padded sequence, and pick or mask its outputs by the lengths",
    )


# On a GPU the two cells call fused operators, which cannot be traced.
@stands_in("gru_cell")
def _gru_cell(input: Any, hx: Any, w_ih: Any, w_hh: Any, b_ih: Any = None, b_hh: Any = None) -> Any:
    linear = torch.nn.functional.linear
    given, held = linear(input, w_ih, b_ih).chunk(3, 1), linear(hx, w_hh, b_hh).chunk(3, 1)
    reset, update = ((given[gate] + held[gate]).sigmoid() for gate in (0, 1))
    new = (given[2] + reset * held[2]).tanh()
    return new + update * (hx - new)


@stands_in("lstm_cell")
def _lstm_cell(input: Any, hx: Any, w_ih: Any, w_hh: Any, b_ih: Any = None, b_hh: Any = None) -> Any:
    linear = torch.nn.functional.linear
    admit, keep, new, emit = (linear(input, w_ih, b_ih) + linear(hx[0], w_hh, b_hh)).chunk(4, 1)
    cell = keep.sigmoid() * hx[1] + admit.sigmoid() * new.tanh()
    return emit.sigmoid() * cell.tanh(), cell

"""tensoracle's own operators in NumPy, as their declarations describe them. So a routed graph can run with no GPU."""

import numpy as np
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun
from product_evaluator import BY_PREFIX

from tensoracle.convert.onnx import lower_operators
from tensoracle.convert.onnx.graph.matching import reach
from tensoracle.runtime.declaring.kernels import Kernels


def _heads(name, x, count, width, places):
    start, step, parts = (places[f"{name}_{own}"] for own in ("start", "step", "parts"))
    x = x.reshape(len(x), parts, -1, x.shape[-1]).astype(np.float64)
    assert start % 8 == step % 8 == x.shape[3] % 8 == 0
    if parts > 1:
        assert parts == count
        return x[..., start : start + width]
    return np.stack([x[:, 0, :, start + head * step :][..., :width] for head in range(count)], 1)


def _attention_mask(_, visible, weighed, q, k, *, block_rows, tile, causal, hiding, q_parts, k_parts):
    assert visible.ndim == weighed.ndim == 4
    assert block_rows > 1 or (visible.shape[2] == weighed.shape[2] == 1 and not causal)
    queries, keys = q[0, ..., 0].size // q_parts, k[0, ..., 0].size // k_parts
    shown = np.tri(queries, keys, dtype=bool) if causal else np.ones(keys, bool)
    # A key that is not weighed may be skipped.
    return np.where(weighed, visible & shown, -1), np.array([tile, block_rows, hiding])


def _attention(name, q, k, v, *more, heads, key_heads, width, scale, blind, hiding=0, uneven=0, **places):
    q, k, v = (
        _heads(own, x, count, width, places).repeat(heads // count, 1)
        for own, x, count in zip("qkv", (q, k, v), (heads, key_heads, key_heads), strict=True)
    )
    scores, bias, more = q @ k.mT, 0, list(more)
    if "extra" in name:
        scores += more.pop(0) @ more.pop(0).T.astype(np.float64)
    if "bias" in name:
        assert more[0].shape[3] == scores.shape[3] + -scores.shape[3] % 8
        bias = more.pop(0)[..., : scores.shape[3]]
    scores = scores * scale + bias
    if "mask" in name:
        rows, tile = map(int, name.split("_")[1].split("x")[:2])
        assert more[1].tolist() in ([tile, rows, hiding], [tile, 1, hiding])
        scores = np.choose(more[0] + 1, [-np.inf, [-np.inf, -1e30, bias][hiding], scores])
    weights = np.exp(scores - scores.max(-1, keepdims=True, initial=-1e300))
    totals = weights.sum(-1, keepdims=True)
    y = weights @ v / (totals if blind == 1 else np.where(totals, totals, 1))
    return (y.transpose(0, 2, 1, 3).reshape(len(y), -1, heads * width).astype(np.float32),)


def _grid_bias(_, q, by_row, by_column, *, heads, **places):
    q = _heads("q", q, heads, by_row.shape[2], places).reshape(len(q), heads, len(by_row), len(by_column), -1)
    parts = [np.einsum("bnhwc,hkc->bnhwk", q, by_row), np.einsum("bnhwc,wkc->bnhwk", q, by_column)]
    return (np.concatenate(parts, -1).reshape(*q.shape[:2], q.shape[2] * q.shape[3], -1).astype(np.float32),)


def _rotate_heads(
    name, q, k, first, second, factors, columns, *, heads, key_heads, skipped, epsilon, **places
):
    rotated = []
    for letter, given, count, own in zip("qk", (q, k), (heads, key_heads), factors, strict=True):
        x = _heads(letter, given, count, first.shape[2], places)
        normal = x[:, :, skipped:]
        if name.endswith("norm"):
            normal = normal / np.sqrt(np.mean(normal**2, -1, keepdims=True) + epsilon)
        x[:, :, skipped:] = sum(
            normal[..., columns[i]] * own[i] * (first, second)[i][:, None] for i in (0, 1)
        )
        rotated.append(x.transpose(0, 2, 1, 3).reshape(len(x), x.shape[2], -1))
    return (np.concatenate(rotated, 2).astype(np.float32),)


def _relative_bias(_, q, k, q_table, k_table, q_places, k_places, *, q_factor, k_factor, **places):
    by_query, by_key = (
        np.take_along_axis(_heads(name, x, len(table), table.shape[2], places) @ table.mT, own[None, None], 3)
        for name, x, table, own in (("q", q, q_table, q_places), ("k", k, k_table, k_places.T))
    )
    y = q_factor * by_query + k_factor * by_key.mT
    return (np.pad(y, [(0, 0)] * 3 + [(0, -y.shape[3] % 8)]).astype(np.float32),)


def _depthwise(_, x, weights, bias, *norm, epsilon=0):
    reach = [(len(weights) // 2,) * 2] * 2
    windows = np.lib.stride_tricks.sliding_window_view(
        np.pad(x, [(0, 0), *reach, (0, 0)]), weights.shape[:2], (1, 2)
    )
    y = np.einsum("nhwcij,ijc->nhwc", windows, weights.astype(np.float32)) + bias
    if norm:
        y = (y - y.mean(-1, keepdims=True)) / np.sqrt(y.var(-1, keepdims=True) + epsilon) * norm[0] + norm[1]
    return (y.astype(np.float32),)


def computed(model):
    """The operators that run. TensorRT leaves out a node of which only the shape is read."""
    last = [value.producer() for value in model.graph.outputs]
    return [
        node.op_type
        for node in reach(last, lambda node: () if node.op_type == "Shape" else node.predecessors())
    ]


def launches(model):
    return [node.op_type for node in model.graph if node.domain]


def _implementation(name):
    functions = (_attention_mask, _attention, _rotate_heads, _grid_bias, _relative_bias, _depthwise)
    by_prefix = {own.__name__[1:]: own for own in functions} | BY_PREFIX
    function = next(own for prefix, own in by_prefix.items() if name.startswith(prefix))

    def run(_, *arrays, **attributes):
        return function(name, *arrays, **attributes)

    return type(name, (OpRun,), {"op_domain": "tensoracle", "_run": run})


def evaluate(model, inputs):
    """Its first output, computed in fp32, once each call has been held to its declaration."""
    lower_operators(model.clone(), Kernels().specs, {})
    model = model.clone()
    for value in [*model.graph.inputs, *(own for node in model.graph for own in node.outputs)]:
        if value.dtype in (ir.DataType.FLOAT16, ir.DataType.BFLOAT16):
            value.type = ir.TensorType(ir.DataType.FLOAT)
    for value in model.graph.initializers.values():
        if value.const_value.dtype in (ir.DataType.FLOAT16, ir.DataType.BFLOAT16):
            value.const_value = ir.tensor(value.const_value.numpy().astype(np.float32), name=value.name)
            value.type = ir.TensorType(ir.DataType.FLOAT)
    for node in model.graph:
        if node.op_type == "Cast":
            node.attributes["to"] = ir.AttrInt64("to", int(node.outputs[0].dtype))
        for name, own in node.attributes.items():
            if own.type == ir.AttributeType.TENSOR and own.value.dtype.name.endswith("FLOAT16"):
                node.attributes[name] = ir.AttrTensor(name, ir.tensor(own.value.numpy().astype(np.float32)))
    evaluator = ReferenceEvaluator(
        ir.to_proto(model), new_ops=list(map(_implementation, set(launches(model))))
    )
    inputs = {
        name: own.astype(np.float32) if own.dtype == np.float16 else own for name, own in inputs.items()
    }
    with np.errstate(all="ignore"):
        return evaluator.run(None, {value.name: inputs[value.name] for value in model.graph.inputs})[0]

"""ONNX's Attention operator is reduced to the cases that TensorRT gets right. q is [B, H, T, D].

    before:  Attention(q, k, v, mask [B, 1, T, T])
    after:   Where(Any(mask, along the keys) [B, 1, T, 1], Attention(q, k, v, mask), 0)

ONNX gives zeros to a query that may see no key, and TensorRT does not. With is_causal=1 beside a mask, the mask first
becomes And(mask, lower triangle), since the two together decide what a query sees.

    before:  Attention with a window, a cache, a soft cap, nonpad_kv_seqlen, or a mask that may be shorter than the keys
    after:   the simpler operators that ONNX defines it by; see function_bodies.py

TensorRT ignores a window and nonpad_kv_seqlen without a word. An Attention that ends up in fp32 is written out too.
"""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from tensoracle.convert.onnx.graph.editing import Editor
from tensoracle.convert.onnx.graph.inserting import BOOL, INT32, Inserter
from tensoracle.convert.onnx.graph.matching import (
    all_nodes_of,
    constant,
    made_by,
    only_reader,
    operand,
    operands,
    rank,
    scalar,
    size,
)
from tensoracle.convert.onnx.graph.padding_masks import unrepeated
from tensoracle.convert.onnx.repairs.function_bodies import write_out

_PLAIN_ATTRIBUTES = {"scale", "is_causal", "q_num_heads", "kv_num_heads", "softmax_precision"}
_DEFAULTS = {"softcap": 0, "qk_matmul_output_mode": 0, "left_window_size": -1, "right_window_size": -1}
# From this operator set on, a mask that is shorter than the keys hides the rest of them.
_SHORT_MASKS = 24


def _is_causal(node: ir.Node) -> bool:
    return node.attributes.get_int("is_causal", 0) != 0


def _covers_keys(mask: ir.Value, key: ir.Value, opset: int) -> bool:
    if not (mask.shape and key.shape):
        return False
    if size(mask, -1) is not None and size(key, -2) is not None:
        return size(mask, -1) == size(key, -2) or (opset < _SHORT_MASKS and size(mask, -1) == 1)
    return opset < _SHORT_MASKS or (mask.shape[-1] == key.shape[-2] and not mask.shape.is_unknown_dim(-1))


def is_plain(node: ir.Node, opset: int) -> bool:
    """Whether it has no more than a scale, a causal flag, and a mask of all the keys."""
    settings = {name for name, own in node.attributes.items() if own.value != _DEFAULTS.get(name)}
    if settings - _PLAIN_ATTRIBUTES or any(node.inputs[4:]) or any(value.name for value in node.outputs[1:]):
        return False
    (query, key, value), mask = operands(node)[:3], operand(node, 3)
    if None not in (size(key, -1), size(value, -1)) and size(key, -1) != size(value, -1):
        return False
    if mask is None:
        return True
    # With three axes, the result has no axis of heads for a mask's to broadcast to.
    fits_result = rank(query) == 4 or (rank(query) == 3 and (rank(mask) == 2 or size(mask, -3) == 1))
    return fits_result and mask.dtype in (BOOL, query.dtype) and _covers_keys(mask, key, opset)


def zeroing_of(result: ir.Value) -> ir.Node | None:
    """The Where that gives zeros to some of an attention's queries, if nothing else reads its result."""
    choice = only_reader(result, "Where")
    return choice if choice and operands(choice)[1] is result and scalar(operands(choice)[2]) == 0 else None


def _uncast(value: ir.Value) -> ir.Value:
    """It has the same zeros, if it is a mask of truths."""
    cast = made_by(value, "Cast")
    return operands(cast)[0] if cast else value


def tells_who_sees(condition: ir.Value, mask: ir.Value) -> bool:
    """Whether it is Any(mask) along the keys, as a module's export has it."""
    most = made_by(_uncast(condition), "ReduceMax")
    axes = most and operand(most, 1)
    if not most or not axes or scalar(axes) not in (-1, (rank(mask) or 0) - 1):
        return False
    if not most.attributes.get_int("keepdims", 1):
        return False
    allowed = _uncast(operands(most)[0])
    if mask.dtype == BOOL:
        return unrepeated(allowed) is unrepeated(mask)
    negation = made_by(allowed, "Not")
    infinite = negation and made_by(operands(negation)[0], "IsInf")
    tested = [operands(infinite)[0], _uncast(operands(infinite)[0])] if infinite else []
    return unrepeated(mask) in map(unrepeated, tested)


def _needs_zeros(node: ir.Node, mask: ir.Value) -> bool:
    choice = zeroing_of(node.outputs[0])
    if (known := constant(mask)) is None:
        return not (choice and tells_who_sees(operands(choice)[0], mask))
    sees = (known if mask.dtype == BOOL else ~np.isinf(known.astype(np.float32))).any(-1, keepdims=True)
    return not (sees.all() or (choice and np.array_equal(constant(operands(choice)[0]), sees)))  # type: ignore[arg-type]


def _with_triangle(new: Inserter, mask: ir.Value, query: ir.Value, key: ir.Value) -> ir.Value:
    rows, columns = (new.count_to(new.size(value, -2)) for value in (query, key))
    triangle = new("Not", new("Less", new.along("Unsqueeze", rows, [1]), columns))
    joined = new("And", mask, triangle) if mask.dtype == BOOL else new("Where", triangle, mask, -np.inf)
    if mask.shape and query.shape and key.shape:
        joined.shape = ir.Shape([*mask.shape[:-2], query.shape[-2], key.shape[-2]])
    return joined


def _sees_a_key(new: Inserter, mask: ir.Value) -> ir.Value:
    allowed = mask if mask.dtype == BOOL else new("Not", new("IsInf", mask))
    sees = new.cast(new.along("ReduceMax", new.cast(allowed, INT32), [-1]), BOOL)
    sees.shape = mask.shape and ir.Shape([*mask.shape[:-1], 1])
    return sees


def _zero_blind_queries(new: Inserter, node: ir.Node) -> None:
    query, key, value, mask = operands(node)
    if _is_causal(node):
        mask = _with_triangle(new, mask, query, key)
    sees = _sees_a_key(new, mask)
    if rank(query) == 3 and rank(mask) == 4:
        sees = new.along("Squeeze", sees, [1])
    result = new.repeat([query, key, value, mask], is_causal=0)[0]
    result.shape = node.outputs[0].shape
    new.replace([new("Where", sees, result, 0)])


def repair_attention(model: ir.Model, origins: Mapping[str, str]) -> bool:
    """Raises BuildError."""
    opset, nodes = model.opset_imports.get("", 1), all_nodes_of(model, "Attention")
    unusual = [node for node in nodes if not is_plain(node, opset)]
    masked = [
        node
        for node in nodes
        if (mask := operand(node, 3))
        and is_plain(node, opset)
        and (_is_causal(node) or _needs_zeros(node, mask))
    ]
    if masked:
        editor = Editor(model)
        for node in masked:
            _zero_blind_queries(Inserter(editor, node), node)
    if unusual:
        write_out(model, unusual, origins)
    return bool(masked or unusual)


def write_out_fp32_attention(model: ir.Model) -> bool:
    """TensorRT has no fused kernel for one, would run its products in TF32, and its builder can crash on it."""
    nodes = [node for node in all_nodes_of(model, "Attention") if node.outputs[0].dtype == ir.DataType.FLOAT]
    if nodes:
        write_out(model, nodes, {})
    return bool(nodes)

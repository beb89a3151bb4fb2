"""Two passes that call tensoracle's normalisation kernels.

**A group norm**, as an operator or as PyTorch's older export writes it, with the SiLU behind it:

    before:  Silu(GroupNormalization(x [N, C, height, width]))
    after:   tensoracle::group_norm(x with its channels last, tensoracle::group_sums(x))

**A layer norm or an RMS norm between two of our kernels**:

    before:  tensoracle::linear_...(LayerNorm(tensoracle::linear_...(x)))
    after:   tensoracle::linear_...(tensoracle::layer_norm_768(tensoracle::linear_...(x)))

That one is about as fast as TensorRT's. It saves a plan, which takes time to build and to load.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from tensoracle.convert.onnx.forms.activations import activation_after
from tensoracle.convert.onnx.forms.kernels.channels_last import keep_channels_last, turned
from tensoracle.convert.onnx.forms.kernels.layers import by_channel, comparable_shapes
from tensoracle.convert.onnx.forms.kernels.sizes import Sizes
from tensoracle.convert.onnx.graph.editing import Editor
from tensoracle.convert.onnx.graph.element_types import BFLOAT16, FLOAT, FLOAT16
from tensoracle.convert.onnx.graph.inserting import Inserter
from tensoracle.convert.onnx.graph.matching import (
    constant,
    is_op,
    made_by,
    nodes_of,
    only_reader,
    operands,
    rank,
    readers,
    same_leading_axes,
    scalar,
    size,
)
from tensoracle.convert.onnx.graph.target import Target
from tensoracle.convert.onnx.programs.nodes import call_own_operator
from tensoracle.core.operators import OWN_DOMAIN

_PIECE, _MOST_WIDTH, _MOST_CHANNELS = 8, 8192, 4096
# Before it, a GroupNormalization had one gain for each group.
_GAINS_BY_CHANNEL = 21


@dataclass(frozen=True)
class _Norm:
    source: ir.Value
    result: ir.Value
    gain: NDArray[np.float32]
    shift: NDArray[np.float32]
    epsilon: float
    groups: int = 0
    slope: float = 0.0
    """Both are for a group norm. With a slope, the result is y * sigmoid(slope * y)."""
    centres: bool = True


def _plain(source: ir.Value, result: ir.Value, axis: int, epsilon: float) -> _Norm | None:
    if not (width := size(source, axis)) or width % _PIECE or width > _MOST_WIDTH:
        return None
    norm = _Norm(source, result, np.ones(width, np.float32), np.zeros(width, np.float32), epsilon)
    return norm if source.dtype in (FLOAT16, BFLOAT16) else None


def _of_operator(node: ir.Node, axis: int) -> _Norm | None:
    source, *affine = operands(node)
    norm = _plain(source, node.outputs[0], axis, node.attributes.get_float("epsilon", 1e-5))
    if not norm or any(own.uses() or own.is_graph_output() for own in node.outputs[1:]):
        return None
    gain, shift = [*(by_channel(own, len(norm.gain), 1, 0) for own in affine), norm.shift][:2]
    return None if gain is None or shift is None else replace(norm, gain=gain, shift=shift)


def _with_affine(norm: _Norm) -> _Norm | None:
    """Takes in the gains, shifts and casts that follow, up to the last that gives the source's type."""
    axes, found = rank(norm.source) or 0, None
    while True:
        if norm.result.dtype == norm.source.dtype:
            found = norm
        if not (node := only_reader(norm.result, "Mul", "Add", "Cast")):
            break
        others = [own for own in operands(node) if own is not norm.result]
        numbers = (
            by_channel(others[0], len(norm.gain), axes, axes - 2 if norm.groups else 0) if others else None
        )
        if node.op_type == "Cast" and node.outputs[0].dtype in (FLOAT, norm.source.dtype):
            norm = replace(norm, result=node.outputs[0])
        elif numbers is None:
            break
        elif node.op_type == "Mul":
            norm = replace(norm, result=node.outputs[0], gain=norm.gain * numbers, shift=norm.shift * numbers)
        else:
            norm = replace(norm, result=node.outputs[0], shift=norm.shift + numbers)
    return found if found and np.abs([found.gain, found.shift]).max() <= np.finfo(np.float16).max else None


def _keeps_images(there: ir.Node, back: ir.Node, sizes: Sizes) -> bool:
    """Whether the first Reshape keeps the batch, and the second gives the first's operand's shape."""
    (source, grouping), wanted = operands(there), made_by(operands(back)[1], "Shape")
    numbers, shapes = constant(grouping), comparable_shapes(sizes, source, back.outputs[0])
    copies_batch = numbers is not None and numbers[0] == 0 and not there.attributes.get_int("allowzero", 0)
    is_its_shape = wanted and wanted.inputs[0] is source and wanted.attributes.get_int("start", 0) == 0
    is_whole = (shapes and shapes[0] == shapes[1]) or (is_its_shape and rank(back.outputs[0]) == rank(source))
    return bool(is_whole and (copies_batch or same_leading_axes(source, there.outputs[0], 1)))


def _group_norm_at(node: ir.Node, sizes: Sizes, opset: int) -> _Norm | None:
    if node.op_type == "GroupNormalization":
        norm = _of_operator(node, 1) if opset >= _GAINS_BY_CHANNEL else None
        return norm and replace(norm, groups=node.attributes.get_int("num_groups", 1))
    grouped, gain, shift = operands(node)
    there, back = made_by(grouped, "Reshape"), only_reader(node.outputs[0], "Reshape")
    source, result = (operands(there)[0], back.outputs[0]) if there and back else (grouped, node.outputs[0])
    norm = _plain(source, result, 1, node.attributes.get_float("epsilon", 1e-5))
    if not norm or not (groups := size(grouped, 1)) or len(norm.gain) % groups:
        return None
    if there and back and not _keeps_images(there, back, sizes):
        return None
    gains, shifts = (by_channel(one, groups, 1, 0) for one in (gain, shift))
    if gains is None or shifts is None:
        return None
    width = len(norm.gain) // groups
    return replace(norm, gain=gains.repeat(width), shift=shifts.repeat(width), groups=groups)


def _follows_kernel(value: ir.Value, *between: str) -> bool:
    while node := made_by(value, *between):
        value = operands(node)[0]
    return (before := value.producer()) is not None and bool(before.domain)


def _feeds_kernel(value: ir.Value, *between: str) -> bool:
    return any(
        node.domain or (is_op(node, *between) and _feeds_kernel(node.outputs[0], *between))
        for node in readers(value)
    )


def group_norms_of(model: ir.Model, sizes: Sizes) -> Iterator[_Norm]:
    """Those that the kernel can take, each with its activation. The caller may replace one before it takes the next."""
    for node in nodes_of(model, "GroupNormalization", "InstanceNormalization"):
        found = _group_norm_at(node, sizes, model.opset_imports[""])
        if not found or len(found.gain) > _MOST_CHANNELS or not (norm := _with_affine(found)):
            continue
        activation = activation_after(norm.result)
        if activation and activation.curve and not any(activation.curve[1:]):
            norm = replace(norm, result=activation.result, slope=activation.curve[0])
        yield norm


def _call_group_norm(editor: Editor, norm: _Norm) -> None:
    result = norm.result
    last, axes, dtype = result.producer(), rank(norm.source) or 0, norm.source.dtype
    assert last is not None
    add = Inserter(editor, last)
    x = turned(add, norm.source, axes, to_last=True)
    (sums,) = call_own_operator(add, "group_sums", [x], [FLOAT], groups=norm.groups)
    given = [x, sums, add.constant(norm.gain, dtype), add.constant(norm.shift, dtype)]
    (y,) = call_own_operator(add, "group_norm", given, [dtype], epsilon=norm.epsilon, slope=norm.slope)
    y.shape = x.shape
    editor.replace(result, turned(add, y, axes, to_last=False))


def use_group_norm_kernels(model: ir.Model, target: Target) -> bool:
    """Only in a program. There it takes all that it can, since TensorRT-RTX's own may fail at the edge of a plan."""
    if not any(node.domain == OWN_DOMAIN for node in model.graph):
        return False
    editor = Editor(model)
    for norm in group_norms_of(model, Sizes(model, target)):
        _call_group_norm(editor, norm)
    if editor.has_added:
        keep_channels_last(model)
    return editor.has_added


def _uncast(value: ir.Value) -> ir.Value:
    cast = made_by(value, "Cast") if value.dtype == FLOAT else None
    return operands(cast)[0] if cast else value


def _rms_norm_at(mean: ir.Node) -> _Norm | None:
    """x / Sqrt(ReduceMean(x^2) + epsilon), or x times the Reciprocal of that root."""
    squares, *given = operands(mean)
    axes = constant(given[0]) if given else np.array(mean.attributes.get_ints("axes", ()))
    if (
        not (square := made_by(squares, "Pow", "Mul"))
        or axes is None
        or not mean.attributes.get_int("keepdims", 1)
    ):
        return None
    x, other = operands(square)
    is_square = scalar(other) == 2 and not rank(other) if square.op_type == "Pow" else other is x
    total = only_reader(mean.outputs[0], "Add")
    if not is_square or not total or axes.tolist() not in ([-1], [(rank(x) or 0) - 1]):
        return None
    epsilons = [scalar(own) for own in operands(total) if own is not mean.outputs[0] and rank(own) in (0, 1)]
    if not (root := only_reader(total.outputs[0], "Sqrt")) or not epsilons or epsilons[0] is None:
        return None
    factor, inverse = root.outputs[0], only_reader(root.outputs[0], "Reciprocal", "Div")
    if inverse and (inverse.op_type == "Reciprocal" or scalar(operands(inverse)[0]) == 1):
        factor = inverse.outputs[0]
    last = only_reader(factor, "Div" if factor is root.outputs[0] else "Mul")
    if not last or (last.op_type == "Div" and operands(last)[1] is not factor) or rank(factor) != rank(x):
        return None
    is_of_x = any(_uncast(own) is _uncast(x) for own in operands(last))
    norm = _plain(_uncast(x), last.outputs[0], -1, epsilons[0]) if is_of_x else None
    return norm and replace(norm, centres=False)


def _row_norm_at(node: ir.Node) -> _Norm | None:
    if node.op_type == "ReduceMean":
        return _rms_norm_at(node)
    is_by_row = node.attributes.get_int("axis", -1) in (-1, (rank(operands(node)[0]) or 0) - 1)
    norm = _of_operator(node, -1) if is_by_row else None
    return norm and replace(norm, centres=node.op_type == "LayerNormalization")


def _is_between_kernels(norm: _Norm) -> bool:
    return _follows_kernel(norm.source, "Identity", "Reshape") and _feeds_kernel(
        norm.result, "Identity", "Reshape"
    )


def use_row_norm_kernels(model: ir.Model) -> bool:
    editor = Editor(model)
    for node in [
        node for node in model.graph if is_op(node, "LayerNormalization", "RMSNormalization", "ReduceMean")
    ]:
        if (found := _row_norm_at(node)) and (norm := _with_affine(found)) and _is_between_kernels(norm):
            last, dtype = norm.result.producer(), norm.source.dtype
            assert last is not None
            add, name = Inserter(editor, last), f"{'layer' if norm.centres else 'rms'}_norm_{len(norm.gain)}"
            given = [norm.source, add.constant(norm.gain, dtype), add.constant(norm.shift, dtype)]
            editor.replace(norm.result, call_own_operator(add, name, given, [dtype], epsilon=norm.epsilon)[0])
    return editor.has_added

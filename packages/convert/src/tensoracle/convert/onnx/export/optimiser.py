"""onnxscript's optimiser, without the rewrites that change a model's answer."""

import copy
from typing import Any
from unittest import mock

import onnx_ir as ir
import onnxscript.optimizer
from onnxscript import rewriter
from onnxscript.rewriter.rules.common import _fuse_relus_clips, _min_max_to_clip, _no_op

from tensoracle.convert.onnx.graph.editing import Editor
from tensoracle.convert.onnx.graph.matching import is_op, only_reader, operands, permutation, rank, scalar
from tensoracle.convert.onnx.repairs.fourier import hide_false_dft_shapes
from tensoracle.convert.onnx.repairs.quantised_constants import is_quantised_constant

# Elements. A table of position biases that is not folded keeps TensorRT from fusing its attention.
_MOST_FOLDED = 1 << 20


def _without_neutral(op: str, neutral: int) -> Any:
    """x + 0, x - 0, x * 1 and x / 1. onnxscript's own rules also take 1e-8 for 0, and 1.00001 for 1."""
    return rewriter.RewriteRule(
        lambda builder, x, number: getattr(builder, op)(x, number),
        lambda builder, x, number: builder.Identity(x),
        lambda context, x, number: rank(number) == 0 and scalar(number) == neutral,
    )


def _as_clip() -> Any:
    """Min(Max(x, low), high). onnxscript's own rules for clips are wrong for ranges that do not overlap, as in
    relu(clamp(x, max=-1)), and give one name to the bounds of two clips of one tensor.
    """

    def has_range(context: Any, x: ir.Value, low: ir.Value, high: ir.Value) -> bool:
        least, most = (scalar(bound) if rank(bound) == 0 else None for bound in (low, high))
        return least is not None and most is not None and least <= most

    return rewriter.RewriteRule(
        lambda builder, x, low, high: builder.Min(builder.Max(x, low), high),
        lambda builder, x, low, high: builder.Clip(x, low, high),
        has_range,
    )


def _unshared(rule: Any) -> Any:
    """A rule's matcher remembers its last graph, so onnxscript's own would keep the module's weights alive."""
    own = copy.copy(rule)
    own._matcher = copy.copy(rule._matcher)
    return own


def _searches_the_graph(rule: Any) -> bool:
    """For a pattern with several results, onnxscript's matcher walks the whole graph once for each node.

    Its one such rule makes a Split of two Slices. That gains nothing here, and is wrong for an odd length.
    """
    return not rule._target_pattern.has_single_output_node


def _exact_rules() -> tuple[Any, ...]:
    left_out = {*_no_op.rules, *_fuse_relus_clips.rules, *_min_max_to_clip.rules}
    left_out |= set(filter(_searches_the_graph, rewriter._DEFAULT_REWRITE_RULES))
    return (
        *_without_neutral("Mul", 1).commute(),
        *_without_neutral("Add", 0).commute(),
        _without_neutral("Sub", 0),
        _without_neutral("Div", 1),
        _as_clip(),
        *map(_unshared, [_no_op.dropout_zero_rule, _no_op.dropout_inference_rule]),
        *(_unshared(rule) for rule in rewriter._DEFAULT_REWRITE_RULES if rule not in left_out),
    )


def _unshare_normalised_weights(model: ir.Model) -> None:
    """onnxscript 0.6 folds a batch norm into weights that another layer uses too, and leaves an invalid graph."""
    editor = Editor(model)
    for node in model.graph.all_nodes():
        if is_op(node, "Conv", "ConvTranspose", "Gemm") and only_reader(
            node.outputs[0], "BatchNormalization"
        ):
            for index, value in enumerate(operands(node)):
                if index and value.const_value is not None and len(value.uses()) > 1:
                    own = ir.tensor(value.const_value.numpy())
                    node.replace_input_with(index, editor.constant(own, f"{value.name}/copy"))


def _transpose_shared_weights_once(model: ir.Model) -> None:
    """Each layer that shares a matrix transposes it, and the optimiser would make a copy for each."""
    first: dict[object, ir.Value] = {}
    for node in model.graph:
        if (
            is_op(node, "Transpose")
            and operands(node)[0].is_initializer()
            and not node.outputs[0].is_graph_output()
        ):
            own = first.setdefault((operands(node)[0], *permutation(node)), node.outputs[0])
            if own is not node.outputs[0]:
                node.outputs[0].replace_all_uses_with(own)
                model.graph.remove(node, safe=True)


def _keeps_weights_quantised(node: ir.Node) -> bool | None:
    """False keeps the node, and None leaves that to the optimiser. A later pass widens those weights, and says so."""
    return False if is_op(node, "Cast") and is_quantised_constant(node.inputs[0]) else None


def optimise(model: ir.Model) -> None:
    """The exporter's own clean-up also makes RotaryEmbedding nodes, which TensorRT refuses with a varying batch."""
    _transpose_shared_weights_once(model)
    _unshare_normalised_weights(model)
    hide_false_dft_shapes(model)
    with mock.patch.object(rewriter, "_DEFAULT_REWRITE_RULES", _exact_rules()):
        onnxscript.optimizer.optimize_ir(
            model,
            input_size_limit=_MOST_FOLDED,
            output_size_limit=_MOST_FOLDED,
            should_fold=_keeps_weights_quantised,
        )

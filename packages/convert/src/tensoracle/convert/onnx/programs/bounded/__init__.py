"""Runs what follows a size that depends on the data at that size's upper bound, so that no shape depends on the data.

    before:  kept = NonZero(scores [N] > t)                [1, n]
             y = Gather(boxes [N, 4], kept[0])             [n, 4]
    after:   kept, n = the producer's kernels              [N], and n on the GPU
             y = Gather(boxes, kept)                       [N, 4], of which the first n rows count

Such a tensor is *bounded*: on each of those axes it has a *length*, its true size, and past that any values. Each
operator has a rule that keeps those values out of the true ones, as a sum does by making them zero. An output is
packed, and its lengths become outputs too, by which the runtime cuts it.
"""

from collections.abc import Callable, Mapping

import onnx_ir as ir
from onnx_ir.passes import common

from tensoracle.convert.onnx.graph.dataflow import from_inputs
from tensoracle.convert.onnx.graph.dependence import Dataflow, subgraphs
from tensoracle.convert.onnx.graph.editing import Editor
from tensoracle.convert.onnx.graph.folding import Folder
from tensoracle.convert.onnx.graph.inserting import INT64
from tensoracle.convert.onnx.graph.matching import is_constant, is_op, operands
from tensoracle.convert.onnx.graph.origins import describe_node
from tensoracle.convert.onnx.programs.bounded import branches, computing, indexing, moving, selecting, sizes
from tensoracle.convert.onnx.programs.bounded.packing import packed
from tensoracle.convert.onnx.programs.bounded.step import Known, Step, UnboundableError
from tensoracle.core import BuildError

Rule = Callable[[Step], None]

_ALWAYS: dict[str, Rule] = {
    "NonZero": selecting.non_zero,
    "Compress": selecting.compress,
    "NonMaxSuppression": selecting.non_max_suppression,
    "RoiAlign": selecting.roi_align,
}
_NAMES: dict[Rule, str] = {
    computing.elementwise: """Add Sub Mul Div Mod Pow Min Max Sum Mean And Or Xor Equal Less LessOrEqual Greater
        GreaterOrEqual Where PRelu BitShift BitwiseAnd BitwiseOr BitwiseXor""",
    computing.like_first: """Identity Cast CastLike Clip Abs Neg Not BitwiseNot Sign Ceil Floor Round Sqrt Reciprocal
        Exp Log Erf Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh Asinh Acosh Atanh IsNaN IsInf Relu LeakyRelu Elu Selu Celu
        Gelu Mish Swish Sigmoid HardSigmoid HardSwish Softplus Softsign Shrink ThresholdedRelu Dropout Trilu
        QuantizeLinear DequantizeLinear BatchNormalization""",
    computing.by_row: """Conv ConvTranspose MaxPool AveragePool LpPool GlobalMaxPool GlobalAveragePool GlobalLpPool LRN
        InstanceNormalization GroupNormalization LayerNormalization RMSNormalization DepthToSpace SpaceToDepth""",
    computing.resize: "Resize Upsample",
    computing.along_axis: "Softmax LogSoftmax Hardmax LpNormalization CumSum",
    computing.reduce: """ReduceSum ReduceMean ReduceMax ReduceMin ReduceProd ReduceL1 ReduceL2 ReduceLogSum
        ReduceLogSumExp ReduceSumSquare ArgMax ArgMin""",
    computing.top_k: "TopK",
    computing.matrix_product: "MatMul",
    computing.gemm: "Gemm",
    indexing.gather: "Gather",
    indexing.gather_elements: "GatherElements",
    indexing.gather_nd: "GatherND",
    indexing.one_hot: "OneHot",
    indexing.scatter_nd: "ScatterND",
    indexing.scatter_elements: "ScatterElements Scatter",
    moving.transpose: "Transpose",
    moving.squeeze: "Squeeze",
    moving.unsqueeze: "Unsqueeze",
    moving.reshape: "Reshape",
    moving.flatten: "Flatten",
    moving.expand: "Expand",
    moving.constant_of_shape: "ConstantOfShape",
    moving.count_up: "Range",
    moving.take_slice: "Slice",
    moving.concat: "Concat",
    moving.split: "Split",
    moving.pad: "Pad",
    moving.tile: "Tile",
    sizes.shape: "Shape",
    sizes.element_count: "Size",
}
_RULES = {name: rule for rule, names in _NAMES.items() for name in names.split()}
# The operands that decide a result's shape. Those stay upper bounds, and any other takes the true sizes.
_SHAPING = {
    **dict.fromkeys(("Reshape", "Expand", "TopK", "Tile", "Split", "Pad", "OneHot"), (1,)),
    "ConstantOfShape": (0,),
    "Range": (0, 1, 2),
    "Slice": (1, 2),
    "Resize": (3,),
}


def has_bounded_results(model: ir.Model) -> bool:
    """Or a RoiAlign, which needs a kernel too."""
    return any(map(_needs_kernel, model.graph))


def _needs_kernel(node: ir.Node) -> bool:
    in_branches = is_op(node, "If") and any(_needs_kernel(own) for graph in subgraphs(node) for own in graph)
    return in_branches or is_op(node, *_ALWAYS)


def _body_reads_bounded(node: ir.Node, known: Known) -> bool:
    inner = [value for graph in subgraphs(node) for own in graph.all_nodes() for value in own.inputs]
    return any(value in known.lengths or value in known.sizes for value in inner)


def _follow(step: Step, computed_from_sizes: set[ir.Value]) -> None:
    node, known = step.node, step.known
    if _body_reads_bounded(node, known):
        raise UnboundableError("its body reads a tensor whose size depends on the data")
    is_bounded = any(value in known.lengths for value in node.inputs)
    has_sizes = any(value in known.sizes for value in node.inputs)
    if is_op(node, "Shape", "Size") and not is_bounded:
        return
    if has_sizes and not is_bounded and not node.domain and sizes.follow_sizes(step):
        return
    shaping = () if node.domain else _SHAPING.get(node.op_type, ())
    for index, value in enumerate(node.inputs):
        if value in known.sizes and index not in shaping:
            step.use(index, step.note(step.true(value), {}, value))
            computed_from_sizes.update(node.outputs)
        elif value in computed_from_sizes and index in shaping:
            raise UnboundableError("its shape is computed from the data in a way that has no upper bound")
        elif value in computed_from_sizes and not is_op(node, "Shape", "Size"):
            computed_from_sizes.update(node.outputs)
    if is_op(node, *_ALWAYS):
        _ALWAYS[node.op_type](step)
    elif is_bounded or any(value in known.sizes for value in node.inputs):
        if not is_op(node, *_RULES):
            raise UnboundableError("it is not known to keep the rows past the true size out of its result")
        _RULES[node.op_type](step)


def _finish_outputs(model: ir.Model, editor: Editor, known: Known) -> dict[str, list[tuple[int, str]]]:
    graph = model.graph
    end = ir.node("Identity", [], num_outputs=1, name="outputs")
    graph.append(end)
    step = Step(editor, known, end)
    names: dict[ir.Value, str] = {}
    found: dict[str, list[tuple[int, str]]] = {}
    for position, output in enumerate(list(graph.outputs)):
        name, lengths = str(output.name), step.lengths(output)
        if (given := step.true(output) if not lengths else packed(step, output)) is not output:
            graph.outputs[position] = given = step.add("Identity", given)
            output.name, given.name, given.shape = given.name, name, output.shape
        for axis, length in sorted(lengths.items()):
            if length not in names:
                graph.outputs.append(step.add("Identity", length))
                graph.outputs[-1].name = names[length] = editor.fresh_name(f"{name}.length")
            found.setdefault(name, []).append((axis, names[length]))
    graph.remove(end)
    return found


def _fold_integers(model: ir.Model, editor: Editor) -> None:
    """An older exporter computes even a Slice's axes."""
    folder = Folder(model, Dataflow(model))
    for node in model.graph.all_nodes():
        if is_op(node, "Unsqueeze", "Squeeze", "Concat", "Reshape", "Cast") and all(
            map(is_constant, operands(node))
        ):
            result = node.outputs[0]
            if (
                result.dtype == INT64
                and not result.is_graph_output()
                and (array := folder.value_of(result)) is not None
            ):
                result.replace_all_uses_with(editor.constant(ir.tensor(array), f"{result.name}_folded"))


def run_at_upper_bounds(model: ir.Model, origins: Mapping[str, str]) -> dict[str, list[tuple[int, str]]]:
    """Returns each bounded output's axes, with the new outputs that have their lengths. Raises BuildError."""
    common.ShapeInferencePass(check_type=False, strict_mode=False, data_prop=True)(model)
    editor, known = Editor(model), Known(data=from_inputs(model))
    _fold_integers(model, editor)
    computed_from_sizes: set[ir.Value] = set()
    waiting = list(model.graph)[::-1]
    while waiting:
        node = waiting.pop()
        try:
            if is_op(node, "If") and (_needs_kernel(node) or _body_reads_bounded(node, known)):
                earlier = set(model.graph)
                branches.run_both(Step(editor, known, node))
                known.data.update(from_inputs(model))
                waiting += [own for own in reversed(model.graph) if own not in earlier]
            else:
                _follow(Step(editor, known, node), computed_from_sizes)
        except UnboundableError as error:
            way = "compile the submodules before it" if origins else "cut the model before it with outputs="
            raise BuildError(
                f"{describe_node(node, origins)} follows a size that depends on the data, as that of a NonZero, a mask "
                f"or an NMS does. An engine runs such nodes at the size's upper bound, and this one cannot: {error}. "
                f"You can also {way}, and do the rest outside.",
                kind="data_dependent",
            ) from None
    return _finish_outputs(model, editor, known)

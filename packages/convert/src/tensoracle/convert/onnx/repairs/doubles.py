"""float64 becomes float32, where that changes no answer or the caller has asked for it. Otherwise it is refused.

    before:  Sin(positions * frequencies), both constant
    after:   one constant, computed in float64 and then rounded

    before:  Cast<float>(Slice(Cast<double>(x)))
    after:   the same nodes, all in float32

    refused: Cast<float>(Cast<double>(x) - start)

No shape changes. TensorRT has no float64, and computes in float32 without a word: the difference of two timestamps
would lose its seconds.
"""

import copy
from collections.abc import Iterator, Mapping

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from tensoracle.convert.onnx.graph.dependence import MOVING, Dataflow, reads_values
from tensoracle.convert.onnx.graph.editing import Editor
from tensoracle.convert.onnx.graph.element_types import FLOAT, FLOATS
from tensoracle.convert.onnx.graph.folding import Folder
from tensoracle.convert.onnx.graph.inserting import Inserter
from tensoracle.convert.onnx.graph.matching import is_op
from tensoracle.convert.onnx.graph.origins import describe_node
from tensoracle.core import BuildError

DOUBLE = ir.DataType.DOUBLE
# Rounding their operands gives the same as rounding their results.
_KEEPING = MOVING | {"Pad", "Trilu", "Neg", "Abs", "Relu", "Min", "Max", "Clip", "ReduceMin", "ReduceMax"}
# They add no error, but tell apart what float32 may not.
_COMPARING = {
    *("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "IsNaN", "IsInf", "Sign"),
    *("ArgMax", "ArgMin", "TopK", "Floor", "Ceil", "Round"),
}
_MAKING = ("Constant", "ConstantOfShape", "EyeLike")
_TYPE_ATTRIBUTES = ("to", "dtype", "output_datatype", "stash_type", "softmax_precision")


def _is_double(value: ir.Value | None) -> bool:
    return value is not None and value.dtype == DOUBLE


def _double_nodes(model: ir.Model) -> list[ir.Node]:
    return [node for node in model.graph.all_nodes() if any(map(_is_double, (*node.inputs, *node.outputs)))]


def _values(model: ir.Model) -> Iterator[ir.Value]:
    for graph in model.graphs():
        yield from (*graph.inputs, *graph.initializers.values())
        yield from (value for node in graph for value in node.outputs)


def _fold_constants(model: ir.Model) -> None:
    editor, folder = Editor(model), Folder(model, Dataflow(model))
    folded = [(node, [folder.value_of(value) for value in node.outputs]) for node in _double_nodes(model)]
    for node, arrays in folded:
        if all(array is not None for array in arrays):
            new = Inserter(editor, node)
            constants = [
                new.constant(array, old.dtype) for array, old in zip(arrays, node.outputs, strict=True)
            ]
            # An output needs a node.
            is_output = any(old.is_graph_output() for old in node.outputs)
            new.replace([new("Identity", value) for value in constants] if is_output else constants)
    common.RemoveUnusedNodesPass()(model)


def _rounded(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    """What is finite stays so, as a mask's "minus infinity" must."""
    values, most = tensor.numpy(), np.finfo(np.float32).max
    return ir.tensor(
        np.where(np.isinf(values), values, values.clip(-most, most)).astype(np.float32), name=tensor.name
    )


def _fits(tensor: ir.TensorProtocol | None) -> bool:
    return tensor is None or np.array_equal(_rounded(tensor).numpy(), tensor.numpy(), equal_nan=True)


def _loses_digits(node: ir.Node, long: set[ir.Value]) -> bool:
    """Whether its results would be other than the true ones, rounded. `long` has the values that float32 cannot hold.

    The node's own results join `long` if they are such.
    """
    read = [value for index, value in enumerate(node.inputs) if value and reads_values(node, index)]
    has_long = not long.isdisjoint(read)
    result = node.outputs[0]
    if is_op(node, "Cast", "CastLike"):
        source = read[0].dtype
        if result.dtype != DOUBLE:
            return has_long and result.dtype not in FLOATS.values()
        has_long |= source is None or (source.is_integer() and source.bitwidth > 16)
    elif is_op(node, *_MAKING):
        has_long = not _fits(node.attributes.get_tensor("value"))
    elif is_op(node, *_COMPARING):
        return has_long
    elif read and not is_op(node, *_KEEPING):
        return True
    if has_long:
        long.update(filter(_is_double, node.outputs))
    return False


def _find_loss(model: ir.Model, origins: Mapping[str, str]) -> str | None:
    """In words, the first place where float32 would change the answer."""
    long = {value for value in model.graph.inputs if _is_double(value)}
    long |= {value for value in _values(model) if _is_double(value) and not _fits(value.const_value)}
    for node in _double_nodes(model):
        if _loses_digits(node, long):
            return f"{describe_node(node, origins)} computes in float64, on what the inputs' values or sizes decide"
    flow = Dataflow(model)
    for value in model.graph.outputs:
        if value in long and (value in flow.from_values or value in flow.from_sizes):
            return f"the output {value.name!r} is float64, with digits that float32 lacks"
    return None


def _narrow(model: ir.Model) -> None:
    for value in filter(_is_double, _values(model)):
        # A clone of the model shares the type's object.
        value.type = copy.deepcopy(value.type)
        value.dtype = FLOAT
        if value.const_value is not None:
            value.const_value = _rounded(value.const_value)
    for node in model.graph.all_nodes():
        for name, attribute in list(node.attributes.items()):
            if attribute.type == ir.AttributeType.TENSOR and attribute.as_tensor().dtype == DOUBLE:
                node.attributes[name] = ir.AttrTensor(name, _rounded(attribute.as_tensor()))
            elif name in _TYPE_ATTRIBUTES and not node.domain and attribute.value == DOUBLE:
                node.attributes[name] = ir.AttrInt64(name, int(FLOAT))


def remove_doubles(model: ir.Model, origins: Mapping[str, str], *, may_round: bool) -> bool:
    """Raises BuildError, unless `may_round`."""
    if not any(map(_is_double, _values(model))):
        return False
    _fold_constants(model)
    if not may_round and (loss := _find_loss(model, origins)):
        raise BuildError(
            f"{loss}, but TensorRT has no float64. float32 has 7 digits, so a timestamp would lose its seconds. "
            "Use int64 there, or subtract an offset first; or give dtype='float32' if those digits will do.",
            kind="float64",
        )
    _narrow(model)
    return True

"""Inner tensors of uint8, int16 and uint16 are held in int32. TensorRT takes uint8 only to cast an input or an output.

    before:  y = Cast<float>(Transpose(frame))                             frame is uint8
    after:   y = Cast<float>(Transpose(Cast<int32>(frame)))

A result that may leave its type's range wraps around, as it would in that type. Quantised tensors are left alone.
"""

import numpy as np
import onnx_ir as ir

from tensoracle.convert.onnx.graph.dependence import MOVING
from tensoracle.convert.onnx.graph.editing import Editor
from tensoracle.convert.onnx.graph.element_types import FLOAT
from tensoracle.convert.onnx.graph.inserting import BOOL, INT32, Inserter
from tensoracle.convert.onnx.graph.matching import is_op, operands

_SMALL = (ir.DataType.UINT8, ir.DataType.INT16, ir.DataType.UINT16)
# In the names of operators that need those very types.
_NEEDING_THEM = ("Quant", "Dequant", "Integer", "QLinear", "BitCast", "ImageDecoder")
# Their results are among their operands' values.
_WITHIN_RANGE = {*MOVING, "Pad", "Max", "Min", "Clip", "ReduceMax", "ReduceMin", "TopK", "Trilu", "MaxPool"}
# TensorRT has these for floats alone, which hold every small integer.
_IN_FLOAT = ("MaxPool", "Resize")


def _small_type(value: ir.Value | None) -> ir.DataType | None:
    tensor = value and ir.convenience.get_const_tensor(value)
    dtype = tensor.dtype if tensor is not None else value and value.dtype
    return dtype if dtype in _SMALL else None


def _is_taken(node: ir.Node) -> bool:
    """Whether TensorRT takes the node as it is: it reads a small input, or writes a small output, and no more."""
    results = [value for value in node.outputs if _small_type(value)]
    given = [value for value in filter(None, node.inputs) if _small_type(value)]
    if not is_op(node, "Cast", "Identity", "Shape", "Size"):
        return not (results or given)
    return all(value.is_graph_input() for value in given) and not any(value.uses() for value in results)


def _wrapped(new: Inserter, value: ir.Value, dtype: ir.DataType) -> ir.Value:
    low, count = int(dtype.min), 1 << dtype.bitwidth
    return new("Add", new("Mod", new("Sub", value, low), count), low) if low else new("Mod", value, count)


def _compute_wide(new: Inserter, node: ir.Node, given: list[ir.Value | None]) -> list[ir.Value]:
    """The results of the node for the widened operands `given`."""
    if is_op(node, "Constant"):
        return [new.constant(node.attributes["value"].as_tensor().numpy(), INT32)]
    dtype, first, changed = _small_type(node.outputs[0]), given[0], {}
    assert first is not None
    if dtype and is_op(node, "Cast", "CastLike"):
        changed = {"to": INT32} if is_op(node, "Cast") else {}
    elif dtype and is_op(node, "ConstantOfShape"):
        changed = {"value": ir.tensor(node.attributes["value"].as_tensor().numpy().astype(np.int32))}  # type: ignore[dict-item]
    elif is_op(node, *_IN_FLOAT):
        given = [new.cast(first, FLOAT), *given[1:]]
    results = new.repeat(given, **changed)
    for old, result in zip(node.outputs, results, strict=True):
        result.shape = old.shape
        result.type = (
            ir.TensorType(FLOAT if is_op(node, *_IN_FLOAT) else INT32) if _small_type(old) else old.type
        )
    if dtype and is_op(node, *_IN_FLOAT):
        results[0] = new.cast(new("Min", new("Max", results[0], dtype.min), dtype.max), INT32)
    elif dtype and node.op_type not in _WITHIN_RANGE and operands(node)[0].dtype != BOOL:
        results[0] = _wrapped(new, results[0], dtype)
    return results


def widen_small_integers(model: ir.Model) -> bool:
    nodes = [node for node in model.graph if not node.domain]
    if all(map(_is_taken, nodes)) or any(
        word in node.op_type for node in model.graph for word in _NEEDING_THEM
    ):
        return False
    editor, wide = Editor(model), dict[ir.Value, ir.Value]()
    for node in nodes:
        if not any(map(_small_type, (*node.inputs, *node.outputs))) or is_op(node, "If", "Loop", "Scan"):
            continue
        new = Inserter(editor, node)
        for value in (
            value for value in filter(None, node.inputs) if _small_type(value) and value not in wide
        ):
            tensor = ir.convenience.get_const_tensor(value)
            wide[value] = new.cast(value, INT32) if tensor is None else new.constant(tensor.numpy(), INT32)
            wide[value].shape = value.shape
        results = _compute_wide(new, node, [value and wide.get(value, value) for value in node.inputs])
        # Each small result is cast back. Only an output, a subgraph or a custom operator goes on reading that.
        for index, old in enumerate(node.outputs):
            if dtype := _small_type(old):
                results[index], own = new.cast(results[index], dtype), results[index]
                wide[results[index]], own.shape = own, old.shape
        new.replace(results)
    return True

"""Shape inference for one node, and for a whole model at sizes that stand in for the varying ones."""

import contextlib

import onnx
import onnx_ir as ir
from onnx_ir.passes import common

from tensoracle.convert.onnx.graph.dependence import subgraphs

# Larger constants are weights, whose values decide no shape.
_MOST_READ = 64
# Most strides and windows divide these sizes, and no exporter's example has one.
_FIRST_PROBE, _PROBE_STEP = 37 * 32, 2 * 32


def infer_node(node: ir.Node, opset: int) -> None:
    """Fills in the types and shapes of its results, where they are unknown and follow from its operands'."""
    given = {str(value.name): value for value in node.inputs if value is not None}
    if node.domain or subgraphs(node) or not onnx.defs.has(node.op_type, opset):
        return
    types, constants = {}, dict[str, onnx.TensorProto]()
    for name, value in given.items():
        if (tensor := ir.convenience.get_const_tensor(value)) is not None:
            types[name] = onnx.helper.make_tensor_type_proto(int(tensor.dtype), tensor.shape.numpy())
            constants |= {name: ir.serde.serialize_tensor(tensor)} if tensor.size <= _MOST_READ else {}
        elif value.type is None:
            return
        else:
            types[name] = ir.serde.serialize_value(value).type
    with contextlib.suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        found = onnx.shape_inference.infer_node_outputs(
            onnx.defs.get_schema(node.op_type, opset),
            ir.serde.serialize_node(node),
            types,
            constants,
            opset_imports=[onnx.helper.make_opsetid("", opset)],
        )
        for value in (value for value in node.outputs if value.name in found):
            own = found[str(value.name)]
            value.type = value.type or ir.serde.deserialize_type_proto_for_type(own)
            if value.shape is None:
                value.shape = ir.serde.deserialize_type_proto_for_shape(own)


def computed_values(model: ir.Model) -> list[ir.Value]:
    return [value for node in model.graph.all_nodes() for value in node.outputs]


def infer_shapes_anew(model: ir.Model) -> None:
    """From the inputs' shapes alone. A custom operator's results keep theirs, which nothing else could tell."""
    for node in model.graph.all_nodes():
        for value in node.outputs if not node.domain else ():
            value.shape = None
    common.ShapeInferencePass(check_type=False, strict_mode=False, data_prop=True)(model)


def probed_shapes(model: ir.Model) -> dict[ir.Value, ir.Shape]:
    """The shapes that the model computes when each varying axis of its inputs has a large size, as far as known."""
    probe, sizes = model.clone(), dict[str, int]()

    def fixed(size: int | ir.SymbolicDim) -> int:
        if isinstance(size, int):
            return size
        return sizes.setdefault(str(size.value), _FIRST_PROBE + _PROBE_STEP * len(sizes))

    for value in probe.graph.inputs:
        value.shape = value.shape and ir.Shape(list(map(fixed, value.shape)))
    infer_shapes_anew(probe)
    pairs = zip(computed_values(model), computed_values(probe), strict=True)
    return {value: copy.shape for value, copy in pairs if copy.shape is not None}


def _contradicts(declared: ir.Shape, found: ir.Shape) -> bool:
    return len(declared) != len(found) or any(
        isinstance(one, int) and isinstance(other, int) and one != other
        for one, other in zip(declared, found, strict=True)
    )


def forget_stale_shapes(model: ir.Model) -> None:
    """Whoever edits a file's inputs to make them vary often leaves the inner shapes of the old ones.

    The passes trust those shapes, and would build them into the engine. So if one is false, none is kept.
    """
    declared = {value: value.shape for value in computed_values(model) if value.shape is not None}
    if declared and any(
        value in declared and _contradicts(declared[value], found)
        for value, found in probed_shapes(model).items()
    ):
        for value in declared:
            value.shape = None
        infer_shapes_anew(model)

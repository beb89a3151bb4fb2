"""Holding a node to its operator's declaration."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir
from onnx_ir.passes import common

from tensoracle.convert.onnx.graph.element_types import BFLOAT16, FLOAT, FLOAT16, infer_types
from tensoracle.convert.onnx.graph.matching import made_by
from tensoracle.convert.onnx.graph.origins import describe_node
from tensoracle.convert.onnx.programs.nodes import FindOperator, Overloads, operator_name
from tensoracle.core import BuildError
from tensoracle.core.dtypes import numpy_dtype
from tensoracle.core.operators import (
    BoundOperator,
    Formula,
    Operand,
    OperatorSpec,
    Size,
    bind,
    choose_overload,
)
from tensoracle.core.operators.formulas import fixed

INPUT_NAMES = "tensoracle_input_names"
"""The attribute in which a module names a node's inputs. If those are the declared names, they decide the order."""
ASKED_TYPE = "tensoracle.dtype"
"""In a graph's metadata, the type that the caller has asked it to be computed in."""


def element_type(name: str) -> ir.DataType:
    return ir.DataType.from_numpy(numpy_dtype(name))


@dataclass(frozen=True)
class DeclaredCall:
    label: str
    operands: Sequence[ir.Value]
    """In the declared order. Each may still need a cast between fp32 and 16 bits."""
    attributes: Mapping[str, object]
    bound: BoundOperator


def _attribute(attribute: ir.Attr) -> object:
    return (
        attribute.value
        if attribute.type in (ir.AttributeType.INT, ir.AttributeType.FLOAT)
        else str(attribute.value)
    )


def _in_declared_order(node: ir.Node, spec: OperatorSpec, label: str) -> list[ir.Value]:
    given = [value for value in node.inputs if value is not None]
    names = node.attributes.get_string(INPUT_NAMES, "").split()
    if sorted(names) == sorted(spec.inputs) and len(names) == len(given):
        given = [given[names.index(name)] for name in spec.inputs]
    if unknown := [value.name for value in given if value.dtype is None]:
        raise BuildError(f"{label}: the type of its input {unknown[0]!r} is unknown", kind="operator")
    return given


def _choose(
    overloads: Overloads, operands: Sequence[ir.Value], half: ir.DataType | None, label: str
) -> OperatorSpec:
    """In a model that computes in `half`, an overload may take that type where the node has fp32."""
    specs, dtypes = [spec for spec, _ in overloads], [value.dtype or FLOAT for value in operands]

    def takes(spec: OperatorSpec) -> list[ir.DataType]:
        return [element_type(spec.tensors[name].dtype) for name in spec.inputs]

    def was_widened(value: ir.Value) -> bool:
        cast = made_by(value, "Cast")
        return cast is not None and cast.inputs[0] is not None and cast.inputs[0].dtype == half

    narrow = [
        spec
        for spec in specs
        if len(spec.inputs) == len(dtypes)
        and half in takes(spec)
        and all(
            own == given or (own, given) == (half, FLOAT)
            for own, given in zip(takes(spec), dtypes, strict=True)
        )
    ]
    if narrow and (
        dtypes not in map(takes, specs) or was_widened(operands[takes(narrow[0]).index(half or FLOAT)])
    ):
        return narrow[0]
    return choose_overload(specs, [dtype.numpy().name for dtype in dtypes], label)


def declared_call(
    node: ir.Node,
    overloads: Overloads,
    half: ir.DataType | None,
    origins: Mapping[str, str],
    *,
    trusts_sizes: bool,
) -> DeclaredCall:
    """Raises BuildError, naming the node, for a wrong type, rank or attribute, and with `trusts_sizes` a wrong size."""
    label = f"operator {operator_name(node)!r}, in {describe_node(node, origins)}"
    operands = _in_declared_order(node, overloads[0][0], label)
    spec = _choose(overloads, operands, half, label)
    if len(node.outputs) > len(spec.outputs):
        raise BuildError(
            f"{label}: it has {len(node.outputs)} outputs, and is declared with {len(spec.outputs)}",
            kind="operator",
        )

    def operand(name: str, value: ir.Value) -> Operand:
        declared = spec.tensors[name]
        if value.shape is None and any(isinstance(axis, str) for axis in declared.axes):
            raise BuildError(
                f"{label}: the number of axes of its input {name!r} is unknown. Declare that tensor's shape in the "
                "model, or the operator's axes with no *.",
                kind="operator",
            )
        sizes = declared.axes if value.shape is None else value.shape
        return Operand(
            declared.dtype, [size if isinstance(size, int) and trusts_sizes else -1 for size in sizes]
        )

    attributes = {
        name: _attribute(attribute) for name, attribute in node.attributes.items() if name != INPUT_NAMES
    }
    signature = next(signature for own, signature in overloads if own is spec)
    bound = bind(spec, signature, list(map(operand, spec.inputs, operands)), attributes, label)
    for value, (name, result) in zip(node.outputs, bound.results.items(), strict=False):
        dtypes = {value.dtype or element_type(result.dtype), element_type(result.dtype)}
        wrong_type = len(dtypes) > 1 and dtypes != {FLOAT, half}
        if wrong_type or (value.shape is not None and len(value.shape) != len(result.shape)):
            found = f"{value.dtype and value.dtype.numpy().name} of shape {value.shape}"
            raise BuildError(
                f"{label}: its output {name!r} is {found} in the model, and is declared {spec.outputs[name]}",
                kind="operator",
            )
    return DeclaredCall(label, operands, attributes, bound)


def half_named(dtype: str | None) -> ir.DataType | None:
    return {"float16": FLOAT16, "bfloat16": BFLOAT16}.get(dtype or "")


def type_operators(model: ir.Model, find: FindOperator, dtype: str | None = None) -> None:
    """Gives the results of the declared operators their types and shapes, which every later pass needs.

    `dtype` is the type that the model is about to be computed in. Raises BuildError for a node that does not fit.
    """
    half = half_named(dtype)
    if half:
        model.graph.metadata_props[ASKED_TYPE] = str(dtype)
    for node in model.graph:
        if not node.domain or not (overloads := find(operator_name(node))):
            continue
        if any(value and (value.type is None or value.shape is None) for value in node.inputs):
            common.ShapeInferencePass(check_type=False, strict_mode=False, data_prop=True)(model)
        call = declared_call(node, overloads, half, {}, trusts_sizes=True)
        spec = call.bound.spec
        was_narrowed = any(
            value.dtype != element_type(spec.tensors[name].dtype)
            for name, value in zip(spec.inputs, call.operands, strict=True)
        )
        for value, result in zip(node.outputs, call.bound.results.values(), strict=False):
            own = element_type(result.dtype)
            value.type = value.type or ir.TensorType(FLOAT if was_narrowed and own == half else own)
            if value.shape is None:
                value.shape = ir.Shape([_size_in(call.operands, size) for size in result.shape])
    infer_types(model)


def _size_in(operands: Sequence[ir.Value], size: Formula) -> int | ir.SymbolicDim | None:
    """A size that is an input's keeps that one's name."""
    if (
        len(size) == 1
        and isinstance(size[0], Size)
        and (shape := operands[size[0].operand].shape) is not None
    ):
        return shape[size[0].axis]
    return fixed(size)

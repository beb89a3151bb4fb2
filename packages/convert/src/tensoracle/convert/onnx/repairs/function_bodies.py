"""Function inlining: an operator becomes the simpler operators that ONNX defines it by, its "function body".

    before:  SwiGLU(a [B, C], b [B, C])
    after:   Mul(Swish(a), b)

TensorRT's parser lacks these operators, or some of their cases. It takes SpaceToDepth's mode CRD for DCR.
"""

from collections.abc import Callable, Mapping, Sequence

import onnx
import onnx_ir as ir

from tensoracle.convert.onnx.graph.editing import Editor
from tensoracle.convert.onnx.graph.element_types import FLOAT, infer_types
from tensoracle.convert.onnx.graph.inserting import Inserter
from tensoracle.convert.onnx.graph.origins import describe_node
from tensoracle.core import BuildError

_CONDITIONS: dict[str, Callable[[ir.Node], bool]] = {
    **dict.fromkeys(
        ("CausalConvWithState", "CenterCropPad", "NegativeLogLikelihoodLoss", "SwiGLU"), lambda _: True
    ),
    "Celu": lambda node: node.outputs[0].dtype not in (FLOAT, None),
    "SpaceToDepth": lambda node: node.attributes.get_string("mode", "DCR") != "DCR",
}


def _body(node: ir.Node, opset: int) -> onnx.FunctionProto | None:
    """None if this version of onnx has no body for such a node, or needs a type that is unknown."""
    if not onnx.defs.has(node.op_type, opset):
        return None
    schema = onnx.defs.get_schema(node.op_type, opset)
    if node.attributes.keys() - schema.attributes.keys() or len(node.inputs) > schema.max_input:
        return None
    fixed, fitted = (
        max((version for version in versions if version <= opset), default=None)
        for versions in (schema.function_opset_versions, schema.context_dependent_function_opset_versions)  # type: ignore[attr-defined]
    )
    if fitted is not None and all(value is None or value.type is not None for value in node.inputs):
        types = [ir.serde.serialize_value(value).type if value else onnx.TypeProto() for value in node.inputs]
        encoded = schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
            fitted,
            ir.serde.serialize_node(node).SerializeToString(),
            [one.SerializeToString() for one in types],
        )
    else:
        encoded = fixed and schema.get_function_with_opset_version(fixed)  # type: ignore[attr-defined]
    return onnx.FunctionProto.FromString(encoded) if encoded else None


def _attributes(inner: onnx.NodeProto, node: ir.Node, opset: int) -> dict[str, ir.Attr]:
    """Those of a node of the body, which may refer to the operator's own."""
    declared = onnx.defs.get_schema(node.op_type, opset).attributes
    found = {}
    for written in inner.attribute:
        own = written.ref_attr_name
        if own in node.attributes:
            attribute = node.attributes[own]
        elif own and not declared[own].default_value.name:
            continue
        else:
            attribute = ir.serde.deserialize_attribute(declared[own].default_value if own else written)
        found[written.name] = ir.Attr(written.name, attribute.type, attribute.value)
    return found


def _inline(new: Inserter, node: ir.Node, body: onnx.FunctionProto) -> None:
    values = dict(zip(body.input, node.inputs, strict=False))
    computed: dict[str, ir.Value] = {}
    for inner in body.node:
        results = {name: new.value(inner.op_type, None) for name in inner.output}
        given = [computed.get(name) or values.get(name) for name in inner.input]
        added = new.node(inner.op_type, given, list(results.values()), **_attributes(inner, node, new.opset))
        added.meta.update(node.meta)
        computed |= results
    outputs = [computed.get(name) or new.value("unused", None) for name in body.output]
    for old, result in zip(node.outputs, outputs, strict=False):
        result.type = old.type
    new.replace(outputs)


def write_out(model: ir.Model, nodes: Sequence[ir.Node], origins: Mapping[str, str]) -> None:
    """Puts each node's function body in its place. Raises BuildError."""
    editor = Editor(model)
    for node in nodes:
        if (body := _body(node, editor.opset)) is None:
            raise BuildError(
                f"TensorRT cannot compute {describe_node(node, origins)} as it is, and onnx {onnx.__version__} has no "
                "definition of it in simpler operators. Upgrade onnx, or export the model with other operators.",
                kind="onnx",
            )
        _inline(Inserter(editor, node), node, body)
    infer_types(model)


def _is_lacking(node: ir.Node) -> bool:
    return not node.domain and node.op_type in _CONDITIONS and _CONDITIONS[node.op_type](node)


def write_out_lacking_operators(model: ir.Model, origins: Mapping[str, str]) -> bool:
    """Raises BuildError."""
    nodes = list(filter(_is_lacking, model.graph.all_nodes()))
    if nodes:
        write_out(model, nodes, origins)
    return bool(nodes)

"""onnxruntime's own operators, which its optimisers and quantisers write into a file, become ONNX's.

    before:  com.microsoft.FusedConv<activation="Relu">(x, w)
    after:   Relu(Conv(x, w))

TensorRT's parser ignores a node's domain. So it lacks most of these, and takes others for ONNX's operator of that name.
onnxruntime gives none of them a function body.
"""

from collections.abc import Mapping

import onnx_ir as ir

from tensoracle.convert.onnx.graph.editing import Editor
from tensoracle.convert.onnx.graph.inferring import infer_node
from tensoracle.convert.onnx.graph.origins import describe_node
from tensoracle.convert.onnx.graph.replacing import Formula, Replacement
from tensoracle.convert.onnx.graph.terms import is_typed
from tensoracle.convert.onnx.repairs.onnxruntime import attention, layers, quantised
from tensoracle.core import BuildError

DOMAIN = "com.microsoft"
_FORMULAS: dict[str, Formula] = layers.FORMULAS | attention.FORMULAS | quantised.FORMULAS
_UNOPTIMISED = "Give the model as it was before onnxruntime optimised it"


def _formula(node: ir.Node, opset: int) -> Formula | None:
    # onnxruntime writes two of its own into ONNX's domain.
    is_own = node.op_type == "SimplifiedLayerNormalization" or (
        node.op_type == "LayerNormalization" and opset < layers.LAYER_NORM_OPSET
    )
    return _FORMULAS.get(node.op_type) if node.domain == DOMAIN or (is_own and not node.domain) else None


def _refuse_layouts(nodes: list[ir.Node], origins: Mapping[str, str]) -> None:
    for node in (node for node in nodes if node.domain.startswith(f"{DOMAIN}.")):
        raise BuildError(
            f"{describe_node(node, origins)} is onnxruntime's {node.domain}.{node.op_type}, whose layout suits only "
            f"the CPU that the file was saved on. {_UNOPTIMISED}; or save it again with "
            "graph_optimization_level=ORT_ENABLE_EXTENDED.",
            kind="onnx",
        )


def write_out_onnxruntime_operators(model: ir.Model, origins: Mapping[str, str]) -> bool:
    """Raises BuildError."""
    nodes, editor = list(model.graph.all_nodes()), Editor(model)
    if not any(
        node.domain.startswith(DOMAIN) or node.op_type == "SimplifiedLayerNormalization" for node in nodes
    ):
        return False
    _refuse_layouts(nodes, origins)
    for node in nodes:
        if (formula := _formula(node, editor.opset)) is None or not is_typed(node):
            # Inference stopped at the first of these operators.
            if any(value.type is None or value.shape is None for value in node.outputs):
                infer_node(node, editor.opset)
            continue
        label, new = describe_node(node, origins), Replacement(editor, node)
        try:
            results = formula(new)
            assert results is not None
            new.finish(results)
        except layers.Unsupported as cause:
            raise BuildError(
                f"{label} is onnxruntime's own, and has {cause}, which cannot be written in ONNX's operators here. "
                f"{_UNOPTIMISED}.",
                kind="onnx",
            ) from None
    return editor.has_added

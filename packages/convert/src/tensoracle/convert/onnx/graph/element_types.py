"""Which element types a model's values have."""

from collections import Counter

import onnx_ir as ir
from onnx_ir.passes import common

FLOAT, FLOAT16, BFLOAT16 = ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16
FLOATS = {"float32": FLOAT, "float16": FLOAT16, "bfloat16": BFLOAT16}


def infer_types(model: ir.Model) -> None:
    """Fills in what the file leaves out. What follows a custom operator may stay unknown."""
    if any(value.type is None for node in model.graph.all_nodes() for value in node.outputs):
        common.ShapeInferencePass(check_type=False, strict_mode=False, data_prop=False)(model)


def main_float_type(model: ir.Model) -> ir.DataType:
    """The type that most of the weights have; without weights, that of most inputs."""
    counts: Counter[ir.DataType] = Counter()
    for graph in model.graphs():
        for value in graph.initializers.values():
            if value.const_value is not None and value.const_value.size > 1:
                counts[value.const_value.dtype] += value.const_value.size
    if not any(counts[dtype] for dtype in FLOATS.values()):
        counts.update(value.dtype for value in model.graph.inputs if value.dtype is not None)
    return max(FLOATS.values(), key=counts.__getitem__)


def half_type(model: ir.Model) -> str | None:
    """The name of the model's main type, unless that is fp32."""
    return {FLOAT16: "float16", BFLOAT16: "bfloat16"}.get(main_float_type(model))


def coarsest_type(model: ir.Model) -> str:
    """What limits the model's accuracy: "quantized", "bfloat16", "float16" or "float32"."""
    infer_types(model)
    nodes = list(model.graph.all_nodes())
    if any("QuantizeLinear" in node.op_type or "DynamicQuantize" in node.op_type for node in nodes):
        return "quantized"
    present = {value.dtype for node in nodes for value in node.outputs}
    return next((name for name in ("bfloat16", "float16") if FLOATS[name] in present), "float32")

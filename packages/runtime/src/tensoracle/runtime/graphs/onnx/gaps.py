"""What an ONNX model may hold that a backend cannot build, and the ways around each."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from tensoracle.runtime.backend.library import Backend
from tensoracle.runtime.declaring.ports import Port
from tensoracle.runtime.graphs.onnx.outline import Node, Outline

# Its parser claims these, and then it or the builder fails an assertion.
_NOT_IN_RTX = {"NonMaxSuppression", "NonZero", "RoiAlign"}
_QUANTISED = {"DynamicQuantizeLinear", "MatMulInteger", "ConvInteger", "DynamicQuantizeMatMul"}
_NEAREST_TYPE = {
    **dict.fromkeys(("int16", "uint16"), "int32"),
    **dict.fromkeys(("uint32", "uint64"), "int64"),
    **dict.fromkeys(("complex64", "complex128"), "float32, with an axis for the two parts"),
    **dict.fromkeys(("float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"), "float8_e4m3fn or float16"),
    "uint4": "int4 or uint8",
    "string": "int32 ids, tokenised beforehand",
    "not a tensor": "one tensor for each of its items",
}
# onnxruntime's own operators of these names mean what ONNX's do.
_AS_IN_ONNX = {"QuantizeLinear", "DequantizeLinear", "GridSample", "Trilu", "Range"}
_MAX_NAMED = 3
AROUND = "use compile_pipeline, which compiles the submodules around it and leaves that part to PyTorch"

INT8_RECIPE = """\
TensorRT takes only symmetric int8, in QuantizeLinear and DequantizeLinear pairs. Quantise the fp32 model again:
    from onnxruntime.quantization import QuantFormat, QuantType, quantize_static
    quantize_static("fp32.onnx", "int8.onnx", reader, quant_format=QuantFormat.QDQ,
        activation_type=QuantType.QInt8, weight_type=QuantType.QInt8, per_channel=True,
        op_types_to_quantize=["Gemm", "MatMul"],
        extra_options={"ActivationSymmetric": True, "WeightSymmetric": True, "QuantizeBias": False})
  `reader` is a CalibrationDataReader of typical inputs. Add "Conv" for the tensorrt backend; TensorRT-RTX has no
  int8 convolution."""


def is_foreign(node: Node) -> bool:
    """Whether it is neither one of ONNX's operators nor one of TensorRT's."""
    is_alike = node.domain == "com.microsoft" and node.operator in _AS_IN_ONNX
    return node.domain not in ("", "ai.onnx", "trt") and not is_alike and "TRT" not in node.operator


def lacking_nodes(
    backend: Backend, supports: Callable[[str], bool], nodes: Iterable[Node]
) -> dict[str, list[Node]]:
    """By operator, the nodes that `backend` has no layer for. `supports` is its parser's word."""
    lacking: dict[str, list[Node]] = {}
    for node in nodes:
        if is_foreign(node) and supports(node.operator):
            # The parser ignores the domain, and would compute ONNX's operator of that name.
            lacking.setdefault(f"{node.domain}.{node.operator}", []).append(node)
        elif not supports(node.operator) or (backend.is_rtx and node.operator in _NOT_IN_RTX):
            lacking.setdefault(node.operator, []).append(node)
    return lacking


def name_node(node: Node, origins: Mapping[str, str]) -> str:
    if node.name in origins:
        return f"in {origins[node.name]}"
    return f"node {node.name!r}" if node.name else f"the node that computes {''.join(node.outputs[:1])!r}"


def explain_operators(
    backend: Backend, lacking: Mapping[str, Sequence[Node]], origins: Mapping[str, str]
) -> list[str]:
    """`origins` has, for a model from PyTorch, each node's place in the module."""
    lines = []
    for operator, nodes in lacking.items():
        places = list(dict.fromkeys(name_node(node, origins) for node in nodes))
        more = f"; and {len(places) - _MAX_NAMED} more" if len(places) > _MAX_NAMED else ""
        lines.append(f"It has no {operator}: {'; '.join(places[:_MAX_NAMED])}{more}.")
    if any(operator in _QUANTISED or operator.startswith("QLinear") for operator in lacking):
        return [*lines, INT8_RECIPE]
    if not lacking:
        return lines
    if origins:
        ways = [
            AROUND,
            "write it with other operators",
        ]
    else:
        before = [name for name in next(iter(lacking.values()))[0].inputs if name]
        ways = [
            f"cut the model before it with from_onnx's outputs= or --outputs (it reads {before}), "
            "and do the rest outside",
            "export the model with other operators",
        ]
    if lacking.keys() <= _NOT_IN_RTX:
        ways.append("move it out of its loop, so that tensoracle's own kernel can run it")
    else:
        ways.append("declare your own kernel for it as an operator, and give its bundle as kernels=")
    if any(node.domain == "com.microsoft" for nodes in lacking.values() for node in nodes):
        ways.insert(0, "give the model as it was before onnxruntime optimised it")
    if not backend.is_rtx:
        ways.append("give plugins that provide it")
    plugins = " TensorRT-RTX takes no plugins." if backend.is_rtx else ""
    return [*lines, f"You can {'; or '.join(ways)}.{plugins}"]


def explain_types(outline: Outline) -> list[str]:
    """A line for each input and output of a type that TensorRT lacks."""
    return [
        f"The {role} {port.name!r} is {port.dtype}, which TensorRT lacks; export the model with "
        f"{_NEAREST_TYPE[port.dtype]} there."
        for role, ports in (("input", outline.inputs), ("output", outline.outputs))
        for port in ports
        if port.dtype in _NEAREST_TYPE
    ]


def warn_of_shapeless(inputs: Sequence[Port]) -> list[str]:
    """A line if the model declares no shape for some of them."""
    names = [repr(port.name) for port in inputs if not port.has_shape and port.dtype not in _NEAREST_TYPE]
    line = (
        f"The model declares no shape for {', '.join(names)}, and TensorRT takes such an input to be one number. "
        "For a tensor, declare its axes in the model, with a name for each that varies."
    )
    return [line] if names else []

"""TensorRT's times and its inspector's records, as layers."""

import re
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from tensoracle.runtime.profiling.layers import LayerTensor, LayerTime

# TensorRT joins the notes of fused layers with control characters, or with nothing.
_NOTE = re.compile(r"\[(?:ONNX )?Layer: (.*?)\](?=[\x00-\x1f]|\[(?:ONNX )?Layer: |$)", re.S)
_TYPES = {
    "bfloat16": "bfloat16|bf16",
    "float16": "half|fp16",
    "float8": "fp8",
    "float4": "fp4",
    "float32": "float|fp32",
    **{name: name for name in ("uint8", "int4", "int8", "int32", "int64", "bool")},
}
# The first whose pattern is in the layer's type and, for a generated kernel, in its list of operations.
_KINDS = {
    "attention": "mha|attention",
    "convolution": "correlation|conv|corr",
    "matrix product": "gemm|gemv|matmul|matrixmultiply|(?-i:Fc)",
    "pooling": "pool",
    "plugin": "plugin",
    "reduction": "reduce|softmax|normalization|(?-i:Mean|Sum|Maxr|Minr|Topk)",
    "copy": r"reformat|shuffle|memcpy|^kgen (?-i:Move|Resh|Tran|Cast|Slic|Conc|Repl)+$",
    "elementwise": "kgen|pointwise|elementwise|activation|unary",
    "bookkeeping": "shape_call|signal|wait|noop|constant",
}


def module_of(node: str) -> str:
    """The module's path in a node's name from PyTorch, such as `/encoder/0/node_linear`. Otherwise empty."""
    return ".".join(node.split("/")[1:-1]) if node.startswith("/") else ""


def kind_of(name: str, layer_type: str) -> str:
    if layer_type == "kernel":
        return layer_type
    # Any other name is the user's, and says nothing.
    generated = re.match(r"__myl_([A-Za-z0-9]*)|_(gemm_mha)", name)
    words = f"{layer_type or 'kgen'} {generated[1] or generated[2]}" if generated else layer_type
    found = (kind for kind, pattern in _KINDS.items() if re.search(pattern, words, re.I))
    return next(found, layer_type.lower() or "unknown")


def _tensor(record: Mapping[str, Any]) -> LayerTensor:
    words = str(record.get("Datatype") or record.get("Format/Datatype") or "")
    dtype = next((name for name, pattern in _TYPES.items() if re.search(pattern, words, re.I)), words)
    return LayerTensor(dtype, tuple(record.get("Dimensions", ())))


def _layer(name: str, microseconds: float, record: Mapping[str, Any]) -> LayerTime:
    nodes = tuple(dict.fromkeys(_NOTE.findall(record.get("Metadata", ""))))
    # With no details, a product or a convolution still bears its node's name.
    nodes = nodes or tuple(re.findall(r"^(?!_)(.+)_myl\d+_\d+$", name))
    return LayerTime(
        name,
        kind_of(name, record.get("LayerType", "")),
        microseconds,
        nodes,
        tuple(dict.fromkeys(filter(None, map(module_of, nodes)))),
        tuple(map(_tensor, record.get("Inputs", ()))),
        tuple(map(_tensor, record.get("Outputs", ()))),
    )


def layers_of(runs: Sequence[Sequence[tuple[str, float]]], records: Sequence[Any]) -> tuple[LayerTime, ...]:
    """Each layer's median over `runs` of names and milliseconds. One in a loop has the sum of its turns."""
    described = {record.get("Name"): record for record in records if isinstance(record, Mapping)}
    times: dict[str, list[float]] = {}
    for number, run in enumerate(runs):
        for name, milliseconds in run:
            times.setdefault(name, [0.0] * len(runs))[number] += 1000 * milliseconds
    return tuple(_layer(name, statistics.median(own), described.get(name, {})) for name, own in times.items())

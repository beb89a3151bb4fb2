"""An ONNX model to and from its files. External weights are mapped, and written one at a time."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes import common

from tensoracle.convert.onnx.graph.inferring import forget_stale_shapes
from tensoracle.convert.onnx.graph.validity import check_model, refusing_invalid
from tensoracle.core import ArgumentError
from tensoracle.core.scratch import scratch_errors

# The first in which an initializer need not be an input too.
_MIN_IR_VERSION = 4
_LACKS_LENGTHS = "tensoracle.lacks_lengths"


def _mapped(tensor: ir.TensorProtocol, map_file: Callable[[str], memoryview]) -> ir.TensorProtocol:
    # onnx-ir's own reader refuses links, of which the Hugging Face cache is made. from_onnx has vetted them.
    if not isinstance(tensor, ir.ExternalTensor):
        return tensor
    content = map_file(str(tensor.location)) if tensor.nbytes else b""
    raw = np.frombuffer(content, np.uint8, tensor.nbytes, (tensor.offset or 0) if tensor.nbytes else 0)
    if tensor.dtype.bitwidth < 8:
        return ir.PackedTensor(raw, tensor.dtype, shape=tensor.shape, name=tensor.name)
    return ir.Tensor(raw.view(tensor.dtype.numpy()).reshape(tensor.shape.numpy()), name=tensor.name)


def _forget_negative_sizes(model: ir.Model) -> None:
    """Some exporters write -1 for a size that varies."""
    for graph in model.graphs():
        for value in (*graph.inputs, *(result for node in graph for result in node.outputs)):
            if value.shape is not None and any(isinstance(size, int) and size < 0 for size in value.shape):
                value.shape = ir.Shape(
                    [None if isinstance(size, int) and size < 0 else size for size in value.shape]
                )


@refusing_invalid()
def load_model(path: Path, keeps: Callable[[str], object] = lambda _: False) -> ir.Model:
    """The model at `path`, which `from_onnx` has accepted. Raises BuildError.

    Its local functions are inlined, but for those whose "domain::name" it `keeps`.
    """
    model = ir.load(path, format="protobuf")
    model.ir_version = max(model.ir_version, _MIN_IR_VERSION)
    common.InlinePass(lambda function: not keeps(f"{function.domain}::{function.name}"))(model)
    common.RemoveInitializersFromInputsPass()(model)
    map_file = functools.cache(lambda location: np.memmap(path.parent / location, mode="r").data)
    for graph in model.graphs():
        for value in graph.initializers.values():
            if isinstance(value.const_value, ir.ExternalTensor) and value.const_value.length is None:
                model.meta[_LACKS_LENGTHS] = True
            if value.const_value is not None:
                value.const_value = _mapped(value.const_value, map_file)
        for node in graph:
            for name, attribute in list(node.attributes.items()):
                if attribute.type == ir.AttributeType.TENSOR:
                    node.attributes[name] = ir.AttrTensor(name, _mapped(attribute.as_tensor(), map_file))
    common.LiftConstantsToInitializersPass()(model)
    _forget_negative_sizes(model)
    check_model(model)
    common.TopologicalSortPass()(model)
    forget_stale_shapes(model)
    return model


def lacks_data_lengths(model: ir.Model) -> bool:
    """TensorRT reads a tensor with no `length` to the end of its file, so such a model must be saved anew."""
    return bool(model.meta.get(_LACKS_LENGTHS, False))


def copy_model(model: Any) -> ir.Model:
    """A `ModelProto` or an `ONNXProgram`, with nodes of its own and the same weights.

    Raises ArgumentError for a `ModelProto` that was loaded without its external data, or BuildError.
    """
    if not isinstance(model, onnx.ModelProto):
        copy: ir.Model = model.model.clone()
        return copy
    with refusing_invalid():
        copy = ir.from_proto(model)
    for value in (value for graph in copy.graphs() for value in graph.initializers.values()):
        if isinstance(value.const_value, ir.ExternalTensor):
            raise ArgumentError(
                f"the model's tensor {value.name!r} is in the file {str(value.const_value.location)!r}, and a "
                "ModelProto does not say in which folder; give from_onnx the model's path"
            )
    with refusing_invalid():
        check_model(copy)
    return copy


def save_model(model: ir.Model, folder: Path) -> Path:
    """Writes the model into `folder`, with its weights beside it, so that any size will do. Raises FileError."""
    path = folder / "model.onnx"
    with scratch_errors():
        ir.save(model, path, external_data="model.data", size_threshold_bytes=1024)
    return path

"""A PyTorch module as a graph. This file does not import torch: a program that calls `from_torch` has it."""

import logging
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from tensoracle.core import ArgumentError
from tensoracle.runtime.declaring.dims import Axes
from tensoracle.runtime.graphs.onnx.rewrites import Rewrites
from tensoracle.runtime.graphs.protocol import Model
from tensoracle.runtime.graphs.references import Arrays
from tensoracle.runtime.graphs.torch.axes import NamedAxes, parse_axes
from tensoracle.runtime.graphs.torch.views import View, runs_an_engine

if TYPE_CHECKING:
    from tensoracle.runtime.graphs.torch.call import Call

_log = logging.getLogger("tensoracle")
_INPUT_TYPES = ("float32", "float16", "bfloat16", "float64", "int64", "int32", "int8", "uint8", "bool")


@dataclass(frozen=True, eq=False)
class TorchGraph(Model):
    """A module and an example of its call, from `from_torch`. Every open takes the module as it is then."""

    module: Any = field(repr=False)
    rewrites: Rewrites
    _call: "Call" = field(repr=False)
    _example: Arrays = field(repr=False)
    _devices: dict[str, Any] = field(repr=False)
    _axes: Axes | None = field(repr=False)
    _view: View = field(default=View(), repr=False)

    @property
    def input_names(self) -> list[str]:
        """The engine's names for the example's tensors, which `axes` and `inputs` use."""
        return list(self._example)


def _plain_module(module: Any) -> Any:
    torch = sys.modules.get("torch")
    advice = {
        "ExportedProgram": "pass program.module()",
        "ONNXProgram": "pass it to from_onnx",
        "ModelProto": "pass it to from_onnx",
    }.get(type(module).__name__)
    if torch is None or advice or not callable(module) or isinstance(module, type):
        raise ArgumentError(
            f"module is a {type(module).__name__}, not a torch.nn.Module or a function; "
            + (
                advice
                or "give an ONNX file to from_onnx, and an object that holds modules to compile_pipeline"
            )
        )
    if not isinstance(module, torch.nn.Module):
        from tensoracle.runtime.graphs.torch.functions import as_module

        module = as_module(getattr(module, "_torchdynamo_orig_callable", module))
    # What torch.compile returns.
    module = dict(module.named_children()).get("_orig_mod", module)
    for path, child in module.named_modules():
        if isinstance(child, torch.jit.ScriptModule):
            raise ArgumentError(
                f"{repr(path) if path else 'the module'} is TorchScript, which torch.export does not take; give the "
                "module that it was made from, or export it with torch.onnx.export(dynamo=False) for from_onnx"
            )
        if runs_an_engine(child):
            raise ArgumentError(
                f"{repr(path) if path else 'the module'} is compiled already; give the module that it was made from"
            )
    return module


def from_torch(
    module: Any,
    args: Any = None,
    kwargs: Any = None,
    *,
    axes: NamedAxes | None = None,
    dtype: object = None,
    keep_fp32: str | Iterable[str] | None = None,
    accumulate: object = None,
) -> TorchGraph:
    """The graph of a PyTorch module or a function, for `open_engine` and `build_engine`. It is never changed.

    `args` and `kwargs` are an example of its call, which is copied. `args` may also be one tensor, or a mapping of
    keywords such as a tokenizer's result. Its tensors become the engine's inputs, and everything else a constant.
    `axes` names the axes that vary, as in `{"input_ids": {0: "batch", 1: "length"}}`, for `dims` to give their sizes.
    `dtype`, `keep_fp32` and `accumulate` are as for `from_onnx`, and `keep_fp32` takes submodules' paths too.

    The module is exported only on a miss, which needs the `torch` extra. Raises ArgumentError.
    """
    module, rewrites = _plain_module(module), Rewrites.parse(dtype, keep_fp32, accumulate)
    from tensoracle.runtime.graphs.torch.exported import in_training_mode

    graph = module_graph(module, args, kwargs, axes, rewrites, View())
    if training := in_training_mode(module):
        _log.warning(
            "%s is in training mode; the engine computes what it does in evaluation mode, with no dropout and with "
            "the running statistics. Call .eval() first.",
            f"the submodule {training[0]!r}" if training[0] else f"the {type(module).__name__}",
        )
    return graph


def module_graph(
    module: Any, args: Any, kwargs: Any, axes: NamedAxes | None, rewrites: Rewrites, view: View
) -> TorchGraph:
    """Raises ArgumentError."""
    from tensoracle.runtime.arrays.torch_tensors import dtype_of, is_dense, to_array
    from tensoracle.runtime.graphs.torch.call import Call

    tensors: list[tuple[str, Any]] = []
    call = Call(module, args, kwargs, tensors, forward_only=view.forward_only)
    for name, tensor in tensors:
        if dtype_of(tensor) not in _INPUT_TYPES or tensor.is_meta or not is_dense(tensor):
            raise ArgumentError(
                f"the example's {name!r} is {dtype_of(tensor)}, {tensor.layout}, on {tensor.device}; an engine takes "
                f"dense tensors of {', '.join(_INPUT_TYPES)}"
            )
    example = {name: to_array(tensor.clone() if tensor.is_cpu else tensor) for name, tensor in tensors}
    if len(example) != len(tensors):
        raise ArgumentError(f"two of the example's tensors have one name, in {[name for name, _ in tensors]}")
    named = None if axes is None else parse_axes(axes, {name: array.shape for name, array in example.items()})
    return TorchGraph(
        module, rewrites, call, example, {name: tensor.device for name, tensor in tensors}, named, view
    )

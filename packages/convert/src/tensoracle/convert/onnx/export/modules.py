"""A PyTorch module as an ONNX model, by torch.export and torch.onnx. It needs the runtime's `torch` extra."""

import contextlib
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
import torch
from torch.export import _patches

from tensoracle.convert.onnx.export import standing_in
from tensoracle.convert.onnx.export.custom_operators import count_elements, translations_for
from tensoracle.convert.onnx.export.decompositions import calls, decompose_mistranslated
from tensoracle.convert.onnx.export.errors import explain_export, explain_translation
from tensoracle.convert.onnx.export.experts import expert_translations
from tensoracle.convert.onnx.export.fixed_sizes import SizeWatch, refuse_counted_sizes, varying_len
from tensoracle.convert.onnx.export.guards import Shapes, guards_of
from tensoracle.convert.onnx.export.lines import note_line
from tensoracle.convert.onnx.export.optimiser import optimise
from tensoracle.convert.onnx.export.other_threads import (
    replaced_on_this_thread,
    sample_grid_without_cudnn,
    with_backends_left_on,
)
from tensoracle.convert.onnx.export.replacements import multi_margin_loss
from tensoracle.convert.onnx.export.translations import TRANSLATIONS
from tensoracle.convert.onnx.graph.element_types import half_type
from tensoracle.convert.onnx.graph.origins import HOLDER, take_origins
from tensoracle.convert.onnx.graph.passes import run_passes
from tensoracle.convert.onnx.repairs.outer_products import multiply_outer_products
from tensoracle.convert.onnx.rewriting import RewriteOptions, rewrite
from tensoracle.core import BuildError

# The first with an Attention operator, which TensorRT fuses best.
_OPSET = 23
_OPSET_WITHOUT_ATTENTION = 20
_ATTENTION = torch.nn.functional.scaled_dot_product_attention
_HEAD_WIDTHS = range(16, 257, 8)
_NOISY_LOGGERS = (
    "torch.onnx",
    "torch._dynamo.utils",
    "torch.export",
    "torch._export",
    "torch.fx",
    "onnxscript",
    "onnx_ir",
)

Axes = Mapping[str, Mapping[int, str]]
Call = Callable[[torch.nn.Module, Sequence[torch.Tensor]], Sequence[torch.Tensor]]


def _zero_masked_rows(result: Any, mask: Any) -> Any:
    """PyTorch gives zeros to a query that may see no key, such as left padding. Its translation gives NaN or a mean."""
    allowed = mask if mask.dtype == torch.bool else ~mask.isinf()
    return torch.where(allowed.int().amax(-1, keepdim=True).bool(), result, 0)


def _attend(query: Any, key: Any, value: Any, attn_mask: Any = None, *args: Any, **kwargs: Any) -> Any:
    """scaled_dot_product_attention, written so that torch.onnx translates it faithfully."""
    function = _ATTENTION if query.ndim == key.ndim == value.ndim == 4 else _attend_in_4d
    result = function(query, key, value, attn_mask, *args, **kwargs)
    return result if attn_mask is None else _zero_masked_rows(result, attn_mask)


def _attend_in_4d(query: Any, key: Any, value: Any, attn_mask: Any, *args: Any, **kwargs: Any) -> Any:
    leading = torch.broadcast_shapes(query.shape[:-3], key.shape[:-3], value.shape[:-3])

    def in_4d(tensor: Any) -> Any:
        tensor = tensor[(None,) * (4 - tensor.ndim)]
        return tensor.expand(*leading, -1, -1, -1).flatten(0, -4) if len(leading) > 1 else tensor

    mask = None if attn_mask is None else in_4d(attn_mask)
    result = _ATTENTION(in_4d(query), in_4d(key), in_4d(value), mask, *args, **kwargs)
    rank = max(query.ndim, key.ndim, value.ndim)
    return result.unflatten(0, leading) if len(leading) > 1 else result[(0,) * (4 - rank)]


def _one_hot(tensor: Any, num_classes: int = -1) -> Any:
    """Its translation gives zeros for a class that does not exist. A lookup is guarded, so this adds one."""
    functional = torch.nn.functional
    if num_classes > 0:
        tensor = functional.embedding(tensor, torch.arange(num_classes, device=tensor.device)[:, None])[
            ..., 0
        ]
    return functional.one_hot(tensor, num_classes)


def _is_said_to_hold(condition: Any) -> Any:
    """torch._check_tensor_all asks this. An engine keeps no assertion, and some releases cannot translate this one."""
    return torch.tensor(True)


class _OwnFunctions(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, sizes: SizeWatch) -> None:
        super().__init__()
        self._sizes = sizes

    def __torch_function__(
        self, function: Any, kinds: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        self._sizes.check()
        result = self._call(function, args, kwargs or {})
        self._sizes.check(function)
        note_line()
        return result

    def _call(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if function is torch.nn.functional.multi_head_attention_forward:
            # A mode does not see the calls within a function that it has been handed.
            with replaced_on_this_thread(torch.nn.functional, "scaled_dot_product_attention", _attend):
                return function(*args, **kwargs)
        own: dict[Any, Any] = {
            _ATTENTION: _attend,
            torch.Tensor._is_all_true: _is_said_to_hold,
            torch.Tensor.numel: count_elements,
            torch.nn.functional.grid_sample: sample_grid_without_cudnn,
            torch.nn.functional.one_hot: _one_hot,
            torch.nn.functional.multi_margin_loss: multi_margin_loss,
        }
        return own[function](*args, **kwargs) if function in own else standing_in.call(function, args, kwargs)


class _Flat(torch.nn.Module):  # type: ignore[misc]
    """From a list of tensors to a list of tensors, so that the exporter meets no class that it does not know."""

    def __init__(self, module: torch.nn.Module, call: Call, inputs: Sequence[str], varying: Axes) -> None:
        super().__init__()
        self.training, self._call, self._inputs, self._varying = False, call, inputs, varying
        self.add_module(HOLDER, module)

    def forward(self, tensors: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        module, sizes = (
            getattr(self, HOLDER),
            SizeWatch(dict(zip(self._inputs, tensors, strict=True)), self._varying),
        )
        try:
            # Copies, since the module may change an input in place, or return one, or return a tensor twice.
            with varying_len(module), _OwnFunctions(sizes):
                results = self._call(module, [tensor.clone() for tensor in tensors])
            sizes.check()
        # It is explained here, since torch.export would print its graph so far.
        except Exception as error:
            raise BuildError(explain_export(error, module, self._inputs), kind="export") from error
        return tuple(result.clone() for result in results)


def _is_said_to_be_causal(mask: Any, is_causal: bool | None = None, size: int | None = None) -> bool:
    """nn.Transformer compares its mask with a triangle, which cannot be traced. Using the mask is right either way."""
    return is_causal is True


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The exporter warns of libraries that are absent and of its own deprecations. Its failures are exceptions."""
    with contextlib.ExitStack() as stack:
        if not logging.getLogger("tensoracle").isEnabledFor(logging.DEBUG):
            stack.enter_context(warnings.catch_warnings(action="ignore"))
            for logger in map(logging.getLogger, _NOISY_LOGGERS):
                stack.callback(logger.setLevel, logger.level)
                logger.setLevel(logging.CRITICAL)
        yield


def _fits_attention_operator(node: torch.fx.Node, dtype: str | None) -> bool:
    """Whether TensorRT has a fused kernel for this scaled_dot_product_attention, and the exporter a translation."""
    query, key, value = (argument.meta["val"] for argument in node.args[:3])
    in_16_bits = query.itemsize == 2 if dtype is None else dtype != "float32"
    # TensorRT-RTX's builder crashes on an Attention whose operands are one tensor.
    if not in_16_bits or len(set(node.args[:3])) < 3 or not query.ndim == key.ndim == value.ndim == 4:
        return False
    heads, widths = ([tensor.shape[axis] for tensor in (query, key, value)] for axis in (1, 3))
    if not all(isinstance(size, int) for size in heads + widths):
        return False
    grouped = heads[0] > heads[1] if node.kwargs.get("enable_gqa") else heads[0] == heads[1]
    return bool(grouped and heads[1] == heads[2] and len(set(widths)) == 1 and widths[0] in _HEAD_WIDTHS)


def _choose_opset(program: torch.export.ExportedProgram, dtype: str | None) -> int:
    attentions = [
        node for node in calls(program) if node.target is torch.ops.aten.scaled_dot_product_attention.default
    ]
    fused = attentions and all(_fits_attention_operator(node, dtype) for node in attentions)
    return _OPSET if fused else _OPSET_WITHOUT_ATTENTION


def _name_axes(model: ir.Model, shapes: Shapes, varying: Axes) -> None:
    """TensorRT takes axes of one name to be equal."""
    for value, (name, shape) in zip(model.graph.inputs, shapes.items(), strict=True):
        axes = varying.get(name, {})
        value.shape = ir.Shape([axes.get(axis, size) for axis, size in enumerate(shape)])


def _translate(
    program: torch.export.ExportedProgram,
    module: torch.nn.Module,
    names: tuple[list[str], list[str]],
    dtype: str | None,
) -> Any:
    """The ONNXProgram."""
    try:
        program = decompose_mistranslated(program, module)
        return torch.onnx.export(
            program,
            input_names=names[0],
            output_names=names[1],
            opset_version=_choose_opset(program, dtype),
            custom_translation_table=translations_for(calls(program)) | TRANSLATIONS | expert_translations(),
            dynamo=True,
            optimize=False,
            verbose=False,
        )
    except (BuildError, MemoryError):
        raise
    # torch, onnxscript and onnx-ir have no common base for their errors.
    except Exception as error:
        raise BuildError(explain_translation(error, module), kind="export") from error


@dataclass(frozen=True)
class Export:
    model: ir.Model
    origins: Mapping[str, str]
    """Each node's place in the module."""
    source: ir.Model
    """The model before the rewrites."""
    passes: Sequence[str]
    """Those that changed it."""


def translate_module(
    module: torch.nn.Module,
    call: Call,
    inputs: Mapping[str, torch.Tensor],
    varying: Axes,
    outputs: Sequence[str],
    dtype: str | None,
    stage: Callable[[str], None],
    examine: Callable[[torch.export.ExportedProgram], None],
) -> ir.Model:
    """The first half of `export_module`: the model as torch.onnx writes it, for an engine that computes in `dtype`."""
    dynamic = [dict.fromkeys(varying.get(name, ()), torch.export.Dim.DYNAMIC) for name in inputs]
    # By default, torch.export unrolls a recurrent layer to the example's length.
    with (
        _quietly(),
        with_backends_left_on(),
        replaced_on_this_thread(
            torch.nn.modules.transformer, "_detect_is_causal_mask", _is_said_to_be_causal
        ),
        _patches.register_lstm_while_loop_decomposition(),
        _patches.register_gru_while_loop_decomposition(),
    ):
        stage("tracing it")
        try:
            program = torch.export.export(
                _Flat(module, call, list(inputs), varying),
                (list(inputs.values()),),
                dynamic_shapes=(dynamic,),
                strict=False,
            )
        except BuildError:
            raise
        except Exception as error:
            raise BuildError(explain_export(error, module, list(inputs)), kind="export") from error
        refuse_counted_sizes(program, module)
        examine(program)
        assumed = len(guards_of(program, list(inputs)))
        stage("translating it to ONNX")
        translated = _translate(program, module, (list(inputs), list(outputs)), dtype)
        # The decompositions may assume more of the sizes than the module's own code did.
        if len(guards_of(program, list(inputs))) > assumed:
            examine(translated.exported_program)
        model: ir.Model = translated.model
        return model


def export_module(
    module: torch.nn.Module,
    call: Call,
    inputs: Mapping[str, torch.Tensor],
    varying: Axes,
    outputs: Sequence[str],
    rewrites: RewriteOptions,
    stage: Callable[[str], None],
    examine: Callable[[torch.export.ExportedProgram], None],
) -> Export:
    """The model of `call(module, tensors)`, after `rewrite` with the keywords `rewrites`.

    `stage` is told of each step. `examine` sees the traced program before it is translated, and may refuse it by
    raising. Raises BuildError, naming the submodule and the line.
    """
    shapes = {name: tuple(tensor.shape) for name, tensor in inputs.items()}
    model = translate_module(module, call, inputs, varying, outputs, rewrites["dtype"], stage, examine)
    try:
        with _quietly():
            optimise(model)
    except ir.passes.PassError as error:
        raise BuildError(explain_translation(error, module), kind="export") from error
    passes = run_passes(model, [multiply_outer_products])
    stage("rewriting the graph")
    _name_axes(model, shapes, varying)
    origins, source = take_origins(model), model.clone()
    # PyTorch runs a 16-bit module's long sums in fp32 too.
    passes += rewrite(model, default_dtype=half_type(model), origins=origins, **rewrites)
    return Export(model, origins, source, passes)

"""Running a module in true fp32 on this thread alone, whatever its types and torch's settings."""

import contextlib
import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

_HALVES = (torch.float16, torch.bfloat16)
_CONVOLUTIONS = {torch.conv1d: 1, torch.conv2d: 2, torch.conv3d: 3}
_MOST_UNFOLDED_BYTES = 1 << 30
_VIEWS = {
    *(
        "data",
        "detach",
        "__getitem__",
        "view",
        "reshape",
        "flatten",
        "squeeze",
        "unsqueeze",
        "narrow",
        "select",
    ),
    *("T", "t", "transpose", "permute", "diagonal", "chunk", "split", "unbind"),
}
_RECURRENT = {"lstm", "gru", "rnn_tanh", "rnn_relu"}
# By name, since each is a function, a method and an operator.
_PRODUCTS = {
    *("linear", "bilinear", "matmul", "__matmul__", "__rmatmul__", "mm", "bmm", "addmm", "addbmm", "baddbmm"),
    *("einsum", "tensordot", "inner", "cdist", "linalg_matmul", "linalg_multi_dot", "lstm_cell", "gru_cell"),
    *("scaled_dot_product_attention", "multi_head_attention_forward", "rnn_tanh_cell", "rnn_relu_cell"),
}


def name_of(function: Any) -> str:
    """That of a torch function, a method, an operator or a property."""
    name = getattr(function, "__name__", "call")
    return str(getattr(function.__self__, "__name__", name) if name == "__get__" else name)


def is_in_place(name: str) -> bool:
    """Whether the torch function of that name writes to its first argument."""
    return name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))


def _converted(value: Any, old: Sequence[torch.dtype], new: torch.dtype) -> Any:
    if isinstance(value, torch.Tensor):
        if value.dtype not in old:
            return value
        # A quantised weight of torchao's keeps its type through `to`.
        return (value.dequantize() if type(value).__module__.startswith("torchao.") else value).to(new)
    if type(value) in (list, tuple):
        return type(value)(_converted(item, old, new) for item in value)
    if type(value) is dict:
        return {key: _converted(item, old, new) for key, item in value.items()}
    return new if isinstance(value, torch.dtype) and value in old else value


def _is_rounded(name: str, operands: Sequence[Any]) -> bool:
    """Whether torch's settings let this function round its fp32 operands to TF32 or bfloat16."""
    kind = (
        "matmul"
        if name in _PRODUCTS
        else "rnn"
        if name in _RECURRENT
        else "conv"
        if name[:4] == "conv"
        else ""
    )
    tensor = next((one for one in operands if isinstance(one, torch.Tensor)), None) if kind else None
    if tensor is None:
        return False
    backends = torch.backends
    backend = backends.mkldnn if not tensor.is_cuda else backends.cuda if kind == "matmul" else backends.cudnn
    return getattr(getattr(backend, kind, None), "fp32_precision", None) in ("tf32", "bf16")


def _convolve_without_tf32(
    rank: int,
    input: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> torch.Tensor | None:
    """By the one operator that takes that setting as an argument. None for a call that it cannot express.

    Without TF32, cuDNN may choose an FFT whose workspace is tens of gigabytes. torch's own kernels unfold one sample
    at a time instead. Where that is too large, cuDNN gets channels-last operands, for which it has no FFT.
    """
    if isinstance(padding, str) or input.ndim != rank + 2 or not input.is_cuda:
        return None
    strides, pads, dilations = (
        [size] * rank if isinstance(size, int) else list(size) * (rank // len(size))
        for size in (stride, padding, dilation)
    )
    unfolded = (
        math.prod((*input.shape[1:], *weight.shape[2:], input.itemsize)) // groups // math.prod(strides)
    )
    with_cudnn = unfolded > _MOST_UNFOLDED_BYTES or _is_rounded("mm", [input])
    if with_cudnn and rank == 1:
        sizes = [1, *strides], [0, *pads], [1, *dilations]
        rows = _convolve_without_tf32(2, input[:, :, None], weight[:, :, None], bias, *sizes, groups)
        return None if rows is None else rows[:, :, 0]
    is_plain = input.is_contiguous() and weight.is_contiguous()
    if with_cudnn:
        layout = torch.channels_last if rank == 2 else torch.channels_last_3d
        input, weight = (own.to(memory_format=layout) for own in (input, weight))
    settings = {"benchmark": False, "deterministic": False, "cudnn_enabled": with_cudnn, "allow_tf32": False}
    result = torch._convolution(
        input, weight, bias, strides, pads, dilations, False, [0] * rank, groups, **settings
    )
    # The module may take a view that only its own layout allows.
    return result.contiguous() if is_plain else result


class _InFp32(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Widens each 16-bit operand as it is used, so no second copy of the weights is needed.

    The settings for TF32 belong to the whole process, so they are left alone: a product that they would round is
    computed in float64. Any such mode also turns off nn.Transformer's fast path, which the export does not take either.
    """

    def __torch_function__(
        self,
        function: Callable[..., Any],
        kinds: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if function in (torch.Tensor.half, torch.Tensor.bfloat16):
            function = torch.Tensor.float
        name = name_of(function).partition(".")[0]
        # A write must reach the tensor itself, also through a view, and not a copy of it.
        kept = int(
            is_in_place(name) or (name in _VIEWS and not any(isinstance(one, torch.dtype) for one in args))
        )
        widened, kwargs = _converted((args[kept:], dict(kwargs or {})), _HALVES, torch.float32)
        args = (*args[:kept], *widened)
        if "out" in kwargs or not _is_rounded(name, (*args, *kwargs.values())):
            return function(*args, **kwargs)
        if function in _CONVOLUTIONS:
            result = _convolve_without_tf32(_CONVOLUTIONS[function], *args, **kwargs)
            if result is not None:
                return result
        if not any(getattr(one, "dtype", None) == torch.float32 for one in (*args, *kwargs.values())):
            return function(*args, **kwargs)
        wide = _converted((args, kwargs), (torch.float32,), torch.float64)
        # The copies are not in the one buffer that cuDNN wants of a recurrent layer's weights.
        with warnings.catch_warnings(action="ignore") if name in _RECURRENT else contextlib.nullcontext():
            return _converted(function(*wide[0], **wide[1]), (torch.float64,), torch.float32)


@contextlib.contextmanager
def plain_inference() -> Iterator[None]:
    """Without gradients, and without the caller's autocast or inference mode."""
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        torch.autocast("cuda", enabled=False)
        if torch.is_autocast_enabled("cuda")
        else contextlib.nullcontext(),
    ):
        yield


@contextlib.contextmanager
def in_fp32() -> Iterator[None]:
    """So that every machine and device gives the same answer, but for the order of sums."""
    with plain_inference(), _InFp32():
        yield

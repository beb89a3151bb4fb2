"""Running a module without changing it, in fp32."""

import contextlib
import functools
import threading
import types
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

_HALVES = (torch.float16, torch.bfloat16)


def replicate(module: torch.nn.Module) -> torch.nn.Module:
    """A copy in evaluation mode that shares the parameters, and has its own buffers, attributes and hooks.

    A forward may fill a cache or install hooks, and an export swaps tensors for fake ones. A deep copy would double
    the weights, and fails on a lock.
    """
    originals = list(module.modules())
    copies: dict[int, Any] = {id(original): object.__new__(type(original)) for original in originals}

    # cuDNN puts a recurrent layer's weights into one buffer, and the exporter refuses tensors that share one.
    for original in originals:
        for weight in original.parameters(recurse=False) if isinstance(original, torch.nn.RNNBase) else ():
            copies[id(weight)] = torch.nn.Parameter(weight.detach().clone(), weight.requires_grad)

    def copy(value: Any) -> Any:
        kind = type(value)
        if id(value) in copies:
            return copies[id(value)]
        if kind in (dict, OrderedDict):
            result = copies[id(value)] = kind()
            result.update((key, copy(item)) for key, item in value.items())
            return result
        if kind is list:
            copies[id(value)] = []
            copies[id(value)].extend(map(copy, value))
            return copies[id(value)]
        if kind in (tuple, set):
            return kind(map(copy, value))
        if kind is types.MethodType:
            return types.MethodType(value.__func__, copy(value.__self__))
        if kind is functools.partial:
            return functools.partial(copy(value.func), *copy(value.args), **copy(value.keywords))
        if kind is torch.Tensor:
            return copies.setdefault(id(value), value.detach().clone())
        return value

    for original in originals:
        state = vars(copies[id(original)])
        state.update((name, copy(value)) for name, value in vars(original).items())
        # Not eval(), which a class may override to change its weights.
        state["training"] = False
        state.pop("_compiled_call_impl", None)
    replica: torch.nn.Module = copies[id(module)]
    return replica


def start_libraries(module: torch.nn.Module) -> None:
    """Has another thread load what the module's first call on a GPU would wait for: cuBLAS, and cuDNN."""
    ranks = {
        (2 if isinstance(child, torch.nn.Linear) else 4, weight.device)
        for child in module.modules()
        if isinstance(child, torch.nn.Linear | torch.nn.Conv1d | torch.nn.Conv2d)
        for weight in child.parameters(recurse=False)
        if weight.is_cuda
    }

    def start() -> None:
        functional = torch.nn.functional
        # A failure shows again in the module's own call.
        with contextlib.suppress(RuntimeError):
            for rank, device in ranks:
                ones, bias = torch.ones((8,) * rank, device=device), torch.ones(8, device=device)
                (functional.linear if rank == 2 else functional.conv2d)(ones, ones, bias)

    if ranks:
        threading.Thread(target=start, name="tensoracle-torch-start").start()


def _widened(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.float() if value.dtype in _HALVES else value
    if type(value) in (list, tuple):
        return type(value)(map(_widened, value))
    return torch.float32 if isinstance(value, torch.dtype) and value in _HALVES else value


class _InFp32(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Widens each 16-bit operand as it is used, so no second copy of the weights is needed.

    Any such mode also turns off nn.Transformer's fast path, which the export does not take either.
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
        return function(
            *map(_widened, args), **{name: _widened(value) for name, value in (kwargs or {}).items()}
        )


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
    backends = torch.backends
    with contextlib.ExitStack() as stack:
        for backend in (
            backends.cuda.matmul,
            backends.cudnn.conv,
            backends.cudnn.rnn,
            backends.mkldnn.matmul,
        ):
            if backend.fp32_precision in ("tf32", "bf16"):
                stack.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
                backend.fp32_precision = "ieee"
        stack.enter_context(plain_inference())
        stack.enter_context(_InFp32())
        yield

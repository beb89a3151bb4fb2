"""A copy of a module to run and export, so that the caller's is never changed."""

import contextlib
import functools
import threading
import types
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from tensoracle.runtime.graphs.torch.fast_paths import answer_as_in_inference
from tensoracle.runtime.graphs.torch.packed_weights import unpack_weights

_HALVES = (torch.float16, torch.bfloat16)


class StandIn:
    """What tensoracle has put among a module's attributes in place of a method. A replica has the method back."""

    __slots__ = ()
    replaced: Any
    """The attribute that was there before, or None if the method was the class's."""


def without_stand_ins(given: Mapping[str, Any]) -> dict[str, Any]:
    """A module's attributes, as they were before it had stand-ins."""
    attributes = dict(given)
    for name, value in list(attributes.items()):
        while isinstance(value, StandIn):
            value = attributes[name] = value.replaced
            if value is None:
                del attributes[name]
    return attributes


def replicate(module: torch.nn.Module, *, for_answers: bool = False, shares: bool = False) -> torch.nn.Module:
    """A copy in evaluation mode that shares the parameters, and has its own buffers, attributes and hooks.

    A forward may fill a cache or install hooks, and an export swaps tensors for fake ones. A deep copy would double
    the weights, and fails on a lock. `for_answers` makes its own tensors fp32, so that a write to one stays. With
    `shares` it has the module's own tensors, and is for reading and replicating alone.
    """
    originals = list(module.modules())
    copies: dict[int, Any] = {id(original): object.__new__(type(original)) for original in originals}

    # cuDNN puts a recurrent layer's weights into one buffer, and the exporter refuses tensors that share one.
    for original in () if shares else originals:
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
        if kind is torch.Tensor and not shares:
            dtype = torch.float32 if for_answers and value.dtype in _HALVES else value.dtype
            return copies.setdefault(id(value), value.detach().to(dtype, copy=True))
        return value

    for original in originals:
        state = vars(copies[id(original)])
        state.update((name, copy(value)) for name, value in without_stand_ins(vars(original)).items())
        # Not eval(), which a class may override to change its weights.
        state["training"] = False
        state.pop("_compiled_call_impl", None)
    replica: torch.nn.Module = copies[id(module)]
    if not shares:
        unpack_weights(replica, tells=not for_answers)
    for child in () if shares else replica.modules():
        answer_as_in_inference(child)
        if isinstance(child, torch.nn.RNNBase) and for_answers:
            # Its first call would do this on a GPU alone, and so have another trace there.
            child._init_flat_weights()
        elif isinstance(child, torch.nn.RNNBase):
            # It would hand cuDNN the exporter's fake tensors, which have no memory.
            child.flatten_parameters = lambda: None
    return replica


def _copied_tensors(value: Any, name: str, seen: set[int]) -> Iterator[tuple[str, torch.Tensor]]:
    if type(value) is torch.Tensor:
        yield name, value
    elif type(value) in (dict, OrderedDict, list, tuple) and value and id(value) not in seen:
        seen.add(id(value))
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _copied_tensors(item, name if key == "_buffers" else f"{name}.{key}".lstrip("."), seen)


def own_tensors(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Its buffers and the tensors in its attributes, by their paths. A replica has its own of these."""
    seen: set[int] = set()
    return dict(
        pair for path, child in module.named_modules() for pair in _copied_tensors(vars(child), path, seen)
    )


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

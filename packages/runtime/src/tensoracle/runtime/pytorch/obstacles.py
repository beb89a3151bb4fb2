"""What keeps an engine from standing in for a module's `forward`, although it would give the same result."""

import functools
import inspect
import operator
from collections.abc import Iterable
from typing import Any

import torch

from tensoracle.runtime.pytorch.gradients import is_in_forward_mode

# Their hooks compute weights, or collect outputs that the module returns. Those are part of the export.
_LIBRARIES = ("torch.nn.utils.", "transformers.")
_OFFLOADING = ("_hf_hook", "_diffusers_hook")
_IS_TRAINING = operator.attrgetter("training")
_NEEDS_GRADIENT = operator.attrgetter("requires_grad")


def _hook_tables(module: torch.nn.Module) -> Iterable[tuple[str, dict[int, Any]]]:
    """Not the module's own, which still run around its `forward`."""
    every = torch.nn.modules.module
    yield from (
        ("every module", table) for table in (every._global_forward_hooks, every._global_forward_pre_hooks)
    )
    for path, child in list(module.named_modules())[1:]:
        yield from ((repr(path), table) for table in (child._forward_hooks, child._forward_pre_hooks))


def hook_in(module: torch.nn.Module) -> str | None:
    """A hook that would no longer be called, in words."""
    for place, table in _hook_tables(module):
        for hook in table.values():
            if not str(getattr(hook, "__module__", "")).startswith(_LIBRARIES):
                return f"{place} has a hook, which an engine would not call"
    for path, child in module.named_modules():
        for hook in filter(None, map(vars(child).get, _OFFLOADING)):
            # diffusers leaves an empty registry behind.
            if getattr(hook, "hooks", True):
                return (
                    f"{repr(path) if path else 'it'} has a hook of accelerate or diffusers, as for offloading"
                )
    return None


@functools.cache
def _heeds_training(kind: type) -> bool:
    """False for a layer of torch or peft whose code never asks. peft adds its layers in training mode."""
    if not kind.__module__.startswith(("torch.nn.", "peft.")):
        return True
    members = (pair for base in kind.__mro__ if base is not torch.nn.Module for pair in vars(base).items())
    computing = (
        one for name, one in members if inspect.isfunction(one) and not name.startswith(("train", "set_"))
    )
    return any("training" in function.__code__.co_names for function in computing)


class CallGuard:
    """Says, in a few microseconds, why a call must go to PyTorch."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._module = module
        self._modules = [module, *(child for child in module.modules() if _heeds_training(child.__class__))]
        self._weights = list(module.parameters())
        self._tables = [table for _, table in _hook_tables(module)]
        self._hooks: tuple[list[list[int]], str | None] = ([], None)

    def obstacle(self, inputs: Iterable[torch.Tensor]) -> str | None:
        if torch.is_grad_enabled() and any(map(_NEEDS_GRADIENT, (*inputs, *self._weights))):
            return "the call needs gradients; make it under torch.no_grad() if it does not"
        if is_in_forward_mode():
            return "the call is within forward-mode differentiation"
        if any(map(_IS_TRAINING, self._modules)):
            return "it is in training mode"
        present = list(map(list, filter(None, self._tables)))
        if present != self._hooks[0]:
            self._hooks = present, hook_in(self._module)
        return self._hooks[1]

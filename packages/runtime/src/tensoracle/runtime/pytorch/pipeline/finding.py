"""The modules that an object holds."""

import collections
import functools
import types
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from tensoracle.runtime.graphs.torch.views import runs_an_engine

# A library keeps its models within a few steps of the object that people hold.
_MOST_STEPS, _MOST_ITEMS = 4, 256


def _parts(value: Any) -> Iterator[tuple[object, Any]]:
    if isinstance(value, list | tuple | Mapping) and len(value) <= _MOST_ITEMS:
        yield from value.items() if isinstance(value, Mapping) else enumerate(value)
    if isinstance(value, types.MethodType):
        yield "", value.__self__
    elif isinstance(value, functools.partial):
        yield from (("", value.func), *enumerate(value.args), *value.keywords.items())
    elif not isinstance(value, type | types.ModuleType | str | torch.Tensor):
        yield from getattr(value, "__dict__", {}).items()
        slots = (slot for kind in type(value).__mro__ for slot in vars(kind).values())
        for slot in filter(lambda slot: isinstance(slot, types.MemberDescriptorType), slots):
            if not slot.__name__.startswith("__"):
                yield slot.__name__, getattr(value, slot.__name__, None)


def is_compiled(module: torch.nn.Module) -> bool:
    """By torch.compile, TorchScript or compile_module. Its Python does not run as it is written."""
    return (
        "_orig_mod" in module._modules or isinstance(module, torch.jit.ScriptModule) or runs_an_engine(module)
    )


def find_modules(target: Any) -> dict[str, torch.nn.Module]:
    """Each module once, by its path from `target`, with a module before its children. That of `target` is empty."""
    found: dict[str, torch.nn.Module] = {}
    seen: set[int] = set()

    def joined(path: str, name: object) -> str:
        return ".".join(filter(None, (path, str(name))))

    def add(path: str, module: torch.nn.Module) -> None:
        seen.add(id(module))
        if not is_compiled(module):
            found[path] = module
            for name, child in module.named_children():
                if id(child) not in seen:
                    add(joined(path, name), child)

    queue = collections.deque([("", target, 0)])
    while queue:
        path, value, steps = queue.popleft()
        if id(value) in seen:
            continue
        if isinstance(value, torch.nn.Module):
            add(path, value)
        elif steps < _MOST_STEPS and not isinstance(value, int | float | str | bytes | None):
            seen.add(id(value))
            queue.extend((joined(path, name), part, steps + 1) for name, part in _parts(value))
    return found

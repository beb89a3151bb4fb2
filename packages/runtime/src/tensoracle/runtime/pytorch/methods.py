"""Putting a stand-in in place of one method of one module, and taking it away again."""

import copy
import inspect
import types
from typing import Any

import torch

from tensoracle.runtime.graphs.torch.export_lock import export_lock
from tensoracle.runtime.graphs.torch.replica import StandIn


def is_being_traced() -> bool:
    """Whether this thread's torch calls are being watched, by a compiler or by a check, and so must all be made."""
    return bool(
        torch.compiler.is_compiling()
        or torch._C._get_tracing_state()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or export_lock()._is_owned()  # type: ignore[attr-defined]
    )


class MethodStandIn(StandIn):
    """It has the method's signature. A copy or a pickle of the module has the method itself."""

    def __init__(self, module: torch.nn.Module, name: str = "forward") -> None:
        self.module, self._name = module, name
        self.replaced = vars(module).get(name)
        self.original = getattr(module, name)
        vars(module)[name] = self

    def remove(self) -> None:
        """If something else has wrapped it since, it stays inside that."""
        attributes = vars(self.module)
        if attributes.get(self._name) is self and self.replaced is None:
            del attributes[self._name]
        elif attributes.get(self._name) is self:
            attributes[self._name] = self.replaced

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.original)

    def __getattr__(self, name: str) -> Any:
        """Such as `__name__`, `__code__` and `__self__`, which libraries read of a method."""
        if name == "original":
            raise AttributeError(name)
        return getattr(self.original, name)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        if self.replaced is not None:
            return copy.deepcopy(self.replaced, memo)
        return types.MethodType(getattr(type(self.module), self._name), copy.deepcopy(self.module, memo))

    def __reduce__(self) -> Any:
        return (
            (getattr, (self.module, self._name)) if self.replaced is None else (copy.copy, (self.replaced,))
        )

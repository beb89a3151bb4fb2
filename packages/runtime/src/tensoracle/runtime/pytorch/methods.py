"""Putting a stand-in in place of one method of one module, and taking it away again."""

import copy
import inspect
import types
from typing import Any

import torch

from tensoracle.runtime.graphs.torch.export_lock import export_lock
from tensoracle.runtime.graphs.torch.replica import StandIn, without_stand_ins

# copy.copy and nn.DataParallel copy a module's attributes through these methods.
_COPYING = ("__getstate__", "_replicate_for_data_parallel")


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
        self._first, self._of_class = getattr(module, name), getattr(type(module), name, None)
        vars(module)[name] = self
        for copying in () if name in _COPYING else _COPYING:
            if not isinstance(vars(module).get(copying), _Copying):
                _Copying(module, copying)

    @property
    def original(self) -> Any:
        """What the module would have without the stand-in. Its class may have been patched or exchanged since."""
        kind = type(self.module)
        if self.replaced is not None or getattr(kind, self._name, None) is self._of_class:
            return self._first
        member = inspect.getattr_static(kind, self._name)
        return member.__get__(self.module, kind) if hasattr(type(member), "__get__") else member

    def remove(self) -> None:
        """If something else has wrapped it since, it stays inside that."""
        attributes = vars(self.module)
        if attributes.get(self._name) is self and self.replaced is None:
            del attributes[self._name]
        elif attributes.get(self._name) is self:
            attributes[self._name] = self.replaced
        if self._name in _COPYING:
            return
        left = [one for one in list(attributes.values()) if isinstance(one, MethodStandIn)]
        if all(isinstance(one, _Copying) for one in left):
            for copying in left:
                copying.remove()

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.original)

    def __getattr__(self, name: str) -> Any:
        """Such as `__name__`, `__code__` and `__self__`, which libraries read of a method."""
        if name in ("original", "module"):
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


class _Copying(MethodStandIn):
    """Keeps the stand-ins out of a shallow copy, where they would answer for the module that was copied."""

    def __call__(self) -> Any:
        result = self.original()
        if isinstance(result, torch.nn.Module):
            result.__dict__ = without_stand_ins(vars(result))
        return without_stand_ins(result) if type(result) is dict else result

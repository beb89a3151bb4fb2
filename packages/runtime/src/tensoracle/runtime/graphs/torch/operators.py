"""Seeing a module's run as ATen operators, whose schemas say what each one writes, draws and indexes."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tensoracle.runtime.graphs.torch.structure import Named

_INDEX_ARGUMENTS = ("index", "indices", "offsets", "target", "repeats")
# On a GPU these check values with an assertion too. The first argument of one_hot reaches scatter_.
_CHECKING = {"_assert_async", "bincount", "multinomial", "binary_cross_entropy"}


def tensors_in(value: Any) -> list[torch.Tensor]:
    """Those among an operator's arguments or results."""
    if isinstance(value, torch.Tensor):
        return [value]
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return [tensor for item in items for tensor in tensors_in(item)]


def arguments_by_name(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """With the defaults of those that were left out."""
    declared = operator._schema.arguments
    defaults = {one.name: one.default_value for one in declared if one.has_default_value()}
    return defaults | dict(zip((one.name for one in declared), args, strict=False)) | dict(kwargs)


def _on_cpu(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_on_cpu(item) for item in value]
    if isinstance(value, torch.Tensor):
        return value.to("cpu", copy=True)
    return torch.device("cpu") if isinstance(value, torch.device) else value


def _rehearse(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """A bad index ends a GPU's context for the whole process, so the CPU tries it first, and raises."""
    name = operator.overloadpacket.__name__
    if name not in _CHECKING and not any(one.name in _INDEX_ARGUMENTS for one in operator._schema.arguments):
        return
    given = arguments_by_name(operator, args, kwargs)
    indices = tensors_in([given.get(key) for key in _INDEX_ARGUMENTS])
    if not (indices or name in _CHECKING) or not any(tensor.is_cuda for tensor in tensors_in(given)):
        return
    if name == "embedding":
        # Only the table's height matters.
        torch.embedding(torch.empty(len(given["weight"]), 1), given["indices"].cpu())
        return
    with contextlib.suppress(NotImplementedError):
        operator(*_on_cpu(args), **{key: _on_cpu(value) for key, value in kwargs.items()})


class OperatorMode(TorchDispatchMode):  # type: ignore[misc]
    """An observer that makes it safe to run a module on made-up inputs. A subclass overrides `run`."""

    supports_higher_order_operators = True
    saw_native_call = False
    """Whether an operator came from code that calls no torch function in Python, such as a TorchScript function."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Otherwise the first operator imports torch's compiler, which takes seconds.
        return False

    @contextlib.contextmanager
    def observe(self, module: torch.nn.Module, inputs: Mapping[str, torch.Tensor]) -> Iterator[None]:
        # Entering the mode would also set flags that all threads share.
        torch._C._push_on_torch_dispatch_stack(self)
        try:
            yield
        finally:
            torch._C._pop_torch_dispatch_stack(None)

    def conclude(self, outputs: Named) -> None:
        pass

    def run(self, operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return operator(*args, **kwargs)

    def __torch_dispatch__(
        self, operator: Any, kinds: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        # torch.cond and its like have no schema, and run their branches outside the mode.
        if not isinstance(operator, torch._ops.OpOverload):
            return operator(*args, **(kwargs or {}))
        # A function mode is off while its own call runs. lift_fresh only hands over a constant, as of from_numpy.
        if torch._C._is_torch_function_mode_enabled() and operator is not torch.ops.aten.lift_fresh.default:
            self.saw_native_call = True
        _rehearse(operator, args, kwargs or {})
        return self.run(operator, args, kwargs or {})

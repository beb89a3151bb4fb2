"""A plain function as a module, whose children and buffers are the modules and tensors that the function names."""

import contextlib
import functools
import inspect
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from tensoracle.runtime.graphs.code_identity import globals_in
from tensoracle.runtime.graphs.torch.views import runs_an_engine

# For a variable that has been deleted, or has no value yet.
_UNBOUND = object()


def _variables(function: types.FunctionType) -> dict[str, Any]:
    found = {name: function.__globals__.get(name, _UNBOUND) for name in globals_in(function.__code__)}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        found[name] = _UNBOUND
        with contextlib.suppress(ValueError):
            found[name] = cell.cell_contents
    return found


def _named(function: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(function, functools.partial):
        yield from ((f"argument_{place}", value) for place, value in enumerate(function.args))
        yield from function.keywords.items()
        yield from _named(function.func)
    elif isinstance(function, types.MethodType):
        yield "self", function.__self__
    elif isinstance(function, types.FunctionType):
        yield from ((name, value) for name, value in _variables(function).items() if value is not _UNBOUND)


def _with_variables(function: Any, own: Mapping[str, Any]) -> Any:
    """A replica's function must use the replica's children. `replicate` sees to a method's and a partial's."""
    if isinstance(function, functools.partial):
        return functools.partial(_with_variables(function.func, own), *function.args, **function.keywords)
    if not isinstance(function, types.FunctionType):
        return function
    changed = {
        name: own[name] for name, value in _variables(function).items() if own.get(name, value) is not value
    }
    if not changed:
        return function
    code = function.__code__
    cells = tuple(
        types.CellType(changed[name]) if name in changed else cell
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True)
    )
    copy = types.FunctionType(code, function.__globals__ | changed, None, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


class FunctionModule(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.training, self._function = False, function
        for name, value in _named(function):
            self._take(name, value)

    def _take(self, name: str, value: Any) -> None:
        # Not by add_module and its kin, which refuse names such as "type".
        is_parameter = isinstance(value, torch.nn.Parameter)
        for table, belongs in [
            (self._modules, isinstance(value, torch.nn.Module)),
            (self._parameters, is_parameter),
            (self._buffers, isinstance(value, torch.Tensor) and not is_parameter),
        ]:
            if belongs:
                table[name] = value
            else:
                table.pop(name, None)


def follow_variables(module: torch.nn.Module) -> None:
    """Gives a FunctionModule what its function's variables hold now.

    It keeps the value of one that has been deleted, and a module that has given way to None or to its compiled form.
    """
    for name, value in _named(module._function) if isinstance(module, FunctionModule) else ():
        if name not in module._modules or not (value is None or runs_an_engine(value)):
            module._take(name, value)


def as_module(function: Callable[..., Any]) -> FunctionModule:
    """Its class has the function's name, and its `forward` the function's parameters."""

    def forward(self: FunctionModule, /, *args: Any, **kwargs: Any) -> Any:
        own = {**self._modules, **self._parameters, **self._buffers}
        return _with_variables(self._function, own)(*args, **kwargs)

    # A built-in function may have no signature.
    with contextlib.suppress(ValueError):
        first = inspect.Parameter("_module", inspect.Parameter.POSITIONAL_ONLY)
        parameters = inspect.signature(function).parameters.values()
        vars(forward)["__signature__"] = inspect.Signature([first, *parameters])
    name = getattr(getattr(function, "func", function), "__name__", type(function).__name__).strip("<>")
    module: FunctionModule = type(name, (FunctionModule,), {"forward": forward})(function)
    return module
